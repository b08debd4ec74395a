#include "tokenizer_proc/template/jinja/lexer.h"

#include <ctype.h>

#include "common/utf8.h"
#include "tokenizer_proc/template/jinja/characters.h"

typedef struct {
    Text source; /* followed by a NUL */
    const char *at;
    const char *counted; /* newlines before this are in `line` */
    int line;
    Arena *arena;
    Lexemes *lexemes;
    Error *error;
} Lexer;

static Text remaining(const Lexer *lexer)
{
    return text_slice(lexer->source, (size_t)(lexer->at - lexer->source.bytes), lexer->source.length);
}

static int current_line(Lexer *lexer)
{
    for (; lexer->counted < lexer->at; lexer->counted++)
        lexer->line += *lexer->counted == '\n';
    return lexer->line;
}

static bool fail(Lexer *lexer, const char *problem)
{
    return error_set(lexer->error, ERROR_BAD_REQUEST, "Line %d: %s.", current_line(lexer), problem);
}

static void emit(Lexer *lexer, LexemeKind kind, Text text)
{
    array_push(lexer->lexemes, (Lexeme){kind, current_line(lexer), text});
}

static void emit_next(Lexer *lexer, LexemeKind kind, size_t length)
{
    emit(lexer, kind, (Text){lexer->at, length});
    lexer->at += length;
}

static bool skip(Lexer *lexer, const char *literal)
{
    bool present = text_starts_with(remaining(lexer), text_of(literal));
    lexer->at += present ? strlen(literal) : 0;
    return present;
}

static void skip_space(Lexer *lexer)
{
    lexer->at = characters_strip(remaining(lexer), NULL, SIDE_LEFT).bytes;
}

/* Emits the text up to `tag`, less the white space that the tag removes, and steps inside the tag. */
static void open_tag(Lexer *lexer, const char *tag)
{
    Text text = {lexer->at, (size_t)(tag - lexer->at)};
    if (tag[2] == '-') {
        text = characters_strip(text, NULL, SIDE_RIGHT);
    } else if (tag[2] != '+' && tag[1] != '{') {
        const char *newline = memrchr(text.bytes, '\n', text.length);
        const char *line = newline ? newline + 1 : text.bytes;
        bool starts_line = line == lexer->source.bytes || line[-1] == '\n';
        if (starts_line && !characters_strip((Text){line, (size_t)(tag - line)}, NULL, SIDE_LEFT).length)
            text.length = (size_t)(line - text.bytes);
    }
    if (text.length)
        emit(lexer, LEXEME_TEXT, text);
    lexer->at = tag + 2 + (tag[2] == '-' || tag[2] == '+');
}

/* Steps over `closer`, with its sign and the white space that it removes, if it comes next. */
static bool close_tag(Lexer *lexer, const char *closer, bool trims_newline)
{
    char sign = *lexer->at;
    bool has_sign = sign == '-' || (sign == '+' && trims_newline);
    if (strncmp(lexer->at + has_sign, closer, 2) != 0)
        return false;
    lexer->at += has_sign + 2;
    if (sign == '-')
        skip_space(lexer);
    else if (!has_sign && trims_newline)
        skip(lexer, "\n");
    return true;
}

static bool skip_comment(Lexer *lexer)
{
    size_t end = text_find(remaining(lexer), TEXT("#}"), 0);
    if (end == TEXT_NOT_FOUND)
        return fail(lexer, "A comment is never closed");
    lexer->at += end - (end > 0 && (lexer->at[end - 1] == '-' || lexer->at[end - 1] == '+'));
    return close_tag(lexer, "#}", true);
}

/* Steps over the rest of a tag that holds only `name`, or stays put. */
static bool skip_lone_tag(Lexer *lexer, const char *name, bool trims_newline)
{
    Lexer ahead = *lexer;
    skip_space(&ahead);
    if (!skip(&ahead, name))
        return false;
    skip_space(&ahead);
    if (!close_tag(&ahead, "%}", trims_newline))
        return false;
    lexer->at = ahead.at;
    return true;
}

