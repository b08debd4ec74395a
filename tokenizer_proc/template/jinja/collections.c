/* The methods of lists, dictionaries and loops. Transformers' sandbox forbids those that change a list or a
 * dictionary, so they are not here. */
#include "tokenizer_proc/template/jinja/interpreter.h"

static Value copy(Render *render, const Call *call)
{
    (void)render;
    return call->self;
}

static Value count_item(Render *render, const Call *call)
{
    const List *list = call->self.list;
    render_spend(render, list->count);
    int64_t count = 0;
    for (size_t i = 0; i < list->count; i++)
        count += value_equal(render, list->items[i], call->arguments[0]);
    return value_integer(count);
}

static Value find_item(Render *render, const Call *call)
{
    const List *list = call->self.list;
    render_spend(render, list->count);
    for (size_t i = 0; i < list->count; i++)
        if (value_equal(render, list->items[i], call->arguments[0]))
            return value_integer((int64_t)i);
    render_fail(render, "The value is not in the list.");
}

static Value get(Render *render, const Call *call)
{
    const Value *found = dict_find(render, call->self.dict, call->arguments[0]);
    if (found)
        return *found;
    return call->arguments[1].type == VALUE_ABSENT ? value_none() : call->arguments[1];
}

Value builtin_pairs(Render *render, const Dict *dict, Flavor flavor)
{
    Value pairs = value_list(render, flavor);
    for (size_t i = 0; i < dict->count; i++)
        list_push(render, pairs.list, value_pair(render, dict->entries[i].key, dict->entries[i].value));
    return pairs;
}

static Value pairs(Render *render, const Call *call)
{
    return builtin_pairs(render, call->self.dict, FLAVOR_PLAIN);
}

/* The variant says whether it is the values and not the keys. */
static Value column(Render *render, const Call *call)
{
    const Dict *dict = call->self.dict;
    Value list = value_list(render, FLAVOR_PLAIN);
    for (size_t i = 0; i < dict->count; i++)
        list_push(render, list.list, call->variant ? dict->entries[i].value : dict->entries[i].key);
    return list;
}

static Value cycle(Render *render, const Call *call)
{
    (void)render;
    const List *choices = &call->all->positional;
    return choices->items[call->self.loop->index % choices->count];
}

static Value changed(Render *render, const Call *call)
{
    Value now = value_list(render, FLAVOR_TUPLE);
    for (size_t i = 0; i < call->all->positional.count; i++)
        list_push(render, now.list, call->all->positional.items[i]);
    bool differs = !value_equal(render, now, call->self.loop->last_changed);
    call->self.loop->last_changed = now;
    return value_bool(differs);
}

const Builtin jinja_list_methods[] = {
    {"copy", copy, 0, {0}, 0},
    {"count", count_item, 0, {"value"}, 1},
    {"index", find_item, 0, {"value"}, 1},
    {0},
};

const Builtin jinja_dict_methods[] = {
    {"copy", copy, 0, {0}, 0},       {"get", get, 0, {"key", "default"}, 1}, {"items", pairs, 0, {0}, 0},
    {"keys", column, false, {0}, 0}, {"values", column, true, {0}, 0},       {0},
};

const Builtin jinja_loop_methods[] = {
    {"changed", changed, 0, {"*"}, 0},
    {"cycle", cycle, 0, {"*"}, 1},
    {0},
};
