#include "kernels/cuda/overlap.cuh"

#include <utility>

#include "common/limits.h"

bool overlap_create(Overlap &overlap, Error *error)
{
    /* A collective that waits for an SM holds up every other rank, so the side stream goes first. */
    int least, greatest;
    if (!cuda_check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "list its priorities", error) ||
        !cuda_check(cudaStreamCreateWithPriority(&overlap.side_stream, cudaStreamNonBlocking, greatest),
                    "create a stream", error))
        return false;
    for (cudaEvent_t *event : {&overlap.computed, &overlap.exchanged[0], &overlap.exchanged[1]})
        if (!cuda_check(cudaEventCreateWithFlags(event, cudaEventDisableTiming), "create an event", error))
            return false;
    return true;
}

void overlap_release(Overlap &overlap)
{
    for (cudaEvent_t event : {overlap.computed, overlap.exchanged[0], overlap.exchanged[1]})
        if (event)
            cudaEventDestroy(event);
    if (overlap.side_stream)
        cudaStreamDestroy(overlap.side_stream);
}

static __global__ void barrier_kernel()
{
}

/* Kernels read older KV before they wait for those ahead of them, but the second half of a prompt reads KV that the
 * first has just written. A plain launch lets nothing start early, and so keeps the halves apart. */
static bool place_barrier(cudaStream_t stream, Error *error)
{
    barrier_kernel<<<1, 1, 0, stream>>>();
    return cuda_check(cudaGetLastError(), "launch a kernel", error);
}

static bool record(cudaEvent_t event, cudaStream_t stream, Error *error)
{
    return cuda_check(cudaEventRecord(event, stream), "record an event", error);
}

static bool wait(cudaStream_t stream, cudaEvent_t event, Error *error)
{
    return cuda_check(cudaStreamWaitEvent(stream, event), "wait for an event", error);
}

/* The side stream's queue ends with the half that went there last. That end is marked before the other half joins. */
static bool go_aside(Overlap &overlap, int half, cudaStream_t main_stream, Error *error)
{
    const int other = 1 - half;
    overlap.is_aside[half] = true;
    return (!overlap.is_aside[other] || record(overlap.exchanged[other], overlap.side_stream, error)) &&
           record(overlap.computed, main_stream, error) && wait(overlap.side_stream, overlap.computed, error);
}

static bool come_back(Overlap &overlap, int half, cudaStream_t main_stream, Error *error)
{
    overlap.is_aside[half] = false;
    return (half != overlap.last_aside || record(overlap.exchanged[half], overlap.side_stream, error)) &&
           wait(main_stream, overlap.exchanged[half], error);
}

bool overlap_place(Overlap &overlap, const Op &op, Context &context, Error *error)
{
    const cudaStream_t main_stream = context.stream;
    const bool was_aside = overlap.is_aside[op.half];
    if (op.is_aside) {
        context.stream = overlap.side_stream;
        overlap.last_aside = op.half;
        return was_aside || go_aside(overlap, op.half, main_stream, error);
    }
    /* Kernels that fill the device would need a second wave for the SMs that the collectives hold. */
    context.sm_count = MAX(context.sm_count - OVERLAP_COLLECTIVE_BLOCKS, context.sm_count / 2);
    const bool changes_half = std::exchange(overlap.last_computed, op.half) != op.half;
    return (!was_aside || come_back(overlap, op.half, main_stream, error)) &&
           (!(was_aside || changes_half) || place_barrier(main_stream, error));
}
