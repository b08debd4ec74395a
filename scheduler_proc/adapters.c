#include "scheduler_proc/adapters.h"

#include "common/clock.h"
#include "scheduler_proc/admission.h"

#define PATIENCE_NS NS_PER_SECOND

Adapters adapters_make(const Options *options)
{
    int32_t slot_count = options->enable_lora ? options->max_loras_per_batch : 0;
    return (Adapters){.slots = NEW_ARRAY(AdapterSlot, slot_count),
                      .slot_count = slot_count,
                      .evicts_oldest = strcmp(options->lora_eviction_policy, "fifo") == 0};
}

void adapters_release(Adapters *adapters)
{
    for (size_t i = 0; i < adapters->loaded.count; i++)
        free(adapters->loaded.items[i]);
    free(adapters->loaded.items);
    free(adapters->claimed.items);
    free(adapters->slots);
}

Adapter *adapters_find(const Adapters *adapters, uint64_t id)
{
    for (size_t i = 0; i < adapters->loaded.count; i++)
        if (adapters->loaded.items[i]->id == id && !adapters->loaded.items[i]->is_unloaded)
            return adapters->loaded.items[i];
    return NULL;
}

Adapter *adapters_find_fingerprint(const Adapters *adapters, uint64_t fingerprint)
{
    for (size_t i = 0; i < adapters->loaded.count; i++)
        if (adapters->loaded.items[i]->fingerprint == fingerprint && !adapters->loaded.items[i]->is_unloaded)
            return adapters->loaded.items[i];
    return NULL;
}

void adapters_add(Adapters *adapters, const Pb__Upkeep *order)
{
    if (adapters_find(adapters, order->adapter_id))
        return;
    Adapter *adapter = NEW(Adapter);
    *adapter = (Adapter){order->adapter_id, order->fingerprint, order->is_pinned, .slot = NO_ADAPTER_SLOT};
    array_push(&adapters->loaded, adapter);
}

/* Unloading */

static bool is_filling(const Scheduler *scheduler, const AdapterSlot *slot)
{
    return slot->adapter && slot->filled.count < scheduler->rank_count;
}

static void tell_ranks(const Scheduler *scheduler, Pb__Upkeep__Kind kind, uint64_t id, int32_t slot)
{
    Pb__Upkeep order = PB__UPKEEP__INIT;
    order.kind = kind;
    order.has_adapter_id = true;
    order.adapter_id = id;
    order.has_adapter_slot = slot != NO_ADAPTER_SLOT;
    order.adapter_slot = slot;
    upkeep_tell_ranks(scheduler, &order);
}

static void drop_if_unused(Scheduler *scheduler, Adapter *adapter)
{
    Adapters *adapters = &scheduler->adapters;
    AdapterSlot *slot = adapter->slot == NO_ADAPTER_SLOT ? NULL : &adapters->slots[adapter->slot];
    if (!adapter->is_unloaded || adapter->request_count || (slot && is_filling(scheduler, slot)))
        return;
    if (slot)
        *slot = (AdapterSlot){0};
    size_t index = 0;
    while (adapters->loaded.items[index] != adapter)
        index++;
    adapters->loaded.items[index] = adapters->loaded.items[--adapters->loaded.count];
    tell_ranks(scheduler, PB__UPKEEP__KIND__UNLOAD_ADAPTER, adapter->id, NO_ADAPTER_SLOT);
    free(adapter);
}

void adapters_unload(Scheduler *scheduler, uint64_t id)
{
    const Adapters *adapters = &scheduler->adapters;
    for (size_t i = 0; i < adapters->loaded.count; i++) {
        Adapter *adapter = adapters->loaded.items[i];
        if (adapter->id == id) {
            adapter->is_unloaded = true;
            adapter->is_pinned = false;
            drop_if_unused(scheduler, adapter);
            return;
        }
    }
    tell_ranks(scheduler, PB__UPKEEP__KIND__UNLOAD_ADAPTER, id, NO_ADAPTER_SLOT);
}

/* Slots */

/* A slot that a request further up the queue needs is not for the taking. */
static bool may_take(const Scheduler *scheduler, const AdapterSlot *slot, const Request *request)
{
    const Adapter *holder = slot->adapter;
    return !holder || (!holder->is_pinned && !slot->is_closed && !is_filling(scheduler, slot) &&
                       (!holder->claimant || request_goes_before(request, holder->claimant)));
}

static bool is_idle(const AdapterSlot *slot)
{
    return !slot->adapter || slot->adapter->started_count == 0;
}

/* Among busy slots the choice must not change from pass to pass, or none would drain. */
static bool is_better_victim(const Adapters *adapters, const AdapterSlot *a, const AdapterSlot *b)
{
    if (is_idle(a) != is_idle(b))
        return is_idle(a);
    return is_idle(a) && !adapters->evicts_oldest ? a->last_use < b->last_use : a->placement < b->placement;
}

