/* Expressions. */
#include "tokenizer_proc/template/jinja/access.h"
#include "tokenizer_proc/template/jinja/interpreter.h"

enum {
    FEW_ARGUMENTS = 4,
};

static Value look_up(Render *render, const Scope *scope, Text name)
{
    for (; scope; scope = scope->outer) {
        const Value *found = dict_find(render, &scope->variables, value_string(name));
        if (found)
            return *found;
    }
    const Builtin *global = builtin_find_global(name);
    return global ? value_function(render, global, value_none()) : value_undefined(name);
}

static Value evaluate_list(Render *render, const Scope *scope, const Node *node)
{
    Value list = value_list(render, node->kind == NODE_TUPLE ? FLAVOR_TUPLE : FLAVOR_PLAIN);
    for (const Node *item = node->items; item; item = item->next)
        list_push(render, list.list, expression_evaluate(render, scope, item));
    return list;
}

static Value evaluate_dict(Render *render, const Scope *scope, const Node *node)
{
    Value dict = value_dict(render);
    for (const Node *item = node->items; item; item = item->next->next) {
        Value key = expression_evaluate(render, scope, item);
        dict_set(render, dict.dict, key, expression_evaluate(render, scope, item->next));
    }
    return dict;
}

static Value evaluate_slice(Render *render, const Scope *scope, const Node *node, Value subject)
{
    Value start = expression_evaluate(render, scope, node->items);
    Value stop = expression_evaluate(render, scope, node->items->next);
    Value step = expression_evaluate(render, scope, node->items->next->next);
    return value_slice(render, subject, start, stop, step);
}

static void spread(Render *render, Value value, bool by_name, Arguments *arguments)
{
    if (by_name && value.type != VALUE_DICT)
        value_refuse(render, value, "take named arguments from");
    const List *items = value_items(render, value);
    for (size_t i = 0; i < items->count; i++) {
        if (by_name)
            dict_set(render, &arguments->named, items->items[i], value.dict->entries[i].value);
        else
            list_push(render, &arguments->positional, items->items[i]);
    }
}

static Value call_value(Render *render, Value callee, const Arguments *arguments)
{
    if (callee.type == VALUE_FUNCTION)
        return builtin_call(render, callee.function->builtin, callee.function->self, arguments);
    if (callee.type == VALUE_MACRO)
        return macro_call(render, callee.macro, arguments);
    if (callee.type != VALUE_LOOP || !callee.loop->node->is_recursive || arguments->positional.count != 1)
        value_refuse(render, callee, "call");
    return loop_recurse(render, callee.loop, arguments->positional.items[0]);
}

/* `left` is what is called or, for a filter or a test, its input. */
static Value evaluate_call(Render *render, const Scope *scope, const Node *node, Value left)
{
    Value few[FEW_ARGUMENTS];
    Arguments arguments = {.positional = {.items = few, .capacity = FEW_ARGUMENTS}};
    for (const Node *item = node->items; item; item = item->next) {
        if (item->kind == NODE_KEYWORD)
            dict_set(render, &arguments.named, value_string(item->name),
                     expression_evaluate(render, scope, item->right));
        else if (item->kind == NODE_SPREAD)
            spread(render, expression_evaluate(render, scope, item->right), text_is(item->name, "**"), &arguments);
        else
            list_push(render, &arguments.positional, expression_evaluate(render, scope, item));
    }
    if (node->body)
        dict_set(render, &arguments.named, value_string(node->body->name),
                 expression_evaluate(render, scope, node->body));

    render->line = node->line;
    if (node->kind == NODE_CALL)
        return call_value(render, left, &arguments);
    if (!node->builtin)
        render_fail(render, "There is no filter or test named '%.*s'.", TEXT_ARGUMENTS(node->name));
    return builtin_call(render, node->builtin, left, &arguments);
}

static Value evaluate_comparison(Render *render, const Scope *scope, const Node *node, Value left)
{
    for (const Node *link = node->items; link; link = link->next) {
        Value right = expression_evaluate(render, scope, link->right);
        if (!value_is_true(operator_apply(render, link->operation, left, right)))
            return value_bool(false);
        left = right;
    }
    return value_bool(true);
}

static Value evaluate_capture(Render *render, const Scope *scope, const Node *node)
{
    size_t start = render->out->length;
    statements_run(render, scope_create(render, scope), node->body);
    return render_take(render, start);
}

static Value evaluate_macro(Render *render, const Scope *scope, const Node *node)
{
    Macro *macro = render_allocate(render, 1, sizeof *macro);
    *macro = (Macro){node, scope};
    return (Value){.type = VALUE_MACRO, .macro = macro};
}

/* The kinds that begin by evaluating their left side. */
static Value evaluate_on(Render *render, const Scope *scope, const Node *node, Value left)
{
    switch (node->kind) {
    case NODE_ATTRIBUTE:
        return value_attribute(render, left, node->name);
    case NODE_ITEM:
        return value_item(render, left, expression_evaluate(render, scope, node->right));
    case NODE_SLICE:
        return evaluate_slice(render, scope, node, left);
    case NODE_NOT:
        return value_bool(!value_is_true(left));
    case NODE_NEGATE:
        return operator_negate(render, left);
    case NODE_BINARY:
        return operator_apply(render, node->operation, left, expression_evaluate(render, scope, node->right));
    case NODE_COMPARE:
        return evaluate_comparison(render, scope, node, left);
    case NODE_AND:
    case NODE_OR:
        return value_is_true(left) == (node->kind == NODE_OR) ? left : expression_evaluate(render, scope, node->right);
    default:
        CHECK(node->kind == NODE_CALL || node->kind == NODE_BUILTIN);
        return evaluate_call(render, scope, node, left);
    }
}

static Value evaluate(Render *render, const Scope *scope, const Node *node)
{
    switch (node->kind) {
    case NODE_LITERAL:
        return node->value;
    case NODE_NAME:
        return look_up(render, scope, node->name);
    case NODE_LIST:
    case NODE_TUPLE:
        return evaluate_list(render, scope, node);
    case NODE_DICT:
        return evaluate_dict(render, scope, node);
    case NODE_CONDITIONAL:
        return expression_evaluate(render, scope,
                                   value_is_true(expression_evaluate(render, scope, node->condition)) ? node->left
                                                                                                      : node->right);
    case NODE_CAPTURE:
        return evaluate_capture(render, scope, node);
    case NODE_MACRO:
        return evaluate_macro(render, scope, node);
    default:
        return evaluate_on(render, scope, node, expression_evaluate(render, scope, node->left));
    }
}

Value expression_evaluate(Render *render, const Scope *scope, const Node *node)
{
    render->line = node->line;
    render_descend(render);
    Value value = evaluate(render, scope, node);
    render_ascend(render);
    return value;
}
