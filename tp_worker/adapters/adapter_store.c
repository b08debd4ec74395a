#include "tp_worker/adapters/adapter_store.h"

#include <inttypes.h>

#include "common/arithmetic.h"
#include "common/fingerprint.h"
#include "common/limits.h"
#include "common/lora_options.h"
#include "tp_worker/adapters/adapter_image.h"
#include "tp_worker/adapters/peft_config.h"
#include "tp_worker/errand.h"

enum {
    DEFAULT_RANK_MAX = 64,
    STAGING_BYTES = 1 << 20,
    /* A step's copy of the table is written before the runner has waited for the oldest step in flight. */
    TABLE_COPIES = STEPS_IN_FLIGHT_MAX + 1,
};

typedef struct {
    uint64_t id;
    AdapterImage image;
} HeldAdapter;

typedef struct {
    AdapterStore *store;
    AdapterImage image; /* borrowed while it is being filled */
    char *staging;
    bool is_filled;
    Errand errand;
} DeviceSlot;

struct AdapterStore {
    Backend *backend;
    const Model *model;
    const AdapterSites *sites; /* its own */
    ARRAY(HeldAdapter) held;
    DeviceSlot *slots;
    int32_t placing_count;

    int32_t *slot_adapters; /* for each request's slot */
    int32_t *staged_tables;

    HeldAdapter incoming;
    char *incoming_folder;
    uint64_t incoming_fingerprint;
};

static bool find_largest_rank(const Options *options, int32_t *rank, Error *error)
{
    Arena arena = {0};
    LoraPaths paths = lora_options_paths(options, &arena);
    bool ok = true;
    *rank = paths.count ? 1 : DEFAULT_RANK_MAX;
    for (size_t i = 0; ok && i < paths.count; i++) {
        PeftConfig config;
        ok = peft_config_read(&config, paths.items[i].folder, error) ||
             error_prefix(error, "--lora-paths takes local folders of PEFT adapters");
        *rank = MAX(*rank, config.largest_rank);
        peft_config_release(&config);
    }
    arena_release(&arena);
    return ok;
}

bool adapter_store_plan(const Options *options, AdapterLimits *limits, Error *error)
{
    *limits = (AdapterLimits){0};
    if (!options->enable_lora)
        return true;
    int32_t rank = options->max_lora_rank;
    if (!rank && !find_largest_rank(options, &rank, error))
        return false;
    *limits = (AdapterLimits){options->max_loras_per_batch, LOW_RANK_PADDED(rank), lora_options_targets(options)};
    return true;
}

AdapterStore *adapter_store_create(Backend *backend, const Model *model, Error *error)
{
    const AdapterSites *sites = &model->adapters;
    size_t slot_count = (size_t)sites->limits.slot_count, table_bytes = tensor_bytes(sites->slot_adapters);
    char *block = backend->allocate(backend, adapter_sites_bytes(sites), error);
    char *staging =
        block ? backend->allocate_staging(backend, slot_count * STAGING_BYTES + TABLE_COPIES * table_bytes, error)
              : NULL;
    if (!staging) {
        error_write_prefix(error, "The adapters' slots do not fit (lower --max-loras-per-batch or --max-lora-rank)");
        return NULL;
    }
    adapter_sites_bind(sites, block);
    AdapterStore *store = NEW(AdapterStore);
    *store = (AdapterStore){backend,
                            model,
                            sites,
                            .slots = NEW_ARRAY(DeviceSlot, slot_count),
                            .slot_adapters = memory_allocate(table_bytes, 1),
                            .staged_tables = (int32_t *)(staging + slot_count * STAGING_BYTES)};
    for (size_t i = 0; i < slot_count; i++) {
        store->slots[i].store = store;
        store->slots[i].staging = staging + i * STAGING_BYTES;
    }
    return store;
}

void adapter_store_destroy(AdapterStore *store)
{
    if (!store)
        return;
    for (int32_t i = 0; i < store->sites->limits.slot_count; i++)
        errand_finish(&store->slots[i].errand, &(Error){0});
    for (size_t i = 0; i < store->held.count; i++)
        adapter_image_release(&store->held.items[i].image);
    adapter_image_release(&store->incoming.image);
    free(store->incoming_folder);
    free(store->held.items);
    free(store->slots);
    free(store->slot_adapters);
    free(store);
}

/* Host memory */

static HeldAdapter *find_held(const AdapterStore *store, uint64_t id)
{
    for (size_t i = 0; i < store->held.count; i++)
        if (store->held.items[i].id == id)
            return &store->held.items[i];
    return NULL;
}

