#include "kernels/cuda/attention/byte_format.cuh"
#include "kernels/cuda/attention/kernels.cuh"
#include "kernels/cuda/attention/rotation.cuh"

namespace
{

constexpr int THREADS = 256;

template <typename Stored, int WIDTH>
__device__ auto stored_key(const FloatShare &key, const ByteFormat &format, float scale)
{
    if constexpr (IS_BYTE<Stored>)
        return format.narrow<WIDTH>(key, scale);
    else
        return HeadShare<Stored, WIDTH>::rounded(key);
}

/* A few lanes for each key head and each value head of each row. */
template <typename T, typename Stored, int WIDTH>
__global__ void __launch_bounds__(THREADS) store_kv(Layer<T, Stored> layer, Batch batch, Route route, ByteFormat format)
{
    let_next_start();
    const BatchCounts counts = *batch.counts;
    const unsigned index = (blockIdx.x * THREADS + threadIdx.x) / HEAD_LANES<WIDTH>, planes = 2 * layer.kv_heads;
    const int wanted_row = route.prefilled.first_row(counts) + index / planes, plane = index % planes;
    /* Lanes with no row stay until the rotation, which takes the whole warp. */
    const bool has_row = wanted_row < counts.rows;
    const int row = has_row ? wanted_row : 0, kv_index = batch.row_kv_index[row];
    const bool ends_sequence = row + 1 >= counts.rows || batch.row_kv_index[row + 1] != kv_index + 1;
    HeadShare<T, WIDTH> weight = {}, plain;
    if (layer.key_norm)
        weight.load(layer.key_norm);
    wait_for_previous();

    AngleShare<WIDTH> angles;
    plain.load(layer.input(row, layer.query_heads + plane));
    angles.load(layer.angles(row));
    const FloatShare rotated = plain.rotated(angles, layer.key_norm, weight, layer.norm_epsilon);
    const PoolScales scales = pool_scales<Stored>(format);
    const auto key = stored_key<Stored, WIDTH>(rotated, format, scales.key);
    if (!has_row)
        return;
    Stored *to = layer.cached_at(kv_index, plane);
    if (plane < layer.kv_heads)
        return key.store(to);
    if constexpr (IS_BYTE<Stored>)
        format.narrow<WIDTH>(plain.floats(), scales.value).store(to);
    else
        plain.store(to);
    for (int later = 1; ends_sequence && kv_index % PAGE_TOKENS + later < PAGE_TOKENS; later++)
        decltype(key){}.store(to + later * WIDTH);
}

} // namespace

bool run_store_kv(const LayerStep &step, Error *error)
{
    return with_pool_types(step.op, [&](auto zero, auto stored, auto width) {
        using T = decltype(zero);
        using Stored = decltype(stored);
        const int lanes = step.rows * 2 * step.op.spec.kv_heads * HEAD_LANES<width>;
        return launch(step.context, store_kv<T, Stored, width>, {dim3(DIVIDE_UP(lanes, THREADS)), THREADS}, error,
                      Layer<T, Stored>(step.op), step.batch, step.route, ByteFormat(step.op));
    });
}
