#include "tokenizer_proc/template/jinja/print.h"

#include <inttypes.h>
#include <math.h>
#include <utf8proc.h>

#include "common/json_writer.h"
#include "tokenizer_proc/template/jinja/characters.h"

static bool is_printable(int32_t code)
{
    if (code < 0x7f)
        return code >= ' ';
    char major_category = utf8proc_category_string(code)[0];
    return major_category != 'C' && major_category != 'Z';
}

/* Writes a backslash and the letter that stands for `code`, if `escaped` has it. */
static bool print_short_escape(Render *render, int32_t code, const char *escaped, const char *letters)
{
    const char *found = code > 0 && code < 0x80 ? strchr(escaped, code) : NULL;
    if (found)
        render_write(render, (Text){(char[]){'\\', letters[found - escaped]}, 2});
    return found != NULL;
}

static void print_quoted(Render *render, Text text)
{
    render_spend_bytes(render, text.length);
    bool has_only_single =
        text_find(text, TEXT("'"), 0) != TEXT_NOT_FOUND && text_find(text, TEXT("\""), 0) == TEXT_NOT_FOUND;
    Text quote = has_only_single ? TEXT("\"") : TEXT("'");
    render_write(render, quote);
    while (text.length) {
        Character character = characters_take_first(&text);
        int32_t code = character.code;
        if (print_short_escape(render, code, has_only_single ? "\\\n\r\t" : "\\\n\r\t'", "\\nrt'"))
            continue;
        if (is_printable(code))
            render_write(render, character.text);
        else
            text_buffer_format(render->out, code < 0x100 ? "\\x%02x" : code < 0x10000 ? "\\u%04x" : "\\U%08x", code);
    }
    render_write(render, quote);
}

static void print_list(Render *render, const List *list, bool is_tuple)
{
    render_write(render, is_tuple ? TEXT("(") : TEXT("["));
    for (size_t i = 0; i < list->count; i++) {
        render_write(render, i ? TEXT(", ") : TEXT(""));
        value_print_repr(render, list->items[i]);
    }
    render_write(render, !is_tuple ? TEXT("]") : list->count == 1 ? TEXT(",)") : TEXT(")"));
}

static void print_dict(Render *render, const Dict *dict)
{
    render_write(render, TEXT("{"));
    for (size_t i = 0; i < dict->count; i++) {
        render_write(render, i ? TEXT(", ") : TEXT(""));
        value_print_repr(render, dict->entries[i].key);
        render_write(render, TEXT(": "));
        value_print_repr(render, dict->entries[i].value);
    }
    render_write(render, TEXT("}"));
}

static void print_real(Render *render, double real, Text not_a_number, Text infinity)
{
    if (isfinite(real)) {
        text_buffer_append_real(render->out, real);
        return;
    }
    render_write(render, real < 0 ? TEXT("-") : TEXT(""));
    render_write(render, isnan(real) ? not_a_number : infinity);
}

void value_print_repr(Render *render, Value value)
{
    render_descend(render);
    switch (value.type) {
    case VALUE_UNDEFINED:
        render_write(render, TEXT("Undefined"));
        break;
    case VALUE_NONE:
        render_write(render, TEXT("None"));
        break;
    case VALUE_BOOL:
        render_write(render, value.integer ? TEXT("True") : TEXT("False"));
        break;
    case VALUE_INTEGER:
        text_buffer_format(render->out, "%" PRId64, value.integer);
        break;
    case VALUE_REAL:
        print_real(render, value.real, TEXT("nan"), TEXT("inf"));
        break;
    case VALUE_STRING:
        print_quoted(render, value.text);
        break;
    case VALUE_LIST:
        print_list(render, value.list, value.flavor == FLAVOR_TUPLE);
        break;
    case VALUE_DICT:
        print_dict(render, value.dict);
        break;
    default:
        text_buffer_format(render->out, "<%s>", value_type_name(value));
    }
    render_ascend(render);
}

void value_print(Render *render, Value value)
{
    if (value.type == VALUE_STRING)
        render_write(render, value.text);
    else if (value.type != VALUE_UNDEFINED)
        value_print_repr(render, value);
}

Text value_text(Render *render, Value value)
{
    if (value.type == VALUE_STRING)
        return value.text;
    size_t start = render->out->length;
    value_print(render, value);
    return render_take(render, start).text;
}

