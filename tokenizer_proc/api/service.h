/* The state that all routes share. The process sets it up; it belongs to the event loop's thread, except for `model`
 * and `responses`. */
#pragma once

#include <sys/queue.h>

#include "tokenizer_proc/api/response_store.h"
#include "tokenizer_proc/generation/generation.h"
#include "tokenizer_proc/http/http.h"
#include "tokenizer_proc/upkeep/steward.h"
#include "tokenizer_proc/work_pool.h"

typedef enum {
    SERVICE_STARTING,
    SERVICE_SERVING,
    SERVICE_DRAINING,
} ServiceState;

typedef struct {
    ServiceState state;
    const Options *options;
    const ServedModel *model; /* not before SERVICE_SERVING */
    int64_t started_unix_seconds;
    struct event_base *loop;
    Engine *engine;
    Generator *generator;
    Ledger ledger;
    Steward *steward;
    ResponseStore *responses;
    /* Apart, so that small requests never wait behind large ones, nor either behind a download. */
    WorkPool *quick_work;
    WorkPool *bulk_work;
    WorkPool *media_work;
    LIST_HEAD(, Call) calls;
    size_t call_count;
    size_t body_bytes;           /* the calls' counted_bytes */
    LIST_HEAD(, Call) followers; /* see call_follow_earlier */
} Service;

/* Checks the key, finds the route and starts the call. */
void service_handle(Service *service, HttpExchange *exchange);

/* Answers every open request with `error`. */
void service_fail_calls(Service *service, const Error *error);
