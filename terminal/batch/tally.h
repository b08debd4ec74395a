/* Counts a batch's results, and tells the user: a bar on a terminal, a line now and then in a log, the first failures,
 * and a summary. */
#pragma once

#include "common/progress.h"
#include "terminal/batch/result.h"

typedef struct {
    int64_t total;
    int64_t resumed; /* the successes of earlier runs */
    int64_t succeeded;
    int64_t failed;
    int64_t input_tokens;
    int64_t output_tokens;
    int64_t start_ns;
    int64_t next_log_ns;
    Progress progress;
} Tally;

void tally_start(Tally *tally, int64_t resumed, int64_t total);
int64_t tally_done(const Tally *tally);

void tally_add(Tally *tally, const BatchResult *result);
/* Logs a warning without harm to the bar. */
void tally_warn(Tally *tally, const char *message);
/* Call it often. */
void tally_show(Tally *tally);

/* Erases the bar, and logs what this run did. */
void tally_finish(Tally *tally);
