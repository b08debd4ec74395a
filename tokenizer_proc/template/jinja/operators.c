#include "tokenizer_proc/template/jinja/operators.h"

#include <math.h>

#include "tokenizer_proc/template/jinja/access.h"
#include "tokenizer_proc/template/jinja/print.h"

enum {
    LONG_STRING_BYTES = 4096,
};

/* Strings never change, so one that ends where the spare room begins can be lengthened in place. */
static Text concatenate(Render *render, Text left, Text right)
{
    if (!left.length || !right.length)
        return left.length ? left : right;
    size_t length = left.length + right.length;
    if (left.bytes + left.length == render->spare && right.length <= render->spare_bytes) {
        memcpy(render->spare, right.bytes, right.length);
        render->spare += right.length;
        render->spare_bytes -= right.length;
        return (Text){left.bytes, length};
    }
    size_t spare_bytes = left.length < LONG_STRING_BYTES ? 0 : length / 2;
    char *bytes = render_allocate(render, length + spare_bytes + 1, 1);
    memcpy(mempcpy(bytes, left.bytes, left.length), right.bytes, right.length);
    if (spare_bytes) {
        render->spare = bytes + length;
        render->spare_bytes = spare_bytes;
    }
    return (Text){bytes, length};
}

static Value add_strings(Render *render, Value left, Value right)
{
    if (left.flavor == FLAVOR_MARKUP || right.flavor == FLAVOR_MARKUP) {
        left = value_escape(render, left);
        right = value_escape(render, right);
    }
    left.text = concatenate(render, left.text, right.text);
    return left;
}

static void extend(Render *render, List *list, const List *more)
{
    for (size_t i = 0; i < more->count; i++)
        list_push(render, list, more->items[i]);
}

static Value add_lists(Render *render, Value left, Value right)
{
    Value sum = value_list(render, left.flavor);
    extend(render, sum.list, left.list);
    extend(render, sum.list, right.list);
    return sum;
}

static bool is_sequence(Value value)
{
    return value.type == VALUE_STRING || value.type == VALUE_LIST;
}

static Value repeat(Render *render, Value sequence, int64_t count)
{
    if (sequence.type == VALUE_STRING) {
        size_t start = render->out->length;
        render_write_repeated(render, sequence.text, count);
        return render_take(render, start);
    }
    Value repeated = value_list(render, sequence.flavor);
    for (int64_t i = 0; i < count && sequence.list->count; i++)
        extend(render, repeated.list, sequence.list);
    return repeated;
}

static bool power_overflows(int64_t base, int64_t exponent, int64_t *power)
{
    for (*power = 1; exponent; exponent /= 2)
        if ((exponent % 2 && __builtin_mul_overflow(*power, base, power)) ||
            (exponent > 1 && __builtin_mul_overflow(base, base, &base)))
            return true;
    return false;
}

static bool integers_overflow(Operator operation, int64_t a, int64_t b, int64_t *result)
{
    if (operation == OPERATOR_ADD)
        return __builtin_add_overflow(a, b, result);
    if (operation == OPERATOR_SUBTRACT)
        return __builtin_sub_overflow(a, b, result);
    if (operation == OPERATOR_MULTIPLY)
        return __builtin_mul_overflow(a, b, result);
    if (operation == OPERATOR_POWER)
        return power_overflows(a, b, result);
    if (a == INT64_MIN && b == -1)
        return true;
    bool rounded_up = a % b && (a < 0) != (b < 0);
    *result = operation == OPERATOR_MODULO ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
    return false;
}

static double compute_reals(Operator operation, double a, double b)
{
    if (operation == OPERATOR_ADD)
        return a + b;
    if (operation == OPERATOR_SUBTRACT)
        return a - b;
    if (operation == OPERATOR_MULTIPLY)
        return a * b;
    if (operation == OPERATOR_DIVIDE)
        return a / b;
    if (operation == OPERATOR_POWER)
        return pow(a, b);
    double remainder = fmod(a, b);
    if (remainder != 0 && (remainder < 0) != (b < 0))
        remainder += b;
    return operation == OPERATOR_MODULO ? copysign(remainder, b) : round((a - remainder) / b);
}

