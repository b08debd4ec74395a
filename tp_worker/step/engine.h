/* Runs steps on the device, up to STEPS_IN_FLIGHT_MAX at a time. A step is one upload, the forward pass, the head, one
 * download and a fence. Results are reported in order. After any failure, the engine is good only for engine_destroy.
 */
#pragma once

#include "tp_worker/models/model.h"
#include "tp_worker/step/buffers.h"
#include "tp_worker/step/sampler.h"
#include "tp_worker/trace.h"

typedef struct Engine Engine;

/* Everything is borrowed, and has its memory. */
typedef struct {
    Backend *backend;
    const Model *model;
    const StepBuffers *buffers;
    Trace *trace;
    SamplerContext sampling;
    int32_t page_count;
    int32_t context_tokens;
    int32_t graph_rows; /* the largest decode step to capture; 0 captures nothing */
    bool groups_prefixes;

    /* The result is valid during the call. */
    bool (*report)(void *context, Pb__StepResult *result, Error *error);
    void *context;
} EngineConfig;

/* Warms the device up and captures graphs. All ranks must do so together. */
Engine *engine_create(const EngineConfig *config, Error *error);
void engine_destroy(Engine *engine);

/* Queues a step. It waits for earlier ones, and reports them, only where it must: for room, for the tokens that masks
 * depend on, and between passes of the head. */
bool engine_launch(Engine *engine, const Pb__Step *step, Error *error);

/* Reports the steps that have finished. Never blocks. */
bool engine_poll(Engine *engine, Error *error);
/* Waits for all steps in flight, and reports them. */
bool engine_drain(Engine *engine, Error *error);
bool engine_is_busy(const Engine *engine);
