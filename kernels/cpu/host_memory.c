#include "kernels/cpu/host_memory.h"

#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/arithmetic.h"
#include "common/file.h"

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

/* The number after `key` at the start of a line, or `otherwise`. */
static size_t read_number(const char *folder, const char *name, const char *key, size_t otherwise)
{
    char *path = string_format("%s/%s", folder, name);
    TextBuffer contents = {0};
    Error error;
    size_t number = otherwise;
    char *rest = file_read_text(path, &contents, &error) ? contents.bytes : NULL;
    for (char *line; (line = strsep(&rest, "\n"));) {
        if (strncmp(line, key, strlen(key)) != 0)
            continue;
        char *digits = line + strlen(key), *end;
        size_t value = strtoull(digits, &end, 10);
        number = end > digits ? value : otherwise;
        break;
    }
    text_buffer_release(&contents);
    free(path);
    return number;
}

typedef struct {
    const char *marker; /* comes before the group's path in /proc/self/cgroup */
    const char *mount;
    const char *limit_file;
    const char *usage_file;
    const char *cache_keys[2];
} GroupVersion;

static const GroupVersion group_versions[] = {
    {"0::", "/sys/fs/cgroup", "memory.max", "memory.current", {"active_file ", "inactive_file "}},
    {":memory:",
     "/sys/fs/cgroup/memory",
     "memory.limit_in_bytes",
     "memory.usage_in_bytes",
     {"total_active_file ", "total_inactive_file "}},
};

static void apply_group(MemoryBudget *budget, const GroupVersion *version, const char *folder)
{
    size_t limit = read_number(folder, version->limit_file, "", SIZE_MAX);
    size_t used = read_number(folder, version->usage_file, "", 0);
    for (size_t i = 0; i < COUNT_OF(version->cache_keys); i++) {
        size_t cache = read_number(folder, "memory.stat", version->cache_keys[i], 0);
        used -= MIN(used, cache);
    }
    budget->total_bytes = MIN(budget->total_bytes, limit);
    budget->free_bytes = MIN(budget->free_bytes, limit - MIN(limit, used));
}

/* Any ancestor may hold the limit. In a container the path may not exist, and the mount itself is the group. */
static void apply_groups(MemoryBudget *budget, const GroupVersion *version, const char *root, const char *membership)
{
    const char *path = strstr(membership, version->marker);
    if (!path)
        return;
    path += strlen(version->marker);
    char *folder = string_format("%s%s%.*s", root, version->mount, (int)strcspn(path, "\n"), path);
    char *below_mount = folder + strlen(root) + strlen(version->mount);
    for (char *end = folder + strlen(folder); end; end = strrchr(below_mount, '/')) {
        *end = '\0';
        apply_group(budget, version, folder);
    }
    free(folder);
}

MemoryBudget host_memory_budget(const char *root)
{
    size_t page_kib = sysconf(_SC_PAGESIZE) / 1024;
    MemoryBudget budget = {
        .free_bytes = read_number(root, "proc/meminfo", "MemAvailable:", sysconf(_SC_AVPHYS_PAGES) * page_kib) * 1024,
        .total_bytes = read_number(root, "proc/meminfo", "MemTotal:", sysconf(_SC_PHYS_PAGES) * page_kib) * 1024,
    };
    char *path = string_format("%s/proc/self/cgroup", root);
    TextBuffer membership = {0};
    Error error;
    if (file_read_text(path, &membership, &error))
        for (size_t i = 0; i < COUNT_OF(group_versions); i++)
            apply_groups(&budget, &group_versions[i], root, text_buffer_view(&membership).bytes);
    text_buffer_release(&membership);
    free(path);
    return budget;
}
