/* Statements. */
#include "tokenizer_proc/template/jinja/access.h"
#include "tokenizer_proc/template/jinja/interpreter.h"
#include "tokenizer_proc/template/jinja/print.h"

typedef enum {
    FLOW_ONWARD,
    FLOW_BREAK,
    FLOW_CONTINUE,
} Flow;

static Flow run_chain(Render *render, Scope *scope, const Node *first);

Scope *scope_create(Render *render, const Scope *outer)
{
    Scope *scope = render_allocate(render, 1, sizeof *scope);
    scope->outer = outer;
    return scope;
}

void scope_set(Render *render, Scope *scope, Text name, Value value)
{
    dict_set(render, &scope->variables, value_string(name), value);
}

static void assign(Render *render, Scope *scope, const Node *target, Value value)
{
    if (target->kind == NODE_NAME) {
        scope_set(render, scope, target->name, value);
    } else if (target->kind == NODE_ATTRIBUTE) {
        Value owner = expression_evaluate(render, scope, target->left);
        if (owner.type != VALUE_NAMESPACE)
            value_refuse(render, owner, "set an attribute of");
        dict_set(render, owner.dict, value_string(target->name), value);
    } else {
        const List *items = value_items(render, value);
        const Node *part = target->items;
        size_t index = 0;
        for (; part && index < items->count; part = part->next)
            assign(render, scope, part, items->items[index++]);
        if (part || index < items->count)
            render_fail(render, "Cannot unpack %zu values into %s names.", items->count, part ? "more" : "fewer");
    }
}

static const List *select_items(Render *render, Scope *scope, const Node *node, const List *items)
{
    List *selected = value_list(render, FLAVOR_PLAIN).list;
    for (size_t i = 0; i < items->count; i++) {
        assign(render, scope, node->left, items->items[i]);
        if (value_is_true(expression_evaluate(render, scope, node->condition)))
            list_push(render, selected, items->items[i]);
    }
    return selected;
}

static Flow run_loop(Render *render, const Scope *outer, const Node *node, Value iterable, int64_t depth)
{
    Scope *scope = scope_create(render, outer);
    Loop *loop = render_allocate(render, 1, sizeof *loop);
    *loop = (Loop){.node = node, .scope = outer, .items = value_items(render, iterable), .depth = depth};
    if (node->condition)
        loop->items = select_items(render, scope, node, loop->items);

    /* Jinja runs the else part unless some turn reaches the end of the body. */
    bool completed_a_turn = false;
    Flow flow = FLOW_ONWARD;
    for (size_t i = 0; i < loop->items->count && flow != FLOW_BREAK; i++) {
        loop->index = i;
        scope->variables.count = 0;
        assign(render, scope, node->left, loop->items->items[i]);
        scope_set(render, scope, TEXT("loop"), (Value){.type = VALUE_LOOP, .loop = loop});
        flow = run_chain(render, scope, node->body);
        completed_a_turn |= flow == FLOW_ONWARD;
    }
    scope->variables.count = 0;
    return completed_a_turn ? FLOW_ONWARD : run_chain(render, scope, node->otherwise);
}

Value loop_recurse(Render *render, const Loop *outer, Value iterable)
{
    size_t start = render->out->length;
    run_loop(render, outer->scope, outer->node, iterable, outer->depth + 1);
    return render_take(render, start);
}

static Flow run_with(Render *render, const Scope *outer, const Node *node)
{
    Scope *scope = scope_create(render, outer);
    for (const Node *assignment = node->items; assignment; assignment = assignment->next)
        assign(render, scope, assignment->left, expression_evaluate(render, outer, assignment->right));
    return run_chain(render, scope, node->body);
}

static Flow run_statement(Render *render, Scope *scope, const Node *node)
{
    switch (node->kind) {
    case NODE_PRINT:
        value_print(render, expression_evaluate(render, scope, node->right));
        return FLOW_ONWARD;
    case NODE_SET:
        assign(render, scope, node->left, expression_evaluate(render, scope, node->right));
        return FLOW_ONWARD;
    case NODE_IF:
        return run_chain(render, scope,
                         value_is_true(expression_evaluate(render, scope, node->condition)) ? node->body
                                                                                            : node->otherwise);
    case NODE_FOR:
        return run_loop(render, scope, node, expression_evaluate(render, scope, node->right), 0);
    case NODE_WITH:
        return run_with(render, scope, node);
    case NODE_BREAK:
        return FLOW_BREAK;
    default:
        CHECK(node->kind == NODE_CONTINUE);
        return FLOW_CONTINUE;
    }
}

static Flow run_chain(Render *render, Scope *scope, const Node *first)
{
    Flow flow = FLOW_ONWARD;
    render_descend(render);
    for (const Node *node = first; node && flow == FLOW_ONWARD; node = node->next)
        flow = run_statement(render, scope, node);
    render_ascend(render);
    return flow;
}

void statements_run(Render *render, Scope *scope, const Node *first)
{
    run_chain(render, scope, first);
}

/* What no parameter takes goes to `varargs` and `kwargs`. */
static void bind_extras(Render *render, Scope *scope, const Arguments *arguments, size_t parameter_count)
{
    Value varargs = value_list(render, FLAVOR_TUPLE);
    for (size_t i = parameter_count; i < arguments->positional.count; i++)
        list_push(render, varargs.list, arguments->positional.items[i]);
    Value kwargs = value_dict(render);
    for (size_t i = 0; i < arguments->named.count; i++) {
        Entry named = arguments->named.entries[i];
        if (value_equal(render, named.key, value_string(TEXT("caller"))))
            dict_set(render, &scope->variables, named.key, named.value);
        else if (!dict_find(render, &scope->variables, named.key))
            dict_set(render, kwargs.dict, named.key, named.value);
    }
    scope_set(render, scope, TEXT("varargs"), varargs);
    if (!dict_find(render, &scope->variables, value_string(TEXT("kwargs"))))
        scope_set(render, scope, TEXT("kwargs"), kwargs);
}

Value macro_call(Render *render, const Macro *macro, const Arguments *arguments)
{
    Scope *scope = scope_create(render, macro->scope);
    size_t index = 0;
    for (const Node *parameter = macro->node->items; parameter; parameter = parameter->next, index++) {
        const Value *given = arguments_find(render, arguments, index, parameter->name);
        Value value = given ? *given : value_undefined(parameter->name);
        if (!given && parameter->right)
            value = expression_evaluate(render, scope, parameter->right);
        scope_set(render, scope, parameter->name, value);
    }
    bind_extras(render, scope, arguments, index);

    size_t start = render->out->length;
    run_chain(render, scope, macro->node->body);
    return render_take(render, start);
}
