/* Bounds that more than one process relies on. The tokenizer process enforces them; the others assume them. */
#pragma once

enum {
    TOP_LOGPROBS_MAX = 128,    /* most likely tokens reported for one position */
    CHOSEN_LOGPROBS_MAX = 128, /* named tokens reported for one position */
    LOGIT_BIASES_MAX = 1024,   /* for one request */
    STOP_TOKENS_MAX = 256,     /* for one request, the model's own included */
    STEPS_IN_FLIGHT_MAX = 2,
    LAYERS_MAX = 1024,
    RANKS_MAX = 256,                /* in one instance */
    OVERLAP_COLLECTIVE_BLOCKS = 16, /* the SMs that two-batch overlap leaves to NCCL */
};
