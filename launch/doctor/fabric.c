#include <dlfcn.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/file.h"
#include "common/memory.h"
#include "launch/doctor/checks.h"
#include "launch/mpi/module.h"
#include "tp_worker/transfer/carrier.h"

enum {
    MPI_BANNER_BYTES_MAX = 8192, /* MPI_MAX_LIBRARY_VERSION_STRING in MPICH, which has the largest */
};

static bool is_on_path(const char *program)
{
    const char *folders = getenv("PATH");
    bool is_found = false;
    for (const char *folder = folders ? folders : ""; *folder && !is_found;) {
        size_t length = strcspn(folder, ":");
        char *path = string_format("%.*s/%s", (int)length, folder, program);
        is_found = access(path, X_OK) == 0;
        free(path);
        folder += length + (folder[length] == ':');
    }
    return is_found;
}

/* Reports a failure with `verdict`, and then returns NULL. `need` says what the module is for. */
static void *load_module(Findings *findings, Verdict verdict, const char *subject, const char *file, const char *need,
                         const char *build_package, const char *package)
{
    char *path = file_module_path(file);
    void *module = NULL;
    if (!file_exists(path)) {
        findings_add(findings, verdict, subject, "This build has no %s. %s", file, need);
        findings_advise("For that, install %s and build Sluice again.", build_package);
    } else if (!(module = dlopen(path, RTLD_NOW))) {
        findings_add(findings, verdict, subject, "It cannot be loaded: %s. %s", dlerror(), need);
        findings_advise("For that, install %s.", package);
    }
    free(path);
    return module;
}

/* MPI is not started: its version is one of the few things that may be asked before that. */
static void check_mpi(Findings *findings)
{
    void *module = load_module(findings, VERDICT_ABSENT, "MPI", MPI_MODULE_FILE,
                               "Only a start under mpirun or `srun --mpi` needs it.", "libopenmpi-dev", "openmpi-bin");
    if (!module)
        return;
    char banner[MPI_BANNER_BYTES_MAX] = "MPI";
    int (*describe)(char *banner, int *length) = dlsym(module, "MPI_Get_library_version");
    if (describe)
        describe(banner, &(int){0});
    banner[strcspn(banner, ",\n")] = '\0';
    const char *launcher = is_on_path("mpirun") ? "mpirun" : is_on_path("srun") ? "srun" : NULL;
    if (launcher) {
        findings_add(findings, VERDICT_OK, "MPI", "%s loads, and %s is on PATH.", banner, launcher);
    } else {
        findings_add(findings, VERDICT_ABSENT, "MPI", "%s loads, but neither mpirun nor srun is on PATH.", banner);
        findings_advise("To start ranks with mpirun, install openmpi-bin. --nnodes needs no MPI.");
    }
}

/* A server does not raise this limit, so the soft one counts. */
static void check_locked_memory(Findings *findings)
{
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_MEMLOCK, &limit) == 0);
    if (limit.rlim_cur == RLIM_INFINITY) {
        findings_add(findings, VERDICT_OK, "Locked memory", "Unlimited.");
        return;
    }
    findings_add(findings, VERDICT_WARNING, "Locked memory", "The limit is %llu KiB, and RDMA locks all its buffers.",
                 (unsigned long long)limit.rlim_cur / 1024);
    findings_advise("Lift it: `ulimit -l unlimited`, LimitMEMLOCK=infinity under systemd, or --ulimit memlock=-1 in "
                    "Docker.");
}

static void check_rdma(Findings *findings)
{
    if (!carrier_finds_rdma()) {
        findings_add(findings, VERDICT_ABSENT, "RDMA", "No device in /dev/infiniband. Hosts will talk over TCP.");
        return;
    }
    if (load_module(findings, VERDICT_WARNING, "RDMA", CARRIER_MODULE_FILE,
                    "Disaggregated serving needs UCX to use this host's RDMA device.", "libucx-dev", "libucx0"))
        findings_add(findings, VERDICT_OK, "RDMA", "There is a device, and UCX loads.");
    check_locked_memory(findings);
}

void check_fabric(Findings *findings)
{
    check_mpi(findings);
    check_rdma(findings);
}
