/* The methods of strings, and the filters that work on text. Many are both: a filter first turns its input to text. */
#include <utf8proc.h>

#include "common/utf8.h"
#include "tokenizer_proc/template/jinja/access.h"
#include "tokenizer_proc/template/jinja/builtins.h"
#include "tokenizer_proc/template/jinja/characters.h"
#include "tokenizer_proc/template/jinja/print.h"

typedef enum {
    CASE_LOWER,
    CASE_UPPER,
    CASE_SENTENCE,
    CASE_TITLE,       /* Python's: a word is a run of cased letters */
    CASE_JINJA_TITLE, /* the filter's: a word follows a space, a dash or an opening bracket */
} Case;

typedef enum {
    CLASS_SPACE,
    CLASS_DIGIT,
    CLASS_LETTER,
    CLASS_LETTER_OR_NUMBER,
} Class;

enum {
    SEARCH_BACKWARD = 1,
    SEARCH_MUST_FIND = 2,
};

static Text subject(Render *render, const Call *call)
{
    Text text = value_text(render, call->self);
    render_spend_bytes(render, text.length);
    return text;
}

static bool is_cased(int32_t code)
{
    utf8proc_category_t category = utf8proc_category(code);
    return category == UTF8PROC_CATEGORY_LU || category == UTF8PROC_CATEGORY_LL || category == UTF8PROC_CATEGORY_LT;
}

static bool wants_capital(Case style, int32_t previous)
{
    if (style == CASE_LOWER || style == CASE_UPPER)
        return style == CASE_UPPER;
    if (previous < 0 || style == CASE_SENTENCE)
        return previous < 0;
    if (style == CASE_TITLE)
        return !is_cased(previous);
    return character_is_space(previous) || (previous > 0 && previous < 0x80 && strchr("-({[<", previous));
}

static Value recase(Render *render, Text text, Case style)
{
    size_t start = render->out->length;
    render_spend(render, text.length / 4);
    for (int32_t previous = -1; text.length;) {
        int32_t code = characters_take_first(&text).code;
        if (!wants_capital(style, previous))
            utf8_append(render->out, utf8proc_tolower(code));
        else if (code == 0xdf)
            render_write(render, style == CASE_UPPER || style == CASE_JINJA_TITLE ? TEXT("SS") : TEXT("Ss"));
        else
            utf8_append(render->out, utf8proc_toupper(code));
        previous = code;
    }
    return render_take(render, start);
}

Value builtin_lower(Render *render, Value string)
{
    return recase(render, string.text, CASE_LOWER);
}

static Value change_case(Render *render, const Call *call)
{
    return recase(render, subject(render, call), call->variant);
}

static Value has_case(Render *render, const Call *call)
{
    Text text = subject(render, call);
    Case other = call->variant == CASE_LOWER ? CASE_UPPER : CASE_LOWER;
    return value_bool(text_equal(recase(render, text, call->variant).text, text) &&
                      !text_equal(recase(render, text, other).text, text));
}

static bool is_in_class(int32_t code, Class class)
{
    char major_category = utf8proc_category_string(code)[0];
    if (class == CLASS_SPACE)
        return character_is_space(code);
    if (class == CLASS_DIGIT)
        return utf8proc_category(code) == UTF8PROC_CATEGORY_ND;
    return major_category == 'L' || (class == CLASS_LETTER_OR_NUMBER && major_category == 'N');
}

static Value has_class(Render *render, const Call *call)
{
    Text text = subject(render, call);
    bool all = text.length > 0;
    while (all && text.length)
        all = is_in_class(characters_take_first(&text).code, call->variant);
    return value_bool(all);
}

static Value strip(Render *render, const Call *call)
{
    Text text = subject(render, call);
    bool has_set = value_is_given(call->arguments[0]);
    Text set = has_set ? value_as_text(render, call->arguments[0]) : TEXT("");
    render_spend_bytes(render, text.length * (set.length / 16));
    Value stripped = value_string(characters_strip(text, has_set ? &set : NULL, call->variant));
    stripped.flavor = call->self.flavor == FLAVOR_MARKUP ? FLAVOR_MARKUP : FLAVOR_PLAIN;
    return stripped;
}

static bool has_at_side(Text text, Text affix, Side side)
{
    return side == SIDE_LEFT ? text_starts_with(text, affix) : text_ends_with(text, affix);
}

/* The part of the string between the optional arguments `start` and `end`, which follow the first. */
static Text window(Render *render, const Call *call)
{
    if (!value_is_given(call->arguments[1]) && !value_is_given(call->arguments[2]))
        return call->self.text;
    return value_slice(render, call->self, call->arguments[1], call->arguments[2], value_none()).text;
}

