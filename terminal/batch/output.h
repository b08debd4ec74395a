/* A batch's output file, which is also all that a later run needs to resume. Results are appended as they come, and the
 * file is only ever rearranged by renaming a whole copy over it, so a kill costs at most a part of one line. */
#pragma once

#include "terminal/batch/input.h"

typedef struct BatchOutput BatchOutput;

/* Creates or opens the file, locks it, and notes in the input's entries the successes that it has. It changes nothing
 * in a file that exists, and refuses one that holds anything but results of this input. Borrows `input`. */
BatchOutput *batch_output_open(const char *path, BatchInput *input, Error *error);
void batch_output_close(BatchOutput *output);

/* Removes an earlier run's failures and its unfinished line. Call it before appending. */
bool batch_output_prepare(BatchOutput *output, Error *error);
bool batch_output_append(BatchOutput *output, BatchEntry *entry, Text line, Error *error);

/* Returns once the results are on the disk. */
bool batch_output_flush(BatchOutput *output, Error *error);
/* Puts them in the input's order. A failure leaves them as they were. */
bool batch_output_sort(BatchOutput *output, Error *error);
