/* A draft model on its device. Its KV lies in pools of its own under the target's page ids, so it is cached, preempted
 * and transferred with the target's. After each step it catches up on the rows that were accepted, as far as
 * their KV needs. Guessing takes each sequence's last row on from there, and then runs a pass for each further level of
 * the trees. */
#pragma once

#include "tp_worker/models/draft.h"
#include "tp_worker/speculate/draft_config.h"
#include "tp_worker/step/buffers.h"
#include "tp_worker/weights/loader.h"

/* It points into itself, so it must not move. Empty when zeroed. */
typedef struct {
    DraftConfig config;
    Draft draft;
    GuessTable *table;
    size_t activation_bytes;
    size_t buffer_bytes;

    Backend *backend;
    const Batch *target;
    Batch batch;
    Checkpoint *checkpoint;
    Loader *loader;
} Drafter;

/* Setting up, in this order. The first tells the target's placement which hidden states the draft reads. */
bool drafter_start(Drafter *drafter, const DraftSource *source, GuessTable *table, ModelPlacement *placement,
                   Error *error);
/* Adds the draft's KV pools to the target's. */
void drafter_record(Drafter *drafter, Model *target, const ModelPlacement *placement);
/* This and the next also take an empty drafter. */
bool drafter_open_checkpoint(Drafter *drafter, Error *error);
uint64_t drafter_add_to_digest(const Drafter *drafter, uint64_t digest);
/* Also starts to load the weights. */
bool drafter_allocate(Drafter *drafter, Backend *backend, const Batch *target, Error *error);
bool drafter_finish_loading(Drafter *drafter, Error *error);
/* Before the backend is destroyed. */
void drafter_release(Drafter *drafter);

/* The step's GuessInput must have been uploaded. Either may be given room for more than that holds. */
bool drafter_guess_level(const Drafter *drafter, int32_t level, int32_t guesser_count, Error *error);
bool drafter_catch_up(const Drafter *drafter, Shape shape, Error *error);
