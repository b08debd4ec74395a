/* The limits that Linux's control groups, of version 1 or 2, put on this process. In each function `root` is put before
 * /proc and /sys, and is "" outside tests. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct {
    size_t free_bytes;
    size_t total_bytes;
} MemoryBudget;

/* The least that the host and the groups allow, with file cache counted as free. */
MemoryBudget cgroup_memory_budget(const char *root);

/* How many cores the tightest CPU quota keeps busy, rounded up. INT32_MAX if there is none. */
int32_t cgroup_core_quota(const char *root);
