#include "kernels/cpu/host_memory.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/arithmetic.h"

void *host_memory_allocate(HostMemory *memory, size_t bytes, Error *error)
{
    bytes = MAX(bytes, 1);
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) {
        error_write(error, ERROR_SYSTEM, "Cannot allocate %zu bytes of host memory: %s.", bytes, strerror(errno));
        return NULL;
    }
    madvise(start, bytes, MADV_HUGEPAGE); /* a hint: streaming weights through small pages is slower */
    array_push(memory, (Mapping){start, bytes});
    return start;
}

void host_memory_release(HostMemory *memory, void *start)
{
    for (size_t i = 0; i < memory->count; i++) {
        if (memory->items[i].start == start) {
            munmap(start, memory->items[i].bytes);
            memory->items[i] = memory->items[--memory->count];
            return;
        }
    }
    CHECK(start == NULL);
}

void host_memory_release_all(HostMemory *memory)
{
    while (memory->count > 0)
        host_memory_release(memory, memory->items[0].start);
    free(memory->items);
    *memory = (HostMemory){0};
}

bool host_memory_vacate(const HostMemory *memory, void *start, Error *error)
{
    size_t i = 0;
    while (i < memory->count && memory->items[i].start != start)
        i++;
    CHECK(i < memory->count);
    return madvise(start, memory->items[i].bytes, MADV_DONTNEED) == 0 ||
           error_set(error, ERROR_SYSTEM, "Cannot give back host memory: %s.", strerror(errno));
}

size_t host_memory_untouched_bytes(const HostMemory *memory)
{
    size_t page_bytes = sysconf(_SC_PAGESIZE), untouched_pages = 0;
    for (size_t i = 0; i < memory->count; i++) {
        size_t pages = DIVIDE_UP(memory->items[i].bytes, page_bytes);
        unsigned char *resident = NEW_ARRAY(unsigned char, pages);
        mincore(memory->items[i].start, memory->items[i].bytes, resident); /* on failure all count as untouched */
        for (size_t page = 0; page < pages; page++)
            untouched_pages += !(resident[page] & 1);
        free(resident);
    }
    return untouched_pages * page_bytes;
}
