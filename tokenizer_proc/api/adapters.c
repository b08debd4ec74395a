#include "tokenizer_proc/api/adapters.h"

#include "tokenizer_proc/api/changes.h"
#include "tokenizer_proc/api/endpoints.h"
#include "tokenizer_proc/api/fields.h"

static bool require_lora(const Call *call, const char *what, Error *error)
{
    return call->model->options->enable_lora ||
           error_set(error, ERROR_BAD_REQUEST, "%s needs a server that was started with --enable-lora or --lora-paths.",
                     what);
}

/* Picking one */

/* The served name may have colons of its own. Empty if `model` names no adapter this way. */
static Text name_after_colon(Text model, const char *served_name)
{
    Text served = text_of(served_name);
    size_t colon = text_find(model, TEXT(":"), text_starts_with(model, served) ? served.length : 0);
    return colon == TEXT_NOT_FOUND ? TEXT("") : text_slice(model, colon + 1, model.length);
}

static bool read_prompt_choice(Call *call, const Json *body, size_t index, Text model, Error *error)
{
    const char *served_name = call->model->options->served_model_name;
    Prompt *prompt = &call->request.prompts[index];
    const Json *path;
    if (!fields_pick(call, body, "lora_path", index, &path, error) ||
        !fields_read_name(call, path, "lora_path", &prompt->adapter, error))
        return false;
    Text suffix = name_after_colon(model, served_name);
    if (suffix.length) {
        prompt->adapter = suffix;
    } else if (!prompt->adapter.length && !text_is(model, served_name)) {
        prompt->adapter = model;
        prompt->is_adapter_optional = true;
    }
    return true;
}

bool adapters_read_choice(Call *call, const Json *body, Error *error)
{
    if (!call->model->options->enable_lora)
        return !fields_is_set(json_get(body, "lora_path")) || require_lora(call, "lora_path", error);
    Text model = TEXT("");
    if (!fields_read_name(call, json_get(body, "model"), "model", &model, error))
        return false;
    for (size_t i = 0; i < call->request.prompt_count; i++)
        if (!read_prompt_choice(call, body, i, model, error))
            return false;
    return true;
}

/* Loading and unloading */

static bool read_unload(Call *call, const Json *body, Error *error)
{
    Change *change = call->state;
    change->kind = CHANGE_UNLOAD_ADAPTER;
    return require_lora(call, call->path.bytes, error) &&
           change_read_string(call, body, "lora_name", true, &change->adapter_name, error);
}

static bool read_load(Call *call, const Json *body, Error *error)
{
    Change *change = call->state;
    Text name;
    bool ok = read_unload(call, body, error) &&
              fields_read_name(call, json_get(body, "lora_name"), "lora_name", &name, error) &&
              change_read_string(call, body, "lora_path", true, &change->folder, error) &&
              json_field_bool(body, "pinned", &change->is_pinned, error);
    change->kind = CHANGE_LOAD_ADAPTER;
    return ok;
}

static void on_answered(void *context, const char *refusal)
{
    Call *call = context;
    if (!call_resume(call))
        return;
    const Ledger *ledger = &call->service->ledger;
    JsonWriter writer = change_begin_reply(call, refusal);
    json_write_string(&writer, "error_message", refusal ? refusal : "");
    json_begin_object(&writer, "loaded_adapters");
    for (size_t i = 0; i < ledger->adapters.count; i++) {
        json_write_key(&writer, text_of(ledger->adapters.items[i].name));
        json_write_string(&writer, NULL, ledger->adapters.items[i].folder);
    }
    json_end_object(&writer);
    change_end_reply(call, &writer, refusal);
}

static void serve_change(Call *call)
{
    change_request(call, on_answered);
}

const Endpoint load_adapter_endpoint = {.state_bytes = sizeof(Change), .read = read_load, .act = serve_change};
const Endpoint unload_adapter_endpoint = {.state_bytes = sizeof(Change), .read = read_unload, .act = serve_change};
