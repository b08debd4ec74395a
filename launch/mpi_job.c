#include "launch/mpi_job.h"

#include <dlfcn.h>

#include "common/file.h"
#include "common/memory.h"
#include "launch/channel.h"

typedef struct {
    uint32_t length;
    uint8_t bytes[4092];
} Envelope;

static const MpiModule *load_module(Error *error)
{
    char *path = file_module_path(MPI_MODULE_FILE);
    /* Open MPI's own plug-ins expect its symbols to be global. */
    void *library = dlopen(path, RTLD_NOW | RTLD_GLOBAL);
    const MpiModule *module = library ? dlsym(library, MPI_MODULE_SYMBOL) : NULL;
    if (!module && !file_exists(path))
        error_write(error, ERROR_UNSUPPORTED,
                    "This build has no MPI support (%s). Build it with Open MPI installed, or use --nnodes.", path);
    else if (!module)
        error_write(error, ERROR_SYSTEM, "Cannot load MPI: %s.", dlerror());
    free(path);
    return module;
}

bool mpi_job_join(MpiJob *job, Error *error)
{
    job->module = load_module(error);
    job->world = job->module ? job->module->join(error) : NULL;
    return job->world != NULL;
}

Pb__Invitation *mpi_job_share(MpiJob *job, const Pb__Invitation *invitation, Arena *arena, Error *error)
{
    Envelope ours = {0};
    if (invitation) {
        CHECK(pb__invitation__get_packed_size(invitation) <= sizeof ours.bytes);
        ours.length = (uint32_t)pb__invitation__pack(invitation, ours.bytes);
    }
    Envelope *all = ARENA_ARRAY(arena, Envelope, (size_t)job->world->count);
    if (!job->world->all_gather(job->world, &ours, sizeof ours, all, error))
        return NULL;
    Text packed = {(const char *)all[0].bytes, all[0].length <= sizeof ours.bytes ? all[0].length : 0};
    return channel_unpack(packed, &pb__invitation__descriptor, arena, error);
}
