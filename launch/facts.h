/* What all nodes of a deployment must agree on: the build, the flags and the model's files. */
#pragma once

#include "common/options.h"
#include "proto/launch.pb-c.h"

/* Fills the build and the facts of `join`. Weights are known by their size and by samples of their bytes, so that a
 * copy of a model matches wherever it lies, and another revision does not. */
bool facts_gather(const Options *options, const char *model_folder, Arena *arena, Pb__Join *join, Error *error);

/* On node 0. The error names the first fact that differs, with both values. */
bool facts_compare(const Pb__Join *ours, const Pb__Join *theirs, int32_t their_rank, Error *error);
