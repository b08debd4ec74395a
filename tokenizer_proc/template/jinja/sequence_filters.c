/* Filters that go through the items of their input. */
#include "tokenizer_proc/template/jinja/access.h"
#include "tokenizer_proc/template/jinja/builtins.h"
#include "tokenizer_proc/template/jinja/operators.h"
#include "tokenizer_proc/template/jinja/print.h"

enum {
    SELECT_REJECTS = 1,
    SELECT_BY_ATTRIBUTE = 2,
};

typedef enum {
    END_FIRST,
    END_LAST,
} End;

static Value length(Render *render, const Call *call)
{
    return value_integer((int64_t)value_length(render, call->self));
}

static Value end_item(Render *render, const Call *call)
{
    const List *items = value_items(render, call->self);
    if (!items->count)
        return value_undefined(TEXT(""));
    return items->items[call->variant == END_FIRST ? 0 : items->count - 1];
}

static Value to_list(Render *render, const Call *call)
{
    Value list = value_list(render, FLAVOR_PLAIN);
    *list.list = *value_items(render, call->self);
    return list;
}

static Value reverse(Render *render, const Call *call)
{
    bool is_string = call->self.type == VALUE_STRING;
    Value reversed = value_slice(render, is_string ? call->self : to_list(render, call), value_none(), value_none(),
                                 value_integer(-1));
    reversed.flavor = is_string ? FLAVOR_PLAIN : FLAVOR_GENERATOR;
    return reversed;
}

static Value join(Render *render, const Call *call)
{
    Text separator = call->arguments[0].type == VALUE_ABSENT ? TEXT("") : value_text(render, call->arguments[0]);
    return builtin_join(render, separator, value_items(render, call->self), call->arguments[1]);
}

static Value pairs(Render *render, const Call *call)
{
    if (call->self.type == VALUE_UNDEFINED)
        return value_list(render, FLAVOR_GENERATOR);
    if (call->self.type != VALUE_DICT)
        value_refuse(render, call->self, "take the items of");
    return builtin_pairs(render, call->self.dict, FLAVOR_GENERATOR);
}

/* map and select take any false input, none included, for an empty one. */
static const List *items_if_any(Render *render, Value input)
{
    return value_items(render, value_is_true(input) ? input : value_undefined(TEXT("")));
}

/* The positional argument `index` names a filter or a test, and those after it are passed on. */
static const Builtin *named_builtin(Render *render, const Call *call, size_t index, const Builtin *(*find)(Text name),
                                    Arguments *rest)
{
    const List *positional = &call->all->positional;
    Text name = value_as_text(render, positional->items[index]);
    const Builtin *builtin = find(name);
    if (!builtin)
        render_fail(render, "There is no filter or test named '%.*s'.", TEXT_ARGUMENTS(name));
    *rest = (Arguments){{positional->items + index + 1, positional->count - index - 1, 0}, call->all->named};
    return builtin;
}

static Value map_item(Render *render, const Call *call, Value item)
{
    if (call->all->positional.count) {
        Arguments rest;
        const Builtin *filter = named_builtin(render, call, 0, builtin_find_filter, &rest);
        return builtin_call(render, filter, item, &rest);
    }
    const Value *path = dict_find(render, &call->all->named, value_string(TEXT("attribute")));
    const Value *fallback = dict_find(render, &call->all->named, value_string(TEXT("default")));
    if (!path)
        render_fail(render, "map() needs a filter or an attribute.");
    Value found = value_at_path(render, item, *path);
    return found.type == VALUE_UNDEFINED && fallback && value_is_given(*fallback) ? *fallback : found;
}

static Value map(Render *render, const Call *call)
{
    const List *items = items_if_any(render, call->self);
    Value mapped = value_list(render, FLAVOR_GENERATOR);
    for (size_t i = 0; i < items->count; i++)
        list_push(render, mapped.list, map_item(render, call, items->items[i]));
    return mapped;
}

static bool passes(Render *render, const Call *call, Value item)
{
    size_t test_index = (call->variant & SELECT_BY_ATTRIBUTE) != 0;
    if (test_index)
        item = value_at_path(render, item, call->all->positional.items[0]);
    if (call->all->positional.count == test_index)
        return value_is_true(item);
    Arguments rest;
    const Builtin *test = named_builtin(render, call, test_index, builtin_find_test, &rest);
    return value_is_true(builtin_call(render, test, item, &rest));
}

static Value select_items(Render *render, const Call *call)
{
    const List *items = items_if_any(render, call->self);
    render_spend(render, items->count);
    Value selected = value_list(render, FLAVOR_GENERATOR);
    for (size_t i = 0; i < items->count; i++)
        if (passes(render, call, items->items[i]) != (call->variant & SELECT_REJECTS))
            list_push(render, selected.list, items->items[i]);
    return selected;
}

