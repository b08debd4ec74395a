/* The recursive-descent parser, shared by its two halves. Nodes live in an arena, so a syntax error simply jumps back
 * to parse_template. */
#pragma once

#include "tokenizer_proc/template/jinja/lexer.h"
#include "tokenizer_proc/template/jinja/syntax.h"

/* The statements of a template. */
bool parse_template(const Lexeme *lexemes, Arena *arena, Node **statements, Error *error);

typedef struct {
    const Lexeme *next;
    int depth;
    bool in_loop;
    Arena *arena;
    Error *error;
    jmp_buf failure;
} Parser;

/* Reports that the next lexeme is not the `expected` one. */
__attribute__((noreturn)) void parser_fail(Parser *parser, const char *expected);
/* Bounds the parser's own recursion. Undo it with `parser->depth--`. */
void parser_descend(Parser *parser);
Node *parser_node(Parser *parser, NodeKind kind) __attribute__((returns_nonnull));

/* `word` is a name or a symbol. */
bool lexeme_is(const Lexeme *lexeme, const char *word);
bool parser_skip(Parser *parser, const char *word);
void parser_expect(Parser *parser, const char *word);
Text parser_expect_kind(Parser *parser, LexemeKind kind, const char *expected);
/* For a loop over the items of a bracketed list: steps over the comma or, at the end, over `closer`. */
bool parser_has_item(Parser *parser, bool is_first, const char *closer);

/* Puts `node` at `*end`, the end of a chain, and returns the new end. */
__attribute__((nonnull)) static inline Node **node_append(Node **end, Node *node)
{
    *end = node;
    return &node->next;
}

typedef Node *ParseFunction(Parser *parser);

Node *parse_expression(Parser *parser);
/* An expression with no `if` at its top. */
Node *parse_unconditional(Parser *parser);
/* One item, or a tuple of several with commas between them. */
Node *parse_tuple(Parser *parser, ParseFunction *parse_item);
/* What follows a `|`. */
Node *parse_filter(Parser *parser, Node *input);
