/* Runs steps on the device, up to STEPS_IN_FLIGHT_MAX at a time. A step is one upload, the forward pass, the head, one
 * download and a fence. Results are reported in order. After any failure, the runner is good only for runner_destroy.
 */
#pragma once

#include "dp_attention/layout.h"
#include "tp_worker/feed/feeder.h"
#include "tp_worker/models/model.h"
#include "tp_worker/speculate/speculator.h"
#include "tp_worker/step/buffers.h"
#include "tp_worker/step/sampler.h"
#include "tp_worker/trace.h"

typedef struct Runner Runner;

/* Everything is borrowed, and has its memory. */
typedef struct {
    Backend *backend;
    const Model *model;
    const StepBuffers *buffers;
    Feeder *feeder; /* or NULL */
    Trace *trace;
    SamplerContext sampling;
    int32_t page_count;
    int32_t window_page_count;
    int32_t context_tokens;
    Layout layout;
    int32_t shard;
    bool groups_prefixes;
    Speculator *speculator; /* or NULL */

    /* The result is valid during the call. */
    bool (*report)(void *context, Pb__StepResult *result, Error *error);
    void *context;
} RunnerConfig;

/* Warms the device up and captures graphs. All ranks must do so together. */
Runner *runner_create(const RunnerConfig *config, Error *error);
void runner_destroy(Runner *runner);

/* Queues a step. It waits for earlier ones, and reports them, only where it must: for room, for the tokens that masks
 * depend on, and between passes of the head. */
bool runner_launch(Runner *runner, const Pb__Step *step, Error *error);

/* Reports the steps that have finished. Never blocks. */
bool runner_poll(Runner *runner, Error *error);
/* Waits for all steps in flight, and reports them. */
bool runner_drain(Runner *runner, Error *error);
bool runner_is_busy(const Runner *runner);
