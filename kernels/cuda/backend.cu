/* kernels/backend.h on one NVIDIA GPU: memory, one stream, fences and graphs. */
#include <cstdio>
#include <unordered_map>
#include <vector>

#include "kernels/cuda/copier.cuh"
#include "kernels/cuda/executor.cuh"
#include "kernels/cuda/ops.cuh"
#include "kernels/cuda/vacatable.cuh"

extern "C" {
#include "kernels/cuda/module.h"
}

constexpr int GENERATION_MIN = 80;

enum class Place {
    DEVICE,
    HOST,
};

struct CudaBackend : Backend {
    BackendConfig config;
    Executor executor;
    cudaEvent_t fences[FENCE_COUNT];
    std::unordered_map<void *, Place> allocations;
    std::unordered_map<void *, VacatableBlock> vacatable_blocks;
    std::vector<cudaGraphExec_t> graphs;
};

static CudaBackend &self(Backend *backend)
{
    return *static_cast<CudaBackend *>(backend);
}

static cudaStream_t stream_of(Backend *backend)
{
    return self(backend).executor.context.stream;
}

static void release(Backend *backend, void *memory)
{
    auto allocation = self(backend).allocations.extract(memory);
    if (allocation)
        allocation.mapped() == Place::HOST ? cudaFreeHost(memory) : cudaFree(memory);
}

static void destroy(Backend *backend)
{
    CudaBackend &cuda = self(backend);
    /* Graphs go first: NCCL waits for those that hold its collectives. */
    for (cudaGraphExec_t graph : cuda.graphs)
        cudaGraphExecDestroy(graph);
    executor_release(cuda.executor);
    while (!cuda.allocations.empty())
        release(backend, cuda.allocations.begin()->first);
    for (auto &[start, block] : cuda.vacatable_blocks)
        vacatable_free(block);
    for (cudaEvent_t fence : cuda.fences)
        if (fence)
            cudaEventDestroy(fence);
    if (stream_of(backend))
        cudaStreamDestroy(stream_of(backend));
    delete &cuda;
}

static void memory(Backend *, size_t *free_bytes, size_t *total_bytes)
{
    if (cudaMemGetInfo(free_bytes, total_bytes) != cudaSuccess)
        *free_bytes = *total_bytes = 0;
}

/* Done on return, because `store` does not go through the queue. */
static void *cleared(void *memory, size_t bytes, Error *error)
{
    bool ok = cuda_check(cudaMemsetAsync(memory, 0, bytes, cudaStreamPerThread), "clear memory", error) &&
              cuda_check(cudaStreamSynchronize(cudaStreamPerThread), "clear memory", error);
    return ok ? memory : nullptr;
}

static void *allocate_in(Backend *backend, Place place, size_t bytes, Error *error)
{
    void *memory;
    bytes = MAX(bytes, size_t(TENSOR_ALIGNMENT));
    cudaError_t status = place == Place::HOST ? cudaMallocHost(&memory, bytes) : cudaMalloc(&memory, bytes);
    if (status != cudaSuccess) {
        error_set(error, ERROR_SYSTEM, "CUDA could not allocate %.1f MiB of %s memory: %s.", bytes / 0x1p20,
                  place == Place::HOST ? "pinned host" : "GPU", cudaGetErrorString(status));
        return nullptr;
    }
    self(backend).allocations[memory] = place;
    return place == Place::HOST ? memset(memory, 0, bytes) : cleared(memory, bytes, error);
}

static void *allocate(Backend *backend, size_t bytes, Error *error)
{
    return allocate_in(backend, Place::DEVICE, bytes, error);
}

static void *allocate_staging(Backend *backend, size_t bytes, Error *error)
{
    return allocate_in(backend, Place::HOST, bytes, error);
}

static void *allocate_exchanged(Backend *backend, size_t bytes, Error *error)
{
    Collectives *collectives = self(backend).executor.collectives;
    void *memory = nullptr;
    if (collectives && !collectives_allocate(collectives, bytes, &memory, error))
        return nullptr;
    return memory ? cleared(memory, bytes, error) : allocate(backend, bytes, error);
}

