#include "tp_worker/upkeep/caretaker.h"

#include "tp_worker/errand.h"
#include "tp_worker/upkeep/weight_keeper.h"

struct Caretaker {
    WeightKeeper weights;
    AdapterStore *adapters; /* NULL without LoRA */
    Errand errand;          /* stages weights, or loads an adapter */
    CaretakerOutlet *outlet;
    void *context;
};

Caretaker *caretaker_create(const Rank *rank, CaretakerOutlet *outlet, void *context)
{
    Caretaker *caretaker = NEW(Caretaker);
    *caretaker = (Caretaker){weight_keeper_make(rank), rank->adapters, .outlet = outlet, .context = context};
    return caretaker;
}

void caretaker_destroy(Caretaker *caretaker)
{
    if (!caretaker)
        return;
    errand_finish(&caretaker->errand, &(Error){0});
    weight_keeper_release(&caretaker->weights);
    free(caretaker);
}

static bool answer(const Caretaker *caretaker, int32_t adapter_slot, const Error *refusal, Error *error)
{
    Pb__UpkeepDone done = PB__UPKEEP_DONE__INIT;
    done.has_adapter_slot = adapter_slot != NO_ADAPTER;
    done.adapter_slot = adapter_slot;
    done.refusal = refusal ? (char *)refusal->message : NULL;
    Pb__FromWorker message = PB__FROM_WORKER__INIT;
    message.upkeep_done = &done;
    return caretaker->outlet(caretaker->context, &message, error);
}

/* `error` holds the cause of any outcome but success. */
static bool report(const Caretaker *caretaker, UpkeepOutcome outcome, Error *error)
{
    if (outcome == UPKEEP_DONE)
        return answer(caretaker, NO_ADAPTER, NULL, error);
    Error cause = *error;
    return outcome == UPKEEP_REFUSED && answer(caretaker, NO_ADAPTER, &cause, error);
}

static bool obey_adapter_order(Caretaker *caretaker, const Pb__Upkeep *order, Error *error)
{
    if (!caretaker->adapters)
        return error_set(error, ERROR_SYSTEM, "The scheduler named an adapter, and this rank has LoRA off.");
    if (order->kind == PB__UPKEEP__KIND__PLACE_ADAPTER)
        return adapter_store_place(caretaker->adapters, order, error);
    if (order->kind == PB__UPKEEP__KIND__UNLOAD_ADAPTER) {
        adapter_store_unload(caretaker->adapters, order->adapter_id);
    } else {
        adapter_store_expect(caretaker->adapters, order);
        errand_start(&caretaker->errand, adapter_store_load, caretaker->adapters);
    }
    return true;
}

bool caretaker_obey(Caretaker *caretaker, const Pb__Upkeep *order, Error *error)
{
    WeightKeeper *weights = &caretaker->weights;
    bool may_overlap =
        order->kind == PB__UPKEEP__KIND__PLACE_ADAPTER || order->kind == PB__UPKEEP__KIND__UNLOAD_ADAPTER;
    if (caretaker->errand.is_out && !may_overlap)
        return error_set(error, ERROR_SYSTEM, "The scheduler gave an order before the last one was answered.");
    switch (order->kind) {
    case PB__UPKEEP__KIND__STAGE_WEIGHTS:
        weight_keeper_expect(weights, order);
        errand_start(&caretaker->errand, weight_keeper_stage, weights);
        return true;
    case PB__UPKEEP__KIND__COMMIT_WEIGHTS:
        return report(caretaker, weight_keeper_commit(weights, order, error), error);
    case PB__UPKEEP__KIND__DISCARD_WEIGHTS:
        weight_keeper_discard(weights);
        return report(caretaker, UPKEEP_DONE, error);
    case PB__UPKEEP__KIND__RELEASE_MEMORY:
        return report(caretaker, weight_keeper_release_memory(weights, order, error), error);
    case PB__UPKEEP__KIND__RESUME_MEMORY:
        return report(caretaker, weight_keeper_resume_memory(weights, order, error), error);
    case PB__UPKEEP__KIND__REFILL_WEIGHTS:
        return report(caretaker, weight_keeper_refill(weights, error), error);
    case PB__UPKEEP__KIND__LOAD_ADAPTER:
    case PB__UPKEEP__KIND__UNLOAD_ADAPTER:
    case PB__UPKEEP__KIND__PLACE_ADAPTER:
        return obey_adapter_order(caretaker, order, error);
    default:
        return error_set(error, ERROR_SYSTEM, "The scheduler gave an order of kind %d, which is not for a rank.",
                         (int)order->kind);
    }
}

bool caretaker_is_busy(const Caretaker *caretaker)
{
    return caretaker->errand.is_out || (caretaker->adapters && adapter_store_is_placing(caretaker->adapters));
}

bool caretaker_poll(Caretaker *caretaker, Error *error)
{
    if (errand_is_back(&caretaker->errand)) {
        bool ok = errand_finish(&caretaker->errand, error);
        if (ok && caretaker->errand.work == adapter_store_load)
            adapter_store_keep(caretaker->adapters);
        return report(caretaker, ok ? UPKEEP_DONE : UPKEEP_REFUSED, error);
    }
    int32_t slot = NO_ADAPTER;
    if (caretaker->adapters && !adapter_store_poll(caretaker->adapters, &slot, error))
        return false;
    return slot == NO_ADAPTER || answer(caretaker, slot, NULL, error);
}