static Value compute(Render *render, Operator operation, Value left, Value right)
{
    if (left.type == VALUE_UNDEFINED || right.type == VALUE_UNDEFINED)
        value_refuse(render, left.type == VALUE_UNDEFINED ? left : right, "compute with");
    if (!value_is_number(left) || !value_is_number(right))
        render_fail(render, "Cannot combine %s with %s.", value_type_name(left), value_type_name(right));
    bool divides = operation == OPERATOR_DIVIDE || operation == OPERATOR_FLOOR_DIVIDE || operation == OPERATOR_MODULO;
    if (divides && !value_is_true(right))
        render_fail(render, "Division by zero.");
    if (!value_is_whole(left) || !value_is_whole(right) || operation == OPERATOR_DIVIDE ||
        (operation == OPERATOR_POWER && right.integer < 0))
        return value_real(compute_reals(operation, value_as_real(render, left), value_as_real(render, right)));
    int64_t result;
    if (integers_overflow(operation, left.integer, right.integer, &result))
        render_fail(render, "An integer needs more than 64 bits.");
    return value_integer(result);
}

static bool contains(Render *render, Value container, Value item)
{
    if (container.type == VALUE_DICT)
        return dict_find(render, container.dict, item) != NULL;
    if (container.type == VALUE_STRING) {
        render_spend_bytes(render, container.text.length);
        return text_find(container.text, value_as_text(render, item), 0) != TEXT_NOT_FOUND;
    }
    const List *items = value_items(render, container);
    render_spend(render, items->count);
    for (size_t i = 0; i < items->count; i++)
        if (value_equal(render, items->items[i], item))
            return true;
    return false;
}

Value operator_apply(Render *render, Operator operation, Value left, Value right)
{
    switch (operation) {
    case OPERATOR_ADD:
        if (left.type == VALUE_STRING && right.type == VALUE_STRING)
            return add_strings(render, left, right);
        if (left.type == VALUE_LIST && right.type == VALUE_LIST && left.flavor == right.flavor)
            return add_lists(render, left, right);
        break;
    case OPERATOR_MULTIPLY:
        if (is_sequence(left) && value_is_whole(right))
            return repeat(render, left, right.integer);
        if (value_is_whole(left) && is_sequence(right))
            return repeat(render, right, left.integer);
        break;
    case OPERATOR_MODULO:
        if (left.type == VALUE_STRING)
            return format_percent(render, left.text, right);
        break;
    case OPERATOR_JOIN:
        return value_string(concatenate(render, value_text(render, left), value_text(render, right)));
    case OPERATOR_EQUAL:
    case OPERATOR_NOT_EQUAL:
        return value_bool(value_equal(render, left, right) == (operation == OPERATOR_EQUAL));
    case OPERATOR_LESS:
    case OPERATOR_LESS_OR_EQUAL:
        return value_bool(value_less(render, left, right) ||
                          (operation == OPERATOR_LESS_OR_EQUAL && value_equal(render, left, right)));
    case OPERATOR_GREATER:
        return operator_apply(render, OPERATOR_LESS, right, left);
    case OPERATOR_GREATER_OR_EQUAL:
        return operator_apply(render, OPERATOR_LESS_OR_EQUAL, right, left);
    case OPERATOR_IN:
    case OPERATOR_NOT_IN:
        return value_bool(contains(render, right, left) == (operation == OPERATOR_IN));
    default:
        break;
    }
    return compute(render, operation, left, right);
}

Value operator_negate(Render *render, Value value)
{
    return compute(render, OPERATOR_MULTIPLY, value_integer(-1), value);
}
