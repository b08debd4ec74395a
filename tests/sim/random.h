/* Repeatable random numbers (SplitMix64), and the hash behind them. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    uint64_t state;
} Random;

static inline uint64_t mix(uint64_t a, uint64_t b)
{
    uint64_t value = a + (b + 1) * UINT64_C(0x9e3779b97f4a7c15);
    value = (value ^ value >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    value = (value ^ value >> 27) * UINT64_C(0x94d049bb133111eb);
    return value ^ value >> 31;
}

/* Both ends included. */
static inline int32_t random_between(Random *random, int32_t least, int32_t most)
{
    random->state = mix(random->state, 0);
    return least + (int32_t)(random->state % (uint64_t)(most - least + 1));
}

static inline bool random_one_in(Random *random, int32_t count)
{
    return random_between(random, 1, count) == 1;
}
