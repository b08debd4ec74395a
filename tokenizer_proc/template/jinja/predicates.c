/* Jinja's tests: what can follow `is`. */
#include "tokenizer_proc/template/jinja/builtins.h"
#include "tokenizer_proc/template/jinja/operators.h"
#include "tokenizer_proc/template/jinja/print.h"

#define TYPE(name) (1 << VALUE_##name)

enum {
    SEQUENCE_TYPES = TYPE(UNDEFINED) | TYPE(STRING) | TYPE(LIST) | TYPE(DICT),
};

/* The variant is a set of types. */
static Value has_type(Render *render, const Call *call)
{
    (void)render;
    return value_bool(call->variant & (1 << call->self.type));
}

static Value is_boolean(Render *render, const Call *call)
{
    (void)render;
    return value_bool(call->self.type == VALUE_BOOL && call->self.integer == call->variant);
}

static Value compare(Render *render, const Call *call)
{
    return operator_apply(render, call->variant, call->self, call->arguments[0]);
}

/* The variant is the remainder, and the divisor is 2 unless it is given. */
static Value leaves_remainder(Render *render, const Call *call)
{
    Value divisor = call->arguments[0].type == VALUE_ABSENT ? value_integer(2) : call->arguments[0];
    Value remainder = operator_apply(render, OPERATOR_MODULO, call->self, divisor);
    return value_bool(value_equal(render, remainder, value_integer(call->variant)));
}

static Value is_same(Render *render, const Call *call)
{
    Value a = call->self;
    Value b = call->arguments[0];
    if (a.type != b.type)
        return value_bool(false);
    if (a.type == VALUE_LIST || a.type == VALUE_DICT)
        return value_bool(a.type == VALUE_LIST ? a.list == b.list : a.dict == b.dict);
    return value_bool(value_equal(render, a, b));
}

static Value has_case(Render *render, const Call *call)
{
    const Builtin *method = builtin_find_method(VALUE_STRING, call->variant ? TEXT("isupper") : TEXT("islower"));
    return builtin_call(render, method, value_string(value_text(render, call->self)), call->all);
}

static Value names_builtin(Render *render, const Call *call)
{
    Text name = value_text(render, call->self);
    return value_bool(call->variant ? builtin_find_test(name) : builtin_find_filter(name));
}

const Builtin jinja_tests[] = {
    {"defined", has_type, ~TYPE(UNDEFINED), {0}, 0},
    {"undefined", has_type, TYPE(UNDEFINED), {0}, 0},
    {"none", has_type, TYPE(NONE), {0}, 0},
    {"boolean", has_type, TYPE(BOOL), {0}, 0},
    {"integer", has_type, TYPE(INTEGER), {0}, 0},
    {"float", has_type, TYPE(REAL), {0}, 0},
    {"number", has_type, TYPE(BOOL) | TYPE(INTEGER) | TYPE(REAL), {0}, 0},
    {"string", has_type, TYPE(STRING), {0}, 0},
    {"mapping", has_type, TYPE(DICT), {0}, 0},
    {"sequence", has_type, SEQUENCE_TYPES, {0}, 0},
    {"iterable", has_type, SEQUENCE_TYPES | TYPE(LOOP), {0}, 0},
    {"callable", has_type, TYPE(UNDEFINED) | TYPE(LOOP) | TYPE(MACRO) | TYPE(FUNCTION), {0}, 0},
    {"true", is_boolean, true, {0}, 0},
    {"false", is_boolean, false, {0}, 0},
    {"==", compare, OPERATOR_EQUAL, {"other"}, 1},
    {"eq", compare, OPERATOR_EQUAL, {"other"}, 1},
    {"equalto", compare, OPERATOR_EQUAL, {"other"}, 1},
    {"!=", compare, OPERATOR_NOT_EQUAL, {"other"}, 1},
    {"ne", compare, OPERATOR_NOT_EQUAL, {"other"}, 1},
    {"<", compare, OPERATOR_LESS, {"other"}, 1},
    {"lt", compare, OPERATOR_LESS, {"other"}, 1},
    {"lessthan", compare, OPERATOR_LESS, {"other"}, 1},
    {"<=", compare, OPERATOR_LESS_OR_EQUAL, {"other"}, 1},
    {"le", compare, OPERATOR_LESS_OR_EQUAL, {"other"}, 1},
    {">", compare, OPERATOR_GREATER, {"other"}, 1},
    {"gt", compare, OPERATOR_GREATER, {"other"}, 1},
    {"greaterthan", compare, OPERATOR_GREATER, {"other"}, 1},
    {">=", compare, OPERATOR_GREATER_OR_EQUAL, {"other"}, 1},
    {"ge", compare, OPERATOR_GREATER_OR_EQUAL, {"other"}, 1},
    {"in", compare, OPERATOR_IN, {"seq"}, 1},
    {"sameas", is_same, 0, {"other"}, 1},
    {"even", leaves_remainder, 0, {0}, 0},
    {"odd", leaves_remainder, 1, {0}, 0},
    {"divisibleby", leaves_remainder, 0, {"num"}, 1},
    {"lower", has_case, false, {0}, 0},
    {"upper", has_case, true, {0}, 0},
    {"filter", names_builtin, false, {0}, 0},
    {"test", names_builtin, true, {0}, 0},
    {0},
};
