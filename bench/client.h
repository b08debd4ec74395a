/* HTTP requests to the server under test: many at once on one thread, or one at a time. */
#pragma once

#include <stdint.h>

#include "common/error.h"
#include "common/json.h"

typedef struct Client Client;

/* Both are called from client_wait. `failure` is NULL if a whole answer with a 2xx status came. */
typedef struct {
    void (*receive)(void *request, Text bytes);
    void (*finish)(void *request, const char *failure);
} ClientEvents;

/* `api_key` may be NULL. This raises the process's limit on open files as far as it goes. */
Client *client_create(const char *base_url, const char *api_key, int32_t silence_limit_seconds);
/* No request may be in flight. */
void client_destroy(Client *client);

/* How many requests may be in flight. */
size_t client_capacity(const Client *client);

/* Starts a POST, or a GET if `body` is NULL. Borrows the body until the request finishes. */
void client_send(Client *client, const char *route, const Text *body, const ClientEvents *events, void *request);

/* Serves the requests in flight until something happens or the deadline passes. */
void client_wait(Client *client, int64_t deadline_ns);

/* One request, waited for. `answer`, unless it is NULL, gets the parsed body. */
bool client_call(Client *client, const char *route, const Text *body, Json **answer, Error *error);
