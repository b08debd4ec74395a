/* Copies pages of KV beside a backend's queue, so that it neither waits for a step nor holds one up. It belongs to one
 * thread at a time, which need not be the backend's, and must be destroyed before the backend. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/error.h"

/* The same run of bytes in every page: page p has it at `from + p * from_stride`. */
typedef struct {
    char *to;
    const char *from;
    size_t to_stride;
    size_t from_stride;
    size_t bytes;
} Strip;

/* Every strip of every page. Where a list is NULL, the pages count up from 0. */
typedef struct {
    const Strip *strips;
    size_t strip_count;
    const int32_t *to_pages;
    const int32_t *from_pages;
    size_t page_count;
} PageCopy;

/* Names an allocation to another process of the same machine. */
typedef struct {
    uint8_t bytes[64];
} MemoryHandle;

typedef struct Copier Copier;

struct Copier {
    bool needs_staging; /* of the host's memory, it reaches only what Backend.allocate_staging gave */

    void (*destroy)(Copier *copier);
    /* Done on return. */
    bool (*copy)(Copier *copier, const PageCopy *copy, Error *error);

    /* All three are NULL where memory cannot be shared. `allocation` is as Backend.allocate returned it. */
    bool (*share)(Copier *copier, void *allocation, MemoryHandle *handle, Error *error);
    char *(*map)(Copier *copier, const MemoryHandle *handle, Error *error);
    void (*unmap)(Copier *copier, char *mapping);
};
