/* A real scheduler between a fake tokenizer process and fake workers, in simulated time. Messages are packed, delayed
 * at random and unpacked. Every output is checked against the toy model as it finishes. */
#pragma once

#include "scheduler_proc/scheduler.h"
#include "tests/sim/fake_worker.h"
#include "tests/sim/job.h"
#include "tests/sim/step_record.h"

enum {
    SIMULATED_RANKS_MAX = 4,
};

typedef enum {
    MEDIA_NONE,
    MEDIA_IMAGES,
    MEDIA_AUDIO,
} MediaKind;

typedef struct {
    Options options;
    Pb__Capacity capacity;
    int32_t rank_count;
    uint64_t seed;
    int32_t delay_ns_max; /* of a message; a grammar or an order takes up to errand_ns_max more */
    int32_t errand_ns_max;
    int64_t step_ns;
    int64_t row_ns;
    int32_t guess_hit_percent;
    MediaKind media;
} Setup;

/* What tests may look at. */
typedef struct {
    int64_t now_ns;
    JobList jobs;
    ARRAY(StepRecord) steps;
    Pb__Load shard_loads[SIMULATED_RANKS_MAX]; /* the latest */
    Pb__Load load;                             /* their sum */
    uint64_t deepest_flight;
    int32_t controls_sent;
    int32_t controls_granted;
    int32_t controls_refused;
    int32_t adapter_placements; /* these two are of the last rank */
    size_t loaded_adapters;
} Observations;

typedef struct Simulation Simulation;

/* One rank with a roomy pool, default flags, steps of 1 ms and no delays. */
Setup setup_plain(void);

Simulation *simulation_create(const Setup *setup);
/* Runs until nothing more happens. Every job must have finished, and every page, slot and grammar have come back. */
void simulation_settle(Simulation *simulation);
/* Settles first. */
void simulation_destroy(Simulation *simulation);
const Observations *simulation_observations(const Simulation *simulation);

const Job *simulation_submit(Simulation *simulation, const JobSpec *spec);
void simulation_cancel(Simulation *simulation, uint64_t id);
void simulation_control(Simulation *simulation, Pb__Control__Kind kind);
void simulation_order(Simulation *simulation, Pb__Upkeep *order);
/* Loses the scheduler, the ranks and every message on its way, and starts new ones. */
void simulation_restart(Simulation *simulation);
/* Gives those the open jobs, but for the cancelled ones, which end here. */
void simulation_resubmit(Simulation *simulation);
void simulation_run_for(Simulation *simulation, int64_t duration_ns);

/* For those who join several servers (split.h). Waking lets the scheduler act on what they have done to it. */
Scheduler *simulation_scheduler(const Simulation *simulation);
FakeWorker *simulation_worker(const Simulation *simulation, int32_t rank);
void simulation_wake(Simulation *simulation);
