/* The RowNotes of one sequence in one step. */
#pragma once

#include "tp_worker/feed/slot_media.h"
#include "tp_worker/models/notes.h"
#include "tp_worker/step/step_plan.h"

static inline int32_t place_in_pool(const Slot *slot, int32_t position, int32_t page_tokens)
{
    return slot->pages[position / page_tokens] * page_tokens + position % page_tokens;
}

/* `notes` has all the step's rows, and is zeroed. */
bool row_notes_write(RowNote *notes, const PlannedSequence *sequence, const SlotMedia *media,
                     const EncoderConfig *config, int32_t page_tokens, Error *error);
