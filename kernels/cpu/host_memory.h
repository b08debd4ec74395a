/* Large blocks of zeroed host memory, which cost nothing until they are touched. Empty when zeroed. */
#pragma once

#include "common/error.h"
#include "common/memory.h"

typedef struct {
    void *start;
    size_t bytes;
} Mapping;

typedef ARRAY(Mapping) HostMemory;

void *host_memory_allocate(HostMemory *memory, size_t bytes, Error *error);
void host_memory_release(HostMemory *memory, void *start);
void host_memory_release_all(HostMemory *memory);
/* Gives the system a block's pages, and leaves it as if it had just been allocated. */
bool host_memory_vacate(const HostMemory *memory, void *start, Error *error);

/* Allocated, but not yet counted by the system as used. */
size_t host_memory_untouched_bytes(const HostMemory *memory);
