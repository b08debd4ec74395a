/* What a step reads out of the model: the rows that need logits, cut into passes of the head, and the result that is
 * gathered from them. Most steps need one pass. Scoring a long prompt needs many, which reuse the same buffers. */
#pragma once

#include "kernels/tensor.h"
#include "tp_worker/grammar/guess_masks.h"
#include "tp_worker/step/buffers.h"
#include "tp_worker/step/step_plan.h"

typedef struct Readout Readout;

/* One pass, packed and ready to run. */
typedef struct {
    LogitPass logits;
    size_t input_end;    /* in the input buffers; it starts where readout_pack was told to */
    size_t output_bytes; /* to download */
    bool wants_hidden_states;

    /* These write the pass's masks. */
    int32_t mask_count;
    int32_t matcher_count;
    Matcher **matchers;
    uint32_t **masks;
    int32_t tree_count;
    GuessMasks *trees;
} HeadPass;

size_t head_input_capacity(const BatchLimits *limits);
size_t head_output_capacity(const BatchLimits *limits);

/* It lives in `arena`. Only the plan's slots need outlive the call. */
Readout *readout_create(const StepPlan *plan, const StepBuffers *buffers, const Staging *staging,
                        const Tensor *hidden_states, Arena *arena);

/* Whether rows are left for another pass. */
bool readout_has_rows(const Readout *readout);
/* Packs the next pass into the staged input, from `offset` on. The last one must have been gathered. */
HeadPass readout_pack(Readout *readout, size_t offset);
/* Takes in the last pass packed, once its downloads are done. */
void readout_gather(Readout *readout);

/* Once every pass has been gathered. The caller sets the number. */
Pb__StepResult readout_result(Readout *readout);
