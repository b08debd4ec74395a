/* Takes the ranks' reports of a step. Once all have come and agree, its tokens are confirmed and the step retires. */
#pragma once

#include "scheduler_proc/state.h"

bool results_take(Scheduler *scheduler, int32_t rank, const Pb__StepResult *result, Error *error);
