/* The lines of --log-requests. Level 0 gives counts, 1 adds the sampling parameters, 2 the start of the text and 3 as
 * much of it as a line of the log holds. */
#pragma once

#include "tokenizer_proc/generation/choice.h"

void request_log_start(const Choice *choice);
void request_log_finish(const Choice *choice);
