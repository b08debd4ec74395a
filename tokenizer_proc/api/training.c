/* The routes of a training loop: pausing, new weights, and giving the device's memory back. */
#include "tokenizer_proc/api/changes.h"
#include "tokenizer_proc/api/endpoints.h"
#include "tokenizer_proc/api/fields.h"

/* Returns whether the call is still to be answered. */
static bool resume_unless_refused(Call *call, const char *refusal)
{
    if (!call_resume(call))
        return false;
    if (refusal) {
        Error error;
        error_write(&error, ERROR_BAD_REQUEST, "%s", refusal);
        call_fail(call, &error);
    }
    return !refusal;
}

/* Pausing */

static bool read_pause(Call *call, const Json *body, Error *error)
{
    static const char *const names[] = {
        [PAUSE_ABORT] = "abort", [PAUSE_RETRACT] = "retract", [PAUSE_IN_PLACE] = "in_place"};
    const char *name = names[PAUSE_ABORT];
    if (!change_read_string(call, body, "mode", false, &name, error))
        return false;
    for (PauseMode mode = PAUSE_ABORT; mode < COUNT_OF(names); mode++) {
        if (strcmp(name, names[mode]) == 0) {
            *(Change *)call->state = (Change){CHANGE_PAUSE, .pause = mode};
            return true;
        }
    }
    return error_set(error, ERROR_BAD_REQUEST, "mode must be abort, retract or in_place, not \"%s\".", name);
}

static void on_pause_changed(void *context, const char *refusal)
{
    Call *call = context;
    const Change *change = call->state;
    if (!resume_unless_refused(call, refusal))
        return;
    text_buffer_format(&call->out, "{\"message\":\"Generation %s.\",\"status\":\"ok\"}",
                       change->kind == CHANGE_PAUSE ? "is paused" : "continues");
    call_reply_json(call);
}

static void serve_pause(Call *call)
{
    change_request(call, on_pause_changed);
}

static void serve_continue(Call *call)
{
    *(Change *)call->state = (Change){.kind = CHANGE_CONTINUE};
    serve_pause(call);
}

const Endpoint pause_endpoint = {.state_bytes = sizeof(Change), .read = read_pause, .act = serve_pause};
const Endpoint continue_endpoint = {.state_bytes = sizeof(Change), .act = serve_continue};

/* Weights */

static bool read_update(Call *call, const Json *body, Error *error)
{
    Change *change = call->state;
    const char *format = "auto";
    bool keeps_pause = false;
    if (!change_read_string(call, body, "model_path", true, &change->folder, error) ||
        !change_read_string(call, body, "weight_version", false, &change->version, error) ||
        !change_read_string(call, body, "load_format", false, &format, error) ||
        !json_field_bool(body, "abort_all_requests", &change->aborts_requests, error) ||
        !json_field_bool(body, "keep_pause", &keeps_pause, error))
        return false;
    change->kind = CHANGE_UPDATE_WEIGHTS;
    change->pause = keeps_pause ? PAUSE_ABORT : PAUSE_NONE;
    return strcmp(format, "auto") == 0 || strcmp(format, "safetensors") == 0 ||
           error_set(error, ERROR_UNSUPPORTED, "load_format must be auto or safetensors, not \"%s\".", format);
}

static void on_updated(void *context, const char *refusal)
{
    Call *call = context;
    if (!call_resume(call))
        return;
    const Service *service = call->service;
    JsonWriter writer = change_begin_reply(call, refusal);
    json_write_string(&writer, "message", refusal ? refusal : "The weights are updated.");
    json_write_integer(&writer, "num_paused_requests",
                       service->ledger.pause ? (int64_t)generator_submitted_count(service->generator) : 0);
    json_write_string(&writer, "weight_version", service->ledger.weight_version);
    change_end_reply(call, &writer, refusal);
}

static void serve_update(Call *call)
{
    change_request(call, on_updated);
}

const Endpoint update_weights_endpoint = {.state_bytes = sizeof(Change), .read = read_update, .act = serve_update};

static bool read_version(Call *call, const Json *body, Error *error)
{
    Change *change = call->state;
    *change = (Change){CHANGE_SET_VERSION, .aborts_requests = true};
    return change_read_string(call, body, "new_version", true, &change->version, error) &&
           json_field_bool(body, "abort_all_requests", &change->aborts_requests, error);
}

static void on_version_set(void *context, const char *refusal)
{
    Call *call = context;
    if (!call_resume(call))
        return;
    JsonWriter writer = change_begin_reply(call, refusal);
    json_write_string(&writer, "message", refusal ? refusal : "The weight version is updated.");
    json_write_string(&writer, "new_version", call->service->ledger.weight_version);
    change_end_reply(call, &writer, refusal);
}

static void serve_version(Call *call)
{
    change_request(call, on_version_set);
}

const Endpoint weight_version_endpoint = {.state_bytes = sizeof(Change), .read = read_version, .act = serve_version};

/* Memory */

static bool read_tags(Call *call, const Json *body, Error *error)
{
    Change *change = call->state;
    TextList tags = {0};
    if (!call->model->options->enable_memory_saver)
        return error_set(error, ERROR_BAD_REQUEST,
                         "Memory can be released and resumed only if the server is started with "
                         "--enable-memory-saver.");
    if (!fields_read_texts(call, json_get(body, "tags"), "tags", &tags, error))
        return false;
    change->weights = change->kv_cache = tags.count == 0;
    for (const Text *tag = tags.items; tag && tag < tags.items + tags.count; tag++) {
        if (text_is(*tag, "weights"))
            change->weights = true;
        else if (text_is(*tag, "kv_cache"))
            change->kv_cache = true;
        else if (!text_is(*tag, "cuda_graph"))
            return error_set(error, ERROR_BAD_REQUEST, "tags may hold weights, kv_cache and cuda_graph, not \"%.*s\".",
                             TEXT_ARGUMENTS(*tag));
    }
    return true;
}

static void on_memory_changed(void *context, const char *refusal)
{
    Call *call = context;
    if (!resume_unless_refused(call, refusal))
        return;
    text_buffer_append_string(&call->out, "null");
    call_reply_json(call);
}

static void serve_release(Call *call)
{
    ((Change *)call->state)->kind = CHANGE_RELEASE_MEMORY;
    change_request(call, on_memory_changed);
}

static void serve_resume(Call *call)
{
    ((Change *)call->state)->kind = CHANGE_RESUME_MEMORY;
    change_request(call, on_memory_changed);
}

const Endpoint release_memory_endpoint = {.state_bytes = sizeof(Change), .read = read_tags, .act = serve_release};
const Endpoint resume_memory_endpoint = {.state_bytes = sizeof(Change), .read = read_tags, .act = serve_resume};
