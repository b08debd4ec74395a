/* Filters that take their input as one value: defaults, conversions and numbers. */
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "tokenizer_proc/template/jinja/access.h"
#include "tokenizer_proc/template/jinja/builtins.h"
#include "tokenizer_proc/template/jinja/characters.h"
#include "tokenizer_proc/template/jinja/operators.h"
#include "tokenizer_proc/template/jinja/print.h"

static Value or_else(Value argument, Value fallback)
{
    return argument.type == VALUE_ABSENT ? fallback : argument;
}

static Value use_default(Render *render, const Call *call)
{
    (void)render;
    bool lacking =
        call->self.type == VALUE_UNDEFINED || (value_is_true(call->arguments[1]) && !value_is_true(call->self));
    return lacking ? or_else(call->arguments[0], value_string(TEXT(""))) : call->self;
}

/* The variant is the flavor. */
static Value to_string(Render *render, const Call *call)
{
    Value string = value_string(value_text(render, call->self));
    string.flavor = call->self.flavor == FLAVOR_MARKUP ? FLAVOR_MARKUP : (Flavor)call->variant;
    return string;
}

static Value escape(Render *render, const Call *call)
{
    return value_escape(render, call->self);
}

static Value to_json(Render *render, const Call *call)
{
    Value indent = call->arguments[1];
    Value separators = call->arguments[2];
    JsonStyle style = {
        .ascii_only = value_is_true(call->arguments[0]),
        .sorts_keys = value_is_true(call->arguments[3]),
        .has_lines = value_is_given(indent),
        .item_separator = value_is_given(indent) ? TEXT(",") : TEXT(", "),
        .key_separator = TEXT(": "),
    };
    if (style.has_lines)
        style.indent = indent.type == VALUE_STRING
                           ? indent.text
                           : operator_apply(render, OPERATOR_MULTIPLY, value_string(TEXT(" ")), indent).text;
    if (value_is_given(separators)) {
        style.item_separator = value_as_text(render, value_item(render, separators, value_integer(0)));
        style.key_separator = value_as_text(render, value_item(render, separators, value_integer(1)));
    }
    size_t start = render->out->length;
    value_print_json(render, call->self, &style);
    return render_take(render, start);
}

/* Without white space around it or underscores between its digits, and followed by a NUL. */
static Text bare_number(Render *render, Text text)
{
    render_spend_bytes(render, text.length);
    text = characters_strip(text, NULL, SIDE_BOTH);
    size_t start = render->out->length;
    for (size_t i = 0; i < text.length; i++)
        if (text.bytes[i] != '_' || i == 0 || i + 1 == text.length)
            render_write(render, text_slice(text, i, i + 1));
    return render_take(render, start).text;
}

static bool read_real(Render *render, Value value, double *real)
{
    if (value.type == VALUE_UNDEFINED)
        value_refuse(render, value, "make a number of");
    if (value_is_number(value))
        *real = value_as_real(render, value);
    if (value.type != VALUE_STRING)
        return value_is_number(value);
    Text text = bare_number(render, value.text);
    char *end;
    *real = strtod(text.bytes, &end);
    return text.length && end == text.bytes + text.length && !strpbrk(text.bytes, "xX");
}

static Value to_real(Render *render, const Call *call)
{
    double real;
    return read_real(render, call->self, &real) ? value_real(real) : or_else(call->arguments[0], value_real(0));
}

static Value to_integer(Render *render, const Call *call)
{
    if (value_is_whole(call->self))
        return value_integer(call->self.integer);
    int64_t base = value_integer_or(render, call->arguments[1], 10);
    if (call->self.type == VALUE_STRING && base >= 2 && base <= 36) {
        Text text = bare_number(render, call->self.text);
        char *end;
        errno = 0;
        int64_t integer = strtoll(text.bytes, &end, (int)base);
        if (text.length && end == text.bytes + text.length && !errno)
            return value_integer(integer);
    }
    double real;
    if (!read_real(render, call->self, &real) || !isfinite(real))
        return or_else(call->arguments[0], value_integer(0));
    if (fabs(real) >= 0x1p63)
        render_fail(render, "An integer needs more than 64 bits.");
    return value_integer((int64_t)real);
}

static Value absolute(Render *render, const Call *call)
{
    return value_as_real(render, call->self) < 0 ? operator_negate(render, call->self)
                                                 : operator_apply(render, OPERATOR_ADD, call->self, value_integer(0));
}

static Value round_number(Render *render, const Call *call)
{
    double real = value_as_real(render, call->self);
    int64_t digits = value_integer_or(render, call->arguments[0], 0);
    Text method = value_as_text(render, or_else(call->arguments[1], value_string(TEXT("common"))));
    if (digits < 0 || digits > 100)
        render_fail(render, "round() takes a precision from 0 to 100.");
    if (text_is(method, "ceil") || text_is(method, "floor")) {
        double scale = pow(10, (double)digits);
        return value_real((text_is(method, "ceil") ? ceil(real * scale) : floor(real * scale)) / scale);
    }
    if (!text_is(method, "common"))
        render_fail(render, "round() takes the method 'common', 'ceil' or 'floor'.");
    if (value_is_whole(call->self))
        return value_integer(call->self.integer);
    /* printf rounds the exact binary value, as Python does. */
    char decimal[512];
    snprintf(decimal, sizeof decimal, "%.*f", (int)digits, real);
    return value_real(strtod(decimal, NULL));
}

static Value attribute(Render *render, const Call *call)
{
    Text name = value_as_text(render, call->arguments[0]);
    bool is_item = call->self.type == VALUE_DICT && !builtin_find_method(VALUE_DICT, name);
    return is_item ? value_undefined(name) : value_attribute(render, call->self, name);
}

const Builtin jinja_scalar_filters[] = {
    {"abs", absolute, 0, {0}, 0},
    {"attr", attribute, 0, {"name"}, 1},
    {"d", use_default, 0, {"default_value", "boolean"}, 0},
    {"default", use_default, 0, {"default_value", "boolean"}, 0},
    {"e", escape, 0, {0}, 0},
    {"escape", escape, 0, {0}, 0},
    {"float", to_real, 0, {"default"}, 0},
    {"int", to_integer, 0, {"default", "base"}, 0},
    {"round", round_number, 0, {"precision", "method"}, 0},
    {"safe", to_string, FLAVOR_MARKUP, {0}, 0},
    {"string", to_string, FLAVOR_PLAIN, {0}, 0},
    {"tojson", to_json, 0, {"ensure_ascii", "indent", "separators", "sort_keys"}, 0},
    {0},
};
