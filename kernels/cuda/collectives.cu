#include "kernels/cuda/collectives.cuh"

#include <algorithm>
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
    decltype(&ncclReduceScatter) reduce_scatter;
    decltype(&ncclBroadcast) broadcast;
    decltype(&ncclReduce) reduce;
    decltype(&ncclGroupStart) begin_group;
    decltype(&ncclGroupEnd) end_group;
    /* NULL in older releases. */
    ncclResult_t (*allocate)(void **memory, size_t bytes);
    ncclResult_t (*release)(void *memory);
    ncclResult_t (*register_window)(ncclComm_t communicator, void *memory, size_t bytes, void **window, int flags);
};

/* Ranks that share a communicator. A team of one has none. */
struct Team {
    ncclComm_t communicator;
    int rank;
    int count;
};

struct Collectives {
    Nccl nccl;
    Team shard;
    Team across; /* the ranks that have this one's place in their shards */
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
        !find(nccl.all_reduce, "ncclAllReduce") || !find(nccl.all_gather, "ncclAllGather") ||
        !find(nccl.reduce_scatter, "ncclReduceScatter") || !find(nccl.broadcast, "ncclBroadcast") ||
        !find(nccl.reduce, "ncclReduce") || !find(nccl.begin_group, "ncclGroupStart") ||
        !find(nccl.end_group, "ncclGroupEnd"))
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

static ncclDataType_t type_of(const Tensor &tensor)
{
    return tensor.dtype == DTYPE_F32 ? ncclFloat : tensor.dtype == DTYPE_F16 ? ncclHalf : ncclBfloat16;
}

static bool are_even(ShardRows shards)
{
    return std::all_of(shards.rows, shards.rows + shards.count, [&](int rows) { return rows == shards.rows[0]; });
}

/* Shards of unequal sizes are not padded to the largest. Each gets a collective of its own, and NCCL runs them as
 * one. `queue` is given a shard, where its rows lie in `all`, and their values' count. */
template <typename Queue>
static ncclResult_t for_each_shard(const Nccl &nccl, const Tensor &all, ShardRows shards, Queue queue)
{
    ncclResult_t status = nccl.begin_group();
    char *part = data_of<char>(&all);
    for (int shard = 0; shard < shards.count && status == ncclSuccess; shard++) {
        if (shards.rows[shard] > 0)
            status = queue(shard, part, size_t(shards.rows[shard]) * all.columns);
        part += shards.rows[shard] * tensor_row_bytes(&all);
    }
    const ncclResult_t ended = nccl.end_group();
    return status == ncclSuccess ? ended : status;
}

bool run_all_reduce(Collectives *c, const Context &context, const Tensor &tensor, int rows, Error *error)
{
    return c->shard.count == 1 || rows == 0 ||
           nccl_check(c->nccl,
                      c->nccl.all_reduce(tensor.data, tensor.data, size_t(rows) * tensor.columns, type_of(tensor),
                                         ncclSum, c->shard.communicator, context.stream),
                      "queue an all-reduce", error);
}

bool run_gather_rows(Collectives *c, const Context &context, const ExchangeOp &op, ShardRows shards, Error *error)
{
    const Tensor &own = *op.own, &all = *op.all;
    const ncclComm_t across = c->across.communicator;
    const ncclResult_t status =
        are_even(shards)
            ? c->nccl.all_gather(own.data, all.data, size_t(shards.rows[0]) * own.columns, type_of(own), across,
                                 context.stream)
            : for_each_shard(c->nccl, all, shards, [&](int shard, void *part, size_t count) {
                  return c->nccl.broadcast(own.data, part, count, type_of(own), shard, across, context.stream);
              });
    return nccl_check(c->nccl, status, "queue a gather of the shards' rows", error);
}

/* The sum across the shards comes first, which leaves only one shard's rows for the sum within it. */
bool run_scatter_rows(Collectives *c, const Context &context, const ExchangeOp &op, ShardRows shards, Error *error)
{
    const Tensor &own = *op.own, &all = *op.all;
    const ncclComm_t across = c->across.communicator;
    const ncclResult_t status =
        are_even(shards)
            ? c->nccl.reduce_scatter(all.data, own.data, size_t(shards.rows[0]) * own.columns, type_of(own), ncclSum,
                                     across, context.stream)
            : for_each_shard(c->nccl, all, shards, [&](int shard, void *part, size_t count) {
                  return c->nccl.reduce(part, own.data, count, type_of(own), ncclSum, shard, across, context.stream);
              });
    return nccl_check(c->nccl, status, "queue a reduce-scatter of the shards' rows", error) &&
           run_all_reduce(c, context, own, shards.rows[c->across.rank], error);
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
                                         c->shard.communicator, context.stream),
                      "queue an all-gather", error) &&
           launch(context, interleave_kernel, {dim3(DIVIDE_UP(pieces, THREADS), rows, c->shard.count), THREADS}, error,
                  data_of<float4>(op.out), static_cast<const float4 *>(scratch), pieces);
}

/* Joining */

