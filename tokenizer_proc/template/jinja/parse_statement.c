/* Tags. Those that only rearrange text (macro, call, filter, a set with a body) become a set or a print. */
#include "tokenizer_proc/template/jinja/parser.h"

static Node *parse_statements(Parser *parser);

static void close_tag(Parser *parser)
{
    parser_expect_kind(parser, LEXEME_TAG_CLOSE, "'%}'");
}

/* Closes the open tag, and stops inside the next one that begins no statement. */
static Node *parse_body(Parser *parser, bool in_loop, const char *end_name)
{
    parser_skip(parser, ":");
    close_tag(parser);
    bool was_in_loop = parser->in_loop;
    parser->in_loop = in_loop;
    Node *body = parse_statements(parser);
    parser->in_loop = was_in_loop;
    parser_expect_kind(parser, LEXEME_TAG_OPEN, end_name);
    return body;
}

static Node *parse_whole_body(Parser *parser, bool in_loop, const char *end_name)
{
    Node *body = parse_body(parser, in_loop, end_name);
    parser_expect(parser, end_name);
    return body;
}

static Node *parse_variable(Parser *parser)
{
    Node *node = parser_node(parser, NODE_NAME);
    node->name = parser_expect_kind(parser, LEXEME_NAME, "a name");
    return node;
}

static Node *parse_target(Parser *parser)
{
    if (parser_skip(parser, "(")) {
        parser_descend(parser);
        Node *inner = parse_tuple(parser, parse_target);
        parser->depth--;
        parser_expect(parser, ")");
        return inner;
    }
    Node *variable = parse_variable(parser);
    if (!parser_skip(parser, "."))
        return variable;
    Node *attribute = parse_variable(parser);
    attribute->kind = NODE_ATTRIBUTE;
    attribute->left = variable;
    return attribute;
}

static Node *parse_print(Parser *parser)
{
    Node *node = parser_node(parser, NODE_PRINT);
    node->right = parse_tuple(parser, parse_expression);
    return node;
}

static Node *parse_if(Parser *parser)
{
    Node *first = NULL;
    Node **branch = &first;
    do {
        Node *node = *branch = parser_node(parser, NODE_IF);
        node->condition = parse_tuple(parser, parse_unconditional);
        node->body = parse_body(parser, parser->in_loop, "endif");
        branch = &node->otherwise;
    } while (parser_skip(parser, "elif"));
    if (parser_skip(parser, "else"))
        *branch = parse_body(parser, parser->in_loop, "endif");
    parser_expect(parser, "endif");
    return first;
}

static Node *parse_for(Parser *parser)
{
    Node *node = parser_node(parser, NODE_FOR);
    node->left = parse_tuple(parser, parse_target);
    parser_expect(parser, "in");
    node->right = parse_tuple(parser, parse_unconditional);
    if (parser_skip(parser, "if"))
        node->condition = parse_expression(parser);
    node->is_recursive = parser_skip(parser, "recursive");
    node->body = parse_body(parser, true, "endfor");
    if (parser_skip(parser, "else"))
        node->otherwise = parse_body(parser, parser->in_loop, "endfor");
    parser_expect(parser, "endfor");
    return node;
}

/* The text of the body, through the filters that the tag names. */
static Node *parse_capture(Parser *parser, bool starts_with_filter, const char *end_name)
{
    Node *capture = parser_node(parser, NODE_CAPTURE);
    Node *filtered = starts_with_filter ? parse_filter(parser, capture) : capture;
    while (parser_skip(parser, "|"))
        filtered = parse_filter(parser, filtered);
    capture->body = parse_whole_body(parser, false, end_name);
    return filtered;
}

static Node *parse_set(Parser *parser)
{
    Node *node = parser_node(parser, NODE_SET);
    node->left = parse_tuple(parser, parse_target);
    node->right =
        parser_skip(parser, "=") ? parse_tuple(parser, parse_expression) : parse_capture(parser, false, "endset");
    return node;
}

static Node *parse_filter_block(Parser *parser)
{
    Node *node = parser_node(parser, NODE_PRINT);
    node->right = parse_capture(parser, true, "endfilter");
    return node;
}

static Node *parse_signature(Parser *parser, Text name)
{
    Node *macro = parser_node(parser, NODE_MACRO);
    macro->name = name;
    if (!parser_skip(parser, "("))
        return macro;
    for (Node **end = &macro->items; parser_has_item(parser, !macro->items, ")");) {
        Node *parameter = parse_variable(parser);
        if (parser_skip(parser, "="))
            parameter->right = parse_expression(parser);
        end = node_append(end, parameter);
    }
    return macro;
}

