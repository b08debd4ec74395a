#include "tokenizer_proc/template/jinja/parser.h"

enum {
    NESTING_MAX = 400,
};

void parser_fail(Parser *parser, const char *expected)
{
    const Lexeme *found = parser->next;
    const char *quote = found->kind == LEXEME_END ? "" : "'";
    error_write(parser->error, ERROR_BAD_REQUEST, "Line %d: Expected %s, not %s%.*s%s.", found->line, expected, quote,
                TEXT_ARGUMENTS(found->text), quote);
    longjmp(parser->failure, 1);
}

void parser_descend(Parser *parser)
{
    if (++parser->depth > NESTING_MAX)
        parser_fail(parser, "less nesting");
}

Node *parser_node(Parser *parser, NodeKind kind)
{
    Node *node = ARENA_NEW(parser->arena, Node);
    node->kind = kind;
    node->line = parser->next->line;
    return node;
}

bool lexeme_is(const Lexeme *lexeme, const char *word)
{
    return (lexeme->kind == LEXEME_NAME || lexeme->kind == LEXEME_SYMBOL) && text_is(lexeme->text, word);
}

bool parser_skip(Parser *parser, const char *word)
{
    bool present = lexeme_is(parser->next, word);
    parser->next += present;
    return present;
}

void parser_expect(Parser *parser, const char *word)
{
    if (!parser_skip(parser, word))
        parser_fail(parser, arena_format(parser->arena, "'%s'", word));
}

Text parser_expect_kind(Parser *parser, LexemeKind kind, const char *expected)
{
    if (parser->next->kind != kind)
        parser_fail(parser, expected);
    return parser->next++->text;
}

bool parser_has_item(Parser *parser, bool is_first, const char *closer)
{
    if (is_first || parser_skip(parser, ","))
        return !parser_skip(parser, closer);
    parser_expect(parser, closer);
    return false;
}
