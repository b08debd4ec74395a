/* Filters, tests, methods and global functions. All are called alike, and each file of them ends with its table. */
#pragma once

#include "tokenizer_proc/template/jinja/value.h"

enum {
    PARAMETERS_MAX = 4,
};

typedef struct {
    List positional;
    Dict named;
} Arguments;

/* What was passed for the parameter at `index`, by position or by `name`; or NULL. */
const Value *arguments_find(Render *render, const Arguments *arguments, size_t index, Text name);

typedef struct {
    Value self;                      /* a filter's or a test's input, or a method's object */
    Value arguments[PARAMETERS_MAX]; /* one for each parameter, absent if it was not passed */
    const Arguments *all;
    int variant;
} Call;

typedef struct Builtin Builtin;
struct Builtin {
    const char *name;
    Value (*run)(Render *render, const Call *call);
    int variant; /* tells apart the builtins that share `run` */
    /* Their names. A lone "*" takes any arguments, which are then only in Call's `all`. */
    const char *parameters[PARAMETERS_MAX];
    size_t required_count;
};

struct Function {
    const Builtin *builtin;
    Value self;
};

/* Each is NULL if there is none of that name. */
const Builtin *builtin_find_filter(Text name);
const Builtin *builtin_find_test(Text name);
const Builtin *builtin_find_global(Text name);
const Builtin *builtin_find_method(ValueType type, Text name);

Value builtin_call(Render *render, const Builtin *builtin, Value self, const Arguments *arguments);
Value value_function(Render *render, const Builtin *builtin, Value self);

/* Each ends with a zeroed entry. */
extern const Builtin jinja_scalar_filters[];
extern const Builtin jinja_string_filters[];
extern const Builtin jinja_sequence_filters[];
extern const Builtin jinja_tests[];
extern const Builtin jinja_globals[];
extern const Builtin jinja_string_methods[];
extern const Builtin jinja_list_methods[];
extern const Builtin jinja_dict_methods[];
extern const Builtin jinja_loop_methods[];

/* Builtins that others are made of. */
Value builtin_lower(Render *render, Value string);
Value builtin_join(Render *render, Text separator, const List *items, Value path);
Value builtin_pairs(Render *render, const Dict *dict, Flavor flavor);