static Node *parse_macro(Parser *parser)
{
    Node *node = parser_node(parser, NODE_SET);
    node->left = parse_variable(parser);
    node->right = parse_signature(parser, node->left->name);
    node->right->body = parse_whole_body(parser, false, "endmacro");
    return node;
}

static Node *parse_call_block(Parser *parser)
{
    Node *node = parser_node(parser, NODE_PRINT);
    Node *caller = parse_signature(parser, TEXT("caller"));
    node->right = parse_expression(parser);
    if (node->right->kind != NODE_CALL)
        parser_fail(parser, "a call's arguments");
    node->right->body = caller;
    caller->body = parse_whole_body(parser, false, "endcall");
    return node;
}

static Node *parse_with(Parser *parser)
{
    Node *node = parser_node(parser, NODE_WITH);
    for (Node **end = &node->items; parser->next->kind != LEXEME_TAG_CLOSE;) {
        if (node->items)
            parser_expect(parser, ",");
        Node *assignment = parser_node(parser, NODE_SET);
        assignment->left = parse_target(parser);
        parser_expect(parser, "=");
        assignment->right = parse_expression(parser);
        end = node_append(end, assignment);
    }
    node->body = parse_whole_body(parser, parser->in_loop, "endwith");
    return node;
}

/* Transformers marks the assistant's text with this, for training. It renders as its body, in a scope of its own. */
static Node *parse_generation(Parser *parser)
{
    Node *node = parser_node(parser, NODE_WITH);
    node->body = parse_whole_body(parser, false, "endgeneration");
    return node;
}

static Node *parse_loop_control(Parser *parser)
{
    if (!parser->in_loop) {
        parser->next--;
        parser_fail(parser, "a tag that is valid outside a loop");
    }
    return parser_node(parser, lexeme_is(parser->next - 1, "break") ? NODE_BREAK : NODE_CONTINUE);
}

/* NULL, having read nothing, if the tag begins no statement. */
static Node *parse_tag(Parser *parser)
{
    static const struct {
        const char *name;
        ParseFunction *parse;
    } tags[] = {
        {"if", parse_if},
        {"for", parse_for},
        {"set", parse_set},
        {"macro", parse_macro},
        {"call", parse_call_block},
        {"filter", parse_filter_block},
        {"with", parse_with},
        {"generation", parse_generation},
        {"print", parse_print},
        {"break", parse_loop_control},
        {"continue", parse_loop_control},
    };
    for (size_t i = 0; i < COUNT_OF(tags); i++) {
        if (!lexeme_is(parser->next + 1, tags[i].name))
            continue;
        parser->next += 2;
        Node *node = tags[i].parse(parser);
        close_tag(parser);
        return node;
    }
    return NULL;
}

static Node *parse_statement(Parser *parser)
{
    if (parser->next->kind == LEXEME_TAG_OPEN)
        return parse_tag(parser);
    if (parser->next->kind == LEXEME_END)
        return NULL;
    if (parser->next->kind == LEXEME_TEXT) {
        Node *node = parser_node(parser, NODE_PRINT);
        node->right = parser_node(parser, NODE_LITERAL);
        node->right->value = value_string(parser->next++->text);
        return node;
    }
    parser_expect_kind(parser, LEXEME_PRINT_OPEN, "'{{'");
    Node *node = parse_print(parser);
    parser_expect_kind(parser, LEXEME_PRINT_CLOSE, "'}}'");
    return node;
}

static Node *parse_statements(Parser *parser)
{
    parser_descend(parser);
    Node *first = NULL;
    Node **end = &first;
    for (Node *statement; (statement = parse_statement(parser));)
        end = node_append(end, statement);
    parser->depth--;
    return first;
}

static bool parse_to_end(Parser *parser, Node **statements)
{
    if (setjmp(parser->failure))
        return false;
    *statements = parse_statements(parser);
    if (parser->next++->kind != LEXEME_END)
        parser_fail(parser, "a tag that Jinja allows here");
    return true;
}

bool parse_template(const Lexeme *lexemes, Arena *arena, Node **statements, Error *error)
{
    return parse_to_end(&(Parser){.next = lexemes, .arena = arena, .error = error}, statements);
}