static Value has_affix(Render *render, const Call *call)
{
    Text text = window(render, call);
    Value affix = call->arguments[0];
    List choices = affix.flavor == FLAVOR_TUPLE ? *affix.list : (List){&affix, 1, 1};
    for (size_t i = 0; i < choices.count; i++) {
        Text choice = value_as_text(render, choices.items[i]);
        render_spend_bytes(render, choice.length);
        if (has_at_side(text, choice, call->variant))
            return value_bool(true);
    }
    return value_bool(false);
}

static Value remove_affix(Render *render, const Call *call)
{
    Text text = subject(render, call);
    Text affix = value_as_text(render, call->arguments[0]);
    if (!has_at_side(text, affix, call->variant))
        return call->self;
    size_t start = call->variant == SIDE_LEFT ? affix.length : 0;
    return value_string(text_slice(text, start, start + text.length - affix.length));
}

static size_t search(Render *render, Text text, Text needle, bool backward)
{
    if (!backward) {
        size_t at = text_find(text, needle, 0);
        render_spend_bytes(render, at == TEXT_NOT_FOUND ? text.length : at);
        return at;
    }
    for (; text.length >= needle.length; text.length--) {
        render_spend_bytes(render, needle.length);
        if (text_ends_with(text, needle))
            return text.length - needle.length;
    }
    return TEXT_NOT_FOUND;
}

static Value find(Render *render, const Call *call)
{
    Text text = window(render, call);
    size_t at = search(render, text, value_as_text(render, call->arguments[0]), call->variant & SEARCH_BACKWARD);
    if (at == TEXT_NOT_FOUND && (call->variant & SEARCH_MUST_FIND))
        render_fail(render, "The substring was not found.");
    if (at == TEXT_NOT_FOUND)
        return value_integer(-1);
    Text before = {call->self.text.bytes, (size_t)(text.bytes - call->self.text.bytes) + at};
    return value_integer((int64_t)value_length(render, value_string(before)));
}

static Value count(Render *render, const Call *call)
{
    Text text = window(render, call);
    Text needle = value_as_text(render, call->arguments[0]);
    if (!needle.length)
        return value_integer((int64_t)value_length(render, value_string(text)) + 1);
    int64_t found = 0;
    for (size_t at; (at = search(render, text, needle, false)) != TEXT_NOT_FOUND; found++)
        text = text_slice(text, at + needle.length, text.length);
    return value_integer(found);
}

/* Takes the piece before the first separator off `rest`, or the one after the last. False if there is none. */
static bool take_piece(Render *render, Text *rest, Text separator, bool backward, Text *piece)
{
    if (!separator.length)
        render_fail(render, "A separator cannot be empty.");
    size_t at = search(render, *rest, separator, backward);
    if (at == TEXT_NOT_FOUND)
        return false;
    Text before = text_slice(*rest, 0, at);
    Text after = text_slice(*rest, at + separator.length, rest->length);
    *piece = backward ? after : before;
    *rest = backward ? before : after;
    return true;
}

/* The same for white space, of which `rest` has none on that side, before or after. */
static bool take_word(Text *rest, bool backward, Text *word)
{
    for (Text ahead = *rest; ahead.length;) {
        size_t length = rest->length - ahead.length;
        if (!character_is_space((backward ? characters_take_last(&ahead) : characters_take_first(&ahead)).code))
            continue;
        *word = backward ? text_slice(*rest, rest->length - length, rest->length) : text_slice(*rest, 0, length);
        *rest = characters_strip(ahead, NULL, backward ? SIDE_RIGHT : SIDE_LEFT);
        return true;
    }
    return false;
}

static Value split(Render *render, const Call *call)
{
    bool backward = call->variant == SEARCH_BACKWARD;
    bool by_space = !value_is_given(call->arguments[0]);
    Text separator = by_space ? TEXT("") : value_as_text(render, call->arguments[0]);
    Text rest = subject(render, call);
    if (by_space)
        rest = characters_strip(rest, NULL, backward ? SIDE_RIGHT : SIDE_LEFT);

    Value pieces = value_list(render, FLAVOR_PLAIN);
    uint64_t most = (uint64_t)value_integer_or(render, call->arguments[1], -1);
    for (Text piece; pieces.list->count < most && (by_space ? take_word(&rest, backward, &piece)
                                                            : take_piece(render, &rest, separator, backward, &piece));)
        list_push(render, pieces.list, value_string(piece));
    if (rest.length || !by_space)
        list_push(render, pieces.list, value_string(rest));
    return backward ? value_slice(render, pieces, value_none(), value_none(), value_integer(-1)) : pieces;
}

static Value partition(Render *render, const Call *call)
{
    bool backward = call->variant == SEARCH_BACKWARD;
    Text rest = call->self.text;
    Text separator = value_as_text(render, call->arguments[0]);
    Text piece = rest;
    if (!take_piece(render, &rest, separator, backward, &piece))
        rest = separator = TEXT("");
    Value parts = value_pair(render, value_string(backward ? rest : piece), value_string(separator));
    list_push(render, parts.list, value_string(backward ? piece : rest));
    return parts;
}

