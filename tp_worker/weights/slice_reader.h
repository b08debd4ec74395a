/* Reads a slice out of a stored tensor that is not quantized. */
#pragma once

#include "tp_worker/weights/manifest.h"
#include "tp_worker/weights/safetensors.h"

/* `rows` count within the slice. Leaves them in `out` in the source's dtype, as wide as the target's, with zeros in the
 * padding. */
bool slice_read_rows(const WeightSlice *slice, const StoredTensor *source, Span rows, char *out, Error *error);
