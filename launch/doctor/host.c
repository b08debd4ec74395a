#include <errno.h>
#include <libgen.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "common/cgroup.h"
#include "kernels/backend.h"
#include "launch/doctor/checks.h"
#include "launch/hub/settings.h"
#include "launch/machine.h"
#include "launch/socket_folder.h"

#define SHARED_FOLDER "/dev/shm"

/* Below these, a finding is a warning. They are rules of thumb. */
enum {
    MEMORY_GIB_MIN = 2,
    SHARED_GIB_MIN = 1,
    CACHE_GIB_MIN = 5,
    OPEN_FILES_MIN = 4096,
    PROCESSES_MIN = 1024,
};

static void check_processor(Findings *findings)
{
    Error error;
    int32_t cores = machine_core_count();
    Backend *backend = backend_open("cpu", &(BackendConfig){.dtype = DTYPE_F32, .thread_count = cores}, &error);
    CHECK(backend);
    findings_add(findings, cores > 1 ? VERDICT_OK : VERDICT_WARNING, "Processor", "%s.", backend->info.name);
    if (cores == 1)
        findings_advise("A server's processes will take turns on one core. Give it more: --cpus in Docker, "
                        "--cpus-per-task under Slurm, or limits.cpu in Kubernetes.");
    backend->destroy(backend);
}

static void check_memory(Findings *findings)
{
    MemoryBudget memory = cgroup_memory_budget("");
    bool is_short = memory.free_bytes < MEMORY_GIB_MIN * GIB;
    findings_add(findings, is_short ? VERDICT_WARNING : VERDICT_OK, "Memory", "%.1f of %.1f GiB free.",
                 memory.free_bytes / GIB, memory.total_bytes / GIB);
    if (is_short)
        findings_advise("Free some, or raise the limit of the container or the job. `sluice serve MODEL --dry-run` "
                        "says whether a model fits.");
}

/* Returns false, with errno set, if the folder cannot be written. */
static bool measure_folder(const char *path, double *free_bytes)
{
    struct statvfs disk;
    if (access(path, W_OK | X_OK) != 0 || statvfs(path, &disk) != 0)
        return false;
    *free_bytes = (double)disk.f_bavail * (double)disk.f_frsize;
    return true;
}

static void check_shared_memory(Findings *findings)
{
    double free_bytes;
    if (!measure_folder(SHARED_FOLDER, &free_bytes)) {
        findings_add(findings, VERDICT_WARNING, "Shared memory", "Cannot write in " SHARED_FOLDER ": %s.",
                     strerror(errno));
    } else if (free_bytes < SHARED_GIB_MIN * GIB) {
        findings_add(findings, VERDICT_WARNING, "Shared memory", "Only %.0f MiB free in " SHARED_FOLDER ".",
                     free_bytes / (1 << 20));
    } else {
        findings_add(findings, VERDICT_OK, "Shared memory", "%.1f GiB free in " SHARED_FOLDER ".", free_bytes / GIB);
        return;
    }
    findings_advise("One rank needs none, but NCCL, MPI and UCX do. Give it more: --shm-size 8g in Docker, an emptyDir "
                    "with medium Memory in Kubernetes, or `mount -o remount,rw,size=8g " SHARED_FOLDER "`.");
}

static struct rlimit read_limit(int resource)
{
    struct rlimit limit;
    CHECK(getrlimit(resource, &limit) == 0);
    return limit;
}

/* A server raises its soft limit to the hard one. */
static void check_open_files(Findings *findings)
{
    rlim_t limit = read_limit(RLIMIT_NOFILE).rlim_max;
    findings_add(findings, limit < OPEN_FILES_MIN ? VERDICT_WARNING : VERDICT_OK, "Open files",
                 "The hard limit is %llu.", (unsigned long long)limit);
    if (limit < OPEN_FILES_MIN)
        findings_advise(
            "Clients beyond three quarters of it are refused. Raise it: nofile in "
            "/etc/security/limits.conf, LimitNOFILE=65536 under systemd, or --ulimit nofile=65536 in Docker.");
}

static void check_other_limits(Findings *findings)
{
    rlim_t processes = read_limit(RLIMIT_NPROC).rlim_cur, address_bytes = read_limit(RLIMIT_AS).rlim_cur;
    if (processes < PROCESSES_MIN) {
        findings_add(findings, VERDICT_WARNING, "Processes", "The limit is %llu, and every thread counts.",
                     (unsigned long long)processes);
        findings_advise("Raise it: `ulimit -u 16384`, or LimitNPROC=16384 under systemd.");
    }
    if (address_bytes != RLIM_INFINITY) {
        findings_add(findings, VERDICT_WARNING, "Address space",
                     "The limit is %.1f GiB. CUDA and mapped weights take far more of it than they take memory.",
                     address_bytes / GIB);
        findings_advise("Lift it: `ulimit -v unlimited`, or LimitAS=infinity under systemd.");
    }
    if (processes >= PROCESSES_MIN && address_bytes == RLIM_INFINITY)
        findings_add(findings, VERDICT_OK, "Other limits", "Processes and address space are ample.");
}

static void check_socket_folder(Findings *findings, Arena *arena)
{
    Error error;
    char *folder = socket_folder_create(arena, &error);
    socket_folder_remove(folder);
    if (folder)
        findings_add(findings, VERDICT_OK, "Socket folder", "Can be made in %s.", dirname(folder));
    else
        findings_add(findings, VERDICT_PROBLEM, "Socket folder", "%s", error.message);
}

static void check_model_cache(Findings *findings, Arena *arena)
{
    HubSettings hub;
    Error error;
    if (!hub_settings_read(&hub, NULL, arena, &error)) {
        findings_add(findings, VERDICT_WARNING, "Model cache", "%s", error.message);
        findings_advise("Until that is mended, only a model in a local folder can be served.");
        return;
    }
    /* The first download makes the folders that are missing. */
    char *folder = arena_format(arena, "%s", hub.cache);
    while (access(folder, F_OK) != 0 && errno == ENOENT && strcmp(folder, ".") != 0)
        folder = dirname(folder);
    double free_bytes;
    if (!measure_folder(folder, &free_bytes)) {
        findings_add(findings, VERDICT_WARNING, "Model cache", "Cannot download into %s: %s.", hub.cache,
                     strerror(errno));
    } else {
        bool is_short = free_bytes < CACHE_GIB_MIN * GIB;
        findings_add(findings, is_short ? VERDICT_WARNING : VERDICT_OK, "Model cache", "%.1f GiB free for %s.",
                     free_bytes / GIB, hub.cache);
        if (!is_short)
            return;
    }
    findings_advise("HF_HOME or --download-dir names another place.");
}

void check_host(Findings *findings)
{
    Arena arena = {0};
    check_processor(findings);
    check_memory(findings);
    check_shared_memory(findings);
    check_open_files(findings);
    check_other_limits(findings);
    check_socket_folder(findings, &arena);
    check_model_cache(findings, &arena);
    arena_release(&arena);
}
