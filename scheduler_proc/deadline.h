/* Time-out flags as points in time. */
#pragma once

#include "common/clock.h"

#define NO_DEADLINE INT64_MAX

/* A time-out of zero, or of decades, is none. */
static inline int64_t deadline_after(int64_t start_ns, double seconds)
{
    return seconds > 0 && seconds < 1e9 ? start_ns + (int64_t)(seconds * NS_PER_SECOND) : NO_DEADLINE;
}
