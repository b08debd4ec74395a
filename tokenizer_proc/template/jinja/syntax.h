/* The tree of a compiled template. Each kind's comment names the fields that it uses. */
#pragma once

#include "tokenizer_proc/template/jinja/operators.h"

typedef enum {
    /* Expressions */
    NODE_LITERAL,     /* value */
    NODE_NAME,        /* name; as a macro's parameter, its default is in right */
    NODE_LIST,        /* [items] */
    NODE_TUPLE,       /* (items) */
    NODE_DICT,        /* {items}, keys and values by turns */
    NODE_ATTRIBUTE,   /* left.name */
    NODE_ITEM,        /* left[right] */
    NODE_SLICE,       /* left[items], of which there are three */
    NODE_CALL,        /* left(items); under a call tag, body is the caller */
    NODE_KEYWORD,     /* name=right, among a call's items */
    NODE_SPREAD,      /* *right or **right, likewise */
    NODE_BUILTIN,     /* left | name(items), or left is name(items); builtin is NULL if there is no such name */
    NODE_NOT,         /* not left */
    NODE_NEGATE,      /* -left */
    NODE_BINARY,      /* left operation right */
    NODE_COMPARE,     /* left, then for each of items: operation right */
    NODE_AND,         /* left and right */
    NODE_OR,          /* left or right */
    NODE_CONDITIONAL, /* left if condition else right */
    NODE_CAPTURE,     /* what body prints, as a string */
    NODE_MACRO,       /* name(items) body */

    /* Statements */
    NODE_PRINT, /* right */
    NODE_SET,   /* left = right */
    NODE_IF,    /* condition, body, otherwise */
    NODE_FOR,   /* left in right if condition, body, otherwise, is_recursive */
    NODE_WITH,  /* the assignments in items, body */
    NODE_BREAK,
    NODE_CONTINUE,
} NodeKind;

typedef struct Builtin Builtin;
typedef struct Node Node;

struct Node {
    NodeKind kind;
    int line;
    Operator operation;
    bool is_recursive;
    Text name;
    Value value;
    const Builtin *builtin;
    Node *left;
    Node *right;
    Node *condition;
    Node *items; /* these three are chained by `next` */
    Node *body;
    Node *otherwise;
    Node *next;
};
