/* One safetensors file. Opening it checks the whole header, so every tensor that it lists lies inside the file, has
 * the size of its shape, and overlaps no other. */
#pragma once

#include <stdint.h>

#include "common/arena.h"
#include "common/dtype.h"
#include "common/error.h"

enum {
    STORED_DIMENSIONS_MAX = 8,
};

typedef struct SafetensorsFile SafetensorsFile;

typedef struct {
    const SafetensorsFile *file;
    const char *name;
    const char *format; /* as the header spells it: "BF16", "I32" */
    bool has_dtype;     /* whether the format is a DType; the size of any other is not checked */
    DType dtype;
    int32_t dimension_count;
    int64_t shape[STORED_DIMENSIONS_MAX];
    uint64_t file_offset;
    uint64_t bytes;
} StoredTensor;

struct SafetensorsFile {
    const char *path;
    int descriptor;
    StoredTensor *tensors;
    size_t tensor_count;
    Arena arena;
};

/* Errors name the file. */
SafetensorsFile *safetensors_open(const char *path, Error *error);
void safetensors_close(SafetensorsFile *file);

/* `offset` counts from the tensor's first byte. Any thread may call it. */
bool safetensors_read(const StoredTensor *tensor, uint64_t offset, size_t bytes, void *out, Error *error);
