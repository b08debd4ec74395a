#include "tests/sim/fake_upkeep.h"

#include <string.h>

#include "tests/unit/expect.h"

static size_t find_loaded(const FakeUpkeep *upkeep, uint64_t adapter)
{
    size_t i = 0;
    while (i < upkeep->loaded.count && upkeep->loaded.items[i] != adapter)
        i++;
    return i;
}

static void vacate(FakeAdapterSlot *slot, uint64_t reported_steps)
{
    EXPECT(!slot->is_filling && slot->steps_through <= reported_steps, "adapter %d lost its slot while in use",
           (int)slot->adapter);
    *slot = (FakeAdapterSlot){0};
}

static void unload(FakeUpkeep *upkeep, uint64_t adapter, uint64_t reported_steps)
{
    size_t index = find_loaded(upkeep, adapter);
    if (index < upkeep->loaded.count)
        upkeep->loaded.items[index] = upkeep->loaded.items[--upkeep->loaded.count];
    for (size_t i = 0; i < COUNT_OF(upkeep->slots); i++)
        if (upkeep->slots[i].adapter == adapter)
            vacate(&upkeep->slots[i], reported_steps);
}

static void place(FakeUpkeep *upkeep, const Pb__Upkeep *order, uint64_t reported_steps)
{
    assert_in_range(order->adapter_slot, 0, FAKE_ADAPTER_SLOTS_MAX - 1);
    EXPECT(find_loaded(upkeep, order->adapter_id) < upkeep->loaded.count, "an adapter that is not loaded was placed");
    uint64_t evicted = upkeep->slots[order->adapter_slot].adapter;
    EXPECT(!evicted || evicted != upkeep->pinned, "a pinned adapter was evicted");
    vacate(&upkeep->slots[order->adapter_slot], reported_steps);
    upkeep->slots[order->adapter_slot] = (FakeAdapterSlot){order->adapter_id, .is_filling = true};
    upkeep->placements++;
}

bool fake_upkeep_obey(FakeUpkeep *upkeep, const Pb__Upkeep *order, uint64_t reported_steps, Pb__UpkeepDone *done)
{
    pb__upkeep_done__init(done);
    if (order->folder && strcmp(order->folder, BAD_FOLDER) == 0) {
        done->refusal = "The folder is bad.";
    } else if (order->kind == PB__UPKEEP__KIND__LOAD_ADAPTER) {
        array_push(&upkeep->loaded, order->adapter_id);
        upkeep->pinned = order->is_pinned ? order->adapter_id : upkeep->pinned;
    } else if (order->kind == PB__UPKEEP__KIND__UNLOAD_ADAPTER) {
        unload(upkeep, order->adapter_id, reported_steps);
    } else if (order->kind == PB__UPKEEP__KIND__PLACE_ADAPTER) {
        place(upkeep, order, reported_steps);
        done->has_adapter_slot = true;
        done->adapter_slot = order->adapter_slot;
    } else if (order->kind == PB__UPKEEP__KIND__COMMIT_WEIGHTS || order->kind == PB__UPKEEP__KIND__RELEASE_MEMORY) {
        EXPECT(reported_steps == upkeep->step_count, "memory changed under a step in flight");
        upkeep->is_released |= order->kind == PB__UPKEEP__KIND__RELEASE_MEMORY;
    } else if (order->kind == PB__UPKEEP__KIND__RESUME_MEMORY) {
        upkeep->is_released = false;
    }
    return order->kind != PB__UPKEEP__KIND__UNLOAD_ADAPTER;
}

void fake_upkeep_note_answered(FakeUpkeep *upkeep, const Pb__UpkeepDone *done)
{
    if (done->has_adapter_slot)
        upkeep->slots[done->adapter_slot].is_filling = false;
}

void fake_upkeep_check_step(FakeUpkeep *upkeep, const Pb__Step *step, const JobList *jobs)
{
    EXPECT(!upkeep->is_released, "a step ran on memory that is released");
    upkeep->step_count = step->number + 1;
    for (size_t i = 0; i < step->n_admissions; i++) {
        const Pb__Admission *admission = step->admissions[i];
        uint64_t adapter = jobs->items[admission->sampling->top_k]->spec.adapter;
        assert_in_range(admission->slot, 0, FAKE_REQUEST_SLOTS_MAX - 1);
        assert_int_equal(admission->has_adapter_slot, adapter != 0);
        upkeep->tenants[admission->slot] = (FakeTenant){adapter, admission->adapter_slot};
    }
    for (size_t i = 0; i < step->n_slots; i++) {
        const FakeTenant *tenant = &upkeep->tenants[step->slots[i]];
        if (!tenant->adapter)
            continue;
        FakeAdapterSlot *slot = &upkeep->slots[tenant->adapter_slot];
        EXPECT(slot->adapter == tenant->adapter && !slot->is_filling, "a row ran without its adapter");
        slot->steps_through = upkeep->step_count;
    }
}
