#include "tokenizer_proc/api/bootstrap.h"

#include "common/arithmetic.h"
#include "common/disaggregation.h"
#include "tokenizer_proc/api/fields.h"

#define PLACEHOLDER_HOST "2.2.2.2" /* SGLang's word for "no transfer" */

/* The router writes an entry for each prompt, or for each of a prompt's n choices, and all name one server. */
static const Json *pick(const Json *body, const char *key, size_t prompt)
{
    const Json *value = json_get(body, key);
    if (json_kind(value) != JSON_ARRAY)
        return value;
    return json_count(value) ? json_at(value, MIN(prompt, json_count(value) - 1)) : NULL;
}

static bool read_server(Call *call, const Json *body, size_t index, const PeerAddress **server, Error *error)
{
    const Json *host = pick(body, "bootstrap_host", index);
    int64_t port = call->model->options->disaggregation_bootstrap_port, unused;
    if (!fields_read_integer(pick(body, "bootstrap_port", index), "bootstrap_port", 1, UINT16_MAX, &port, error) ||
        !fields_read_integer(pick(body, "bootstrap_room", index), "bootstrap_room", 0, INT64_MAX, &unused, error) ||
        !fields_read_integer(pick(body, "disagg_prefill_dp_rank", index), "disagg_prefill_dp_rank", 0, INT32_MAX,
                             &unused, error))
        return false;
    if (!host || text_is(json_text(host), PLACEHOLDER_HOST))
        return true;
    PeerAddress *address = ARENA_NEW(&call->arena, PeerAddress);
    *server = address;
    return fields_require_kind(host, "bootstrap_host", JSON_STRING, error) &&
           (peer_address_make(json_text(host), (int32_t)port, address, error) || error_prefix(error, "bootstrap_host"));
}

bool bootstrap_read(Call *call, const Json *body, Error *error)
{
    static const char *const keys[] = {"bootstrap_host", "bootstrap_port", "bootstrap_room", "disagg_prefill_dp_rank"};
    const Options *options = call->model->options;
    for (size_t i = 0; i < COUNT_OF(keys) && !options_is_disaggregated(options); i++)
        if (fields_is_set(json_get(body, keys[i])))
            return error_set(error, ERROR_UNSUPPORTED, "%s needs a server started with --disaggregation-mode.",
                             keys[i]);
    for (size_t i = 0; i < call->request.prompt_count && options_is_disaggregated(options); i++) {
        Prompt *prompt = &call->request.prompts[i];
        if (!read_server(call, body, i, &prompt->prefill_server, error))
            return false;
        prompt->is_router_copy = prompt->prefill_server && disaggregation_is_prefill(options);
    }
    return true;
}
