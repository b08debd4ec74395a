#include "tp_worker/transfer/carrier.h"

#include <dlfcn.h>
#include <glob.h>
#include <stdlib.h>

#include "common/file.h"

Carrier *carrier_open(Error *error)
{
    /* UCX would otherwise take SIGHUP for itself. */
    setenv("UCX_DEBUG_SIGNO", "0", false);
    char *path = file_module_path(CARRIER_MODULE_FILE);
    void *module = dlopen(path, RTLD_NOW);
    CarrierCreate *create = module ? (CarrierCreate *)dlsym(module, "ucx_carrier_create") : NULL;
    if (!create && !file_exists(path))
        error_write(error, ERROR_UNAVAILABLE, "This build has no UCX transport (%s). Build it with UCX installed.",
                    path);
    else if (!create)
        error_write(error, ERROR_UNAVAILABLE, "Cannot load the UCX transport: %s.", dlerror());
    free(path);
    return create ? create(error) : NULL;
}

bool carrier_finds_rdma(void)
{
    glob_t devices;
    bool is_found = glob("/dev/infiniband/uverbs*", GLOB_NOSORT, NULL, &devices) == 0;
    globfree(&devices);
    return is_found;
}