static bool read_raw(Lexer *lexer)
{
    for (const char *tag = strstr(lexer->at, "{%"); tag; tag = strstr(tag + 2, "{%")) {
        Lexer ahead = *lexer;
        ahead.at = tag + 2 + (tag[2] == '-' || tag[2] == '+');
        if (skip_lone_tag(&ahead, "endraw", true)) {
            open_tag(lexer, tag);
            lexer->at = ahead.at;
            return true;
        }
    }
    return fail(lexer, "A raw block is never closed");
}

static bool read_code_escape(Lexer *lexer, int base, int fewest, int most, TextBuffer *string)
{
    char digits[9] = {0};
    int count = 0;
    for (; count < most && (base == 8 ? *lexer->at >= '0' && *lexer->at <= '7' : isxdigit((uint8_t)*lexer->at));
         count++)
        digits[count] = *lexer->at++;
    long code = strtol(digits, NULL, base);
    if (count < fewest || code > 0x10ffff || (code >= 0xd800 && code <= 0xdfff))
        return fail(lexer, "A string has an invalid escape");
    utf8_append(string, (int32_t)code);
    return true;
}

static bool read_escape(Lexer *lexer, TextBuffer *string)
{
    static const char letters[] = "ntrabfv\\'\"";
    static const char meanings[] = "\n\t\r\a\b\f\v\\'\"";
    char letter = *lexer->at;
    if (letter >= '0' && letter <= '7')
        return read_code_escape(lexer, 8, 1, 3, string);
    if (skip(lexer, "x") || skip(lexer, "u") || skip(lexer, "U")) {
        int digits = letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
        return read_code_escape(lexer, 16, digits, digits, string);
    }
    const char *known = memchr(letters, letter, sizeof letters - 1);
    if (known) {
        text_buffer_append_byte(string, meanings[known - letters]);
        lexer->at++;
    } else if (!skip(lexer, "\n")) {
        text_buffer_append_byte(string, '\\');
    }
    return true;
}

static bool read_string(Lexer *lexer)
{
    Lexer start = *lexer;
    char quote[] = {*lexer->at++, '\0'};
    TextBuffer string = {0};
    bool ok = true;
    while (ok && !skip(lexer, quote)) {
        if (!remaining(lexer).length)
            ok = fail(&start, "A string is never closed");
        else if (skip(lexer, "\\"))
            ok = read_escape(lexer, &string);
        else
            text_buffer_append_byte(&string, *lexer->at++);
    }
    emit(lexer, LEXEME_STRING, arena_text(lexer->arena, text_buffer_view(&string)));
    text_buffer_release(&string);
    return ok;
}

static const char *skip_digits(const char *at)
{
    while (isdigit((uint8_t)*at) || (*at == '_' && isdigit((uint8_t)at[1])))
        at++;
    return at;
}

static void read_number(Lexer *lexer)
{
    const char *start = lexer->at;
    if (start[0] == '0' && start[1] && strchr("xXoObB", start[1])) {
        emit_next(lexer, LEXEME_INTEGER, 2 + strspn(start + 2, "0123456789abcdefABCDEF_"));
        return;
    }
    const char *whole_end = skip_digits(start);
    const char *end = whole_end;
    /* In `rows.0.1` the numbers are indices. */
    if (start[-1] != '.') {
        if (*end == '.' && isdigit((uint8_t)end[1]))
            end = skip_digits(end + 1);
        if (*end == 'e' || *end == 'E') {
            const char *exponent = end + 1 + (end[1] == '+' || end[1] == '-');
            end = isdigit((uint8_t)*exponent) ? skip_digits(exponent) : end;
        }
    }
    emit_next(lexer, end == whole_end ? LEXEME_INTEGER : LEXEME_REAL, (size_t)(end - start));
}

