/* The start of an instance: every rank says Hello, all are found to agree, and every rank says Started. Like the
 * scheduler's core, it does no I/O.
 *
 * The ranks have --dist-timeout to say Hello. Loading weights may take any time, but once one rank has started, the
 * rest have --dist-timeout to follow. */
#pragma once

#include "common/arena.h"
#include "proto/worker.pb-c.h"
#include "scheduler_proc/deadline.h"
#include "scheduler_proc/rank_set.h"

typedef enum {
    HANDSHAKE_GREETING,
    HANDSHAKE_LOADING, /* on reaching this, send Start with the capacity's page count */
    HANDSHAKE_COMPLETE,
} HandshakeStage;

typedef struct {
    HandshakeStage stage;
    int64_t deadline_ns;
    Pb__Hello *agreed;  /* the first Hello, with the smallest pool of all */
    Pb__Place **places; /* by rank */

    int32_t rank_count;
    double timeout_seconds;
    RankSet heard; /* in this stage */
    Arena arena;
} Handshake;

Handshake handshake_begin(int32_t rank_count, double timeout_seconds, int64_t now_ns);
void handshake_release(Handshake *handshake);

bool handshake_take(Handshake *handshake, int32_t rank, const Pb__FromWorker *message, int64_t now_ns, Error *error);
bool handshake_check_deadline(const Handshake *handshake, int64_t now_ns, Error *error);
