/* Stands in for the driver, NCCL and the CUDA backend at once, with the answers that FAKE_* variables give. */
#include <stdio.h>
#include <stdlib.h>

#include "kernels/cuda/module.h"

int cuInit(unsigned flags);
int cuDriverGetVersion(int *version);
int cuGetErrorString(int status, const char **text);
int cuDeviceGetCount(int *count);
int cuDeviceCanAccessPeer(int *can, int device, int peer);
int ncclGetVersion(int *version);
size_t cublasLtGetCudartVersion(void);

static int setting(const char *name, int otherwise)
{
    const char *value = getenv(name);
    return value ? (int)strtol(value, NULL, 10) : otherwise;
}

int cuInit(unsigned flags)
{
    return flags ? 1 : setting("FAKE_STATUS", 0);
}

int cuDriverGetVersion(int *version)
{
    *version = setting("FAKE_DRIVER", 13010);
    return 0;
}

int cuGetErrorString(int status, const char **text)
{
    *text = status ? "the driver's words" : "no error";
    return 0;
}

int cuDeviceGetCount(int *count)
{
    *count = setting("FAKE_GPUS", 2);
    return 0;
}

int cuDeviceCanAccessPeer(int *can, int device, int peer)
{
    *can = device != peer && setting("FAKE_PEERS", 1);
    return 0;
}

int ncclGetVersion(int *version)
{
    *version = setting("FAKE_NCCL", 22703);
    return 0;
}

size_t cublasLtGetCudartVersion(void)
{
    return 13000;
}

static void measure(Backend *backend, size_t *free_bytes, size_t *total_bytes)
{
    (void)backend;
    *free_bytes = (size_t)setting("FAKE_FREE_GIB", 79) << 30;
    *total_bytes = (size_t)80 << 30;
}

static void destroy(Backend *backend)
{
    free(backend);
}

Backend *cuda_backend_create(const BackendConfig *config, Error *error)
{
    Backend *backend = config->device_index == setting("FAKE_BROKEN_GPU", -1) ? NULL : malloc(sizeof *backend);
    if (backend)
        *backend = (Backend){.info = {.kind = "cuda", .name = "Fake GPU"}, .destroy = destroy, .memory = measure};
    else
        *error = (Error){ERROR_UNAVAILABLE, "The backend's words."};
    return backend;
}
