/* Most Outputs of a step hold one token and nothing else. On the wire those are folded into two packed arrays, which
 * cost far less to pack and unpack than a message each. */
#pragma once

#include "common/arena.h"
#include "common/error.h"
#include "proto/front.pb-c.h"

/* Both keep the order of the outputs. What they add to the message lives in `arena`. */
void outputs_fold(Pb__FromScheduler *message, Arena *arena);
bool outputs_unfold(Pb__FromScheduler *message, Arena *arena, Error *error);
