#include "kernels/cuda/collectives.cuh"

#include <chrono>
#include <dlfcn.h>
#include <future>
#include <nccl.h>
#include <thread>
#include <vector>

extern "C" {
#include "common/log.h"
}

constexpr int THREADS = 256;
constexpr int WINDOW_SYMMETRIC = 1; /* NCCL_WIN_COLL_SYMMETRIC, which headers before 2.27 lack */

struct Nccl {
    decltype(&ncclGetErrorString) describe;
    decltype(&ncclGetLastError) last_error;
    decltype(&ncclGetUniqueId) make_id;
    decltype(&ncclCommInitRank) join;
    decltype(&ncclCommAbort) abort;
    decltype(&ncclCommGetAsyncError) asynchronous_error;
    decltype(&ncclAllReduce) all_reduce;
    decltype(&ncclAllGather) all_gather;
    /* NULL in older releases. */
    ncclResult_t (*allocate)(void **memory, size_t bytes);
    ncclResult_t (*release)(void *memory);
    ncclResult_t (*register_window)(ncclComm_t communicator, void *memory, size_t bytes, void **window, int flags);
};

struct Collectives {
    Nccl nccl;
    ncclComm_t communicator;
    int rank_count;
    std::vector<void *> allocations;
};

static bool load_nccl(Nccl &nccl, Error *error)
{
    void *library = dlopen("libnccl.so.2", RTLD_NOW);
    auto find = [&](auto &function, const char *name) {
        function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(dlsym(library, name));
        return function != nullptr;
    };
    if (!library || !find(nccl.describe, "ncclGetErrorString") || !find(nccl.last_error, "ncclGetLastError") ||
        !find(nccl.make_id, "ncclGetUniqueId") || !find(nccl.join, "ncclCommInitRank") ||
        !find(nccl.abort, "ncclCommAbort") || !find(nccl.asynchronous_error, "ncclCommGetAsyncError") ||
        !find(nccl.all_reduce, "ncclAllReduce") || !find(nccl.all_gather, "ncclAllGather"))
        return error_set(error, ERROR_SYSTEM, "Tensor parallelism on GPUs needs NCCL 2.13 or later: %s.", dlerror());
    if (find(nccl.allocate, "ncclMemAlloc") && find(nccl.release, "ncclMemFree"))
        find(nccl.register_window, "ncclCommWindowRegister");
    return true;
}

static bool nccl_check(const Nccl &nccl, ncclResult_t status, const char *action, Error *error)
{
    return status == ncclSuccess || error_set(error, ERROR_SYSTEM, "NCCL could not %s: %s. %s", action,
                                              nccl.describe(status), nccl.last_error(nullptr));
}

/* NCCL connects on first use and takes memory as it does, so each protocol runs once before the KV pool is sized. */
static bool warm_up(const Collectives &c, cudaStream_t stream, Error *error)
{
    constexpr size_t FLOATS_MAX = 1 << 20;
    float *buffer = nullptr;
    bool ok = cuda_check(cudaMalloc(&buffer, (c.rank_count + 1) * FLOATS_MAX * sizeof(float)), "allocate", error) &&
              cuda_check(cudaMemsetAsync(buffer, 0, FLOATS_MAX * sizeof(float), stream), "clear memory", error);
    for (size_t count : {size_t(256), FLOATS_MAX})
        ok = ok &&
             nccl_check(c.nccl, c.nccl.all_reduce(buffer, buffer, count, ncclFloat, ncclSum, c.communicator, stream),
                        "run its first all-reduce", error) &&
             nccl_check(c.nccl, c.nccl.all_gather(buffer, buffer + count, count, ncclFloat, c.communicator, stream),
                        "run its first all-gather", error);
    return ok && cuda_check(cudaStreamSynchronize(stream), "finish the first collectives", error) &&
           cuda_check(cudaFree(buffer), "free memory", error);
}

