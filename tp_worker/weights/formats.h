/* Which format each weight of a manifest has, given what its slices are stored as. `packed` has an entry for each
 * slice. */
#pragma once

#include "tp_worker/weights/packed.h"

/* Gives each weight that may be quantized the format of its sources. Where no one format holds them all, the weight is
 * plain, and they are dequantized. Returns how many such weights there are. */
int32_t formats_adopt(Manifest *manifest, const PackedMatrix *packed);

/* Whether the sources can fill the weights in the formats that those have. */
bool formats_check_sources(const Manifest *manifest, const PackedMatrix *packed, Error *error);

/* Refuses a split that cuts through a group. */
bool formats_check_split(const Manifest *manifest, Error *error);
