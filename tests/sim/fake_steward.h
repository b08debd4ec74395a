/* The tokenizer process's ledger: it changes a server's adapters and weights, pauses it, and restores all that after a
 * restart. Nothing here waits, so that several servers can share one clock. */
#pragma once

#include "tests/sim/simulation.h"

enum {
    STEWARD_ADAPTERS = 4,
};

/* An adapter's fingerprint is its id, and that of the weights is their number. */
typedef struct {
    Simulation *simulation;
    uint64_t adapters[STEWARD_ADAPTERS]; /* all 0 without LoRA */
    uint64_t last_adapter;
    bool pins_first; /* which is then never replaced */
    int32_t weights;
    int32_t wanted_weights;
    int32_t update_count;
    bool is_paused;
    bool is_released;
    bool awaits_answers;
    bool owes_jobs; /* to a restarted instance */
} FakeSteward;

FakeSteward fake_steward_make(Simulation *simulation, const Options *options);

/* Goes on with the change that is under way. Until it returns true, no job may be submitted and no change begun. */
bool fake_steward_advance(FakeSteward *steward);

void fake_steward_replace_adapter(FakeSteward *steward, int32_t place);
/* Once the open jobs have ended. */
void fake_steward_update(FakeSteward *steward, int32_t weights);
/* Under the open jobs, which it leaves paused. */
void fake_steward_update_in_place(FakeSteward *steward, int32_t weights);
void fake_steward_unload_all(FakeSteward *steward);
/* `kind` is PAUSE or RETRACT. */
void fake_steward_pause(FakeSteward *steward, Pb__Control__Kind kind, bool releases_kv_cache);

/* These two may be called at any time. The second follows simulation_restart. */
void fake_steward_continue(FakeSteward *steward);
void fake_steward_restore(FakeSteward *steward);