static Value sort_key(Render *render, Value item, Value case_sensitive, Value path)
{
    render_spend(render, 1);
    Value key = value_at_path(render, item, path);
    return key.type == VALUE_STRING && !value_is_true(case_sensitive) ? builtin_lower(render, key) : key;
}

static Value sorted(Render *render, const List *items, Value descending, Value case_sensitive, Value path)
{
    Entry *entries = render_allocate(render, items->count + 1, sizeof *entries);
    for (size_t i = 0; i < items->count; i++)
        entries[i] = (Entry){sort_key(render, items->items[i], case_sensitive, path), items->items[i]};
    entries_sort(render, entries, items->count, value_is_true(descending));
    Value list = value_list(render, FLAVOR_PLAIN);
    for (size_t i = 0; i < items->count; i++)
        list_push(render, list.list, entries[i].value);
    return list;
}

static Value sort(Render *render, const Call *call)
{
    return sorted(render, value_items(render, call->self), call->arguments[0], call->arguments[1], call->arguments[2]);
}

static Value sort_dict(Render *render, const Call *call)
{
    if (call->self.type != VALUE_DICT)
        value_refuse(render, call->self, "take the items of");
    bool by_value = value_equal(render, call->arguments[1], value_string(TEXT("value")));
    return sorted(render, builtin_pairs(render, call->self.dict, FLAVOR_PLAIN).list, call->arguments[2],
                  call->arguments[0], value_integer(by_value));
}

static Value extreme(Render *render, const Call *call)
{
    Value descending = value_bool(call->variant == END_LAST);
    Value list = sorted(render, value_items(render, call->self), descending, call->arguments[0], call->arguments[1]);
    return value_item(render, list, value_integer(0));
}

static Value unique(Render *render, const Call *call)
{
    const List *items = value_items(render, call->self);
    Value seen = value_dict(render);
    Value kept = value_list(render, FLAVOR_GENERATOR);
    for (size_t i = 0; i < items->count; i++) {
        dict_set(render, seen.dict, sort_key(render, items->items[i], call->arguments[0], call->arguments[1]),
                 value_none());
        if (seen.dict->count > kept.list->count)
            list_push(render, kept.list, items->items[i]);
    }
    return kept;
}

static Value sum(Render *render, const Call *call)
{
    const List *items = value_items(render, call->self);
    render_spend(render, items->count);
    Value total = value_is_given(call->arguments[1]) ? call->arguments[1] : value_integer(0);
    for (size_t i = 0; i < items->count; i++)
        total = operator_apply(render, OPERATOR_ADD, total, value_at_path(render, items->items[i], call->arguments[0]));
    return total;
}

static Value batch(Render *render, const Call *call)
{
    const List *items = value_items(render, call->self);
    size_t size = (size_t)value_as_integer(render, call->arguments[0]);
    Value rows = value_list(render, FLAVOR_GENERATOR);
    Value row = {0};
    for (size_t i = 0; i < items->count; i++) {
        if (i == 0 || row.list->count == size) {
            row = value_list(render, FLAVOR_PLAIN);
            list_push(render, rows.list, row);
        }
        list_push(render, row.list, items->items[i]);
    }
    while (row.list && row.list->count < size && value_is_given(call->arguments[1]))
        list_push(render, row.list, call->arguments[1]);
    return rows;
}

const Builtin jinja_sequence_filters[] = {
    {"batch", batch, 0, {"linecount", "fill_with"}, 1},
    {"count", length, 0, {0}, 0},
    {"dictsort", sort_dict, 0, {"case_sensitive", "by", "reverse"}, 0},
    {"first", end_item, END_FIRST, {0}, 0},
    {"items", pairs, 0, {0}, 0},
    {"join", join, 0, {"d", "attribute"}, 0},
    {"last", end_item, END_LAST, {0}, 0},
    {"length", length, 0, {0}, 0},
    {"list", to_list, 0, {0}, 0},
    {"map", map, 0, {"*"}, 0},
    {"max", extreme, END_LAST, {"case_sensitive", "attribute"}, 0},
    {"min", extreme, END_FIRST, {"case_sensitive", "attribute"}, 0},
    {"reject", select_items, SELECT_REJECTS, {"*"}, 0},
    {"rejectattr", select_items, SELECT_REJECTS | SELECT_BY_ATTRIBUTE, {"*"}, 1},
    {"reverse", reverse, 0, {0}, 0},
    {"select", select_items, 0, {"*"}, 0},
    {"selectattr", select_items, SELECT_BY_ATTRIBUTE, {"*"}, 1},
    {"sort", sort, 0, {"reverse", "case_sensitive", "attribute"}, 0},
    {"sum", sum, 0, {"attribute", "start"}, 0},
    {"unique", unique, 0, {"case_sensitive", "attribute"}, 0},
    {0},
};
