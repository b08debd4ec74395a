#include "tests/fuzz/stand_in.h"

#include "common/clock.h"

STAND_IN(clock_gettime);
__typeof__(clock_gettime) real_clock_gettime __asm__("__real_clock_gettime");

static int64_t fake_now_ns; /* 0 while the clock is the real one */

int fake_clock_gettime(clockid_t clock, struct timespec *now)
{
    if (clock != CLOCK_MONOTONIC || !fake_now_ns)
        return real_clock_gettime(clock, now);
    *now = (struct timespec){fake_now_ns / NS_PER_SECOND, fake_now_ns % NS_PER_SECOND};
    return 0;
}

void fake_clock_start(void)
{
    fake_now_ns = NS_PER_SECOND;
}

void fake_clock_advance(int64_t ns)
{
    fake_now_ns += ns;
}

void fake_clock_stop(void)
{
    fake_now_ns = 0;
}