void adapter_store_expect(AdapterStore *store, const Pb__Upkeep *order)
{
    free(store->incoming_folder);
    store->incoming.id = order->adapter_id;
    store->incoming_folder = string_copy(order->folder ? order->folder : "");
    store->incoming_fingerprint = order->fingerprint;
}

bool adapter_store_load(void *context, Error *error)
{
    AdapterStore *store = context;
    const char *folder = store->incoming_folder;
    uint64_t fingerprint;
    bool ok =
        adapter_image_read(&store->incoming.image, store->model, folder, error) &&
        fingerprint_adapter(folder, &fingerprint, error) &&
        (fingerprint == store->incoming_fingerprint ||
         error_set(error, ERROR_BAD_REQUEST,
                   "The adapter in %s has changed since the server first read it, or differs between hosts.", folder));
    if (!ok)
        adapter_image_release(&store->incoming.image);
    return ok;
}

void adapter_store_keep(AdapterStore *store)
{
    if (find_held(store, store->incoming.id))
        adapter_image_release(&store->incoming.image);
    else
        array_push(&store->held, store->incoming);
    store->incoming = (HeldAdapter){0};
}

void adapter_store_unload(AdapterStore *store, uint64_t id)
{
    HeldAdapter *held = find_held(store, id);
    if (!held)
        return;
    adapter_image_release(&held->image);
    *held = store->held.items[--store->held.count];
}

/* Device slots */

static bool fill_slot(void *context, Error *error)
{
    const DeviceSlot *slot = context;
    const AdapterStore *store = slot->store;
    for (size_t i = 0; i < slot->image.site_count; i++) {
        const SiteImage *site = &slot->image.sites[i];
        const Tensor *slots = store->sites->sites.items[i].slots;
        char *target = (char *)slots->data + (size_t)(slot - store->slots) * tensor_row_bytes(slots);
        for (size_t offset = 0; offset < site->bytes; offset += STAGING_BYTES) {
            size_t bytes = MIN(site->bytes - offset, STAGING_BYTES);
            memcpy(slot->staging, (const char *)site->header + offset, bytes);
            if (!store->backend->store(store->backend, target + offset, slot->staging, bytes, error))
                return false;
        }
    }
    return true;
}

static DeviceSlot *slot_at(const AdapterStore *store, int32_t index)
{
    return index >= 0 && index < store->sites->limits.slot_count ? &store->slots[index] : NULL;
}

bool adapter_store_place(AdapterStore *store, const Pb__Upkeep *order, Error *error)
{
    const HeldAdapter *held = find_held(store, order->adapter_id);
    DeviceSlot *slot = slot_at(store, order->adapter_slot);
    if (!held || !slot || slot->errand.is_out)
        return error_set(error, ERROR_SYSTEM, "The scheduler cannot place adapter %" PRIu64 " in slot %d.",
                         order->adapter_id, order->adapter_slot);
    slot->image = held->image;
    slot->is_filled = false;
    store->placing_count++;
    errand_start(&slot->errand, fill_slot, slot);
    return true;
}

bool adapter_store_is_placing(const AdapterStore *store)
{
    return store->placing_count > 0;
}

bool adapter_store_poll(AdapterStore *store, int32_t *slot, Error *error)
{
    *slot = NO_ADAPTER;
    for (int32_t i = 0; store->placing_count && i < store->sites->limits.slot_count; i++) {
        if (errand_is_back(&store->slots[i].errand)) {
            *slot = i;
            store->placing_count--;
            store->slots[i].is_filled = true;
            return errand_finish(&store->slots[i].errand, error);
        }
    }
    return true;
}

bool adapter_store_admit(AdapterStore *store, const Pb__Step *step, Error *error)
{
    const Tensor *table = store->sites->slot_adapters;
    bool has_changed = false;
    for (size_t i = 0; i < step->n_admissions; i++) {
        const Pb__Admission *admission = step->admissions[i];
        int32_t adapter = admission->has_adapter_slot ? admission->adapter_slot : NO_ADAPTER;
        const DeviceSlot *slot = slot_at(store, adapter);
        if (admission->slot < 0 || admission->slot >= table->columns ||
            (admission->has_adapter_slot && !(slot && slot->is_filled)))
            return error_set(error, ERROR_SYSTEM, "The scheduler cannot give slot %d the adapter in slot %d.",
                             admission->slot, adapter);
        has_changed |= store->slot_adapters[admission->slot] != adapter;
        store->slot_adapters[admission->slot] = adapter;
    }
    if (!has_changed)
        return true;
    int32_t *staged = store->staged_tables + step->number % TABLE_COPIES * (size_t)table->columns;
    memcpy(staged, store->slot_adapters, tensor_bytes(table));
    return store->backend->upload(store->backend, table->data, staged, tensor_bytes(table), error);
}