static bool occupy(Backend *backend, void *start, Error *error)
{
    VacatableBlock &block = self(backend).vacatable_blocks.at(start);
    return vacatable_map(block, error) && cleared(start, block.bytes, error);
}

static bool vacate(Backend *backend, void *start, Error *error)
{
    return vacatable_unmap(self(backend).vacatable_blocks.at(start), error);
}

static void *allocate_vacatable(Backend *backend, size_t bytes, Error *error)
{
    VacatableBlock block;
    if (!vacatable_reserve(block, self(backend).config.device_index, bytes, error))
        return nullptr;
    self(backend).vacatable_blocks[block.start] = block;
    return occupy(backend, block.start, error) ? block.start : nullptr;
}

static bool store(Backend *backend, void *device, const void *staging, size_t bytes, Error *error)
{
    return cuda_check(cudaSetDevice(self(backend).config.device_index), "select its device", error) &&
           cuda_check(cudaMemcpyAsync(device, staging, bytes, cudaMemcpyHostToDevice, cudaStreamPerThread),
                      "copy to the GPU", error) &&
           cuda_check(cudaStreamSynchronize(cudaStreamPerThread), "copy to the GPU", error);
}

static Copier *open_copier(Backend *backend, Error *error)
{
    return cuda_copier_open(self(backend).config.device_index, error);
}

static bool prepare(Backend *backend, OpList forward, OpList head, const BatchLimits *limits, Error *error)
{
    Executor &executor = self(backend).executor;
    executor.context.limits = *limits;
    if (!executor_prepare(executor, self(backend).config, forward, head, error))
        return false;
    backend->info.attention_backend = executor.attention.name;
    backend->info.workspace_bytes = executor.workspace_bytes;
    return true;
}

static bool copy(Backend *backend, void *to, const void *from, size_t bytes, Error *error)
{
    return copy_words(self(backend).executor.context, to, from, bytes, error);
}

static bool run(Backend *backend, OpList ops, const Launch *step, Error *error)
{
    return executor_run(self(backend).executor, ops, *step, error);
}

static Graph *capture(Backend *backend, Script script, const void *context, Error *error)
{
    cudaStream_t stream = stream_of(backend);
    if (!cuda_check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "begin a graph", error))
        return nullptr;
    bool ok = script(context, error);
    cudaGraph_t recording = nullptr;
    cudaError_t ended = cudaStreamEndCapture(stream, &recording);

    cudaGraphExec_t graph = nullptr;
    ok = ok && cuda_check(ended, "capture a graph", error) &&
         cuda_check(cudaGraphInstantiate(&graph, recording), "build a graph", error) &&
         cuda_check(cudaGraphUpload(graph, stream), "upload a graph", error);
    if (recording)
        cudaGraphDestroy(recording);
    if (graph)
        self(backend).graphs.push_back(graph);
    return ok ? reinterpret_cast<Graph *>(graph) : nullptr;
}

static bool replay(Backend *backend, Graph *graph, Error *error)
{
    return cuda_check(cudaGraphLaunch(reinterpret_cast<cudaGraphExec_t>(graph), stream_of(backend)), "launch a graph",
                      error);
}

static bool place_fence(Backend *backend, int32_t fence, Error *error)
{
    return cuda_check(cudaEventRecord(self(backend).fences[fence], stream_of(backend)), "record an event", error);
}

static FenceStatus poll_fence(Backend *backend, int32_t fence, Error *error)
{
    cudaError_t status = cudaEventQuery(self(backend).fences[fence]);
    if (status != cudaErrorNotReady)
        return cuda_check(status, "finish its work", error) ? FENCE_PASSED : FENCE_FAILED;
    Collectives *collectives = self(backend).executor.collectives;
    return !collectives || collectives_check(collectives, error) ? FENCE_PENDING : FENCE_FAILED;
}

