#include "launch/machine.h"

#include <sched.h>
#include <stdlib.h>
#include <unistd.h>
#include <xxhash.h>

#include "common/arithmetic.h"
#include "common/cgroup.h"
#include "common/file.h"

/* Bridges the gap between two ops of a step, and is over within about 100 microseconds. */
#define SPIN_COUNT "3000"

char *machine_name(Arena *arena)
{
    TextBuffer boot_id = {0};
    char host[256] = "";
    bool has_id = file_read_text("/proc/sys/kernel/random/boot_id", &boot_id, &(Error){0});
    if (!has_id)
        gethostname(host, sizeof host - 1);
    char *name = arena_format(arena, "%s", has_id ? text_buffer_view(&boot_id).bytes : host);
    text_buffer_release(&boot_id);
    return name;
}

static cpu_set_t allowed_cores(void)
{
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) != 0) {
        CPU_ZERO(&cores);
        for (long core = 0; core < MIN(sysconf(_SC_NPROCESSORS_ONLN), CPU_SETSIZE); core++)
            CPU_SET(core, &cores);
    }
    return cores;
}

int32_t machine_core_count(void)
{
    cpu_set_t cores = allowed_cores();
    int32_t quota = cgroup_core_quota("");
    return MIN(CPU_COUNT(&cores), quota);
}

uint64_t machine_core_set(void)
{
    cpu_set_t cores = allowed_cores();
    return XXH3_64bits(&cores, sizeof cores);
}

void machine_undo_default_binding(void)
{
    static const char *const requests[] = {"OMPI_MCA_hwloc_base_binding_policy", "OMPI_MCA_hwloc_base_cpu_list",
                                           "OMPI_MCA_orte_rankfile", "PRTE_MCA_hwloc_default_binding_policy", NULL};
    for (const char *const *request = requests; *request; request++)
        if (getenv(*request))
            return;
    cpu_set_t cores;
    if (sched_getaffinity(getppid(), sizeof cores, &cores) == 0)
        sched_setaffinity(0, sizeof cores, &cores);
}

void machine_set_wait_policy(int32_t thread_count)
{
    if (getenv("OMP_WAIT_POLICY"))
        return;
    setenv("OMP_WAIT_POLICY", "passive", false);
    if (thread_count <= machine_core_count())
        setenv("GOMP_SPINCOUNT", SPIN_COUNT, false);
}
