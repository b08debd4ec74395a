/* The tokenizer process's part: it words jobs as Submits, and checks what comes back against the toy model. */
#pragma once

#include "common/arena.h"
#include "tests/sim/job.h"

typedef struct {
    int32_t vocabulary_size;
    int32_t request_tokens_max;
    int32_t prompt_tokens_max;
    bool bounds_queue;
} FrontLimits;

Job *job_create(uint64_t id, const JobSpec *spec);
void job_destroy(Job *job);

Pb__Submit *job_submit(const Job *job, Arena *arena);
/* Ends a cancelled job whose scheduler was lost before it answered. */
void job_abandon(Job *job, const FrontLimits *limits);
/* Fails the test if the job has already finished, or now finishes with anything but what it was owed. */
void job_take_output(Job *job, const Pb__Output *output, uint64_t retired_steps, const FrontLimits *limits);