static double seconds_between(Backend *backend, int32_t earlier_fence, int32_t later_fence)
{
    float milliseconds = 0;
    cudaEventElapsedTime(&milliseconds, self(backend).fences[earlier_fence], self(backend).fences[later_fence]);
    return milliseconds / 1e3;
}

static bool find_device(int index, cudaDeviceProp &device, Error *error)
{
    int count = 0;
    cudaError_t status = cudaGetDeviceCount(&count);
    if (status != cudaSuccess)
        return error_set(error, ERROR_UNAVAILABLE, "CUDA finds no usable GPU: %s.", cudaGetErrorString(status));
    if (index >= count)
        return error_set(error, ERROR_BAD_REQUEST,
                         "This worker needs GPU %d, but the host shows %d. Check --tp, --dp, --base-gpu-id, "
                         "--gpu-id-step and CUDA_VISIBLE_DEVICES.",
                         index, count);
    if (!cuda_check(cudaGetDeviceProperties(&device, index), "describe the GPU", error))
        return false;
    return 10 * device.major + device.minor >= GENERATION_MIN ||
           error_set(error, ERROR_UNAVAILABLE, "GPU %d (%s) has compute capability %d.%d, and Sluice needs 8.0.", index,
                     device.name, device.major, device.minor);
}

static __global__ void probe_kernel()
{
}

/* A newer card may be running code made for sm_80, in which wait_for_previous() does nothing. */
static bool inspect_code(Context &context, Error *error)
{
    cudaFuncAttributes code;
    if (!cuda_check(cudaFuncGetAttributes(&code, probe_kernel),
                    "load this build's code for the GPU (see SLUICE_CUDA_ARCHITECTURES)", error))
        return false;
    context.starts_early = code.ptxVersion >= 90;
    return true;
}

static bool open_device(CudaBackend &cuda, Error *error)
{
    cudaDeviceProp device;
    Context &context = cuda.executor.context;
    if (!find_device(cuda.config.device_index, device, error) ||
        !cuda_check(cudaSetDevice(cuda.config.device_index), "open the GPU", error) || !inspect_code(context, error) ||
        !cuda_check(cudaStreamCreateWithFlags(&context.stream, cudaStreamNonBlocking), "create a stream", error))
        return false;
    for (cudaEvent_t &fence : cuda.fences)
        if (!cuda_check(cudaEventCreate(&fence), "create an event", error))
            return false;

    context.generation = 10 * device.major + device.minor;
    context.sm_count = device.multiProcessorCount;
    context.shared_bytes_max = device.sharedMemPerBlockOptin;
    context.deterministic = cuda.config.deterministic;
    context.quantizes_activations = cuda.config.quantizes_activations;
    cuda.info.kind = "cuda";
    snprintf(cuda.info.name, sizeof cuda.info.name, "%.*s", int(sizeof cuda.info.name - 1), device.name);
    cuda.info.activation_dtype = cuda.config.dtype;
    cuda.info.tunes_experts = experts_can_be_tuned(context, cuda.config.dtype);
    cuda.info.page_tokens = CUDA_PAGE_TOKENS;
    return true;
}

Backend *cuda_backend_create(const BackendConfig *config, Error *error)
{
    auto *cuda = new CudaBackend();
    cuda->config = *config;
    cuda->destroy = destroy;
    cuda->memory = memory;
    cuda->allocate = allocate;
    cuda->allocate_staging = allocate_staging;
    cuda->allocate_exchanged = allocate_exchanged;
    cuda->release = release;
    cuda->allocate_vacatable = allocate_vacatable;
    cuda->vacate = vacate;
    cuda->occupy = occupy;
    cuda->store = store;
    cuda->open_copier = open_copier;
    cuda->prepare = prepare;
    cuda->upload = cuda->download = copy;
    cuda->run = run;
    cuda->capture = capture;
    cuda->replay = replay;
    cuda->place_fence = place_fence;
    cuda->poll_fence = poll_fence;
    cuda->seconds_between = seconds_between;
    if (open_device(*cuda, error))
        return cuda;
    destroy(cuda);
    return nullptr;
}
