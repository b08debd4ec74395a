/* Makes the CPU backend behave as a GPU's does. Work waits in a queue and is done one item for each poll of a fence, so
 * staging memory that is reused too soon changes the results. It captures graphs, so steps are padded. Activations
 * start as NaN. One at a time. */
#pragma once

#include "kernels/backend.h"

enum {
    NAN_BYTE = 0xff, /* a float of any width that is made of these is NaN */
};

typedef struct {
    int32_t replays;
    int32_t split_replays;
    int32_t guessing_replays; /* these two are not among the replays */
    int32_t accepting_replays;
    int32_t replays_with_prefix_groups;
    int32_t most_fences_pending;
} QueueCounts;

/* The counts are updated until the backend is destroyed. */
void queued_backend_convert(Backend *backend, QueueCounts *counts);
