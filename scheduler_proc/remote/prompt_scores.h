/* The scores of a prompt come from the rows that compute its KV, so a fetch brings them along. They are passed on as
 * they arrive, and whoever tries next is asked only for the rest. */
#pragma once

#include "scheduler_proc/state.h"

/* Whether the request is owed scores that a prefill instance can work out. If so, `scoring` asks for them, and borrows
 * from the request. */
bool prompt_scores_are_owed(const Request *request, Pb__Scoring *scoring);
/* Reports them. Returns false, and does nothing, unless they are just what comes next. */
bool prompt_scores_take(Request *request, const Pb__Scores *scores);
