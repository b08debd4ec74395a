#include "common/cgroup.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/arithmetic.h"
#include "common/file.h"
#include "common/memory.h"

typedef void GroupVisitor(void *context, const char *folder);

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

/* Any ancestor may hold the limit. In a container the path may not exist, and the mount itself is the group. */
static void visit_ancestors(const char *root, const char *hierarchy, const char *path, GroupVisitor *visit,
                            void *context)
{
    char *folder = string_format("%s/sys/fs/cgroup/%s%s", root, hierarchy, path);
    char *below_mount = folder + strlen(folder) - strlen(path);
    for (char *end = folder + strlen(folder); end; end = strrchr(below_mount, '/')) {
        *end = '\0';
        visit(context, folder);
    }
    free(folder);
}

static bool lists(char *controllers, const char *wanted)
{
    for (const char *name; (name = strsep(&controllers, ","));)
        if (strcmp(name, wanted) == 0)
            return true;
    return false;
}

/* A line of /proc/self/cgroup is "NUMBER:CONTROLLERS:PATH". Version 2's names no controllers. */
static void visit_groups(const char *root, const char *controller, GroupVisitor *visit, void *context)
{
    char *path = string_format("%s/proc/self/cgroup", root);
    TextBuffer membership = {0};
    char *rest = file_read_text(path, &membership, &(Error){0}) ? membership.bytes : NULL;
    for (char *line; (line = strsep(&rest, "\n"));) {
        strsep(&line, ":");
        char *controllers = strsep(&line, ":");
        if (line && !*controllers)
            visit_ancestors(root, "", line, visit, context);
        else if (line && lists(controllers, controller))
            visit_ancestors(root, controller, line, visit, context);
    }
    text_buffer_release(&membership);
    free(path);
}

static void lower_budget(void *context, const char *folder)
{
    static const struct {
        const char *limit_file;
        const char *usage_file;
        const char *cache_keys[2];
    } versions[] = {
        {"memory.limit_in_bytes", "memory.usage_in_bytes", {"total_active_file ", "total_inactive_file "}},
        {"memory.max", "memory.current", {"active_file ", "inactive_file "}},
    };
    MemoryBudget *budget = context;
    for (size_t v = 0; v < COUNT_OF(versions); v++) {
        size_t limit = read_number(folder, versions[v].limit_file, "", SIZE_MAX);
        size_t used = read_number(folder, versions[v].usage_file, "", 0);
        for (size_t i = 0; i < COUNT_OF(versions[v].cache_keys); i++) {
            size_t cache = read_number(folder, "memory.stat", versions[v].cache_keys[i], 0);
            used -= MIN(used, cache);
        }
        budget->total_bytes = MIN(budget->total_bytes, limit);
        budget->free_bytes = MIN(budget->free_bytes, limit - MIN(limit, used));
    }
}

MemoryBudget cgroup_memory_budget(const char *root)
{
    size_t page_kib = sysconf(_SC_PAGESIZE) / 1024;
    MemoryBudget budget = {
        .free_bytes = read_number(root, "proc/meminfo", "MemAvailable:", sysconf(_SC_AVPHYS_PAGES) * page_kib) * 1024,
        .total_bytes = read_number(root, "proc/meminfo", "MemTotal:", sysconf(_SC_PHYS_PAGES) * page_kib) * 1024,
    };
    visit_groups(root, "memory", lower_budget, &budget);
    return budget;
}

/* Version 2 has "QUOTA PERIOD" in one file, and version 1 a file for each. No quota is "max" or -1. */
static void lower_quota(void *context, const char *folder)
{
    static const char *const names[] = {"cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"};
    TextBuffer numbers = {0};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        char *path = string_format("%s/%s", folder, names[i]);
        file_read_text(path, &numbers, &(Error){0});
        free(path);
    }
    char *rest;
    long quota = strtol(text_buffer_view(&numbers).bytes, &rest, 10);
    long period = strtol(rest, NULL, 10);
    text_buffer_release(&numbers);

    int32_t *cores = context;
    if (quota > 0 && period > 0)
        *cores = (int32_t)MIN(*cores, DIVIDE_UP(quota, period));
}

int32_t cgroup_core_quota(const char *root)
{
    int32_t cores = INT32_MAX;
    visit_groups(root, "cpu", lower_quota, &cores);
    return cores;
}
