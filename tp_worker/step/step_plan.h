/* A Step, checked and put in the device's order. It follows from the Step and the slot table alone, so every rank
 * arrives at the same plan. */
#pragma once

#include "common/arena.h"
#include "kernels/guess.h"
#include "proto/followers.h"
#include "tp_worker/step/slots.h"

typedef struct {
    Slot *slot;
    int32_t first_row;
    int32_t row_count;
    int32_t first_position;
    const int32_t *tokens; /* borrowed from the Step; NULL for the one token that the device holds */
    int32_t follower;

    /* Under speculation, `first_position` is too high by the wrong guesses of any step in flight. */
    int32_t guess_depth;
    int32_t guesser;
    const GuessNode *guesses; /* one for each row, once they are downloaded; NULL if it makes none */
    LogitResult *drawn;       /* on the device, one for each of them */

    /* A split step may cut a sequence in two. */
    int32_t leading_rows; /* in the first half; 0 if it is not cut */
    int32_t first_trailing_row;
} PlannedSequence;

/* Where the head finds one of a sequence's rows. */
static inline int32_t planned_sequence_row(const PlannedSequence *sequence, int32_t offset)
{
    bool trails = sequence->leading_rows > 0 && offset >= sequence->leading_rows;
    return trails ? sequence->first_trailing_row + offset - sequence->leading_rows : sequence->first_row + offset;
}

/* An empty batch when zeroed. */
typedef struct {
    BatchCounts counts;
    PlannedSequence *sequences; /* in the Step's order */
    PlannedSequence **order;    /* in the device's */
    PrefixGroup prefix_groups[PREFIX_GROUPS_MAX];
    bool speculates; /* only the device knows where a decoding sequence has got to */
} StepPlan;

/* Applies the step to `table`. The plan lives in `arena`. */
bool step_plan_make(StepPlan *plan, SlotTable *table, const Pb__Step *step, bool groups_prefixes, Arena *arena,
                    Error *error);

/* Deals the rows of a plan with no prefix groups into two halves, which are packed and run in its place. The plan is
 * left to say where the head finds each row, given that the second half's begin at `second_half_row`. */
void step_plan_split(StepPlan *plan, int32_t second_half_row, StepPlan *halves, Arena *arena);

/* The exact shape, with no padding. */
Shape step_plan_shape(const StepPlan *plan, const BatchLimits *limits);

/* A StepInput has room for only so many page writes. While a plan has more, they must go ahead in empty batches. */
bool step_plan_fits(const StepPlan *plan, const BatchLimits *limits);
size_t step_input_capacity(const BatchLimits *limits);

/* Both write a StepInput and return its size: the whole plan, or an empty batch with the next of its page writes. */
size_t step_plan_pack(const StepPlan *plan, const BatchLimits *limits, StepInput *input);
size_t step_plan_pack_page_writes(const StepPlan *plan, const BatchLimits *limits, StepInput *input);