static bool try_collectives(Collectives &c, const Context &context, float *buffer, int floats, Error *error)
{
    const Tensor own = {buffer, DTYPE_F32, 1, floats, {}},
                 all = {buffer + floats, DTYPE_F32, c.across.count, floats, {}};
    if (!run_all_reduce(&c, context, own, 1, error))
        return false;
    if (c.across.count == 1)
        return nccl_check(
            c.nccl, c.nccl.all_gather(own.data, all.data, floats, ncclFloat, c.shard.communicator, context.stream),
            "run its first all-gather", error);
    std::vector<int32_t> rows(c.across.count, 1);
    const ShardRows shards = {c.across.count, rows.data()};
    for (int last_rows : {1, 0}) {
        rows.back() = last_rows;
        if (!run_gather_rows(&c, context, {&own, &all}, shards, error) ||
            !run_scatter_rows(&c, context, {&own, &all}, shards, error))
            return false;
    }
    return true;
}

/* NCCL connects on first use and takes memory as it does, so each protocol runs once before the KV pool is sized. */
static bool warm_up(Collectives &c, const Context &context, Error *error)
{
    constexpr int FLOATS_MAX = 1 << 20;
    constexpr size_t BYTES_MAX = FLOATS_MAX * sizeof(float);
    float *buffer = nullptr;
    return cuda_check(cudaMalloc(&buffer, (MAX(c.shard.count, c.across.count) + 1) * BYTES_MAX), "allocate", error) &&
           cuda_check(cudaMemsetAsync(buffer, 0, BYTES_MAX, context.stream), "clear memory", error) &&
           try_collectives(c, context, buffer, 256, error) && try_collectives(c, context, buffer, FLOATS_MAX, error) &&
           cuda_check(cudaStreamSynchronize(context.stream), "finish the first collectives", error) &&
           cuda_check(cudaFree(buffer), "free memory", error);
}

/* A team's first rank makes its id. `leader` is that rank's number among all the peers. */
static bool agree_on_id(const Nccl &nccl, const Team &team, Peers *peers, int leader, ncclUniqueId &id, Error *error)
{
    if (team.count == 1)
        return true;
    std::vector<ncclUniqueId> ids(peers->count);
    if ((team.rank == 0 && !nccl_check(nccl, nccl.make_id(&id), "start", error)) ||
        !peers->all_gather(peers, &id, sizeof id, ids.data(), error))
        return false;
    id = ids[leader];
    return true;
}

static bool join_team(const Nccl &nccl, Team &team, const ncclUniqueId &id, Error *error)
{
    return team.count == 1 ||
           nccl_check(nccl, nccl.join(&team.communicator, team.count, id, team.rank), "join the ranks", error);
}

Collectives *collectives_join(const Context &context, const BackendConfig &config, Error *error)
{
    Peers *peers = config.peers;
    const double timeout_seconds = config.join_timeout_seconds;
    const int shard_count = MAX(config.shard_count, 1), shard_ranks = peers->count / shard_count;
    if (context.deterministic && MAX(shard_count, shard_ranks) > 2) {
        error_set(error, ERROR_UNSUPPORTED,
                  "--enable-deterministic-inference cannot hold for sums over %d GPUs, since NCCL's order of addition "
                  "depends on the batch. Use --tp 1 or 2, with --dp for more GPUs.",
                  MAX(shard_count, shard_ranks));
        return nullptr;
    }
    Collectives joining = {};
    joining.shard = {nullptr, peers->rank % shard_ranks, shard_ranks};
    joining.across = {nullptr, peers->rank / shard_ranks, shard_count};
    ncclUniqueId shard_id = {}, across_id = {};
    if (!load_nccl(joining.nccl, error) ||
        !agree_on_id(joining.nccl, joining.shard, peers, peers->rank - joining.shard.rank, shard_id, error) ||
        !agree_on_id(joining.nccl, joining.across, peers, joining.shard.rank, across_id, error))
        return nullptr;

    /* NCCL has no deadline of its own, so it joins on a thread that can be left behind with copies of all it needs. */
    std::packaged_task<std::pair<Collectives, Error>()> join(
        [c = joining, shard_id, across_id, device = config.device_index, context]() mutable {
            Error outcome = {};
            if (cuda_check(cudaSetDevice(device), "select its device", &outcome) &&
                join_team(c.nccl, c.shard, shard_id, &outcome) && join_team(c.nccl, c.across, across_id, &outcome))
                warm_up(c, context, &outcome);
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
    for (const Team &team : {c->shard, c->across})
        if (team.communicator)
            c->nccl.abort(team.communicator);
    for (void *memory : c->allocations)
        c->nccl.release(memory);
    delete c;
}

bool collectives_check(Collectives *c, Error *error)
{
    auto is_well = [&](const Team &team) {
        ncclResult_t status = ncclSuccess;
        return !team.communicator || (nccl_check(c->nccl, c->nccl.asynchronous_error(team.communicator, &status),
                                                 "report its state", error) &&
                                      nccl_check(c->nccl, status, "finish a collective", error));
    };
    return is_well(c->shard) && is_well(c->across);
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
    const Team &team = c->shard.count > 1 ? c->shard : c->across;
    ncclResult_t status = c->nccl.register_window(team.communicator, *memory, bytes, &window, WINDOW_SYMMETRIC);
    if (status != ncclSuccess)
        log_warning("NCCL did not register symmetric memory (%s), so small all-reduces are slower.",
                    c->nccl.describe(status));
    return true;
}
