/* Running a template's tree. */
#pragma once

#include "tokenizer_proc/template/jinja/builtins.h"
#include "tokenizer_proc/template/jinja/syntax.h"

/* A template, each turn of a loop, a macro and a block each have one. An `if` has none. */
typedef struct Scope Scope;
struct Scope {
    const Scope *outer;
    Dict variables;
};

struct Macro {
    const Node *node;
    const Scope *scope; /* where it was defined */
};

struct Loop {
    const Node *node;
    const Scope *scope; /* around the loop */
    const List *items;
    size_t index;
    int64_t depth;
    Value last_changed;
};

Scope *scope_create(Render *render, const Scope *outer);
void scope_set(Render *render, Scope *scope, Text name, Value value);

Value expression_evaluate(Render *render, const Scope *scope, const Node *node);

/* Writes what the chain of statements prints. */
void statements_run(Render *render, Scope *scope, const Node *first);

/* Each returns what it would print. */
Value macro_call(Render *render, const Macro *macro, const Arguments *arguments);
Value loop_recurse(Render *render, const Loop *outer, Value iterable);
