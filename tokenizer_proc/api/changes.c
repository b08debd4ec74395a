#include "tokenizer_proc/api/changes.h"

#include <limits.h>

#include "tokenizer_proc/api/fields.h"

enum {
    STATUS_OK = 200,
    STATUS_BAD_REQUEST = 400,
};

bool change_read_string(Call *call, const Json *body, const char *key, bool is_required, const char **string,
                        Error *error)
{
    const Json *value = json_get(body, key);
    if (!value)
        return !is_required || error_set(error, ERROR_BAD_REQUEST, "%s is required.", key);
    if (!fields_require_kind(value, key, JSON_STRING, error))
        return false;
    Text text = json_text(value);
    if (text.length == 0 || text.length >= PATH_MAX || strlen(text.bytes) != text.length)
        return error_set(error, ERROR_BAD_REQUEST, "%s must have from 1 to %d bytes, none of them NUL.", key,
                         PATH_MAX - 1);
    *string = arena_text(&call->arena, text).bytes;
    return true;
}

void change_request(Call *call, ControlReceiver *receiver)
{
    call_hold(call);
    steward_request(call->service->steward, call->state, receiver, call);
}

JsonWriter change_begin_reply(Call *call, const char *refusal)
{
    JsonWriter writer = {.out = &call->out};
    json_begin_object(&writer, NULL);
    json_write_bool(&writer, "success", !refusal);
    return writer;
}

void change_end_reply(Call *call, JsonWriter *writer, const char *refusal)
{
    json_end_object(writer);
    call_reply_with_status(call, refusal ? STATUS_BAD_REQUEST : STATUS_OK, "application/json");
}
