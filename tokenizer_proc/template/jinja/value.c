#include "tokenizer_proc/template/jinja/value.h"

Value value_list(Render *render, Flavor flavor)
{
    return (Value){.type = VALUE_LIST, .flavor = flavor, .list = render_allocate(render, 1, sizeof(List))};
}

Value value_pair(Render *render, Value first, Value second)
{
    Value pair = value_list(render, FLAVOR_TUPLE);
    list_push(render, pair.list, first);
    list_push(render, pair.list, second);
    return pair;
}

Value value_dict(Render *render)
{
    return (Value){.type = VALUE_DICT, .dict = render_allocate(render, 1, sizeof(Dict))};
}

static void *make_room(Render *render, void *items, size_t count, size_t *capacity, size_t size)
{
    render_spend(render, 1);
    if (count < *capacity)
        return items;
    *capacity = count ? 2 * count : 2;
    void *larger = render_allocate(render, *capacity, size);
    return count ? memcpy(larger, items, count * size) : larger;
}

void list_push(Render *render, List *list, Value item)
{
    list->items = make_room(render, list->items, list->count, &list->capacity, sizeof item);
    list->items[list->count++] = item;
}

static void dict_append(Render *render, Dict *dict, Value key, Value value)
{
    dict->entries = make_room(render, dict->entries, dict->count, &dict->capacity, sizeof(Entry));
    dict->entries[dict->count++] = (Entry){key, value};
}

Value *dict_find(Render *render, const Dict *dict, Value key)
{
    render_spend(render, dict->count / 8);
    for (size_t i = 0; i < dict->count; i++)
        if (value_equal(render, dict->entries[i].key, key))
            return &dict->entries[i].value;
    return NULL;
}

void dict_set(Render *render, Dict *dict, Value key, Value value)
{
    Value *present = dict_find(render, dict, key);
    if (present)
        *present = value;
    else
        dict_append(render, dict, key, value);
}

Value value_from_json(Render *render, const Json *json)
{
    Value value = value_none();
    switch (json_kind(json)) {
    case JSON_NULL:
        break;
    case JSON_BOOL:
        return value_bool(json_is_true(json));
    case JSON_INTEGER:
        return value_integer(json_integer(json));
    case JSON_REAL:
        return value_real(json_number(json));
    case JSON_STRING:
        return value_string(json_text(json));
    case JSON_ARRAY:
        value = value_list(render, FLAVOR_PLAIN);
        for (size_t i = 0; i < json_count(json); i++)
            list_push(render, value.list, value_from_json(render, json_at(json, i)));
        break;
    case JSON_OBJECT:
        value = value_dict(render);
        for (JsonMember member = {0}; json_next_member(json, &member);)
            dict_append(render, value.dict, value_string(text_of(member.key)), value_from_json(render, member.value));
        break;
    }
    return value;
}

const char *value_type_name(Value value)
{
    static const char *const names[] = {
        [VALUE_ABSENT] = "a missing argument",
        [VALUE_UNDEFINED] = "an undefined value",
        [VALUE_NONE] = "none",
        [VALUE_BOOL] = "a boolean",
        [VALUE_INTEGER] = "an integer",
        [VALUE_REAL] = "a float",
        [VALUE_STRING] = "a string",
        [VALUE_LIST] = "a list",
        [VALUE_DICT] = "a dictionary",
        [VALUE_NAMESPACE] = "a namespace",
        [VALUE_LOOP] = "a loop",
        [VALUE_MACRO] = "a macro",
        [VALUE_FUNCTION] = "a function",
    };
    return names[value.type];
}

void value_refuse(Render *render, Value value, const char *action)
{
    if (value.type == VALUE_UNDEFINED && value.text.length)
        render_fail(render, "'%.*s' is undefined.", TEXT_ARGUMENTS(value.text));
    render_fail(render, "Cannot %s %s.", action, value_type_name(value));
}

int64_t value_as_integer(Render *render, Value value)
{
    if (!value_is_whole(value))
        value_refuse(render, value, "take for an integer");
    return value.integer;
}

double value_as_real(Render *render, Value value)
{
    if (!value_is_number(value))
        value_refuse(render, value, "take for a number");
    return value.type == VALUE_REAL ? value.real : (double)value.integer;
}

Text value_as_text(Render *render, Value value)
{
    if (value.type != VALUE_STRING)
        value_refuse(render, value, "take for a string");
    return value.text;
}

int64_t value_integer_or(Render *render, Value value, int64_t fallback)
{
    return value_is_given(value) ? value_as_integer(render, value) : fallback;
}

