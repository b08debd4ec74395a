#include "tokenizer_proc/upkeep/ledger.h"

#include "proto/message.h"

Ledger ledger_make(const Options *options)
{
    return (Ledger){.weight_version = string_copy(options->weight_version)};
}

void ledger_release(Ledger *ledger)
{
    while (ledger->adapters.count)
        ledger_remove_adapter(ledger, &ledger->adapters.items[ledger->adapters.count - 1]);
    free(ledger->adapters.items);
    free(ledger->weight_version);
    free(ledger->weights_folder);
}

bool ledger_is_open(const Ledger *ledger)
{
    return !ledger->pause && !ledger->is_changing && !ledger->are_weights_blank && !ledger->is_kv_cache_released;
}

bool ledger_check_memory(const Ledger *ledger, Error *error)
{
    if (ledger->are_weights_released || ledger->is_kv_cache_released)
        return error_set(error, ERROR_UNAVAILABLE,
                         "The memory of the %s is released. /resume_memory_occupation takes it again.",
                         ledger->are_weights_released ? "weights" : "KV cache");
    if (ledger->are_weights_blank)
        return error_set(error, ERROR_UNAVAILABLE,
                         "The weights were released, and have not been read again. /update_weights_from_disk loads "
                         "others if their files have changed.");
    return true;
}

const LoadedAdapter *ledger_find_adapter(const Ledger *ledger, Text name)
{
    for (size_t i = 0; i < ledger->adapters.count; i++)
        if (text_is(name, ledger->adapters.items[i].name))
            return &ledger->adapters.items[i];
    return NULL;
}

void ledger_add_adapter(Ledger *ledger, LoadedAdapter adapter)
{
    adapter.name = string_copy(adapter.name);
    adapter.folder = string_copy(adapter.folder);
    array_push(&ledger->adapters, adapter);
}

void ledger_remove_adapter(Ledger *ledger, const LoadedAdapter *adapter)
{
    size_t index = (size_t)(adapter - ledger->adapters.items);
    free(adapter->name);
    free(adapter->folder);
    memmove(&ledger->adapters.items[index], adapter + 1, (--ledger->adapters.count - index) * sizeof *adapter);
}

Pb__Upkeep ledger_order(Pb__Upkeep__Kind kind, const char *folder, uint64_t fingerprint)
{
    Pb__Upkeep order = PB__UPKEEP__INIT;
    order.kind = kind;
    order.folder = (char *)folder;
    order.has_fingerprint = true;
    order.fingerprint = fingerprint;
    return order;
}

Pb__Upkeep ledger_adapter_order(Pb__Upkeep__Kind kind, const LoadedAdapter *adapter)
{
    Pb__Upkeep order = ledger_order(kind, adapter->folder, adapter->fingerprint);
    order.has_adapter_id = order.has_is_pinned = true;
    order.adapter_id = adapter->id;
    order.is_pinned = adapter->is_pinned;
    return order;
}

Pb__Upkeep ledger_memory_order(Pb__Upkeep__Kind kind, bool weights, bool kv_cache)
{
    Pb__Upkeep order = ledger_order(kind, NULL, 0);
    order.has_weights = order.weights = weights;
    order.has_kv_cache = order.kv_cache = kv_cache;
    return order;
}

static Pb__Control control_of(Pb__Upkeep order, Arena *arena)
{
    Pb__Control control = PB__CONTROL__INIT;
    control.kind = PB__CONTROL__KIND__UPKEEP;
    control.upkeep = message_copy(arena, &order.base);
    return control;
}

size_t ledger_list_orders(void *context, Arena *arena, Pb__Control **controls)
{
    enum {
        OTHER_ORDERS_MAX = 3,
    };
    const Ledger *ledger = context;
    Pb__Control *next = *controls = ARENA_ARRAY(arena, Pb__Control, ledger->adapters.count + OTHER_ORDERS_MAX);
    Pb__Upkeep__Kind kind = ledger->weights_folder ? PB__UPKEEP__KIND__COMMIT_WEIGHTS : PB__UPKEEP__KIND__CHECK_WEIGHTS;
    *next++ = control_of(ledger_order(kind, ledger->weights_folder, ledger->weights_fingerprint), arena);
    for (size_t i = 0; i < ledger->adapters.count; i++)
        *next++ = control_of(ledger_adapter_order(PB__UPKEEP__KIND__LOAD_ADAPTER, &ledger->adapters.items[i]), arena);
    if (ledger->are_weights_released || ledger->is_kv_cache_released)
        *next++ = control_of(ledger_memory_order(PB__UPKEEP__KIND__RELEASE_MEMORY, ledger->are_weights_released,
                                                 ledger->is_kv_cache_released),
                             arena);
    if (ledger->pause) {
        pb__control__init(next);
        next++->kind = PB__CONTROL__KIND__PAUSE;
    }
    return (size_t)(next - *controls);
}
