/* Collectives over host memory among the ranks of one instance. The CPU backend computes through them; the CUDA
 * backend uses them only to introduce NCCL's ranks to each other. Every rank must make the same calls in the same
 * order, from one thread. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/error.h"

typedef struct Peers Peers;

struct Peers {
    int32_t rank;
    int32_t count;

    /* `all` receives count * bytes, in rank order. */
    bool (*all_gather)(Peers *peers, const void *mine, size_t bytes, void *all, Error *error);
    /* Adds in rank order, so the bits depend neither on `value_count` nor on the transport. */
    bool (*all_reduce)(Peers *peers, float *values, size_t value_count, Error *error);
    void (*destroy)(Peers *peers);
};
