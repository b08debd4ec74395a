/* Fills a manifest's tensors in the background. Several threads each read a piece of a file straight into staging
 * memory and store it, so reading and copying overlap and no file is ever held in the host's memory. */
#pragma once

#include "kernels/backend.h"
#include "tp_worker/weights/checkpoint.h"

typedef struct Loader Loader;

/* The tensors must have memory. With no checkpoint they get random values, the same ones every time. The backend may
 * be used meanwhile, except for `capture`. */
Loader *loader_start(Backend *backend, const Manifest *manifest, const Checkpoint *checkpoint, int32_t core_count,
                     Error *error);

/* Both wait for the threads and free the loader. */
bool loader_finish(Loader *loader, Error *error);
void loader_cancel(Loader *loader);
