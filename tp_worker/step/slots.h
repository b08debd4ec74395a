/* The host's mirror of the device's slot table. Every index that the scheduler sends is checked against it before the
 * device sees it. A failure here means that the scheduler is broken, and ends the worker. */
#pragma once

#include "common/speculation.h"
#include "kernels/batch.h"
#include "tp_worker/step/sampler.h"

typedef struct {
    int32_t index;
    bool is_admitted;
    bool has_drawn;         /* its last step drew a token, which the device holds */
    uint64_t planned_steps; /* 1 + the number of the last step that named it */
    int32_t length;         /* tokens whose KV is written, or will be by a step in flight, whose guesses all count */
    uint32_t wrong_guesses; /* taken back from it so far; it may wrap */

    int32_t *pages;        /* 0 where there is none */
    int32_t written_pages; /* entries from here on are 0 */
    int32_t checked_pages; /* entries before here are not */
    int32_t first_unsent;  /* the device's copy may differ from here up to end_unsent */
    int32_t end_unsent;

    int32_t window_end; /* the index of its next window page */
    ARRAY(PageWrite) unsent_window_pages;

    Sampler sampler;
} Slot;

typedef struct {
    BatchLimits limits;
    int32_t page_count;
    int32_t context_tokens;
    SamplerContext sampling;
    Speculation speculation;
    int32_t window_page_count;
    Slot *slots;
    int32_t *page_table;
} SlotTable;

/* Fill in the fields before `slots`, then call this. */
void slot_table_start(SlotTable *table);
void slot_table_release(SlotTable *table);

/* Applies a step's admissions and page writes. */
bool slot_table_update(SlotTable *table, const Pb__Step *step, Error *error);

/* Lengthens a slot by the rows that a step gives it, and returns it. */
Slot *slot_table_extend(SlotTable *table, int32_t index, int32_t row_count, uint64_t step_number, Error *error);

static inline int32_t slot_unsent_count(const Slot *slot)
{
    return slot->end_unsent - slot->first_unsent + (int32_t)slot->unsent_window_pages.count;
}

/* Moves up to `room` entries that the device has not been told of into `writes`, and returns how many. */
int32_t slot_take_page_writes(Slot *slot, PageWrite *writes, int32_t room);
