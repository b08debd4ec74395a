/* The functions that every template can call. */
#include <time.h>

#include "tokenizer_proc/template/jinja/access.h"
#include "tokenizer_proc/template/jinja/builtins.h"
#include "tokenizer_proc/template/jinja/print.h"

enum {
    RANGE_ITEMS_MAX = 100000, /* as in Jinja's sandbox */
    TIME_BYTES_MAX = 1024,
};

static Value range(Render *render, const Call *call)
{
    bool has_start = call->arguments[1].type != VALUE_ABSENT;
    int64_t next = has_start ? value_as_integer(render, call->arguments[0]) : 0;
    int64_t stop = value_as_integer(render, call->arguments[has_start]);
    int64_t step = value_integer_or(render, call->arguments[2], 1);
    if (!step)
        render_fail(render, "A range's step cannot be zero.");
    Value list = value_list(render, FLAVOR_PLAIN);
    while (step > 0 ? next < stop : next > stop) {
        if (list.list->count == RANGE_ITEMS_MAX)
            render_fail(render, "A range has more than %d items.", RANGE_ITEMS_MAX);
        list_push(render, list.list, value_integer(next));
        if (__builtin_add_overflow(next, step, &next))
            break;
    }
    return list;
}

static void update(Render *render, Dict *dict, const Dict *more)
{
    for (size_t i = 0; i < more->count; i++)
        dict_set(render, dict, more->entries[i].key, more->entries[i].value);
}

static void update_from_pairs(Render *render, Dict *dict, const List *pairs)
{
    for (size_t i = 0; i < pairs->count; i++) {
        const List *pair = value_items(render, pairs->items[i]);
        if (pair->count != 2)
            render_fail(render, "A dictionary is made of pairs.");
        dict_set(render, dict, pair->items[0], pair->items[1]);
    }
}

/* The variant is the type. */
static Value make_mapping(Render *render, const Call *call)
{
    Value mapping = value_dict(render);
    mapping.type = call->variant;
    for (size_t i = 0; i < call->all->positional.count; i++) {
        Value source = call->all->positional.items[i];
        if (source.type == VALUE_DICT)
            update(render, mapping.dict, source.dict);
        else
            update_from_pairs(render, mapping.dict, value_items(render, source));
    }
    update(render, mapping.dict, &call->all->named);
    return mapping;
}

static Value raise_exception(Render *render, const Call *call)
{
    Text message = value_text(render, call->arguments[0]);
    render_fail(render, "%.*s", TEXT_ARGUMENTS(message));
}

static Value format_now(Render *render, const Call *call)
{
    size_t start = render->out->length;
    render_write(render, value_as_text(render, call->arguments[0]));
    const char *format = render_take(render, start).text.bytes;

    time_t now = time(NULL);
    struct tm local;
    char *formatted = render_allocate(render, TIME_BYTES_MAX, 1);
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral"
    size_t length = strftime(formatted, TIME_BYTES_MAX, format, localtime_r(&now, &local));
#pragma GCC diagnostic pop
    return value_string((Text){formatted, length});
}

const Builtin jinja_globals[] = {
    {"dict", make_mapping, VALUE_DICT, {"*"}, 0},
    {"namespace", make_mapping, VALUE_NAMESPACE, {"*"}, 0},
    {"raise_exception", raise_exception, 0, {"message"}, 1},
    {"range", range, 0, {"start", "stop", "step"}, 1},
    {"strftime_now", format_now, 0, {"format"}, 1},
    {0},
};
