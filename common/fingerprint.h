/* Tells one set of weight files from another by their contents, so the value is the same on every host that has a copy.
 * It guards against mistakes, such as a folder that is stale or still being written, and not against an adversary. */
#pragma once

#include <stdint.h>

#include "common/error.h"

/* A checkpoint is too large to read twice, so this covers the sizes of its files and a few hundred samples of them. */
bool fingerprint_checkpoint(const char *path, uint64_t *fingerprint, Error *error);
/* Covers every byte of a PEFT folder's configuration and weights. */
bool fingerprint_adapter(const char *folder, uint64_t *fingerprint, Error *error);

#define ADAPTER_CONFIG_FILE "adapter_config.json"
#define ADAPTER_WEIGHTS_FILE "adapter_model.safetensors"