Collectives *collectives_join(const Context &context, Peers *peers, double timeout_seconds, Error *error)
{
    Collectives joining = {};
    joining.rank_count = peers->count;
    ncclUniqueId own_id = {};
    std::vector<ncclUniqueId> ids(peers->count);
    int device;
    if (!load_nccl(joining.nccl, error) || !cuda_check(cudaGetDevice(&device), "name its device", error) ||
        (peers->rank == 0 && !nccl_check(joining.nccl, joining.nccl.make_id(&own_id), "start", error)) ||
        !peers->all_gather(peers, &own_id, sizeof own_id, ids.data(), error))
        return nullptr;

    /* NCCL has no deadline of its own, so it joins on a thread that can be left behind with copies of all it needs. */
    std::packaged_task<std::pair<Collectives, Error>()> join(
        [c = joining, id = ids[0], rank = peers->rank, device, stream = context.stream]() mutable {
            Error outcome = {};
            if (cuda_check(cudaSetDevice(device), "select its device", &outcome) &&
                nccl_check(c.nccl, c.nccl.join(&c.communicator, c.rank_count, id, rank), "join the ranks", &outcome))
                warm_up(c, stream, &outcome);
            return std::pair(c, outcome);
        });
    auto joined = join.get_future();
    std::thread(std::move(join)).detach();
    if (joined.wait_for(std::chrono::duration<double>(timeout_seconds)) != std::future_status::ready) {
        error_set(error, ERROR_SYSTEM,
                  "NCCL did not join the %d ranks within %g s. NCCL_DEBUG=INFO shows how far it got.", peers->count,
                  timeout_seconds);
        return nullptr;
    }
    auto [collectives, outcome] = joined.get();
    *error = outcome;
    return outcome.kind == ERROR_NONE ? new Collectives(collectives) : nullptr;
}

void collectives_leave(Collectives *c)
{
    c->nccl.abort(c->communicator);
    for (void *memory : c->allocations)
        c->nccl.release(memory);
    delete c;
}

bool collectives_check(Collectives *c, Error *error)
{
    ncclResult_t status = ncclSuccess;
    return nccl_check(c->nccl, c->nccl.asynchronous_error(c->communicator, &status), "report its state", error) &&
           nccl_check(c->nccl, status, "finish a collective", error);
}

bool collectives_allocate(Collectives *c, size_t bytes, void **memory, Error *error)
{
    constexpr size_t WINDOW_ALIGNMENT = 4096;
    *memory = nullptr;
    if (!c->nccl.register_window)
        return true;
    bytes = ROUND_UP(bytes, WINDOW_ALIGNMENT);
    if (!nccl_check(c->nccl, c->nccl.allocate(memory, bytes), "allocate memory", error))
        return false;
    c->allocations.push_back(*memory);

    void *window = nullptr;
    ncclResult_t status = c->nccl.register_window(c->communicator, *memory, bytes, &window, WINDOW_SYMMETRIC);
    if (status != ncclSuccess)
        log_warning("NCCL did not register symmetric memory (%s), so small all-reduces are slower.",
                    c->nccl.describe(status));
    return true;
}

bool run_all_reduce(Collectives *c, const Context &context, const Tensor &tensor, int rows, Error *error)
{
    ncclDataType_t type = tensor.dtype == DTYPE_F32 ? ncclFloat : tensor.dtype == DTYPE_F16 ? ncclHalf : ncclBfloat16;
    return nccl_check(c->nccl,
                      c->nccl.all_reduce(tensor.data, tensor.data, size_t(rows) * tensor.columns, type, ncclSum,
                                         c->communicator, context.stream),
                      "queue an all-reduce", error);
}

/* From [rank][row][piece] to [row][rank][piece]. */
static __global__ void interleave_kernel(float4 *out, const float4 *gathered, size_t pieces)
{
    let_next_start();
    wait_for_previous();
    size_t piece = blockIdx.x * THREADS + threadIdx.x, row = blockIdx.y, rank = blockIdx.z;
    if (piece < pieces)
        out[(row * gridDim.z + rank) * pieces + piece] = gathered[(rank * gridDim.y + row) * pieces + piece];
}

bool run_all_gather(Collectives *c, const Context &context, const AllGatherOp &op, int rows, void *scratch,
                    Error *error)
{
    size_t pieces = tensor_row_bytes(op.in) / sizeof(float4);
    return nccl_check(c->nccl,
                      c->nccl.all_gather(op.in->data, scratch, size_t(rows) * op.in->columns, ncclFloat,
                                         c->communicator, context.stream),
                      "queue an all-gather", error) &&
           launch(context, interleave_kernel, {dim3(DIVIDE_UP(pieces, THREADS), rows, c->rank_count), THREADS}, error,
                  data_of<float4>(op.out), static_cast<const float4 *>(scratch), pieces);
}
