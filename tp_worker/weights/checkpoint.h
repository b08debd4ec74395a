/* A model folder's tensors, matched with a manifest: every slice has one of the right shape, and every one is wanted.
 */
#pragma once

#include "tp_worker/weights/packed.h"

typedef struct Checkpoint Checkpoint;

/* Reads no weights yet. Quantized tensors must have the formats of the weights that they fill, unless those are plain.
 */
Checkpoint *checkpoint_open(const char *folder, const Manifest *manifest, Error *error);
/* The same, but first gives the weights, which have no memory yet, the formats of a quantized checkpoint's tensors. */
Checkpoint *checkpoint_open_and_adopt(const char *folder, Manifest *manifest, bool is_announced, Error *error);
void checkpoint_close(Checkpoint *checkpoint);

/* `slice` is an index into the manifest's. At most one of these is not NULL, and only an optional slice has neither. */
const StoredTensor *checkpoint_source(const Checkpoint *checkpoint, size_t slice);
const PackedMatrix *checkpoint_packed_source(const Checkpoint *checkpoint, size_t slice);
