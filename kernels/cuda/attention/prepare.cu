#include "kernels/cuda/attention/kernels.cuh"
#include "kernels/cuda/attention/rotation.cuh"

namespace
{

constexpr int THREADS = 128;

template <typename T, int WIDTH>
__device__ void zero_later_values(const Layer<T> &layer, int kv_index)
{
    const int pieces = (PAGE_TOKENS - 1 - kv_index % PAGE_TOKENS) * (WIDTH / PIECE_VALUES);
    for (int kv_head = 0; kv_head < layer.kv_heads; kv_head++) {
        uint4 *later = reinterpret_cast<uint4 *>(layer.cached_at(kv_index, layer.kv_heads + kv_head) + WIDTH);
        for (int piece = threadIdx.x; piece < pieces; piece += THREADS)
            later[piece] = {};
    }
}

/* One block for each row. */
template <typename T, int WIDTH>
__global__ void __launch_bounds__(THREADS, 7) prepare(Layer<T> layer, Batch batch, Route route)
{
    constexpr int HEADS_AT_ONCE = THREADS / HEAD_LANES<WIDTH>;
    let_next_start();
    const int row = blockIdx.x, rows = batch.counts->rows, kv_index = batch.row_kv_index[row];
    const bool is_decoded = route.decodes && row < batch.counts->short_sequences;
    const bool ends_sequence = row + 1 >= rows || batch.row_kv_index[row + 1] != kv_index + 1;
    wait_for_previous();
    if (row >= rows || (is_decoded && !route.shares_prefixes))
        return;

    const int heads = is_decoded ? layer.query_heads : layer.all_heads(), own_head = threadIdx.x / HEAD_LANES<WIDTH>;
    AngleShare<WIDTH> angles;
    angles.load(layer.angles(row));
    HeadShare<T, WIDTH> next = {};
    if (own_head < heads)
        next.load(layer.input(row, own_head));
    for (int first = 0; first < heads; first += HEADS_AT_ONCE) {
        const int head = first + own_head, plane = head - layer.query_heads;
        const HeadShare<T, WIDTH> plain = next;
        if (head + HEADS_AT_ONCE < heads)
            next.load(layer.input(row, head + HEADS_AT_ONCE));
        HeadShare<T, WIDTH> weight = {};
        if (layer.query_norm)
            weight.load(plane < 0 ? layer.query_norm : layer.key_norm);
        HeadShare<T, WIDTH> result = plain.rotated(angles, layer.query_norm, weight, layer.norm_epsilon);
        if (plane >= layer.kv_heads)
            result = plain;
        if (head < heads)
            result.store(plane < 0 ? layer.input(row, head) : layer.cached_at(kv_index, plane));
    }
    if (ends_sequence && !is_decoded)
        zero_later_values<T, WIDTH>(layer, kv_index);
}

} // namespace

bool run_prepare(const LayerStep &step, Error *error)
{
    return with_head_type(step.op.spec, [&](auto zero, auto width) {
        using T = decltype(zero);
        const Layer<T> layer(step.op);
        return launch(step.context, prepare<T, width>, {dim3(step.rows), THREADS}, error, layer, step.batch,
                      step.route);
    });
}
