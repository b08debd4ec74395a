#include "tokenizer_proc/template/jinja/access.h"

#include "common/utf8.h"
#include "tokenizer_proc/template/jinja/characters.h"
#include "tokenizer_proc/template/jinja/interpreter.h"

static Value loop_attribute(const Loop *loop, Text name)
{
    int64_t index = (int64_t)loop->index;
    int64_t count = (int64_t)loop->items->count;
    if (text_is(name, "index") || text_is(name, "index0"))
        return value_integer(index + text_is(name, "index"));
    if (text_is(name, "first"))
        return value_bool(index == 0);
    if (text_is(name, "last"))
        return value_bool(index + 1 == count);
    if (text_is(name, "length"))
        return value_integer(count);
    if (text_is(name, "revindex") || text_is(name, "revindex0"))
        return value_integer(count - index - text_is(name, "revindex0"));
    if (text_is(name, "depth") || text_is(name, "depth0"))
        return value_integer(loop->depth + text_is(name, "depth"));
    if (text_is(name, "previtem") && index > 0)
        return loop->items->items[index - 1];
    if (text_is(name, "nextitem") && index + 1 < count)
        return loop->items->items[index + 1];
    return value_undefined(name);
}

Value value_attribute(Render *render, Value subject, Text name)
{
    if (subject.type == VALUE_UNDEFINED)
        value_refuse(render, subject, "look inside");
    const Builtin *method = builtin_find_method(subject.type, name);
    if (method)
        return value_function(render, method, subject);
    if (subject.type == VALUE_LOOP)
        return loop_attribute(subject.loop, name);
    bool has_members = subject.type == VALUE_DICT || subject.type == VALUE_NAMESPACE;
    const Value *member = has_members ? dict_find(render, subject.dict, value_string(name)) : NULL;
    return member ? *member : value_undefined(name);
}

static Value item_at(Render *render, Value sequence, int64_t index)
{
    int64_t length = (int64_t)value_length(render, sequence);
    if (index < -length || index >= length)
        return value_undefined(TEXT(""));
    size_t position = (size_t)(index < 0 ? index + length : index);
    if (sequence.type == VALUE_LIST)
        return sequence.list->items[position];
    Text rest = text_slice(sequence.text, characters_offset(sequence.text, position), sequence.text.length);
    return value_string(characters_take_first(&rest).text);
}

Value value_item(Render *render, Value subject, Value key)
{
    if (subject.type == VALUE_UNDEFINED)
        value_refuse(render, subject, "look inside");
    const Value *member = subject.type == VALUE_DICT ? dict_find(render, subject.dict, key) : NULL;
    if (member)
        return *member;
    if (key.type == VALUE_STRING)
        return value_attribute(render, subject, key.text);
    if (value_is_whole(key) && (subject.type == VALUE_LIST || subject.type == VALUE_STRING))
        return item_at(render, subject, key.integer);
    return value_undefined(TEXT(""));
}

static Value path_key(Text part)
{
    int64_t index = 0;
    for (size_t i = 0; i < part.length; i++) {
        if (part.bytes[i] < '0' || part.bytes[i] > '9' || index > INT32_MAX)
            return value_string(part);
        index = 10 * index + (part.bytes[i] - '0');
    }
    return part.length ? value_integer(index) : value_string(part);
}

Value value_at_path(Render *render, Value subject, Value path)
{
    if (path.type != VALUE_STRING)
        return value_is_given(path) ? value_item(render, subject, path) : subject;
    render_spend_bytes(render, path.text.length);
    for (size_t start = 0; start <= path.text.length;) {
        size_t dot = text_find(path.text, TEXT("."), start);
        size_t end = dot == TEXT_NOT_FOUND ? path.text.length : dot;
        subject = value_item(render, subject, path_key(text_slice(path.text, start, end)));
        start = end + 1;
    }
    return subject;
}

static int64_t clamp(int64_t value, int64_t lowest, int64_t highest)
{
    return value < lowest ? lowest : value > highest ? highest : value;
}

/* A backward slice runs from the last item to just before the first. */
static int64_t slice_bound(Render *render, Value bound, int64_t fallback, int64_t length, bool backward)
{
    int64_t index = value_integer_or(render, bound, fallback);
    return clamp(index < 0 ? index + length : index, -(int64_t)backward, length - backward);
}

Value value_slice(Render *render, Value subject, Value start, Value stop, Value step)
{
    if (subject.type != VALUE_STRING && subject.type != VALUE_LIST)
        value_refuse(render, subject, "slice");
    int64_t length = (int64_t)value_length(render, subject);
    int64_t stride = clamp(value_integer_or(render, step, 1), -length - 1, length + 1);
    if (!stride)
        render_fail(render, "A slice's step cannot be zero.");
    bool backward = stride < 0;
    int64_t first = slice_bound(render, start, backward ? INT64_MAX : 0, length, backward);
    int64_t end = slice_bound(render, stop, backward ? INT64_MIN : INT64_MAX, length, backward);

    if (subject.type == VALUE_STRING && stride == 1)
        return value_string(text_slice(subject.text, characters_offset(subject.text, (size_t)first),
                                       characters_offset(subject.text, (size_t)(end > first ? end : first))));
    const List *items = value_items(render, subject);
    Value picked = value_list(render, subject.flavor == FLAVOR_TUPLE ? FLAVOR_TUPLE : FLAVOR_PLAIN);
    for (int64_t i = first; backward ? i > end : i < end; i += stride)
        list_push(render, picked.list, items->items[i]);
    if (subject.type == VALUE_LIST)
        return picked;
    size_t mark = render->out->length;
    for (size_t i = 0; i < picked.list->count; i++)
        render_write(render, picked.list->items[i].text);
    return render_take(render, mark);
}

const List *value_items(Render *render, Value iterable)
{
    if (iterable.type == VALUE_LIST)
        return iterable.list;
    List *items = value_list(render, FLAVOR_PLAIN).list;
    if (iterable.type == VALUE_DICT) {
        for (size_t i = 0; i < iterable.dict->count; i++)
            list_push(render, items, iterable.dict->entries[i].key);
    } else if (iterable.type == VALUE_STRING) {
        for (Text rest = iterable.text; rest.length;)
            list_push(render, items, value_string(characters_take_first(&rest).text));
    } else if (iterable.type != VALUE_UNDEFINED) {
        value_refuse(render, iterable, "loop over");
    }
    return items;
}

size_t value_length(Render *render, Value value)
{
    switch (value.type) {
    case VALUE_UNDEFINED:
        return 0;
    case VALUE_STRING:
        render_spend_bytes(render, value.text.length);
        return utf8_count(value.text);
    case VALUE_LIST:
        return value.list->count;
    case VALUE_DICT:
        return value.dict->count;
    case VALUE_LOOP:
        return value.loop->items->count;
    default:
        value_refuse(render, value, "take the length of");
    }
}
