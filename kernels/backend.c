#include "kernels/backend.h"

#include <dlfcn.h>
#include <sched.h>
#include <string.h>

#include "common/file.h"
#include "common/log.h"
#include "common/memory.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda/module.h"

static bool has_driver(void)
{
    return dlopen("libcuda.so.1", RTLD_LAZY) != NULL;
}

static Backend *open_cuda(const BackendConfig *config, Error *error)
{
    if (!has_driver()) {
        error_set(error, ERROR_UNAVAILABLE, "This host has no NVIDIA driver (libcuda.so.1).");
        return NULL;
    }
    char *path = file_module_path(CUDA_MODULE_FILE);
    void *module = dlopen(path, RTLD_NOW);
    CudaBackendCreate *create = module ? (CudaBackendCreate *)dlsym(module, "cuda_backend_create") : NULL;
    if (!create && !file_exists(path))
        error_set(error, ERROR_UNAVAILABLE, "This build has no CUDA backend (%s). Build it with nvcc installed.", path);
    else if (!create)
        error_set(error, ERROR_SYSTEM, "Cannot load the CUDA backend: %s. --device cpu does without it.", dlerror());
    free(path);
    return create ? create(config, error) : NULL;
}

Backend *backend_open(const char *device, const BackendConfig *config, Error *error)
{
    if (strcmp(device, "cpu") == 0)
        return cpu_backend_create(config, error);
    Backend *backend = open_cuda(config, error);
    if (backend || strcmp(device, "cuda") == 0 || error->kind != ERROR_UNAVAILABLE)
        return backend;
    if (has_driver())
        log_warning("Using the CPU. %s", error->message);
    return cpu_backend_create(config, error);
}

typedef struct {
    Backend *backend;
    OpList ops;
    const Launch *launch;
} OneRun;

static bool run_once(const void *context, Error *error)
{
    const OneRun *run = context;
    return run->backend->run(run->backend, run->ops, run->launch, error);
}

Graph *backend_capture_ops(Backend *backend, OpList ops, const Launch *launch, Error *error)
{
    return backend->capture(backend, run_once, &(OneRun){backend, ops, launch}, error);
}

bool backend_finish(Backend *backend, Error *error)
{
    if (!backend->place_fence(backend, FENCE_COUNT - 1, error))
        return false;
    FenceStatus status;
    while ((status = backend->poll_fence(backend, FENCE_COUNT - 1, error)) == FENCE_PENDING)
        sched_yield();
    return status == FENCE_PASSED;
}
