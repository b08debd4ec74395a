/* NVIDIA's libraries are loaded by name and declared here, so that the program needs none of them to build or start. */
#include <dlfcn.h>
#include <glob.h>
#include <stdio.h>

#include "common/file.h"
#include "common/memory.h"
#include "kernels/cuda/module.h"
#include "launch/doctor/checks.h"

#define DRIVER_FILE "libcuda.so.1"
#define NCCL_FILE "libnccl.so.2"
#define CONTAINER_ADVICE "In Docker, install NVIDIA's Container Toolkit on the host and pass --gpus all."

enum {
    PCI_VENDOR_NVIDIA = 0x10de,
    PCI_CLASS_DISPLAY = 3,
    NCCL_VERSION_MIN = 21300,
};

typedef struct {
    int (*start)(unsigned flags);
    int (*version)(int *version);
    int (*describe)(int status, const char **text);
    int (*count)(int *count);
    int (*can_reach)(int *can, int device, int peer);
} Driver;

typedef struct {
    Findings *findings;
    int32_t wanted;
    Driver driver;
    int driver_version; /* 13000 for 13.0 */
    int count;
    void *module;
} Survey;

static long read_pci_number(const char *folder, const char *name)
{
    TextBuffer text = {0};
    char *path = string_format("%s/%s", folder, name);
    file_read_text(path, &text, &(Error){0});
    long number = strtol(text_buffer_view(&text).bytes, NULL, 16);
    text_buffer_release(&text);
    free(path);
    return number;
}

static int32_t count_cards(void)
{
    glob_t devices = {0};
    glob("/sys/bus/pci/devices/*", GLOB_NOSORT, NULL, &devices);
    int32_t count = 0;
    for (size_t i = 0; i < devices.gl_pathc; i++)
        count += read_pci_number(devices.gl_pathv[i], "vendor") == PCI_VENDOR_NVIDIA &&
                 read_pci_number(devices.gl_pathv[i], "class") >> 16 == PCI_CLASS_DISPLAY;
    globfree(&devices);
    return count;
}

static void report_missing_driver(const Survey *survey, const char *reason)
{
    int32_t cards = count_cards();
    if (!strstr(reason, "cannot open shared object file"))
        findings_add(survey->findings, VERDICT_PROBLEM, "Driver", "It cannot be loaded: %s.", reason);
    else if (cards)
        findings_add(survey->findings, VERDICT_PROBLEM, "Driver",
                     "This host has %d NVIDIA GPU%s but no " DRIVER_FILE ", so Sluice would use the CPU.", cards,
                     cards == 1 ? "" : "s");
    else
        findings_add(survey->findings, survey->wanted ? VERDICT_PROBLEM : VERDICT_ABSENT, "Driver",
                     "No NVIDIA driver (" DRIVER_FILE ") and no NVIDIA GPU. Sluice will use the CPU.");
    findings_advise("To use a GPU, install NVIDIA's driver and restart. " CONTAINER_ADVICE);
}

/* By the driver's CUresult. */
static const char *advice_for_status(int status)
{
    switch (status) {
    case 34:
        return "This is the toolkit's stub. Take its stubs folder off LD_LIBRARY_PATH.";
    case 100:
        return getenv("CUDA_VISIBLE_DEVICES")
                   ? "Unset CUDA_VISIBLE_DEVICES, or name GPUs in it that `nvidia-smi -L` lists."
                   : "See whether `nvidia-smi -L` lists a GPU. Under Slurm, ask for one with --gpus. " CONTAINER_ADVICE;
    case 802:
        return "GPUs behind an NVSwitch need the fabric manager: systemctl start nvidia-fabricmanager.";
    case 803:
    case 804:
        return "The kernel module and " DRIVER_FILE " are of different releases. Restart after an upgrade, and take "
               "any cuda/compat folder off LD_LIBRARY_PATH.";
    default:
        return "Run nvidia-smi, look for NVRM in dmesg, and see that the nvidia_uvm module is loaded.";
    }
}