static Value split_lines(Render *render, const Call *call)
{
    Value lines = value_list(render, FLAVOR_PLAIN);
    for (Text rest = subject(render, call); rest.length;)
        list_push(render, lines.list, value_string(characters_take_line(&rest, value_is_true(call->arguments[0]))));
    return lines;
}

static Value replace(Render *render, const Call *call)
{
    Text rest = subject(render, call);
    Text old = value_text(render, call->arguments[0]);
    Text new = value_text(render, call->arguments[1]);
    uint64_t most = (uint64_t)value_integer_or(render, call->arguments[2], -1);
    size_t start = render->out->length;
    for (uint64_t done = 0; done < most; done++) {
        Text piece = TEXT("");
        if (old.length ? !take_piece(render, &rest, old, false, &piece) : done && !rest.length)
            break;
        render_write(render, !old.length && done ? characters_take_first(&rest).text : piece);
        render_write(render, new);
    }
    render_write(render, rest);
    return render_take(render, start);
}

Value builtin_join(Render *render, Text separator, const List *items, Value path)
{
    size_t start = render->out->length;
    render_spend(render, items->count);
    for (size_t i = 0; i < items->count; i++) {
        render_write(render, i ? separator : TEXT(""));
        value_print(render, value_at_path(render, items->items[i], path));
    }
    return render_take(render, start);
}

static Value join(Render *render, const Call *call)
{
    const List *items = value_items(render, call->arguments[0]);
    for (size_t i = 0; i < items->count; i++)
        value_as_text(render, items->items[i]);
    return builtin_join(render, call->self.text, items, value_none());
}

static Value surround(Render *render, Text text, Text fill, int64_t before, int64_t after)
{
    size_t start = render->out->length;
    render_write_repeated(render, fill, before);
    render_write(render, text);
    render_write_repeated(render, fill, after);
    return render_take(render, start);
}

static int64_t padding_for(Text text, int64_t width)
{
    int64_t length = (int64_t)utf8_count(text);
    return width > length ? width - length : 0;
}

/* The variant is the side that is padded. */
static Value pad(Render *render, const Call *call)
{
    Text text = subject(render, call);
    int64_t width = value_integer_or(render, call->arguments[0], 80);
    Text fill = value_is_given(call->arguments[1]) ? value_as_text(render, call->arguments[1]) : TEXT(" ");
    int64_t padding = padding_for(text, width);
    int64_t before = call->variant == SIDE_LEFT ? padding : 0;
    if (call->variant == SIDE_BOTH)
        before = padding / 2 + (padding & width & 1);
    return surround(render, text, fill, before, padding - before);
}

static Value zero_fill(Render *render, const Call *call)
{
    Text text = subject(render, call);
    int64_t padding = padding_for(text, value_as_integer(render, call->arguments[0]));
    size_t start = render->out->length;
    if (text_starts_with(text, TEXT("-")) || text_starts_with(text, TEXT("+")))
        render_write(render, characters_take_first(&text).text);
    value_print(render, surround(render, text, TEXT("0"), padding, 0));
    return render_take(render, start);
}

static Value format_method(Render *render, const Call *call)
{
    return format_braces(render, call->self.text, &call->all->positional, &call->all->named);
}

static Value format_filter(Render *render, const Call *call)
{
    Arguments all = *call->all;
    Value values = all.named.count ? (Value){.type = VALUE_DICT, .dict = &all.named}
                                   : (Value){.type = VALUE_LIST, .flavor = FLAVOR_TUPLE, .list = &all.positional};
    return format_percent(render, subject(render, call), values);
}

static Value indent(Render *render, const Call *call)
{
    Value width = call->arguments[0];
    Text margin = width.type == VALUE_STRING
                      ? width.text
                      : surround(render, TEXT(""), TEXT(" "), value_integer_or(render, width, 4), 0).text;
    Text rest = surround(render, value_as_text(render, call->self), TEXT("\n"), 0, 1).text;
    size_t start = render->out->length;
    for (bool is_first = true; rest.length; is_first = false) {
        Text line = characters_take_line(&rest, false);
        render_spend_bytes(render, line.length);
        render_write(render, is_first ? TEXT("") : TEXT("\n"));
        if (is_first ? value_is_true(call->arguments[1]) : line.length || value_is_true(call->arguments[2]))
            render_write(render, margin);
        render_write(render, line);
    }
    return render_take(render, start);
}

