/* What a step was made of, and the rules that its messages must keep between them. */
#pragma once

#include "common/arena.h"
#include "common/options.h"
#include "proto/worker.pb-c.h"

/* Over all shards. */
typedef struct {
    int64_t issued_ns;
    int32_t row_count;
    int32_t decode_count;
    int32_t guessed_rows;
    int32_t idle_shards;
    int32_t prefilling_shards;
    bool is_split;
    bool is_captured;
} StepRecord;

/* Adds one shard's part, and fails the test if that breaks a rule. `first` is the header that shard 0 was sent. */
void step_record_add(StepRecord *record, const Options *options, int32_t shard, const Pb__Step *step,
                     const Pb__StepHeader *first);
