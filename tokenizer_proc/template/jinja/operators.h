/* Python's binary operators. */
#pragma once

#include "tokenizer_proc/template/jinja/value.h"

typedef enum {
    OPERATOR_ADD,
    OPERATOR_SUBTRACT,
    OPERATOR_MULTIPLY,
    OPERATOR_DIVIDE,
    OPERATOR_FLOOR_DIVIDE,
    OPERATOR_MODULO,
    OPERATOR_POWER,
    OPERATOR_JOIN, /* Jinja's ~ */
    OPERATOR_EQUAL,
    OPERATOR_NOT_EQUAL,
    OPERATOR_LESS,
    OPERATOR_LESS_OR_EQUAL,
    OPERATOR_GREATER,
    OPERATOR_GREATER_OR_EQUAL,
    OPERATOR_IN,
    OPERATOR_NOT_IN,
} Operator;

Value operator_apply(Render *render, Operator operation, Value left, Value right);
Value operator_negate(Render *render, Value value);
