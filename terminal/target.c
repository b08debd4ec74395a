#include "terminal/target.h"

#include <sys/wait.h>

enum {
    DEFAULT_PORT = 30000,
};

void target_add_flags(Target *target, CommandFlags *flags)
{
    const CommandFlag table[] = {
        {"base-url|url", "A running server's address, instead of --host and --port.", .string = &target->url},
        {"host", "The server's host. Default: 127.0.0.1.", .string = &target->host},
        {"port", "The server's port. Default: 30000, or a free one for a server that is started.",
         .integer = &target->port, .lowest = 1, .highest = UINT16_MAX},
        {"api-key", "Default: $OPENAI_API_KEY, for a running server.", .string = &target->api_key},
        {"model", "The model to start or, with --base-url, the name to ask for.", .string = &target->model},
    };
    command_flags_add(flags, table, COUNT_OF(table));
}

static void pass_on(Target *target, Arguments *flags, const char *name, const char *value)
{
    if (value)
        array_push(flags, arena_format(&target->arena, "--%s=%s", name, value));
}

static bool settle_own_server(Target *target, Error *error)
{
    Arguments flags = {0};
    pass_on(target, &flags, "log-level", "warning"); /* a later flag overrides it */
    pass_on(target, &flags, "host", target->host);
    pass_on(target, &flags, "port", target->port ? arena_format(&target->arena, "%d", target->port) : NULL);
    pass_on(target, &flags, "api-key", target->api_key);
    pass_on(target, &flags, "model-path", target->model);
    for (size_t i = 0; i < target->serve_flags.count; i++)
        array_push(&flags, target->serve_flags.items[i]);
    free(target->serve_flags.items);
    target->serve_flags = flags;

    const Options *options = &target->options;
    if (!options_parse(&target->options, (int)flags.count, flags.items, error))
        return false;
    target->api_key = options->api_key;
    target->model = options->served_model_name;
    return !options->dry_run || error_set(error, ERROR_BAD_REQUEST, "--dry-run is for `sluice serve` alone.");
}

bool target_settle(Target *target, Error *error)
{
    if (target->url && target->serve_flags.count) {
        const char *argument = target->serve_flags.items[0];
        return error_set(error, ERROR_BAD_REQUEST,
                         "Unexpected argument %.*s: with --base-url, no server is started. --help lists the flags.",
                         (int)strcspn(argument, "="), argument);
    }
    target->is_own = !target->url && (target->model || target->serve_flags.count);
    if (target->is_own)
        return settle_own_server(target, error);
    if (!target->api_key)
        target->api_key = getenv("OPENAI_API_KEY");
    target->address = client_base_url(target->url, target->host ? target->host : "127.0.0.1",
                                      target->port ? target->port : DEFAULT_PORT, error);
    return target->address != NULL;
}

static bool explain_failure(const Target *target, Error *error)
{
    const Error cause = *error; /* "ADDRESS/ROUTE: REASON" */
    const char *reason = strstr(cause.message, ": ");
    if (cause.kind == ERROR_UNAVAILABLE && !target->is_own && reason)
        return error_set(error, ERROR_UNAVAILABLE,
                         "No server answers at %s (%s). Give its --base-url, or name a model to start one.",
                         target->address, reason + 2);
    if (strstr(error->message, ": HTTP 401: "))
        return error_set(error, ERROR_BAD_REQUEST, "The server at %s %s. Give it with --api-key or OPENAI_API_KEY.",
                         target->address, target->api_key ? "has another key" : "wants a key");
    return false;
}

bool target_open(Target *target, Error *error)
{
    if (target->is_own) {
        log_info("Starting a server for %s.", target->options.model_path);
        if (!own_server_start(&target->server, &target->serve_flags, error))
            return false;
        target->address = string_copy(target->server.url.bytes);
    }
    target->client = client_create(target->address, target->api_key, 0);
    target->listed_model = client_find_model(target->client, error);
    if (!target->model)
        target->model = target->listed_model;
    return target->listed_model || (target->model && error->kind == ERROR_NOT_FOUND) || explain_failure(target, error);
}

bool target_check(const Target *target, Error *error)
{
    siginfo_t end = {0};
    if (target->server.process > 0)
        waitid(P_PID, (id_t)target->server.process, &end, WEXITED | WNOHANG | WNOWAIT);
    return !end.si_pid || error_set(error, ERROR_SYSTEM, "The server that this command started has ended.");
}

void target_release(Target *target)
{
    client_destroy(target->client);
    Error error;
    bool was_serving = target->client != NULL;
    if (!own_server_finish(&target->server, true, &error) && was_serving)
        log_warning("%s", error.message);
    options_release(&target->options);
    free(target->serve_flags.items);
    free(target->address);
    free(target->listed_model);
    arena_release(&target->arena);
}
