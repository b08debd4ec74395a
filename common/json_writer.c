#include "common/json_writer.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/utf8.h"

/* Sluice never calls setlocale, so printf and strtod agree on the decimal point. */
static void append_shortest(TextBuffer *buffer, double value, bool is_float)
{
    /* Where fewer digits than the type guarantees would do, they show up here as trailing zeros. */
    int digits = !isnormal(value) ? 1 : is_float ? FLT_DIG : DBL_DIG;
    char scientific[32];
    for (;; digits++) {
        snprintf(scientific, sizeof scientific, "%.*e", digits - 1, value);
        if (is_float ? strtof(scientific, NULL) == (float)value : strtod(scientific, NULL) == value)
            break;
    }
    const char *marker = strchr(scientific, 'e');
    for (const char *last = marker - 1; digits > 1 && *last == '0'; last--)
        digits--;

    int exponent = (int)strtol(marker + 1, NULL, 10);
    double rounded = strtod(scientific, NULL);
    if (exponent < -4 || exponent >= 16)
        text_buffer_format(buffer, "%.*e", digits - 1, rounded);
    else
        text_buffer_format(buffer, "%.*f", digits - 1 > exponent ? digits - 1 - exponent : 1, rounded);
}

void text_buffer_append_real(TextBuffer *buffer, double value)
{
    CHECK(isfinite(value));
    append_shortest(buffer, value, false);
}

static void append_escape(TextBuffer *out, int32_t code_point)
{
    static const char plain[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    const char *known = code_point > 0 && code_point < 0x80 ? strchr(plain, code_point) : NULL;
    if (known)
        text_buffer_append(out, (Text){(char[]){'\\', letters[known - plain]}, 2});
    else if (code_point < 0)
        utf8_append(out, UTF8_REPLACEMENT);
    else
        text_buffer_format(out, "\\u%04x", (unsigned)code_point);
}

/* Python's str.splitlines also breaks at these, and clients read event streams with it. */
static bool breaks_lines(int32_t code_point)
{
    return code_point == 0x85 || code_point == 0x2028 || code_point == 0x2029;
}

static void append_quoted(TextBuffer *out, Text text)
{
    text_buffer_append_byte(out, '"');
    size_t run_start = 0;
    for (size_t at = 0, width; at < text.length; at += width) {
        int32_t code_point = (uint8_t)text.bytes[at];
        width = code_point < 0x80 ? 1 : utf8_decode(text.bytes + at, text.length - at, &code_point);
        if (code_point >= 0x20 && code_point != '"' && code_point != '\\' && !breaks_lines(code_point))
            continue;
        text_buffer_append(out, text_slice(text, run_start, at));
        append_escape(out, code_point);
        run_start = at + width;
    }
    text_buffer_append(out, text_slice(text, run_start, text.length));
    text_buffer_append_byte(out, '"');
}

void json_write_key(JsonWriter *writer, Text key)
{
    if (writer->needs_comma)
        text_buffer_append_byte(writer->out, ',');
    append_quoted(writer->out, key);
    text_buffer_append_byte(writer->out, ':');
    writer->needs_comma = false;
}

static TextBuffer *begin_value(JsonWriter *writer, const char *key)
{
    if (key)
        json_write_key(writer, text_of(key));
    else if (writer->needs_comma)
        text_buffer_append_byte(writer->out, ',');
    writer->needs_comma = true;
    return writer->out;
}

static void open_bracket(JsonWriter *writer, const char *key, char bracket)
{
    text_buffer_append_byte(begin_value(writer, key), bracket);
    writer->needs_comma = false;
}

static void close_bracket(JsonWriter *writer, char bracket)
{
    text_buffer_append_byte(writer->out, bracket);
    writer->needs_comma = true;
}

void json_begin_object(JsonWriter *writer, const char *key)
{
    open_bracket(writer, key, '{');
}

void json_end_object(JsonWriter *writer)
{
    close_bracket(writer, '}');
}

void json_begin_array(JsonWriter *writer, const char *key)
{
    open_bracket(writer, key, '[');
}

void json_end_array(JsonWriter *writer)
{
    close_bracket(writer, ']');
}

void json_write_verbatim(JsonWriter *writer, const char *key, Text valid_json)
{
    text_buffer_append(begin_value(writer, key), valid_json);
}

void json_write_null(JsonWriter *writer, const char *key)
{
    json_write_verbatim(writer, key, TEXT("null"));
}

void json_write_bool(JsonWriter *writer, const char *key, bool value)
{
    json_write_verbatim(writer, key, value ? TEXT("true") : TEXT("false"));
}

void json_write_integer(JsonWriter *writer, const char *key, int64_t value)
{
    /* By hand, because cumulative streams write every token id of a reply again in each event. */
    char digits[20];
    size_t start = sizeof digits;
    uint64_t magnitude = value < 0 ? -(uint64_t)value : (uint64_t)value;
    do
        digits[--start] = (char)('0' + magnitude % 10);
    while (magnitude /= 10);
    if (value < 0)
        digits[--start] = '-';
    json_write_verbatim(writer, key, (Text){digits + start, sizeof digits - start});
}

static void write_number(JsonWriter *writer, const char *key, double value, bool is_float)
{
    if (isfinite(value))
        append_shortest(begin_value(writer, key), value, is_float);
    else if (writer->keeps_non_finite)
        json_write_verbatim(writer, key, text_of(isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity"));
    else
        json_write_null(writer, key);
}

void json_write_real(JsonWriter *writer, const char *key, double value)
{
    write_number(writer, key, value, false);
}

void json_write_float(JsonWriter *writer, const char *key, float value)
{
    write_number(writer, key, value, true);
}

void json_write_text(JsonWriter *writer, const char *key, Text value)
{
    append_quoted(begin_value(writer, key), value);
}

void json_write_string(JsonWriter *writer, const char *key, const char *value_or_null)
{
    if (value_or_null)
        json_write_text(writer, key, text_of(value_or_null));
    else
        json_write_null(writer, key);
}

void json_write_value(JsonWriter *writer, const char *key, const Json *value)
{
    switch (json_kind(value)) {
    case JSON_NULL:
        json_write_null(writer, key);
        break;
    case JSON_BOOL:
        json_write_bool(writer, key, json_is_true(value));
        break;
    case JSON_INTEGER:
        if (json_integer(value) == INT64_MAX)
            text_buffer_format(begin_value(writer, key), "%" PRIu64, json_unsigned(value));
        else
            json_write_integer(writer, key, json_integer(value));
        break;
    case JSON_REAL:
        json_write_real(writer, key, json_number(value));
        break;
    case JSON_STRING:
        json_write_text(writer, key, json_text(value));
        break;
    case JSON_ARRAY:
        json_begin_array(writer, key);
        for (size_t i = 0; i < json_count(value); i++)
            json_write_value(writer, NULL, json_at(value, i));
        json_end_array(writer);
        break;
    case JSON_OBJECT:
        json_begin_object(writer, key);
        for (JsonMember member = {0}; json_next_member(value, &member);)
            json_write_value(writer, member.key, member.value);
        json_end_object(writer);
        break;
    }
}
