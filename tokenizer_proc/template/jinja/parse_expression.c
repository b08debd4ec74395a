/* Expressions, from the tightest binding to the loosest. */
#include <errno.h>

#include "tokenizer_proc/template/jinja/builtins.h"
#include "tokenizer_proc/template/jinja/parser.h"

typedef enum {
    LEVEL_COMPARISON,
    LEVEL_SUM,
    LEVEL_JOIN,
    LEVEL_PRODUCT,
    LEVEL_POWER,
} Level;

static Node *literal(Parser *parser, Value value)
{
    Node *node = parser_node(parser, NODE_LITERAL);
    node->value = value;
    return node;
}

static Node *wrap(Parser *parser, NodeKind kind, Node *left)
{
    Node *node = parser_node(parser, kind);
    node->left = left;
    return node;
}

static Node *parse_number(Parser *parser)
{
    Text text = parser->next->text;
    char *digits = ARENA_ARRAY(parser->arena, char, text.length + 2);
    for (size_t i = 0, length = 0; i < text.length; i++)
        if (text.bytes[i] != '_')
            digits[length++] = text.bytes[i];
    char prefix = (char)(digits[1] | 0x20);
    int base = prefix == 'x' ? 16 : prefix == 'o' ? 8 : prefix == 'b' ? 2 : 10;

    char *end;
    errno = 0;
    Value value = parser->next->kind == LEXEME_REAL ? value_real(strtod(digits, &end))
                                                    : value_integer(strtoll(digits + (base == 10 ? 0 : 2), &end, base));
    if (*end || (errno && value.type == VALUE_INTEGER))
        parser_fail(parser, "a 64-bit number");
    parser->next++;
    return literal(parser, value);
}

static Node *parse_strings(Parser *parser)
{
    TextBuffer joined = {0};
    while (parser->next->kind == LEXEME_STRING)
        text_buffer_append(&joined, parser->next++->text);
    Text text = arena_text(parser->arena, text_buffer_view(&joined));
    text_buffer_release(&joined);
    return literal(parser, value_string(text));
}

static Node *parse_name(Parser *parser)
{
    if (parser_skip(parser, "true") || parser_skip(parser, "True"))
        return literal(parser, value_bool(true));
    if (parser_skip(parser, "false") || parser_skip(parser, "False"))
        return literal(parser, value_bool(false));
    if (parser_skip(parser, "none") || parser_skip(parser, "None"))
        return literal(parser, value_none());
    Node *node = parser_node(parser, NODE_NAME);
    node->name = parser_expect_kind(parser, LEXEME_NAME, "an expression");
    return node;
}

static Node *parse_collection(Parser *parser, NodeKind kind, const char *closer)
{
    Node *node = parser_node(parser, kind);
    for (Node **end = &node->items; parser_has_item(parser, !node->items, closer);) {
        end = node_append(end, parse_expression(parser));
        if (kind == NODE_DICT) {
            parser_expect(parser, ":");
            end = node_append(end, parse_expression(parser));
        }
    }
    return node;
}

static Node *parse_primary(Parser *parser)
{
    LexemeKind kind = parser->next->kind;
    if (kind == LEXEME_STRING)
        return parse_strings(parser);
    if (kind == LEXEME_INTEGER || kind == LEXEME_REAL)
        return parse_number(parser);
    if (parser_skip(parser, "["))
        return parse_collection(parser, NODE_LIST, "]");
    if (parser_skip(parser, "{"))
        return parse_collection(parser, NODE_DICT, "}");
    if (!parser_skip(parser, "("))
        return parse_name(parser);
    Node *inner =
        lexeme_is(parser->next, ")") ? parser_node(parser, NODE_TUPLE) : parse_tuple(parser, parse_expression);
    parser_expect(parser, ")");
    return inner;
}

static Node *parse_argument(Parser *parser)
{
    Node *node;
    if (parser_skip(parser, "*") || parser_skip(parser, "**")) {
        node = parser_node(parser, NODE_SPREAD);
        node->name = parser->next[-1].text;
    } else if (parser->next->kind == LEXEME_NAME && lexeme_is(parser->next + 1, "=")) {
        node = parser_node(parser, NODE_KEYWORD);
        node->name = parser->next->text;
        parser->next += 2;
    } else {
        return parse_expression(parser);
    }
    node->right = parse_expression(parser);
    return node;
}

