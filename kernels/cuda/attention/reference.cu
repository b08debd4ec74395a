#include "kernels/cuda/attention/reference.cuh"

#include "kernels/cuda/attention/byte_kv.cuh"
#include "kernels/cuda/attention/sight.cuh"

namespace
{

/* One warp for each head of each row. */
template <typename T, typename Stored>
__global__ void rotate_and_store(Layer<T, Stored> layer, Sight sight, Batch batch, Selection selection)
{
    const int row = blockIdx.x, head = blockIdx.y, lane = threadIdx.x, half = layer.width / 2;
    wait_for_previous();
    if (!selection.holds_row(*batch.counts, row))
        return;

    T *from = layer.input(row, head);
    const int plane = head - layer.query_heads;
    const int kv_index =
        sight.has_window_pages ? sight.of(batch, row).kv_index(batch.row_position[row]) : batch.row_kv_index[row];
    const float kv_scale = sight.kv_scale(plane < layer.kv_heads ? KV_SCALE_KEY : KV_SCALE_VALUE);
    auto store = [&](int i, float value) {
        if (plane < 0)
            from[i] = T(value);
        else
            layer.cached_at(kv_index, plane)[i] = Stored(value / kv_scale);
    };
    if (plane >= layer.kv_heads) {
        for (int i = lane; i < layer.width; i += WARP)
            store(i, float(from[i]));
        return;
    }

    float squares = 0;
    for (int i = lane; i < layer.width; i += WARP)
        squares += float(from[i]) * float(from[i]);
    const float inverse_rms = rsqrtf(warp_sum(squares) / layer.width + layer.norm_epsilon);
    const T *weight = plane < 0 ? layer.query_norm : layer.key_norm;
    auto normed = [&](int i) { return weight ? float(from[i]) * inverse_rms * float(weight[i]) : float(from[i]); };

    const float *angles = layer.rope_angles ? layer.angles(row) : nullptr;
    for (int i = lane; i < half; i += WARP) {
        const float low = normed(i), high = normed(half + i), cosine = angles ? angles[i] : 1,
                    sine = angles ? angles[half + i] : 0;
        store(i, low * cosine - high * sine);
        store(half + i, high * cosine + low * sine);
    }
}

/* One warp for each query head of each row. It scores a key on each lane, then adds up a column on each lane. */
template <typename T, typename Stored>
__global__ void attend(Layer<T, Stored> layer, Sight sight, Batch batch, Selection selection)
{
    extern __shared__ float totals[];
    const int row = blockIdx.x, head = blockIdx.y, lane = threadIdx.x;
    wait_for_previous();
    if (!selection.holds_row(*batch.counts, row))
        return;

    const RowSight keys = sight.of(batch, row);
    const int length = keys.last_key + 1, kv_head = head / (layer.query_heads / layer.kv_heads);
    const T *query = layer.input(row, head);
    for (int i = lane; i < layer.width; i += WARP)
        totals[i] = 0;

    __shared__ float weights[WARP];
    float max = sight.first_max(head), sum = sight.sinks ? 1 : 0;
    for (int first = keys.first_key / WARP * WARP; first < length; first += WARP) {
        const int page = keys.pages[first / PAGE_TOKENS], count = min(WARP, length - first);
        float score = -INFINITY;
        if (keys.sees(first + lane)) {
            const Stored *key = layer.cached(page, kv_head, first % PAGE_TOKENS + lane);
            score = 0;
            for (int i = 0; i < layer.width; i++)
                score += float(query[i]) * float(key[i]);
            score = sight.capped(score * layer.scale * sight.kv_scale(KV_SCALE_KEY));
        }
        const float new_max = fmaxf(max, warp_max(score)), correction = exp2f(max - new_max);
        max = new_max;
        weights[lane] = exp2f(score - max);
        sum = sum * correction + warp_sum(weights[lane]);
        __syncwarp();

        const Stored *values = layer.cached(page, layer.kv_heads + kv_head, first % PAGE_TOKENS);
        for (int i = lane; i < layer.width; i += WARP) {
            /* Added up apart, since adding each token to a long sequence's total loses precision. */
            float latest = 0;
            for (int token = 0; token < count; token++)
                latest += weights[token] * float(values[token * layer.width + i]);
            totals[i] = totals[i] * correction + latest;
        }
        __syncwarp();
    }
    for (int i = lane; i < layer.width; i += WARP)
        layer.output(row, head)[i] = T(sum == 0 ? 0 : totals[i] / sum * sight.kv_scale(KV_SCALE_VALUE));
}

bool run(const Context &context, const AttentionOp &op, const Launch &step, void *, Error *error)
{
    return with_kv_types(op.out->dtype, op.spec.kv_dtype, [&](auto zero, auto stored) {
        const Layer<decltype(zero), decltype(stored)> layer(op);
        const Selection selection = {step.shape.has_short, step.shape.has_long};
        const Grid queries = {dim3(step.shape.rows, layer.query_heads), WARP, layer.width * sizeof(float)};
        return launch(context, rotate_and_store<decltype(zero), decltype(stored)>,
                      {dim3(step.shape.rows, layer.all_heads()), WARP}, error, layer, Sight(op), *step.batch,
                      selection) &&
               launch(context, attend<decltype(zero), decltype(stored)>, queries, error, layer, Sight(op), *step.batch,
                      selection);
    });
}

} // namespace

const AttentionBackend REFERENCE_ATTENTION = {"reference", supports_everything, needs_no_workspace, needs_no_plan, run};
