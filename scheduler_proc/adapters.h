/* The LoRA adapters that the ranks hold in host memory, and which of them have the few slots on the device.
 *
 * A request waits until its adapter has a slot, and others pass it meanwhile. A slot changes hands only while no
 * request that uses it has a slot of its own, so no step in flight reads it. If all slots stay busy for a second, the
 * one that was filled first closes to later requests and drains. */
#pragma once

#include "common/memory.h"
#include "scheduler_proc/request.h"
#include "scheduler_proc/scheduler.h"

enum {
    NO_ADAPTER_SLOT = -1,
};

struct Adapter {
    uint64_t id;
    uint64_t fingerprint;
    bool is_pinned;
    bool is_unloaded; /* it lingers for the requests that still name it */
    int32_t slot;
    int32_t request_count;
    int32_t started_count;   /* of those, the running and the draining */
    const Request *claimant; /* during adapters_arrange: its foremost waiting request on any shard, or NULL */
};

typedef struct {
    Adapter *adapter; /* or NULL */
    RankSet filled;
    uint64_t placement;      /* counts up */
    uint64_t arrival_cutoff; /* requests from this one on arrived after the adapter was placed */
    uint64_t last_use;       /* counts up */
    bool is_closed;          /* to those requests */
} AdapterSlot;

typedef struct {
    ARRAY(Adapter *) loaded;
    ARRAY(Adapter *) claimed; /* those that have a claimant */
    AdapterSlot *slots;
    int32_t slot_count;
    bool evicts_oldest; /* rather than the least recently used */
    uint64_t ticks;
} Adapters;

Adapters adapters_make(const Options *options);
void adapters_release(Adapters *adapters);

/* All ranks have loaded it. */
void adapters_add(Adapters *adapters, const Pb__Upkeep *order);
/* New requests can no longer name it. An unknown id is passed on too, since some ranks may have loaded it. */
void adapters_unload(Scheduler *scheduler, uint64_t id);
/* Both return NULL if there is none. */
Adapter *adapters_find(const Adapters *adapters, uint64_t id);
Adapter *adapters_find_fingerprint(const Adapters *adapters, uint64_t fingerprint);

/* Before each round of steps: gives slots to the adapters of waiting requests, in the order of the queues. */
void adapters_arrange(Scheduler *scheduler);
bool adapters_take_placed(Scheduler *scheduler, int32_t rank, int32_t slot, Error *error);

/* These take only requests that have an adapter. */
bool adapters_admit(const Scheduler *scheduler, const Request *request);
void adapters_note_start(Adapters *adapters, const Request *request);
void adapters_note_stop(Adapters *adapters, const Request *request);
void adapters_note_end(Scheduler *scheduler, const Request *request);
