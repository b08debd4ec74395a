/* How a Submit becomes a waiting request: it is checked, and its grammar goes to the ranks to be compiled. A request
 * that is at fault is refused in the outbox; these return false only for a peer that broke the protocol. */
#pragma once

#include "scheduler_proc/state.h"

bool intake_submit(Scheduler *scheduler, const Pb__Submit *submit, Error *error);
/* Takes a rank's answer to a Prepare. */
bool intake_take_prepared(Scheduler *scheduler, int32_t rank, const Pb__Done *done, Error *error);
