/* HTTP requests to one server: many at once on one thread, or one at a time. */
#pragma once

#include <stdint.h>

#include "common/error.h"
#include "common/json.h"

typedef struct Client Client;

typedef struct {
    const char *failure; /* NULL if a whole answer with a 2xx status came */
    int32_t status;      /* 0 if no whole answer came */
    Text refusal;        /* the body of an answer with any other status, up to 64 KiB */
} ClientOutcome;

/* Both are called from client_wait. Only the body of a 2xx answer is received. */
typedef struct {
    void (*receive)(void *request, Text bytes);
    void (*finish)(void *request, const ClientOutcome *outcome);
} ClientEvents;

/* The address to give client_create, from --base-url or, if that is NULL, from --host and --port. Free it. */
char *client_base_url(const char *url, const char *host, int32_t port, Error *error);

/* `api_key` may be NULL. This raises the process's limit on open files as far as it goes. */
Client *client_create(const char *base_url, const char *api_key, int32_t silence_limit_seconds);
/* No request may be in flight. */
void client_destroy(Client *client);

/* How many requests may be in flight. */
size_t client_capacity(const Client *client);

/* Starts a POST, or a GET if `body` is NULL. Borrows the body until the request finishes. */
void client_send(Client *client, const char *route, const Text *body, const ClientEvents *events, void *request);

/* Serves the requests in flight until something happens, a signal is handled or the deadline passes. */
void client_wait(Client *client, int64_t deadline_ns);

/* Hangs up on every request in flight. Each finishes with a failure. */
void client_abandon(Client *client);

/* One request, waited for. `answer`, unless it is NULL, gets the parsed body. The error is ERROR_UNAVAILABLE if no
 * answer came. */
bool client_call(Client *client, const char *route, const Text *body, Json **answer, Error *error);

/* The first name in /v1/models. Free it. */
char *client_find_model(Client *client, Error *error);
