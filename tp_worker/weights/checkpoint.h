/* The safetensors files of a model folder, matched with a manifest: every slice has a tensor of the right shape, and
 * every tensor is wanted.
 *
 * model.safetensors.index.json decides which files count. Without it they are model.safetensors, or else
 * model*.safetensors, or else every safetensors file. */
#pragma once

#include "tp_worker/weights/manifest.h"
#include "tp_worker/weights/safetensors.h"

typedef struct Checkpoint Checkpoint;

/* Reads only headers. */
Checkpoint *checkpoint_open(const char *folder, const Manifest *manifest, Error *error);
void checkpoint_close(Checkpoint *checkpoint);

/* `slice` is an index into the manifest's. */
const StoredTensor *checkpoint_source(const Checkpoint *checkpoint, size_t slice);
