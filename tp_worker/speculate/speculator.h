/* A rank's part in speculative decoding (kernels/guess.h). Around each step it queues the work that makes guesses,
 * accepts them, and keeps a draft model up with the target. It never waits for the device, but for a grammar. */
#pragma once

#include "common/limits.h"
#include "tp_worker/speculate/round.h"
#include "tp_worker/step/step_plan.h"

/* On the host, for one step in flight. */
typedef struct {
    GuessInput *input;
    Guesser *guessers; /* that follow it */
    StepInput *page_writes;
    GuessNode *nodes; /* downloaded */
    bool has_grammar;
} GuessStaging;

/* It points into itself, so it must not move. Off when zeroed. */
typedef struct {
    Speculation speculation;
    BatchLimits limits;
    GuessTable table;
    Drafter drafter;
    Round round;
    size_t device_bytes; /* of the table */

    Backend *backend;
    const Model *target;
    const StepBuffers *buffers;
    GuessStaging staging[STEPS_IN_FLIGHT_MAX];
    const GuessStaging *launching;
} Speculator;

static inline bool speculator_is_on(const Speculator *speculator)
{
    return speculator && speculator->speculation.kind != SPECULATION_NONE;
}

/* Setting up, in this order. The first adds to the target's placement, before the target is recorded. */
bool speculator_start(Speculator *speculator, const DraftSource *source, ModelPlacement *placement, Error *error);
void speculator_record(Speculator *speculator, Model *target, const ModelPlacement *placement);
bool speculator_allocate(Speculator *speculator, Backend *backend, const StepBuffers *buffers, Error *error);
/* On a backend that captures, once the weights are loaded. It also takes NULL. */
bool speculator_capture(Speculator *speculator, const Layout *layout, Error *error);
size_t speculator_working_bytes(const Speculator *speculator);
/* Before the backend is destroyed. */
void speculator_release(Speculator *speculator);

/* A step, in this order. Without speculation, and given NULL, they do nothing.
 * The first tells the plan's sequences where their guesses will be found. */
void speculator_plan(Speculator *speculator, StepPlan *plan, uint64_t step_number);
/* Before the step's input is packed. */
bool speculator_guess(Speculator *speculator, const StepPlan *plan, Error *error);
/* For a step in which a sequence with a grammar guesses: returns once the guesses have reached the host. */
bool speculator_await_guesses(Speculator *speculator, Error *error);
/* After the last pass of the head. */
bool speculator_finish(Speculator *speculator, const StepPlan *plan, Error *error);
