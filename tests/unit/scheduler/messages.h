/* Well-formed messages, for tests to send or to spoil. They live in the arena. */
#pragma once

#include "common/arena.h"
#include "proto/front.pb-c.h"
#include "proto/worker.pb-c.h"

enum {
    TEST_VOCABULARY_SIZE = 100,
    TEST_CONTEXT_TOKENS = 64,
};

Pb__FromWorker *make_hello(Arena *arena, int32_t rank, int32_t rank_count);
Pb__FromWorker *make_started(Arena *arena);
/* For a step in which one sequence draws. The token is the checksum too. */
Pb__FromWorker *make_result(Arena *arena, uint64_t step_number, int32_t token);
Pb__FromWorker *make_done(Arena *arena, bool ok, const char *message);

/* Three tokens in, and at most two out. It has a Scoring that asks for nothing. */
Pb__ToScheduler *make_submit(Arena *arena, uint64_t id);
Pb__ToScheduler *make_control(Arena *arena, Pb__Control__Kind kind);