static Value truncate_text(Render *render, const Call *call)
{
    Text text = subject(render, call);
    int64_t length = value_integer_or(render, call->arguments[0], 255);
    Text ending = value_is_given(call->arguments[2]) ? value_as_text(render, call->arguments[2]) : TEXT("...");
    int64_t ending_length = (int64_t)value_length(render, value_string(ending));
    if (length < ending_length)
        render_fail(render, "truncate() needs a length of at least %d.", (int)ending_length);
    if ((int64_t)utf8_count(text) - length <= value_integer_or(render, call->arguments[3], 5))
        return value_string(text);
    text.length = characters_offset(text, (size_t)(length - ending_length));
    Text cut_word;
    if (!value_is_true(call->arguments[1]))
        take_piece(render, &text, TEXT(" "), true, &cut_word);
    return surround(render, text, ending, 0, 1);
}

static Value count_words(Render *render, const Call *call)
{
    int64_t words = 0;
    bool was_inside = false;
    for (Text rest = subject(render, call); rest.length;) {
        int32_t code = characters_take_first(&rest).code;
        bool inside = code == '_' || is_in_class(code, CLASS_LETTER_OR_NUMBER);
        words += inside && !was_inside;
        was_inside = inside;
    }
    return value_integer(words);
}

const Builtin jinja_string_methods[] = {
    {"capitalize", change_case, CASE_SENTENCE, {0}, 0},
    {"center", pad, SIDE_BOTH, {"width", "fillchar"}, 1},
    {"count", count, 0, {"sub", "start", "end"}, 1},
    {"endswith", has_affix, SIDE_RIGHT, {"suffix", "start", "end"}, 1},
    {"find", find, 0, {"sub", "start", "end"}, 1},
    {"format", format_method, 0, {"*"}, 0},
    {"index", find, SEARCH_MUST_FIND, {"sub", "start", "end"}, 1},
    {"isalnum", has_class, CLASS_LETTER_OR_NUMBER, {0}, 0},
    {"isalpha", has_class, CLASS_LETTER, {0}, 0},
    {"isdigit", has_class, CLASS_DIGIT, {0}, 0},
    {"islower", has_case, CASE_LOWER, {0}, 0},
    {"isspace", has_class, CLASS_SPACE, {0}, 0},
    {"isupper", has_case, CASE_UPPER, {0}, 0},
    {"join", join, 0, {"iterable"}, 1},
    {"ljust", pad, SIDE_RIGHT, {"width", "fillchar"}, 1},
    {"lower", change_case, CASE_LOWER, {0}, 0},
    {"lstrip", strip, SIDE_LEFT, {"chars"}, 0},
    {"partition", partition, 0, {"sep"}, 1},
    {"removeprefix", remove_affix, SIDE_LEFT, {"prefix"}, 1},
    {"removesuffix", remove_affix, SIDE_RIGHT, {"suffix"}, 1},
    {"replace", replace, 0, {"old", "new", "count"}, 2},
    {"rfind", find, SEARCH_BACKWARD, {"sub", "start", "end"}, 1},
    {"rindex", find, SEARCH_BACKWARD | SEARCH_MUST_FIND, {"sub", "start", "end"}, 1},
    {"rjust", pad, SIDE_LEFT, {"width", "fillchar"}, 1},
    {"rpartition", partition, SEARCH_BACKWARD, {"sep"}, 1},
    {"rsplit", split, SEARCH_BACKWARD, {"sep", "maxsplit"}, 0},
    {"rstrip", strip, SIDE_RIGHT, {"chars"}, 0},
    {"split", split, 0, {"sep", "maxsplit"}, 0},
    {"splitlines", split_lines, 0, {"keepends"}, 0},
    {"startswith", has_affix, SIDE_LEFT, {"prefix", "start", "end"}, 1},
    {"strip", strip, SIDE_BOTH, {"chars"}, 0},
    {"title", change_case, CASE_TITLE, {0}, 0},
    {"upper", change_case, CASE_UPPER, {0}, 0},
    {"zfill", zero_fill, 0, {"width"}, 1},
    {0},
};

const Builtin jinja_string_filters[] = {
    {"capitalize", change_case, CASE_SENTENCE, {0}, 0},
    {"center", pad, SIDE_BOTH, {"width"}, 0},
    {"format", format_filter, 0, {"*"}, 0},
    {"indent", indent, 0, {"width", "first", "blank"}, 0},
    {"lower", change_case, CASE_LOWER, {0}, 0},
    {"replace", replace, 0, {"old", "new", "count"}, 2},
    {"title", change_case, CASE_JINJA_TITLE, {0}, 0},
    {"trim", strip, SIDE_BOTH, {"chars"}, 0},
    {"truncate", truncate_text, 0, {"length", "killwords", "end", "leeway"}, 0},
    {"upper", change_case, CASE_UPPER, {0}, 0},
    {"wordcount", count_words, 0, {0}, 0},
    {0},
};
