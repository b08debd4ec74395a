/* The memory that steps pass through, all taken at start-up and freed with the backend. */
#pragma once

#include "common/limits.h"
#include "kernels/backend.h"

/* On the host. Each step in flight has its own, since its copies may not have run when the next is packed. */
typedef struct {
    char *input;         /* a StepInput, then the rows, biases and chosen tokens of one pass of the head */
    char *second_input;  /* the StepInput of a split step's second half */
    char *output;        /* that pass's results, then its scores */
    char *hidden_states; /* NULL unless they can be asked for */
} Staging;

typedef struct {
    Batch batch; /* its kv_tokens come with the KV pool */
    /* Where steps are split. It shares the slot table, and its rows lie in the first batch's arrays. */
    Batch second_batch;
    int32_t second_half_row; /* 0 where they are not */
    bool has_trees;          /* of guesses */
    Staging staging[STEPS_IN_FLIGHT_MAX];
    /* Masks are built only once all earlier work is done, so one buffer serves every step. */
    uint32_t *staged_masks;
    int32_t mask_words;

    /* On the device, where the order of the queue keeps steps apart. */
    char *input;
    char *second_input;
    char *output;
    uint32_t *masks;
    size_t device_bytes;
} StepBuffers;

/* Works out the sizes, and takes no memory. */
StepBuffers step_buffers_plan(const BatchLimits *limits, int32_t vocabulary_size, int32_t second_half_row,
                              bool has_trees);
/* `hidden_states` is the tensor that they are read from, or NULL. */
bool step_buffers_allocate(StepBuffers *buffers, Backend *backend, const Tensor *hidden_states, Error *error);
