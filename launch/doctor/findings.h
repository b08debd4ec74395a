/* The doctor's findings. Each goes to standard output at once, so a check that hangs in a driver shows where. */
#pragma once

#include <stdint.h>

#include "common/error.h"

#define GIB (1024.0 * 1024 * 1024)

typedef enum {
    VERDICT_OK,
    VERDICT_ABSENT,  /* and needed only for some uses */
    VERDICT_WARNING, /* a server starts, but may be slow or fail under load */
    VERDICT_PROBLEM, /* a server fails, or leaves the GPUs unused */
    VERDICT_COUNT,
} Verdict;

typedef struct {
    int32_t counts[VERDICT_COUNT];
} Findings;

void findings_add(Findings *findings, Verdict verdict, const char *subject, const char *format, ...) PRINTF_LIKE(4);
/* What to do about the last one. */
void findings_advise(const char *format, ...) PRINTF_LIKE(1);
void findings_sum_up(const Findings *findings);