static AdapterSlot *choose_victim(const Scheduler *scheduler, const Request *request)
{
    const Adapters *adapters = &scheduler->adapters;
    AdapterSlot *best = NULL;
    for (AdapterSlot *slot = adapters->slots; slot < adapters->slots + adapters->slot_count; slot++)
        if (may_take(scheduler, slot, request) && (!best || is_better_victim(adapters, slot, best)))
            best = slot;
    return best;
}

static void place(Scheduler *scheduler, Adapter *adapter, AdapterSlot *slot)
{
    Adapters *adapters = &scheduler->adapters;
    if (slot->adapter)
        slot->adapter->slot = NO_ADAPTER_SLOT;
    uint64_t now = ++adapters->ticks;
    *slot = (AdapterSlot){adapter, .placement = now, .arrival_cutoff = scheduler->arrival_count, .last_use = now};
    adapter->slot = (int32_t)(slot - adapters->slots);
    tell_ranks(scheduler, PB__UPKEEP__KIND__PLACE_ADAPTER, adapter->id, adapter->slot);
}

static void find_slot(Scheduler *scheduler, const Request *request)
{
    AdapterSlot *victim = choose_victim(scheduler, request);
    if (victim && is_idle(victim))
        place(scheduler, request->adapter, victim);
    else if (victim && scheduler->now_ns - request->arrival_ns >= PATIENCE_NS)
        victim->is_closed = true;
}

static void gather_claims(Adapters *adapters, const Shard *shard)
{
    const Request *request = TAILQ_FIRST(&shard->waiting);
    for (int32_t i = 0; request && i < ADMISSION_CANDIDATES_MAX; i++, request = TAILQ_NEXT(request, queue_entry)) {
        Adapter *adapter = request->adapter;
        if (adapter && !adapter->claimant)
            array_push(&adapters->claimed, adapter);
        if (adapter && (!adapter->claimant || request_goes_before(request, adapter->claimant)))
            adapter->claimant = request;
    }
}

static int compare_claims(const void *left, const void *right)
{
    const Request *a = (*(Adapter *const *)left)->claimant, *b = (*(Adapter *const *)right)->claimant;
    return request_goes_before(b, a) - request_goes_before(a, b);
}

/* The shards share the slots, so their queues count as one. */
void adapters_arrange(Scheduler *scheduler)
{
    Adapters *adapters = &scheduler->adapters;
    if (!adapters->loaded.count)
        return;
    for (int32_t i = 0; i < adapters->slot_count; i++)
        adapters->slots[i].is_closed = false;
    for (const Shard *shard = scheduler->shards; shard < state_shards_end(scheduler); shard++)
        gather_claims(adapters, shard);
    if (adapters->claimed.count > 1)
        qsort(adapters->claimed.items, adapters->claimed.count, sizeof(Adapter *), compare_claims);
    for (size_t i = 0; i < adapters->claimed.count; i++)
        if (adapters->claimed.items[i]->slot == NO_ADAPTER_SLOT)
            find_slot(scheduler, adapters->claimed.items[i]->claimant);
    while (adapters->claimed.count)
        adapters->claimed.items[--adapters->claimed.count]->claimant = NULL;
}

bool adapters_take_placed(Scheduler *scheduler, int32_t rank, int32_t slot, Error *error)
{
    const Adapters *adapters = &scheduler->adapters;
    if (slot < 0 || slot >= adapters->slot_count || !adapters->slots[slot].adapter ||
        !rank_set_add(&adapters->slots[slot].filled, rank))
        return error_set(error, ERROR_SYSTEM, "Rank %d filled adapter slot %d, which it was not told to.", rank, slot);
    drop_if_unused(scheduler, adapters->slots[slot].adapter);
    return true;
}

/* Requests */

bool adapters_admit(const Scheduler *scheduler, const Request *request)
{
    if (request->adapter->slot == NO_ADAPTER_SLOT)
        return false;
    const AdapterSlot *slot = &scheduler->adapters.slots[request->adapter->slot];
    return !is_filling(scheduler, slot) && (!slot->is_closed || request->arrival_number < slot->arrival_cutoff);
}

void adapters_note_start(Adapters *adapters, const Request *request)
{
    request->adapter->started_count++;
    adapters->slots[request->adapter->slot].last_use = ++adapters->ticks;
}

void adapters_note_stop(Adapters *adapters, const Request *request)
{
    request->adapter->started_count--;
    adapters->slots[request->adapter->slot].last_use = ++adapters->ticks;
}

void adapters_note_end(Scheduler *scheduler, const Request *request)
{
    request->adapter->request_count--;
    drop_if_unused(scheduler, request->adapter);
}
