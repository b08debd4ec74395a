/* A rank that runs the toy model, reading and writing KV only through the page tables that it is sent. It fails the
 * test when the scheduler breaks a rule of worker.proto, or the lifetime rule. */
#pragma once

#include "common/arena.h"
#include "common/speculation.h"
#include "proto/worker.pb-c.h"
#include "tests/sim/job.h"

typedef struct FakeWorker FakeWorker;

/* It learns which job an Admission is for from Sampling.top_k, which the toy model has no other use for. */
FakeWorker *fake_worker_create(const Pb__Capacity *capacity, const JobList *jobs, int32_t shard, bool returns_tokens);
/* Each level of its guesses is then right so often. */
void fake_worker_guess(FakeWorker *worker, Speculation speculation, int32_t hit_percent);
void fake_worker_set_weights(FakeWorker *worker, int32_t weights);
void fake_worker_destroy(FakeWorker *worker);

/* `reported_steps` is how many steps the scheduler had heard of from every rank when it sent this one. */
Pb__StepResult *fake_worker_run(FakeWorker *worker, const Pb__Step *step, uint64_t reported_steps, Arena *arena);

/* The KV of each of its tokens. */
uint64_t *fake_worker_page(const FakeWorker *worker, int32_t page);

Pb__Done fake_worker_prepare(FakeWorker *worker, const Pb__Prepare *prepare);
/* The scheduler has been handed this rank's answer. */
void fake_worker_note_answered(FakeWorker *worker, uint64_t grammar_id);
void fake_worker_release_grammar(FakeWorker *worker, uint64_t grammar_id);
size_t fake_worker_grammar_count(const FakeWorker *worker);
