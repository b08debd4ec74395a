/* A rank's adapters, as its worker would hold them. It fails the test if the scheduler lets a row run with another
 * adapter than its request's, or overwrites or frees one that is in use. Empty when zeroed. */
#pragma once

#include "proto/worker.pb-c.h"
#include "tests/sim/job.h"

enum {
    FAKE_ADAPTER_SLOTS_MAX = 8,
    FAKE_REQUEST_SLOTS_MAX = 256,
};

#define BAD_FOLDER "bad"

typedef struct {
    uint64_t adapter;
    bool is_filling;
    uint64_t steps_through; /* the last step to read it, plus one */
} FakeAdapterSlot;

typedef struct {
    uint64_t adapter; /* the one that its request asked for, or 0 */
    int32_t adapter_slot;
} FakeTenant;

typedef struct {
    ARRAY(uint64_t) loaded;
    FakeAdapterSlot slots[FAKE_ADAPTER_SLOTS_MAX];
    FakeTenant tenants[FAKE_REQUEST_SLOTS_MAX];
    uint64_t step_count;
    int32_t placements;
    uint64_t pinned; /* an adapter that stays loaded for as long as there are requests, or 0 */
    bool is_released;
} FakeUpkeep;

/* Returns whether the order has an answer. An order that names BAD_FOLDER is refused. */
bool fake_upkeep_obey(FakeUpkeep *upkeep, const Pb__Upkeep *order, uint64_t reported_steps, Pb__UpkeepDone *done);
/* The scheduler is about to be given this answer. */
void fake_upkeep_note_answered(FakeUpkeep *upkeep, const Pb__UpkeepDone *done);
void fake_upkeep_check_step(FakeUpkeep *upkeep, const Pb__Step *step, const JobList *jobs);
