/* Python's two kinds of format string. They share flags, width, precision and the common conversions. */
#include <inttypes.h>
#include <math.h>

#include "common/utf8.h"
#include "tokenizer_proc/template/jinja/characters.h"
#include "tokenizer_proc/template/jinja/print.h"

enum {
    FIELD_NUMBER_MAX = 10000,
};

typedef struct {
    Text fill;
    char alignment; /* one of <>^, or = to pad after the sign; 0 for the type's own */
    bool shows_plus;
    int width;
    int precision; /* -1 for none */
    char conversion;
} Field;

static char take_one_of(Text *rest, const char *choices)
{
    if (!rest->length || !rest->bytes[0] || !strchr(choices, rest->bytes[0]))
        return 0;
    return characters_take_first(rest).text.bytes[0];
}

static int take_number(Render *render, Text *rest)
{
    int number = 0;
    for (char digit; (digit = take_one_of(rest, "0123456789"));)
        if ((number = 10 * number + (digit - '0')) > FIELD_NUMBER_MAX)
            render_fail(render, "A format has a number above %d.", FIELD_NUMBER_MAX);
    return number;
}

static void take_field(Render *render, Text *rest, Field *field)
{
    field->shows_plus = take_one_of(rest, "+");
    if (take_one_of(rest, "0") && !field->alignment) {
        field->fill = TEXT("0");
        field->alignment = '=';
    }
    field->width = take_number(render, rest);
    field->precision = take_one_of(rest, ".") ? take_number(render, rest) : -1;
    field->conversion = take_one_of(rest, "srdixXofeg");
}

static Text convert(Render *render, const Field *field, Value value)
{
    size_t start = render->out->length;
    char conversion = field->conversion;
    bool is_text = conversion == 's' || conversion == 'r' || (!conversion && !value_is_number(value));
    if (field->shows_plus && !is_text && value_as_real(render, value) >= 0)
        render_write(render, TEXT("+"));
    if (conversion == 'r') {
        value_print_repr(render, value);
    } else if (is_text || (!conversion && field->precision < 0)) {
        value_print(render, value);
    } else if (!conversion || strchr("feg", conversion)) {
        text_buffer_format(render->out,
                           conversion == 'f'   ? "%.*f"
                           : conversion == 'e' ? "%.*e"
                                               : "%.*g",
                           field->precision, value_as_real(render, value));
    } else if (value.type == VALUE_REAL) {
        text_buffer_format(render->out, "%.0f", trunc(value.real) + 0.0);
    } else {
        int64_t integer = value_as_integer(render, value);
        uint64_t size = integer < 0 ? -(uint64_t)integer : (uint64_t)integer;
        render_write(render, integer < 0 ? TEXT("-") : TEXT(""));
        text_buffer_format(render->out,
                           conversion == 'x'   ? "%" PRIx64
                           : conversion == 'X' ? "%" PRIX64
                           : conversion == 'o' ? "%" PRIo64
                                               : "%" PRIu64,
                           size);
    }
    Text text = render_take(render, start).text;
    if (is_text && field->precision >= 0)
        text.length = characters_offset(text, (size_t)field->precision);
    return text;
}

static void print_field(Render *render, const Field *field, char own_alignment, Value value)
{
    Text text = convert(render, field, value);
    char alignment = field->alignment ? field->alignment : own_alignment;
    int64_t padding = field->width - (int64_t)utf8_count(text);
    int64_t before = alignment == '<' ? 0 : alignment == '^' ? padding / 2 : padding;
    if (alignment == '=' && take_one_of(&text, "+-"))
        render_write(render, (Text){text.bytes - 1, 1});
    render_write_repeated(render, field->fill, before);
    render_write(render, text);
    render_write_repeated(render, field->fill, padding - before);
}

static Text take_until(Render *render, Text *rest, const char *closer)
{
    size_t end = text_find(*rest, text_of(closer), 0);
    if (end == TEXT_NOT_FOUND)
        render_fail(render, "A format lacks a '%s'.", closer);
    Text taken = text_slice(*rest, 0, end);
    *rest = text_slice(*rest, end + 1, rest->length);
    return taken;
}

static Value require(Render *render, const Value *argument)
{
    if (!argument)
        render_fail(render, "A format asks for a value that it was not given.");
    return *argument;
}

static const Value *positional_at(const List *positional, size_t index)
{
    return index < positional->count ? &positional->items[index] : NULL;
}

Value format_percent(Render *render, Text pattern, Value values)
{
    List positional = values.flavor == FLAVOR_TUPLE ? *values.list : (List){&values, 1, 1};
    size_t used = 0;
    size_t start = render->out->length;
    render_spend_bytes(render, pattern.length);
    while (pattern.length) {
        Character character = characters_take_first(&pattern);
        if (character.code != '%' || take_one_of(&pattern, "%")) {
            render_write(render, character.text);
            continue;
        }
        const Value *argument = values.type == VALUE_DICT && take_one_of(&pattern, "(")
                                    ? dict_find(render, values.dict, value_string(take_until(render, &pattern, ")")))
                                    : positional_at(&positional, used++);
        Field field = {.fill = TEXT(" "), .alignment = take_one_of(&pattern, "-") ? '<' : 0};
        take_field(render, &pattern, &field);
        if (!field.conversion)
            render_fail(render, "A format has a conversion that is not supported.");
        print_field(render, &field, '>', require(render, argument));
    }
    if (used < positional.count && values.type != VALUE_DICT)
        render_fail(render, "A format was given more values than it asks for.");
    return render_take(render, start);
}

static Field read_specification(Render *render, Text rest)
{
    Field field = {.fill = TEXT(" ")};
    char conversion = take_one_of(&rest, "!") ? take_one_of(&rest, "rs") : 0;
    if (take_one_of(&rest, ":") && rest.length) {
        Text after_fill = rest;
        Text fill = characters_take_first(&after_fill).text;
        field.alignment = take_one_of(&after_fill, "<>^=");
        if (field.alignment) {
            field.fill = fill;
            rest = after_fill;
        } else {
            field.alignment = take_one_of(&rest, "<>^=");
        }
    }
    take_field(render, &rest, &field);
    if (rest.length)
        render_fail(render, "A format has a field that is not supported.");
    field.conversion = conversion ? conversion : field.conversion;
    return field;
}

Value format_braces(Render *render, Text pattern, const List *positional, const Dict *named)
{
    size_t used = 0;
    size_t start = render->out->length;
    render_spend_bytes(render, pattern.length);
    while (pattern.length) {
        Character character = characters_take_first(&pattern);
        if (character.code == '}' && !take_one_of(&pattern, "}"))
            render_fail(render, "A format has a lone '}'.");
        if (character.code != '{' || take_one_of(&pattern, "{")) {
            render_write(render, character.text);
            continue;
        }
        Text inside = take_until(render, &pattern, "}");
        Text name = {inside.bytes, 0};
        while (name.length < inside.length && !strchr("!:", inside.bytes[name.length]))
            name.length++;
        Text after_number = name;
        size_t index = name.length ? (size_t)take_number(render, &after_number) : used++;
        Value value = require(render, after_number.length ? dict_find(render, named, value_string(name))
                                                          : positional_at(positional, index));
        Field field = read_specification(render, text_slice(inside, name.length, inside.length));
        print_field(render, &field, value_is_number(value) ? '>' : '<', value);
    }
    return render_take(render, start);
}
