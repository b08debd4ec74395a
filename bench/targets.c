#include "bench/targets.h"

#include "common/utf8.h"

void targets_add_flags(TargetSettings *settings, CommandFlags *flags)
{
    *settings = (TargetSettings){.host = "127.0.0.1", .port = 30000, .timeout_seconds = 3600};
    const CommandFlag table[] = {
        {"base-url", "The server's address, instead of --host and --port, or several with commas.",
         .string = &settings->base_urls},
        {"host", "The server's host.", .string = &settings->host},
        {"port", "The server's port.", .integer = &settings->port, .lowest = 1, .highest = UINT16_MAX},
        {"label", "Each server's name in the results and the plot, with commas between. Default: its address.",
         .string = &settings->labels},
        {"api-key", "Sent to every server. Default: $OPENAI_API_KEY.", .string = &settings->api_key},
        {"model", "The name to ask for. Default: the first in each server's /v1/models.", .string = &settings->model},
        {"timeout", "Fail a request that is silent for this many seconds; 0 never does.",
         .integer = &settings->timeout_seconds},
    };
    command_flags_add(flags, table, COUNT_OF(table));
}

/* Takes the text before the next comma off `*list`, which becomes NULL after the last item. Free the result. */
static char *take_item(const char **list)
{
    const char *item = *list + strspn(*list, " ");
    size_t length = strcspn(item, ",");
    *list = item[length] ? item + length + 1 : NULL;
    return string_format("%.*s", (int)length, item);
}

/* Without the scheme, or a user's name and password, because results get shared. */
static char *label_for(const char *address)
{
    const char *authority = strstr(address, "://") + strlen("://");
    const char *at_sign = memrchr(authority, '@', strcspn(authority, "/"));
    return string_copy(at_sign ? at_sign + 1 : authority);
}

static bool read_addresses(Targets *targets, const TargetSettings *settings, Error *error)
{
    const char *rest = settings->base_urls;
    do {
        char *url = rest ? take_item(&rest) : NULL;
        char *address = client_base_url(url, settings->host, settings->port, error);
        free(url);
        if (!address)
            return false;
        array_push(targets, (Target){.address = address, .label = label_for(address)});
    } while (rest);
    return true;
}

static bool read_labels(Targets *targets, const char *labels, Error *error)
{
    const char *rest = labels;
    size_t count = 0;
    for (; rest && count < targets->count; count++) {
        free(targets->items[count].label);
        targets->items[count].label = take_item(&rest);
    }
    return (!rest && count == targets->count) ||
           error_set(error, ERROR_BAD_REQUEST, "--label needs as many names as there are servers (%zu), got \"%s\".",
                     targets->count, labels);
}

static bool check_labels(const Targets *targets, Error *error)
{
    for (size_t i = 0; i < targets->count; i++) {
        const char *label = targets->items[i].label;
        if (!*label || !utf8_is_valid(text_of(label)))
            return error_set(error, ERROR_BAD_REQUEST, "The label of server %zu is empty, or is not UTF-8.", i + 1);
        for (size_t j = 0; j < i; j++)
            if (strcmp(label, targets->items[j].label) == 0)
                return error_set(error, ERROR_BAD_REQUEST, "Two servers are called \"%s\". Name them with --label.",
                                 label);
    }
    return true;
}

bool targets_read(Targets *targets, const TargetSettings *settings, Error *error)
{
    return read_addresses(targets, settings, error) &&
           (!settings->labels || read_labels(targets, settings->labels, error)) && check_labels(targets, error);
}

bool targets_connect(Targets *targets, const TargetSettings *settings, Error *error)
{
    const char *api_key = settings->api_key ? settings->api_key : getenv("OPENAI_API_KEY");
    for (size_t i = 0; i < targets->count; i++) {
        Target *target = &targets->items[i];
        target->client = client_create(target->address, api_key, settings->timeout_seconds);
        target->model = settings->model ? string_copy(settings->model) : client_find_model(target->client, error);
        if (!target->model)
            return false;
    }
    return true;
}

void targets_release(Targets *targets)
{
    for (size_t i = 0; i < targets->count; i++) {
        client_destroy(targets->items[i].client);
        free(targets->items[i].address);
        free(targets->items[i].label);
        free(targets->items[i].model);
    }
    free(targets->items);
    *targets = (Targets){0};
}