static Node *parse_arguments(Parser *parser, Node *call)
{
    for (Node **end = &call->items; parser_has_item(parser, !call->items, ")");)
        end = node_append(end, parse_argument(parser));
    return call;
}

static Node *parse_slice_bound(Parser *parser)
{
    bool omitted = lexeme_is(parser->next, ":") || lexeme_is(parser->next, "]");
    return omitted ? literal(parser, value_none()) : parse_expression(parser);
}

static Node *parse_subscript(Parser *parser, Node *subject)
{
    Node *node = wrap(parser, NODE_ITEM, subject);
    Node *first = lexeme_is(parser->next, ":") ? literal(parser, value_none()) : parse_expression(parser);
    if (parser_skip(parser, ":")) {
        node->kind = NODE_SLICE;
        node->items = first;
        first->next = parse_slice_bound(parser);
        first->next->next = parser_skip(parser, ":") ? parse_slice_bound(parser) : literal(parser, value_none());
    } else {
        node->right = first;
    }
    parser_expect(parser, "]");
    return node;
}

static Node *parse_dotted(Parser *parser, Node *subject)
{
    Node *node = wrap(parser, parser->next->kind == LEXEME_INTEGER ? NODE_ITEM : NODE_ATTRIBUTE, subject);
    if (node->kind == NODE_ITEM)
        node->right = parse_number(parser);
    else
        node->name = parser_expect_kind(parser, LEXEME_NAME, "an attribute's name");
    return node;
}

static Node *parse_postfix(Parser *parser, Node *node)
{
    for (;;) {
        if (parser_skip(parser, "."))
            node = parse_dotted(parser, node);
        else if (parser_skip(parser, "["))
            node = parse_subscript(parser, node);
        else if (parser_skip(parser, "("))
            node = parse_arguments(parser, wrap(parser, NODE_CALL, node));
        else
            return node;
    }
}

Node *parse_filter(Parser *parser, Node *input)
{
    Node *node = wrap(parser, NODE_BUILTIN, input);
    node->name = parser_expect_kind(parser, LEXEME_NAME, "a filter's name");
    node->builtin = builtin_find_filter(node->name);
    return parser_skip(parser, "(") ? parse_arguments(parser, node) : node;
}

static bool begins_test_argument(const Lexeme *lexeme)
{
    if (lexeme->kind == LEXEME_NAME)
        return !lexeme_is(lexeme, "else") && !lexeme_is(lexeme, "or") && !lexeme_is(lexeme, "and");
    return lexeme->kind == LEXEME_STRING || lexeme->kind == LEXEME_INTEGER || lexeme->kind == LEXEME_REAL ||
           lexeme_is(lexeme, "[") || lexeme_is(lexeme, "{");
}

static Node *parse_test(Parser *parser, Node *input)
{
    bool negated = parser_skip(parser, "not");
    Node *node = wrap(parser, NODE_BUILTIN, input);
    node->name = parser_expect_kind(parser, LEXEME_NAME, "a test's name");
    node->builtin = builtin_find_test(node->name);
    if (parser_skip(parser, "("))
        parse_arguments(parser, node);
    else if (begins_test_argument(parser->next))
        node->items = parse_postfix(parser, parse_primary(parser));
    return negated ? wrap(parser, NODE_NOT, node) : node;
}

static Node *parse_signed(Parser *parser)
{
    parser_descend(parser);
    Node *node;
    if (parser_skip(parser, "-"))
        node = wrap(parser, NODE_NEGATE, parse_signed(parser));
    else
        node = parser_skip(parser, "+") ? parse_signed(parser) : parse_primary(parser);
    node = parse_postfix(parser, node);
    parser->depth--;
    return node;
}

static Node *parse_filtered(Parser *parser)
{
    for (Node *node = parse_signed(parser);;) {
        if (parser_skip(parser, "|"))
            node = parse_filter(parser, node);
        else if (parser_skip(parser, "is"))
            node = parse_test(parser, node);
        else
            return node;
    }
}

