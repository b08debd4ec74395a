/* Slow work on a thread of its own, so that the worker goes on running steps. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "common/error.h"

typedef bool ErrandWork(void *context, Error *error);

/* Idle when zeroed. It must not move while it is out. */
typedef struct {
    bool is_out;
    atomic_bool has_ended;
    pthread_t thread;
    ErrandWork *work;
    void *context;
    bool ok;
    Error error;
} Errand;

void errand_start(Errand *errand, ErrandWork *work, void *context);
/* Whether errand_finish has an outcome to give without waiting. */
bool errand_is_back(const Errand *errand);
/* Waits for the work, and returns its outcome. An idle errand has succeeded. */
bool errand_finish(Errand *errand, Error *error);