bool value_is_true(Value value)
{
    switch (value.type) {
    case VALUE_ABSENT:
    case VALUE_UNDEFINED:
    case VALUE_NONE:
        return false;
    case VALUE_BOOL:
    case VALUE_INTEGER:
        return value.integer != 0;
    case VALUE_REAL:
        return value.real != 0;
    case VALUE_STRING:
        return value.text.length > 0;
    case VALUE_LIST:
        return value.list->count > 0 || value.flavor == FLAVOR_GENERATOR;
    case VALUE_DICT:
        return value.dict->count > 0;
    default:
        return true;
    }
}

static size_t common_prefix(Render *render, const List *a, const List *b)
{
    size_t count = 0;
    render_descend(render);
    while (count < a->count && count < b->count && value_equal(render, a->items[count], b->items[count])) {
        render_spend(render, 1);
        count++;
    }
    render_ascend(render);
    return count;
}

static bool dicts_equal(Render *render, const Dict *a, const Dict *b)
{
    bool equal = a->count == b->count;
    render_descend(render);
    for (size_t i = 0; equal && i < a->count; i++) {
        const Value *other = dict_find(render, b, a->entries[i].key);
        equal = other && value_equal(render, a->entries[i].value, *other);
    }
    render_ascend(render);
    return equal;
}

bool value_equal(Render *render, Value a, Value b)
{
    if (value_is_whole(a) && value_is_whole(b))
        return a.integer == b.integer;
    if (value_is_number(a) && value_is_number(b))
        return value_as_real(render, a) == value_as_real(render, b);
    if (a.type != b.type)
        return false;
    switch (a.type) {
    case VALUE_STRING:
        if (a.text.length != b.text.length)
            return false;
        render_spend_bytes(render, a.text.length);
        return text_equal(a.text, b.text);
    case VALUE_LIST:
        return a.flavor == b.flavor && a.list->count == b.list->count &&
               common_prefix(render, a.list, b.list) == a.list->count;
    case VALUE_DICT:
        return dicts_equal(render, a.dict, b.dict);
    case VALUE_NAMESPACE:
        return a.dict == b.dict;
    case VALUE_LOOP:
        return a.loop == b.loop;
    case VALUE_MACRO:
        return a.macro == b.macro;
    case VALUE_FUNCTION:
        return a.function == b.function;
    default:
        return true;
    }
}

bool value_less(Render *render, Value a, Value b)
{
    if (value_is_whole(a) && value_is_whole(b))
        return a.integer < b.integer;
    if (value_is_number(a) && value_is_number(b))
        return value_as_real(render, a) < value_as_real(render, b);
    if (a.type == VALUE_STRING && b.type == VALUE_STRING) {
        size_t shorter = a.text.length < b.text.length ? a.text.length : b.text.length;
        render_spend_bytes(render, shorter);
        int order = shorter ? memcmp(a.text.bytes, b.text.bytes, shorter) : 0;
        return order ? order < 0 : a.text.length < b.text.length;
    }
    if (a.type != VALUE_LIST || b.type != VALUE_LIST || a.flavor != b.flavor)
        render_fail(render, "Cannot order %s and %s.", value_type_name(a), value_type_name(b));
    size_t same = common_prefix(render, a.list, b.list);
    if (same == a.list->count || same == b.list->count)
        return a.list->count < b.list->count;
    render_descend(render);
    bool less = value_less(render, a.list->items[same], b.list->items[same]);
    render_ascend(render);
    return less;
}

/* qsort is not stable, and a failed comparison could not jump out of it without a leak. */
static void merge_sort(Render *render, Entry *entries, Entry *scratch, size_t count, bool reverse)
{
    if (count < 2)
        return;
    size_t half = count / 2;
    merge_sort(render, entries, scratch, half, reverse);
    merge_sort(render, entries + half, scratch, count - half, reverse);
    render_spend(render, count);
    memcpy(scratch, entries, half * sizeof *entries);
    for (size_t left = 0, right = half, next = 0; left < half; next++) {
        bool right_first = right < count && (reverse ? value_less(render, scratch[left].key, entries[right].key)
                                                     : value_less(render, entries[right].key, scratch[left].key));
        entries[next] = right_first ? entries[right++] : scratch[left++];
    }
}

void entries_sort(Render *render, Entry *entries, size_t count, bool reverse)
{
    merge_sort(render, entries, render_allocate(render, count / 2 + 1, sizeof *entries), count, reverse);
}
