/* Carries out an operator's changes to a running server, one at a time and on all instances, and records them in the
 * ledger. */
#pragma once

#include "tokenizer_proc/generation/generation.h"
#include "tokenizer_proc/work_pool.h"

typedef struct Steward Steward;

typedef enum {
    CHANGE_PAUSE,
    CHANGE_CONTINUE,
    CHANGE_UPDATE_WEIGHTS,
    CHANGE_SET_VERSION,
    CHANGE_RELEASE_MEMORY,
    CHANGE_RESUME_MEMORY,
    CHANGE_LOAD_ADAPTER,
    CHANGE_UNLOAD_ADAPTER,
} ChangeKind;

typedef struct {
    ChangeKind kind;
    PauseMode pause;     /* of a pause; for an update, the one to be left in if the server is not paused */
    const char *folder;  /* of weights or of an adapter */
    const char *version; /* NULL keeps the present one */
    bool aborts_requests;
    bool weights; /* which memory */
    bool kv_cache;
    const char *adapter_name;
    bool is_pinned;
} Change;

/* All is borrowed. */
typedef struct {
    const Options *options;
    struct event_base *loop;
    Engine *engine;
    Generator *generator;
    WorkPool *pool;
    Ledger *ledger;
} StewardConfig;

Steward *steward_create(const StewardConfig *config);
/* Refuses what is under way. It goes before the pool and the engine are destroyed, and steward_destroy after them. */
void steward_stop(Steward *steward);
void steward_destroy(Steward *steward);

/* The strings are copied. The receiver is called exactly once, from the loop or by steward_stop. */
void steward_request(Steward *steward, const Change *change, ControlReceiver *receiver, void *context);

/* The server is shutting down, so requests that wait for a pause to end are aborted from now on. */
void steward_wind_down(Steward *steward);
