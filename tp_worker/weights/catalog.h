/* The tensors that a model folder stores, by name.
 *
 * model.safetensors.index.json decides which files count. Without it they are model.safetensors, or else
 * model*.safetensors, or else every safetensors file. */
#pragma once

#include "common/memory.h"
#include "tp_worker/weights/safetensors.h"

typedef struct {
    ARRAY(SafetensorsFile *) files;
    ARRAY(const StoredTensor *) tensors; /* sorted by name */
} Catalog;

/* Reads only the files' headers. It must be released even after a failure. */
bool catalog_read(Catalog *catalog, const char *folder, Error *error);
void catalog_release(Catalog *catalog);

/* An item of `tensors`, or NULL. */
const StoredTensor **catalog_find(const Catalog *catalog, const char *name);
