/* Time for measuring and for deadlines. It never steps back, and all processes of a host share it. */
#pragma once

#include <stdint.h>
#include <time.h>

#define NS_PER_MS INT64_C(1000000)
#define NS_PER_SECOND INT64_C(1000000000)

static inline int64_t clock_now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * NS_PER_SECOND + now.tv_nsec;
}

static inline double clock_seconds_since(int64_t start_ns)
{
    return (double)(clock_now_ns() - start_ns) / NS_PER_SECOND;
}
