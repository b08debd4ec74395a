/* Code that speaks to other hosts is fuzzed as it is, with the linker putting a target's functions in the place of its
 * sockets and its clock. So no socket opens, and a time-out takes no time. CMakeLists.txt lists the functions. */
#pragma once

#include <stdint.h>

/* Declares fake_NAME, which gets the calls of NAME. */
#define STAND_IN(name) __typeof__(name) fake_##name __asm__("__wrap_" #name)

/* From start to stop, clock_now_ns moves only by fake_clock_advance. */
void fake_clock_start(void);
void fake_clock_advance(int64_t ns);
void fake_clock_stop(void);
