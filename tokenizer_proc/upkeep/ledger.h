/* What every instance is to hold, beyond what it starts with: its weights, its adapters, and whether it is paused or
 * has released its memory. Requests are checked against it, and a restarted instance is restored from it. Only the
 * steward changes it, and only the event loop's thread reads it. */
#pragma once

#include "common/memory.h"
#include "common/options.h"
#include "proto/front.pb-c.h"

typedef enum {
    PAUSE_NONE,
    PAUSE_ABORT,
    PAUSE_RETRACT,
    PAUSE_IN_PLACE,
} PauseMode;

typedef struct {
    char *name;
    char *folder;
    uint64_t id;
    uint64_t fingerprint;
    bool is_pinned;
} LoadedAdapter;

typedef struct {
    char *weight_version;
    char *weights_folder; /* NULL until the first update */
    uint64_t weights_fingerprint;
    ARRAY(LoadedAdapter) adapters; /* in the order of loading */

    PauseMode pause;
    bool is_changing; /* an update or a release waits for the running requests, or is under way */
    bool are_weights_released;
    bool are_weights_blank; /* from their release until they are refilled or updated */
    bool is_kv_cache_released;
} Ledger;

Ledger ledger_make(const Options *options);
void ledger_release(Ledger *ledger);

/* Whether new requests go to the schedulers. Otherwise they are held. */
bool ledger_is_open(const Ledger *ledger);
/* Fails, naming the route that mends it, while memory is released or the weights are blank. */
bool ledger_check_memory(const Ledger *ledger, Error *error);

/* NULL if there is none. The pointer is good until the ledger changes. */
const LoadedAdapter *ledger_find_adapter(const Ledger *ledger, Text name);
/* Copies the strings. */
void ledger_add_adapter(Ledger *ledger, LoadedAdapter adapter);
void ledger_remove_adapter(Ledger *ledger, const LoadedAdapter *adapter);

/* The orders that bring an instance to one part of the ledger. They borrow from their argument. */
Pb__Upkeep ledger_order(Pb__Upkeep__Kind kind, const char *folder, uint64_t fingerprint);
Pb__Upkeep ledger_adapter_order(Pb__Upkeep__Kind kind, const LoadedAdapter *adapter);
Pb__Upkeep ledger_memory_order(Pb__Upkeep__Kind kind, bool weights, bool kv_cache);

/* A StandingOrders (engine.h) whose context is a ledger. */
size_t ledger_list_orders(void *context, Arena *arena, Pb__Control **controls);
