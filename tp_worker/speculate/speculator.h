/* A rank's part in speculative decoding (kernels/guess.h). Around each step it queues the work that makes guesses,
 * accepts them, and keeps a draft model up with the target. It never waits for the device, but for a grammar. */
#pragma once

#include "common/limits.h"
#include "tp_worker/speculate/drafter.h"
#include "tp_worker/step/step_plan.h"

/* On the host, for one step in flight. */
typedef struct {
    Guesser *guessers;
    DraftSequence *draft_sequences;
    StepInput *page_writes;
    GuessNode *nodes; /* downloaded */
    int32_t guesser_count;
    bool has_grammar;
} GuessStaging;

/* It points into itself, so it must not move. Off when zeroed. */
typedef struct {
    Speculation speculation;
    BatchLimits limits;
    GuessTable table;
    Drafter drafter;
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
/* After each pass of the head. */
bool speculator_accept(Speculator *speculator, const LogitPass *pass, Error *error);
bool speculator_finish(Speculator *speculator, const StepPlan *plan, Error *error);
