#include "tp_worker/upkeep/weight_image.h"

#include <errno.h>
#include <sys/mman.h>

#include "common/arithmetic.h"
#include "common/cgroup.h"
#include "tp_worker/errand.h"

enum {
    UPLOADERS_MAX = 8, /* one thread cannot copy within the host as fast as a GPU takes the bytes */
    PIECE_BYTES = 8 << 20,
};

bool weight_image_allocate(WeightImage *image, const Rank *rank, Error *error)
{
    const MemoryPolicy *policy = &rank->policy;
    size_t size = manifest_bytes(&rank->model.manifest), needed = size * (size_t)MAX(policy->topology->host_shares, 1);
    size_t free_bytes = cgroup_memory_budget("").free_bytes;
    if (needed > free_bytes)
        return error_set(error, ERROR_UNAVAILABLE,
                         "A copy of this host's weights takes %.1f GiB of host memory, and %.1f GiB are free.",
                         (double)needed / 0x1p30, (double)free_bytes / 0x1p30);
    void *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes == MAP_FAILED)
        return error_set(error, ERROR_UNAVAILABLE, "Cannot allocate %zu bytes of host memory: %s.", size,
                         strerror(errno));
    madvise(bytes, size, MADV_HUGEPAGE); /* a hint: most of the time would otherwise go to page faults */
    *image = (WeightImage){bytes, size};
    return true;
}

void weight_image_release(WeightImage *image)
{
    if (image->bytes)
        munmap(image->bytes, image->size);
    *image = (WeightImage){0};
}

/* Loading. The loader is given a backend that stores to the image what is addressed to the device. */

typedef struct {
    Backend base;
    const WeightImage *image;
    const char *device_block;
} ImageBackend;

static void *allocate_staging(Backend *backend, size_t bytes, Error *error)
{
    (void)backend, (void)error;
    return memory_allocate(bytes, 1);
}

static void release_staging(Backend *backend, void *staging)
{
    (void)backend;
    free(staging);
}

static bool store_in_image(Backend *backend, void *device, const void *staging, size_t bytes, Error *error)
{
    (void)error;
    const ImageBackend *self = (const ImageBackend *)backend;
    size_t offset = (size_t)((const char *)device - self->device_block);
    CHECK(offset <= self->image->size && bytes <= self->image->size - offset);
    memcpy(self->image->bytes + offset, staging, bytes);
    return true;
}

bool weight_image_load(const WeightImage *image, const Rank *rank, const Checkpoint *checkpoint, Error *error)
{
    ImageBackend backend = {{.info = rank->backend->info,
                             .allocate_staging = allocate_staging,
                             .release = release_staging,
                             .store = store_in_image},
                            image,
                            rank->weight_block};
    Loader *loader = loader_start(&backend.base, &rank->model.manifest, checkpoint, rank_loading_cores(rank), error);
    return loader && loader_finish(loader, error);
}

/* Copying */

typedef struct {
    const WeightImage *image;
    const Rank *rank;
    atomic_size_t *next_offset;
    char *staging;
    Errand errand;
} Uploader;

static bool upload_pieces(void *context, Error *error)
{
    const Uploader *uploader = context;
    const WeightImage *image = uploader->image;
    Backend *backend = uploader->rank->backend;
    for (size_t offset; (offset = atomic_fetch_add(uploader->next_offset, PIECE_BYTES)) < image->size;) {
        size_t bytes = MIN(image->size - offset, PIECE_BYTES);
        memcpy(uploader->staging, image->bytes + offset, bytes);
        if (!backend->store(backend, uploader->rank->weight_block + offset, uploader->staging, bytes, error))
            return false;
    }
    return true;
}

bool weight_image_upload(const WeightImage *image, const Rank *rank, Error *error)
{
    Backend *backend = rank->backend;
    size_t count = MIN(DIVIDE_UP(image->size, PIECE_BYTES), (size_t)MIN(rank_loading_cores(rank), UPLOADERS_MAX));
    char *staging = backend->allocate_staging(backend, count * PIECE_BYTES, error);
    if (!staging)
        return false;
    atomic_size_t next_offset = 0;
    Uploader uploaders[UPLOADERS_MAX];
    for (size_t i = 0; i < count; i++) {
        uploaders[i] = (Uploader){image, rank, &next_offset, .staging = staging + i * PIECE_BYTES};
        errand_start(&uploaders[i].errand, upload_pieces, &uploaders[i]);
    }
    bool ok = true;
    for (size_t i = 0; i < count; i++)
        ok &= errand_finish(&uploaders[i].errand, error);
    backend->release(backend, staging);
    return ok;
}

bool weight_image_download(const WeightImage *image, const Rank *rank, Error *error)
{
    Backend *backend = rank->backend;
    char *staging = backend->allocate_staging(backend, PIECE_BYTES, error);
    if (!staging)
        return false;
    bool ok = true;
    for (size_t offset = 0; ok && offset < image->size; offset += PIECE_BYTES) {
        size_t bytes = MIN(image->size - offset, PIECE_BYTES);
        ok = backend->download(backend, staging, rank->weight_block + offset, bytes, error) &&
             backend_finish(backend, error);
        memcpy(image->bytes + offset, staging, bytes);
    }
    backend->release(backend, staging);
    return ok;
}