static size_t name_length(const char *at)
{
    size_t length = 0;
    while (isalnum((uint8_t)at[length]) || at[length] == '_' || (uint8_t)at[length] >= 0x80)
        length++;
    return length;
}

static bool read_symbol(Lexer *lexer, int *open_brackets)
{
    char first = *lexer->at;
    if (!first || !strchr("+-*/%~=!<>.,:|()[]{}", first))
        return fail(lexer, first ? "Unexpected character" : "A tag is never closed");
    *open_brackets += (strchr("([{", first) != NULL) - (strchr(")]}", first) != NULL);
    bool is_double = (strchr("*/", first) && lexer->at[1] == first) || (strchr("=!<>", first) && lexer->at[1] == '=');
    emit_next(lexer, LEXEME_SYMBOL, 1 + is_double);
    return true;
}

static bool read_code(Lexer *lexer, bool is_tag)
{
    emit(lexer, is_tag ? LEXEME_TAG_OPEN : LEXEME_PRINT_OPEN, is_tag ? TEXT("{%") : TEXT("{{"));
    const char *closer = is_tag ? "%}" : "}}";
    for (int open_brackets = 0;;) {
        skip_space(lexer);
        int line = current_line(lexer);
        if (open_brackets <= 0 && close_tag(lexer, closer, is_tag)) {
            array_push(lexer->lexemes, (Lexeme){is_tag ? LEXEME_TAG_CLOSE : LEXEME_PRINT_CLOSE, line, text_of(closer)});
            return true;
        }
        char first = *lexer->at;
        if (isdigit((uint8_t)first))
            read_number(lexer);
        else if (name_length(lexer->at))
            emit_next(lexer, LEXEME_NAME, name_length(lexer->at));
        else if (!(first == '"' || first == '\'' ? read_string(lexer) : read_symbol(lexer, &open_brackets)))
            return false;
    }
}

static const char *find_tag(Text text)
{
    for (size_t i = 0; i + 1 < text.length; i++)
        if (text.bytes[i] == '{' && (text.bytes[i + 1] == '{' || text.bytes[i + 1] == '%' || text.bytes[i + 1] == '#'))
            return text.bytes + i;
    return NULL;
}

/* Every line ends in "\n", and the last one in nothing. */
static Text normalize_newlines(Text source, Arena *arena)
{
    char *bytes = ARENA_ARRAY(arena, char, source.length + 1);
    size_t length = 0;
    for (size_t i = 0; i < source.length; i++)
        if (source.bytes[i] != '\n' || i == 0 || source.bytes[i - 1] != '\r')
            bytes[length++] = source.bytes[i] == '\r' ? '\n' : source.bytes[i];
    if (length && bytes[length - 1] == '\n')
        bytes[--length] = '\0';
    return (Text){bytes, length};
}

bool lexemes_read(Text source, Arena *arena, Lexemes *lexemes, Error *error)
{
    if (!utf8_is_valid(source))
        return error_set(error, ERROR_BAD_REQUEST, "The template is not UTF-8.");
    source = normalize_newlines(source, arena);
    Lexer lexer = {source, source.bytes, source.bytes, 1, arena, lexemes, error};
    for (const char *tag; (tag = find_tag(remaining(&lexer)));) {
        open_tag(&lexer, tag);
        bool ok;
        if (tag[1] == '#')
            ok = skip_comment(&lexer);
        else if (tag[1] == '%' && skip_lone_tag(&lexer, "raw", false))
            ok = read_raw(&lexer);
        else
            ok = read_code(&lexer, tag[1] == '%');
        if (!ok)
            return false;
    }
    if (remaining(&lexer).length)
        emit_next(&lexer, LEXEME_TEXT, remaining(&lexer).length);
    emit(&lexer, LEXEME_END, TEXT("the end of the template"));
    return true;
}
