#include "kernels/cuda/copier.cuh"

#include <cstring>

constexpr size_t STRIPS_MAX = 1024; /* in one launch, like the next */
constexpr size_t PAGES_MAX = 1024;
constexpr unsigned BLOCKS_MAX = 64; /* the rest of the GPU is left to the step that runs meanwhile */
constexpr unsigned THREADS = 256;

static_assert(sizeof(MemoryHandle) == sizeof(cudaIpcMemHandle_t));

struct CopyTables {
    Strip strips[STRIPS_MAX];
    int32_t to_pages[PAGES_MAX];
    int32_t from_pages[PAGES_MAX];
};

struct CudaCopier : Copier {
    int device_index;
    cudaStream_t stream;
    CopyTables *staged;
    CopyTables *tables;
};

static CudaCopier &self(Copier *copier)
{
    return *static_cast<CudaCopier *>(copier);
}

/* The choice of device belongs to the calling thread. */
static bool select_device(Copier *copier, Error *error)
{
    return cuda_check(cudaSetDevice(self(copier).device_index), "select its device", error);
}

template <typename Word>
static __device__ void copy_run(Word *__restrict__ to, const Word *__restrict__ from, size_t count)
{
#pragma unroll 4
    for (size_t i = threadIdx.x; i < count; i += THREADS)
        to[i] = from[i];
}

/* A block takes one strip of one page at a time. */
static __global__ void copy_pages_kernel(const CopyTables *tables, unsigned strip_count, unsigned page_count)
{
    for (unsigned item = blockIdx.x; item < strip_count * page_count; item += gridDim.x) {
        Strip strip = tables->strips[item % strip_count];
        char *to = strip.to + tables->to_pages[item / strip_count] * strip.to_stride;
        const char *from = strip.from + tables->from_pages[item / strip_count] * strip.from_stride;
        if ((reinterpret_cast<size_t>(to) | reinterpret_cast<size_t>(from) | strip.bytes) % sizeof(uint4) == 0)
            copy_run(reinterpret_cast<uint4 *>(to), reinterpret_cast<const uint4 *>(from), strip.bytes / sizeof(uint4));
        else
            copy_run(to, from, strip.bytes);
    }
}

static bool copy_part(CudaCopier &cuda, const PageCopy &copy, size_t first_strip, size_t first_page, Error *error)
{
    unsigned strip_count = MIN(copy.strip_count - first_strip, STRIPS_MAX);
    unsigned page_count = MIN(copy.page_count - first_page, PAGES_MAX);
    memcpy(cuda.staged->strips, copy.strips + first_strip, strip_count * sizeof(Strip));
    for (size_t i = 0, page = first_page; i < page_count; i++, page++) {
        cuda.staged->to_pages[i] = copy.to_pages ? copy.to_pages[page] : int32_t(page);
        cuda.staged->from_pages[i] = copy.from_pages ? copy.from_pages[page] : int32_t(page);
    }
    if (!cuda_check(cudaMemcpyAsync(cuda.tables, cuda.staged, sizeof(CopyTables), cudaMemcpyHostToDevice, cuda.stream),
                    "copy to the GPU", error))
        return false;
    Context context = {};
    context.stream = cuda.stream;
    return launch(context, copy_pages_kernel, {MIN(strip_count * page_count, BLOCKS_MAX), THREADS}, error, cuda.tables,
                  strip_count, page_count) &&
           cuda_check(cudaStreamSynchronize(cuda.stream), "copy pages of KV", error);
}

static bool copy_pages(Copier *copier, const PageCopy *copy, Error *error)
{
    bool ok = select_device(copier, error);
    for (size_t page = 0; ok && page < copy->page_count; page += PAGES_MAX)
        for (size_t strip = 0; ok && strip < copy->strip_count; strip += STRIPS_MAX)
            ok = copy_part(self(copier), *copy, strip, page, error);
    return ok;
}

static bool share(Copier *copier, void *allocation, MemoryHandle *handle, Error *error)
{
    cudaIpcMemHandle_t shared;
    if (!select_device(copier, error) || !cuda_check(cudaIpcGetMemHandle(&shared, allocation), "share memory", error))
        return false;
    memcpy(handle, &shared, sizeof shared);
    return true;
}

static char *map(Copier *copier, const MemoryHandle *handle, Error *error)
{
    cudaIpcMemHandle_t shared;
    memcpy(&shared, handle, sizeof shared);
    void *mapping;
    bool ok = select_device(copier, error) &&
              cuda_check(cudaIpcOpenMemHandle(&mapping, shared, cudaIpcMemLazyEnablePeerAccess),
                         "map another process's memory", error);
    return ok ? static_cast<char *>(mapping) : nullptr;
}

static void unmap(Copier *, char *mapping)
{
    cudaIpcCloseMemHandle(mapping);
}

static void destroy(Copier *copier)
{
    CudaCopier &cuda = self(copier);
    cudaFree(cuda.tables);
    cudaFreeHost(cuda.staged);
    if (cuda.stream)
        cudaStreamDestroy(cuda.stream);
    delete &cuda;
}

/* Loading a kernel on first use could wait for the step that is running then. */
static bool prepare(CudaCopier &cuda, Error *error)
{
    int lowest, highest;
    cudaFuncAttributes attributes;
    return select_device(&cuda, error) &&
           cuda_check(cudaFuncGetAttributes(&attributes, copy_pages_kernel), "load a kernel", error) &&
           cuda_check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "describe the GPU", error) &&
           cuda_check(cudaStreamCreateWithPriority(&cuda.stream, cudaStreamNonBlocking, highest), "create a stream",
                      error) &&
           cuda_check(cudaMallocHost(&cuda.staged, sizeof(CopyTables)), "allocate pinned host memory", error) &&
           cuda_check(cudaMalloc(&cuda.tables, sizeof(CopyTables)), "allocate GPU memory", error);
}

Copier *cuda_copier_open(int device_index, Error *error)
{
    auto *cuda = new CudaCopier();
    *static_cast<Copier *>(cuda) = {true, destroy, copy_pages, share, map, unmap};
    cuda->device_index = device_index;
    if (prepare(*cuda, error))
        return cuda;
    destroy(cuda);
    return nullptr;
}
