/* Seeded random numbers (SplitMix64), so that a workload is the same on every machine. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint64_t state;
} BenchRandom;

static inline uint64_t bench_random_bits(BenchRandom *random)
{
    uint64_t bits = random->state += UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
    return bits ^ bits >> 31;
}

/* In [0, 1). */
static inline double bench_random_unit(BenchRandom *random)
{
    return (double)(bench_random_bits(random) >> 11) * 0x1p-53;
}

static inline size_t bench_random_below(BenchRandom *random, size_t limit)
{
    return (size_t)(bench_random_unit(random) * (double)limit);
}