static bool skip_operator(Parser *parser, Level level, Operator *operation)
{
    static const struct {
        const char *word;
        Level level;
        Operator operation;
    } operators[] = {
        {"==", LEVEL_COMPARISON, OPERATOR_EQUAL},
        {"!=", LEVEL_COMPARISON, OPERATOR_NOT_EQUAL},
        {"<", LEVEL_COMPARISON, OPERATOR_LESS},
        {"<=", LEVEL_COMPARISON, OPERATOR_LESS_OR_EQUAL},
        {">", LEVEL_COMPARISON, OPERATOR_GREATER},
        {">=", LEVEL_COMPARISON, OPERATOR_GREATER_OR_EQUAL},
        {"in", LEVEL_COMPARISON, OPERATOR_IN},
        {"not", LEVEL_COMPARISON, OPERATOR_NOT_IN},
        {"+", LEVEL_SUM, OPERATOR_ADD},
        {"-", LEVEL_SUM, OPERATOR_SUBTRACT},
        {"~", LEVEL_JOIN, OPERATOR_JOIN},
        {"*", LEVEL_PRODUCT, OPERATOR_MULTIPLY},
        {"/", LEVEL_PRODUCT, OPERATOR_DIVIDE},
        {"//", LEVEL_PRODUCT, OPERATOR_FLOOR_DIVIDE},
        {"%", LEVEL_PRODUCT, OPERATOR_MODULO},
        {"**", LEVEL_POWER, OPERATOR_POWER},
    };
    for (size_t i = 0; i < COUNT_OF(operators); i++) {
        if (operators[i].level != level || !parser_skip(parser, operators[i].word))
            continue;
        *operation = operators[i].operation;
        if (*operation == OPERATOR_NOT_IN)
            parser_expect(parser, "in");
        return true;
    }
    return false;
}

static Node *parse_arithmetic(Parser *parser, Level level)
{
    if (level > LEVEL_POWER)
        return parse_filtered(parser);
    Node *node = parse_arithmetic(parser, level + 1);
    for (Operator operation; skip_operator(parser, level, &operation);) {
        node = wrap(parser, NODE_BINARY, node);
        node->operation = operation;
        node->right = parse_arithmetic(parser, level + 1);
    }
    return node;
}

static Node *parse_comparison(Parser *parser)
{
    Node *first = parse_arithmetic(parser, LEVEL_SUM);
    Node *links = NULL;
    Node **end = &links;
    for (Operator operation; skip_operator(parser, LEVEL_COMPARISON, &operation);) {
        Node *link = parser_node(parser, NODE_BINARY);
        link->operation = operation;
        link->right = parse_arithmetic(parser, LEVEL_SUM);
        end = node_append(end, link);
    }
    if (!links)
        return first;
    Node *chain = wrap(parser, NODE_COMPARE, first);
    chain->items = links;
    return chain;
}

static Node *parse_not(Parser *parser)
{
    parser_descend(parser);
    Node *node = parser_skip(parser, "not") ? wrap(parser, NODE_NOT, parse_not(parser)) : parse_comparison(parser);
    parser->depth--;
    return node;
}

static Node *parse_logical(Parser *parser, const char *word, NodeKind kind, ParseFunction *parse_operand)
{
    Node *node = parse_operand(parser);
    while (parser_skip(parser, word)) {
        node = wrap(parser, kind, node);
        node->right = parse_operand(parser);
    }
    return node;
}

static Node *parse_and(Parser *parser)
{
    return parse_logical(parser, "and", NODE_AND, parse_not);
}

Node *parse_unconditional(Parser *parser)
{
    return parse_logical(parser, "or", NODE_OR, parse_and);
}

Node *parse_expression(Parser *parser)
{
    parser_descend(parser);
    Node *node = parse_unconditional(parser);
    while (parser_skip(parser, "if")) {
        node = wrap(parser, NODE_CONDITIONAL, node);
        node->condition = parse_unconditional(parser);
        node->right =
            parser_skip(parser, "else") ? parse_expression(parser) : literal(parser, value_undefined(TEXT("")));
    }
    parser->depth--;
    return node;
}

static bool ends_tuple(const Lexeme *lexeme)
{
    return lexeme->kind == LEXEME_TAG_CLOSE || lexeme->kind == LEXEME_PRINT_CLOSE || lexeme_is(lexeme, ")") ||
           lexeme_is(lexeme, "in");
}

Node *parse_tuple(Parser *parser, ParseFunction *parse_item)
{
    Node *first = parse_item(parser);
    if (!lexeme_is(parser->next, ","))
        return first;
    Node *tuple = parser_node(parser, NODE_TUPLE);
    for (Node **end = node_append(&tuple->items, first); parser_skip(parser, ",") && !ends_tuple(parser->next);)
        end = node_append(end, parse_item(parser));
    return tuple;
}
