/* The values of a template, with Python's meaning, and the render that owns them.
 *
 * Every value lives in the render's arena and nothing else is allocated, so a failure simply jumps back to
 * jinja_render. Any function that takes a Render may do that. */
#pragma once

#include <setjmp.h>
#include <stdint.h>

#include "common/arena.h"
#include "common/error.h"
#include "common/json.h"

typedef enum {
    VALUE_ABSENT, /* an argument that was not passed; templates never see it */
    VALUE_UNDEFINED,
    VALUE_NONE,
    VALUE_BOOL,
    VALUE_INTEGER,
    VALUE_REAL,
    VALUE_STRING,
    VALUE_LIST,
    VALUE_DICT,
    VALUE_NAMESPACE,
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_FUNCTION,
} ValueType;

/* Python types that differ only slightly from a string or a list. */
typedef enum {
    FLAVOR_PLAIN,
    FLAVOR_MARKUP, /* a string that escapes what is added to it */
    FLAVOR_TUPLE,
    FLAVOR_GENERATOR, /* true even when empty */
} Flavor;

typedef struct List List;
typedef struct Dict Dict;
typedef struct Loop Loop;
typedef struct Macro Macro;
typedef struct Function Function;

typedef struct {
    ValueType type;
    Flavor flavor;
    union {
        int64_t integer; /* a boolean too */
        double real;
        Text text; /* valid UTF-8; for an undefined value, the name that was looked up */
        List *list;
        Dict *dict; /* a namespace too */
        Loop *loop;
        const Macro *macro;
        const Function *function;
    };
} Value;

struct List {
    Value *items;
    size_t count;
    size_t capacity;
};

typedef struct {
    Value key;
    Value value;
} Entry;

struct Dict {
    Entry *entries; /* in order of insertion */
    size_t count;
    size_t capacity;
};

typedef struct {
    Arena arena;
    /* The output. Strings are built at its end and then taken off it. */
    TextBuffer *out;
    /* Room after the latest long concatenation, so that growing a prompt piece by piece takes linear memory. */
    char *spare;
    size_t spare_bytes;
    size_t steps;
    int depth;
    int line;
    Error *error;
    jmp_buf failure;
} Render;

__attribute__((noreturn)) void render_fail(Render *render, const char *format, ...) PRINTF_LIKE(2);

/* Each of these fails when it passes its bound. */
void render_spend(Render *render, size_t steps);
void render_spend_bytes(Render *render, size_t bytes);
void render_descend(Render *render);
void render_ascend(Render *render);
void *render_allocate(Render *render, size_t count, size_t size) __attribute__((returns_nonnull));
void render_write(Render *render, Text text);
void render_write_repeated(Render *render, Text text, int64_t count);

/* Takes what was written since the output had `start` bytes. */
Value render_take(Render *render, size_t start);

static inline Value value_undefined(Text name)
{
    return (Value){.type = VALUE_UNDEFINED, .text = name};
}

static inline Value value_none(void)
{
    return (Value){.type = VALUE_NONE};
}

static inline Value value_bool(bool truth)
{
    return (Value){.type = VALUE_BOOL, .integer = truth};
}

static inline Value value_integer(int64_t integer)
{
    return (Value){.type = VALUE_INTEGER, .integer = integer};
}

static inline Value value_real(double real)
{
    return (Value){.type = VALUE_REAL, .real = real};
}

static inline Value value_string(Text text)
{
    return (Value){.type = VALUE_STRING, .text = text};
}

static inline bool value_is_whole(Value value)
{
    return value.type == VALUE_INTEGER || value.type == VALUE_BOOL;
}

static inline bool value_is_number(Value value)
{
    return value_is_whole(value) || value.type == VALUE_REAL;
}

/* For an optional argument whose default is None. */
static inline bool value_is_given(Value value)
{
    return value.type != VALUE_ABSENT && value.type != VALUE_NONE;
}

Value value_list(Render *render, Flavor flavor);
Value value_pair(Render *render, Value first, Value second);
Value value_dict(Render *render);
/* Borrows the document's strings. */
Value value_from_json(Render *render, const Json *json);

void list_push(Render *render, List *list, Value item);
/* NULL if there is no such key. */
Value *dict_find(Render *render, const Dict *dict, Value key);
void dict_set(Render *render, Dict *dict, Value key, Value value);

const char *value_type_name(Value value);
/* "Cannot <action> <the value's type>", or that the value is undefined. */
__attribute__((noreturn)) void value_refuse(Render *render, Value value, const char *action);

/* These fail on a value of another type. */
int64_t value_as_integer(Render *render, Value value);
double value_as_real(Render *render, Value value);
Text value_as_text(Render *render, Value value);
/* The same, with the default of an optional argument. */
int64_t value_integer_or(Render *render, Value value, int64_t fallback);

bool value_is_true(Value value);
bool value_equal(Render *render, Value a, Value b);
/* Python's `<`. */
bool value_less(Render *render, Value a, Value b);
/* A stable sort of `entries` by key. */
void entries_sort(Render *render, Entry *entries, size_t count, bool reverse);