Value value_escape(Render *render, Value value)
{
    static const char special[] = "&<>\"'";
    static const char *const entities[] = {"&amp;", "&lt;", "&gt;", "&#34;", "&#39;"};
    if (value.flavor == FLAVOR_MARKUP)
        return value;
    Text text = value_text(render, value);
    render_spend_bytes(render, text.length);
    size_t start = render->out->length;
    for (size_t i = 0; i < text.length; i++) {
        const char *found = memchr(special, text.bytes[i], sizeof special - 1);
        render_write(render, found ? text_of(entities[found - special]) : text_slice(text, i, i + 1));
    }
    Value escaped = render_take(render, start);
    escaped.flavor = FLAVOR_MARKUP;
    return escaped;
}

static void print_json_string(Render *render, Text text, bool ascii_only)
{
    render_spend_bytes(render, text.length);
    render_write(render, TEXT("\""));
    while (text.length) {
        Character character = characters_take_first(&text);
        int32_t code = character.code;
        if (print_short_escape(render, code, "\"\\\n\r\t\b\f", "\"\\nrtbf"))
            continue;
        if (code >= ' ' && (code < 0x7f || !ascii_only))
            render_write(render, character.text);
        else if (code < 0x10000)
            text_buffer_format(render->out, "\\u%04x", code);
        else
            text_buffer_format(render->out, "\\u%04x\\u%04x", 0xd7c0 + (code >> 10), 0xdc00 + (code & 0x3ff));
    }
    render_write(render, TEXT("\""));
}

static void print_json(Render *render, Value value, const JsonStyle *style, int level);

static void break_line(Render *render, const JsonStyle *style, int level)
{
    if (!style->has_lines)
        return;
    render_write(render, TEXT("\n"));
    render_write_repeated(render, style->indent, level);
}

static void print_json_key(Render *render, Value key, const JsonStyle *style)
{
    if (key.type != VALUE_STRING && key.type != VALUE_NONE && !value_is_number(key))
        value_refuse(render, key, "make a JSON key of");
    Text quote = key.type == VALUE_STRING ? TEXT("") : TEXT("\"");
    render_write(render, quote);
    print_json(render, key, style, 0);
    render_write(render, quote);
    render_write(render, style->key_separator);
}

static void print_json_collection(Render *render, Value value, const JsonStyle *style, int level)
{
    bool is_object = value.type == VALUE_DICT;
    size_t count = is_object ? value.dict->count : value.list->count;
    Entry *entries = is_object ? value.dict->entries : NULL;
    if (is_object && count && style->sorts_keys) {
        entries = memcpy(render_allocate(render, count, sizeof *entries), entries, count * sizeof *entries);
        entries_sort(render, entries, count, false);
    }
    render_write(render, is_object ? TEXT("{") : TEXT("["));
    for (size_t i = 0; i < count; i++) {
        render_write(render, i ? style->item_separator : TEXT(""));
        break_line(render, style, level + 1);
        if (is_object)
            print_json_key(render, entries[i].key, style);
        print_json(render, is_object ? entries[i].value : value.list->items[i], style, level + 1);
    }
    if (count)
        break_line(render, style, level);
    render_write(render, is_object ? TEXT("}") : TEXT("]"));
}

static void print_json(Render *render, Value value, const JsonStyle *style, int level)
{
    render_descend(render);
    if (value.type == VALUE_NONE)
        render_write(render, TEXT("null"));
    else if (value.type == VALUE_BOOL)
        render_write(render, value.integer ? TEXT("true") : TEXT("false"));
    else if (value.type == VALUE_INTEGER)
        value_print(render, value);
    else if (value.type == VALUE_REAL)
        print_real(render, value.real, TEXT("NaN"), TEXT("Infinity"));
    else if (value.type == VALUE_STRING)
        print_json_string(render, value.text, style->ascii_only);
    else if (value.type == VALUE_LIST || value.type == VALUE_DICT)
        print_json_collection(render, value, style, level);
    else
        value_refuse(render, value, "make JSON of");
    render_ascend(render);
}

void value_print_json(Render *render, Value value, const JsonStyle *style)
{
    print_json(render, value, style, 0);
}
