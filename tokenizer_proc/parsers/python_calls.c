/* Calls in Python's syntax: name(key=literal, ...). */
#include <stdlib.h>

#include "common/json_writer.h"
#include "common/memory.h"
#include "common/utf8.h"
#include "tokenizer_proc/parsers/syntax.h"

static bool take_code_escape(Scanner *scanner, size_t digit_count, TextBuffer *string)
{
    char digits[9] = {0};
    for (size_t i = 0; i < digit_count; i++) {
        digits[i] = (char)scanner_peek(scanner);
        if (!scanner_take_one_of(scanner, "0123456789abcdefABCDEF"))
            return false;
    }
    long code = strtol(digits, NULL, 16);
    if (code > 0x10ffff || (code >= 0xd800 && code <= 0xdfff))
        return false;
    utf8_append(string, (int32_t)code);
    return true;
}

static bool take_escape(Scanner *scanner, TextBuffer *string)
{
    static const char letters[] = "ntrabfv\\'\"";
    static const char meanings[] = "\n\t\r\a\b\f\v\\'\"";
    int letter = scanner_peek(scanner);
    if (scanner_take_one_of(scanner, "xuU"))
        return take_code_escape(scanner, letter == 'x' ? 2 : letter == 'u' ? 4 : 8, string);
    if (scanner_take_one_of(scanner, letters))
        text_buffer_append_byte(string, meanings[strchr(letters, letter) - letters]);
    else if (!scanner_take(scanner, "\n"))
        text_buffer_append_byte(string, '\\');
    return true;
}

/* Writes it as a key or as a value. */
static bool take_string(Scanner *scanner, JsonWriter *writer, bool is_key)
{
    static const char *const quotes[] = {"\"\"\"", "'''", "\"", "'"};
    size_t kind = 0;
    while (kind < COUNT_OF(quotes) && !scanner_take_token(scanner, quotes[kind]))
        kind++;
    bool ok = kind < COUNT_OF(quotes);
    TextBuffer string = {0};
    while (ok && !scanner_take(scanner, quotes[kind])) {
        if (scanner_peek(scanner) == SCANNER_END)
            ok = false;
        else if (scanner_take(scanner, "\\"))
            ok = take_escape(scanner, &string);
        else
            text_buffer_append_byte(&string, scanner->text.bytes[scanner->position++]);
    }
    if (ok && is_key)
        json_write_key(writer, text_buffer_view(&string));
    else if (ok)
        json_write_text(writer, NULL, text_buffer_view(&string));
    text_buffer_release(&string);
    return ok;
}

static bool take_keyword(Scanner *scanner, JsonWriter *writer)
{
    scanner_skip_space(scanner);
    size_t start = scanner->position;
    while (scanner_peek(scanner) > ' ' && !strchr("=,()[]{}'\"", scanner_peek(scanner)))
        scanner->position++;
    Text keyword = scanner_since(scanner, start);
    json_write_key(writer, keyword);
    return keyword.length && scanner_take_token(scanner, "=");
}

typedef enum {
    KEYS_NONE,
    KEYS_QUOTED,
    KEYS_KEYWORDS,
} Keys;

static bool take_literal(Scanner *scanner, JsonWriter *writer, int depth);

static bool take_items(Scanner *scanner, JsonWriter *writer, Keys keys, const char *closer, int depth)
{
    (keys == KEYS_NONE ? json_begin_array : json_begin_object)(writer, NULL);
    for (bool may_go_on = true; !scanner_take_token(scanner, closer); may_go_on = scanner_take_token(scanner, ",")) {
        if (!may_go_on || depth == JSON_DEPTH_MAX)
            return false;
        if (keys == KEYS_QUOTED && !(take_string(scanner, writer, true) && scanner_take_token(scanner, ":")))
            return false;
        if ((keys == KEYS_KEYWORDS && !take_keyword(scanner, writer)) || !take_literal(scanner, writer, depth + 1))
            return false;
    }
    (keys == KEYS_NONE ? json_end_array : json_end_object)(writer);
    return true;
}

static bool take_literal(Scanner *scanner, JsonWriter *writer, int depth)
{
    scanner_skip_space(scanner);
    int first = scanner_peek(scanner);
    if (first == '"' || first == '\'')
        return take_string(scanner, writer, false);
    if (scanner_take(scanner, "{"))
        return take_items(scanner, writer, KEYS_QUOTED, "}", depth);
    if (scanner_take_one_of(scanner, "[("))
        return take_items(scanner, writer, KEYS_NONE, first == '[' ? "]" : ")", depth);
    Text json;
    if (scanner_take(scanner, "True") || scanner_take(scanner, "False"))
        json_write_bool(writer, NULL, first == 'T');
    else if (scanner_take(scanner, "None"))
        json_write_null(writer, NULL);
    else if (scanner_take_json(scanner, &json))
        json_write_verbatim(writer, NULL, json);
    else
        return false;
    return true;
}

bool call_read_python(Scanner *scanner, ToolCall *call)
{
    return call_take_name(scanner, call) && scanner_take(scanner, "(") &&
           take_items(scanner, &(JsonWriter){.out = &call->arguments}, KEYS_KEYWORDS, ")", 0);
}
