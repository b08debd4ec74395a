/* Describes a step as the worker would. Empty when zeroed. */
#pragma once

#include "tests/ops/rig.h"

typedef struct {
    ARRAY(SequenceInput) sequences;
    ARRAY(PrefixGroup) groups;
    ARRAY(int32_t) tokens;
    ARRAY(PageWrite) writes;
} Step;

/* Sequences of one row come first. With no `tokens`, all are 0. */
void step_add(Step *step, int32_t slot, int32_t first_position, const int32_t *tokens, int32_t row_count);
/* Gives a slot the pages from `first_page` on. */
void step_assign_pages(Step *step, int32_t slot, int32_t first_page, int32_t page_count);

/* Writes the Batch's input, empties the step, and returns the narrowest shape that it fits. */
Shape step_send(Rig *rig, Step *step);
