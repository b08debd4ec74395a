#include "common/disaggregation.h"

/* A word may itself be a list, with commas. */
static bool read_word(const char *word, PrefillServers *servers, Error *error)
{
    static const char separators[] = ", ";
    while (*(word += strspn(word, separators))) {
        Text address = {word, strcspn(word, separators)};
        if (servers->count == PREFILL_INSTANCES_MAX)
            return error_set(error, ERROR_BAD_REQUEST, "There are more than %d servers.", PREFILL_INSTANCES_MAX);
        if (!peer_address_parse(address, &servers->items[servers->count++], error))
            return false;
        word += address.length;
    }
    return true;
}

bool disaggregation_read_servers(const Options *options, PrefillServers *servers, Error *error)
{
    servers->count = 0;
    Json *words = NULL;
    bool ok = !options->prefill_servers || json_parse(text_of(options->prefill_servers), &words, error);
    for (size_t i = 0; ok && i < json_count(words); i++)
        ok = read_word(json_text(json_at(words, i)).bytes, servers, error);
    json_release(words);
    return ok || error_prefix(error, "--prefill-servers");
}

bool disaggregation_check(const Options *options, Error *error)
{
    if (options->prefill_servers && !disaggregation_is_decode(options))
        return error_set(error, ERROR_BAD_REQUEST, "--prefill-servers needs --disaggregation-mode decode.");
    if (options->enable_memory_saver && options_is_disaggregated(options))
        return error_set(
            error, ERROR_UNSUPPORTED,
            "--enable-memory-saver cannot be used with --disaggregation-mode: other servers may be reading "
            "the KV pool at any time.");
    int32_t instance_count = options_instance_count(options);
    if (disaggregation_is_prefill(options) && options->disaggregation_bootstrap_port + instance_count - 1 > UINT16_MAX)
        return error_set(error, ERROR_BAD_REQUEST,
                         "--disaggregation-bootstrap-port %d leaves no room for the ports of %d replicas.",
                         options->disaggregation_bootstrap_port, instance_count);
    PrefillServers servers;
    return disaggregation_read_servers(options, &servers, error);
}