static bool find_functions(void *library, Driver *driver)
{
    return (driver->start = dlsym(library, "cuInit")) && (driver->version = dlsym(library, "cuDriverGetVersion")) &&
           (driver->describe = dlsym(library, "cuGetErrorString")) &&
           (driver->count = dlsym(library, "cuDeviceGetCount")) &&
           (driver->can_reach = dlsym(library, "cuDeviceCanAccessPeer"));
}

static bool check_driver(Survey *survey)
{
    Driver *driver = &survey->driver;
    void *library = dlopen(DRIVER_FILE, RTLD_LAZY);
    if (!library || !find_functions(library, driver)) {
        char *reason = string_copy(dlerror());
        report_missing_driver(survey, reason);
        free(reason);
        return false;
    }
    int status = driver->start(0);
    if (status || (status = driver->version(&survey->driver_version)) || (status = driver->count(&survey->count))) {
        const char *text = NULL;
        driver->describe(status, &text);
        findings_add(survey->findings, VERDICT_PROBLEM, "Driver", "It does not start: %s (CUDA error %d).",
                     text ? text : "no reason given", status);
        findings_advise("%s", advice_for_status(status));
        return false;
    }
    findings_add(survey->findings, VERDICT_OK, "Driver", "Runs CUDA up to %d.%d, and shows %d GPU%s.",
                 survey->driver_version / 1000, survey->driver_version % 1000 / 10, survey->count,
                 survey->count == 1 ? "" : "s");
    return true;
}

/* A driver runs every toolkit of its own major version, and all earlier ones. */
static bool check_toolkit(const Survey *survey)
{
    size_t (*toolkit_version)(void) = dlsym(survey->module, "cublasLtGetCudartVersion");
    int major = toolkit_version ? (int)(toolkit_version() / 1000) : 0;
    if (major > survey->driver_version / 1000) {
        findings_add(survey->findings, VERDICT_PROBLEM, "CUDA backend",
                     "It is built for CUDA %d, which this driver is too old to run.", major);
        findings_advise("Upgrade the driver, or build Sluice with an older toolkit (12.4 or later).");
        return false;
    }
    if (major)
        findings_add(survey->findings, VERDICT_OK, "CUDA backend", "Loads, with the cuBLAS of CUDA %d.", major);
    else
        findings_add(survey->findings, VERDICT_OK, "CUDA backend", "Loads.");
    return true;
}

static bool check_backend(Survey *survey)
{
    char *path = file_module_path(CUDA_MODULE_FILE);
    if (!file_exists(path)) {
        findings_add(survey->findings, VERDICT_PROBLEM, "CUDA backend", "This build has none (%s).", path);
        findings_advise("Install the CUDA toolkit (12.4 or later), and build Sluice with its nvcc on PATH.");
    } else if (!(survey->module = dlopen(path, RTLD_NOW))) {
        findings_add(survey->findings, VERDICT_PROBLEM, "CUDA backend", "It cannot be loaded: %s.", dlerror());
        findings_advise("Install the library that is named, which for libcublasLt is NVIDIA's libcublas package of "
                        "that version, or put its folder on LD_LIBRARY_PATH.");
    }
    free(path);
    return survey->module && check_toolkit(survey);
}

static bool check_gpu(Findings *findings, int32_t index)
{
    char subject[32];
    snprintf(subject, sizeof subject, "GPU %d", index);
    Error error;
    Backend *backend =
        backend_open("cuda", &(BackendConfig){.dtype = DTYPE_BF16, .device_index = index, .device_shares = 1}, &error);
    if (!backend) {
        findings_add(findings, VERDICT_PROBLEM, subject, "%s", error.message);
        findings_advise("See what nvidia-smi says of it, or leave it out of CUDA_VISIBLE_DEVICES.");
        return false;
    }
    size_t free_bytes = 0, total_bytes = 0;
    backend->memory(backend, &free_bytes, &total_bytes);
    bool is_in_use = free_bytes < total_bytes / 5 * 4;
    findings_add(findings, is_in_use ? VERDICT_WARNING : VERDICT_OK, subject, "%s, with %.1f of %.1f GiB free.",
                 backend->info.name, free_bytes / GIB, total_bytes / GIB);
    if (is_in_use)
        findings_advise("Another process holds the rest, and nvidia-smi names it. Stop it, or choose other GPUs with "
                        "--base-gpu-id.");
    backend->destroy(backend);
    return true;
}

