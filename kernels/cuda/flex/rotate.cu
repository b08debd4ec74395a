#include "kernels/cuda/attention/byte_kv.cuh"
#include "kernels/cuda/attention/rotation.cuh"
#include "kernels/cuda/flex/grouped.cuh"

namespace
{

constexpr int THREADS = 256;

template <int WIDTH, typename Stored>
__device__ void store_share(Stored *head, FloatShare share, float scale)
{
    if constexpr (sizeof(Stored) == 1) {
#pragma unroll
        for (int i = 0; i < PIECE_VALUES; i++) {
            share.low.at[i] /= scale;
            share.high.at[i] /= scale;
        }
    }
    Stored *own = head + threadIdx.x % HEAD_LANES<WIDTH> * PIECE_VALUES;
    store_floats(own, share.low);
    store_floats(own + WIDTH / 2, share.high);
}

/* A few lanes for each head of each row. */
template <typename T, typename Stored, int WIDTH>
__global__ void __launch_bounds__(THREADS) rotate(Layer<T, Stored> layer, Sight sight, Batch batch, Selection selection)
{
    let_next_start();
    const BatchCounts counts = *batch.counts;
    const unsigned index = (blockIdx.x * THREADS + threadIdx.x) / HEAD_LANES<WIDTH>;
    const int wanted_row = selection.first_row(counts) + index / layer.all_heads(), head = index % layer.all_heads();
    /* Lanes with no row stay until the rotation, which takes the whole warp. */
    const bool has_row = wanted_row < selection.end_row(counts);
    const int row = has_row ? wanted_row : 0, plane = head - layer.query_heads;
    HeadShare<T, WIDTH> weight = {}, plain;
    if (layer.query_norm)
        weight.load(plane < 0 ? layer.query_norm : layer.key_norm);
    wait_for_previous();

    AngleShare<WIDTH> angles = {{1, 1, 1, 1, 1, 1, 1, 1}, {}};
    plain.load(layer.input(row, head));
    if (layer.rope_angles)
        angles.load(layer.angles(row));
    const FloatShare rotated = plain.rotated(angles, layer.query_norm, weight, layer.norm_epsilon);
    if (!has_row)
        return;
    if (plane < 0)
        return store_share<WIDTH>(layer.input(row, head), rotated, 1);

    const int kv_index =
        sight.has_window_pages ? sight.of(batch, row).kv_index(batch.row_position[row]) : batch.row_kv_index[row];
    Stored *to = layer.cached_at(kv_index, plane);
    if (plane < layer.kv_heads)
        return store_share<WIDTH>(to, rotated, sight.kv_scale(KV_SCALE_KEY));
    store_share<WIDTH>(to, plain.floats(), sight.kv_scale(KV_SCALE_VALUE));
    if (row < counts.short_sequences)
        return;
    const Sequence &sequence = find_last(batch.sequences, counts.sequences, &Sequence::first_row, row);
    const bool ends_sequence = row + 1 == sequence.first_row + sequence.row_count;
    for (int later = 1; ends_sequence && kv_index % PAGE_TOKENS + later < PAGE_TOKENS; later++)
        store_share<WIDTH>(to + later * WIDTH, {}, 1);
}

} // namespace

bool run_flex_rotate(const Context &context, const AttentionOp &op, const Launch &step, Error *error)
{
    return with_narrow_kv_types(op.out->dtype, op.spec.kv_dtype, [&](auto zero, auto stored) {
        using T = decltype(zero);
        using Stored = decltype(stored);
        const Layer<T, Stored> layer(op);
        const auto kernel = layer.width == 64    ? rotate<T, Stored, 64>
                            : layer.width == 128 ? rotate<T, Stored, 128>
                                                 : rotate<T, Stored, 256>;
        const int lanes = step.shape.rows * layer.all_heads() * (layer.width / (2 * PIECE_VALUES));
        return launch(context, kernel, {dim3(DIVIDE_UP(lanes, THREADS)), THREADS}, error, layer, Sight(op), *step.batch,
                      Selection{step.shape.has_short, step.shape.has_long});
    });
}