static void check_peer_access(const Survey *survey)
{
    for (int device = 0; device < survey->count; device++) {
        for (int peer = device + 1; peer < survey->count; peer++) {
            int can = 0;
            if (survey->driver.can_reach(&can, device, peer) == 0 && can)
                continue;
            findings_add(survey->findings, VERDICT_WARNING, "Peer access",
                         "GPU %d cannot reach GPU %d, so --tp over both goes through the host's memory.", device, peer);
            findings_advise("`nvidia-smi topo -p2p r` shows which pairs can. Over the others, prefer --dp to --tp.");
            return;
        }
    }
    findings_add(survey->findings, VERDICT_OK, "Peer access", "Every GPU can reach every other.");
}

/* The backend loads NCCL itself, so the folders that are built into it count too. */
static void *load_nccl(void *module)
{
    void *library = NULL;
    Dl_serinfo size;
    if (dlinfo(module, RTLD_DI_SERINFOSIZE, &size) == 0) {
        Dl_serinfo *folders = memory_allocate(1, size.dls_size);
        dlinfo(module, RTLD_DI_SERINFOSIZE, folders);
        dlinfo(module, RTLD_DI_SERINFO, folders);
        const Dl_serpath *folder = folders->dls_serpath;
        bool is_found = false;
        for (unsigned i = 0; !is_found && i < folders->dls_cnt; i++) {
            char *path = string_format("%s/" NCCL_FILE, folder[i].dls_name);
            is_found = file_exists(path);
            library = is_found ? dlopen(path, RTLD_NOW) : NULL;
            free(path);
        }
        free(folders);
        if (is_found)
            return library;
    }
    return dlopen(NCCL_FILE, RTLD_NOW);
}

static void check_nccl(const Survey *survey)
{
    void *library = load_nccl(survey->module);
    int (*read_version)(int *version) = library ? dlsym(library, "ncclGetVersion") : NULL;
    Verdict verdict = survey->wanted > 1 ? VERDICT_PROBLEM : survey->count > 1 ? VERDICT_WARNING : VERDICT_ABSENT;
    int version = 0;
    if (!read_version) {
        findings_add(survey->findings, verdict, "NCCL", "--tp needs it, and it cannot be loaded: %s.", dlerror());
    } else if (read_version(&version) != 0 || version < NCCL_VERSION_MIN) {
        findings_add(survey->findings, verdict, "NCCL", "--tp needs it, and this one is too old.");
    } else {
        findings_add(survey->findings, VERDICT_OK, "NCCL", "Version %d.%d.%d.", version / 10000, version / 100 % 100,
                     version % 100);
        return;
    }
    findings_advise("Install NVIDIA's libnccl2 package, 2.13 or later, or put its folder on LD_LIBRARY_PATH.");
}

void check_gpus(Findings *findings, int32_t wanted_gpus)
{
    Survey survey = {.findings = findings, .wanted = wanted_gpus};
    if (!check_driver(&survey) || !check_backend(&survey)) {
        findings_add(findings, VERDICT_ABSENT, "GPUs, NCCL", "Not checked.");
        return;
    }
    int32_t usable = 0;
    for (int32_t index = 0; index < survey.count; index++)
        usable += check_gpu(findings, index);
    if (usable < wanted_gpus) {
        findings_add(findings, VERDICT_PROBLEM, "GPUs", "--gpus asks for %d, and %d can be used.", wanted_gpus, usable);
        findings_advise("Check CUDA_VISIBLE_DEVICES, and how many the container or the job was given.");
    }
    if (survey.count > 1)
        check_peer_access(&survey);
    check_nccl(&survey);
}
