#include "kernels/cuda/attention/byte_kv.cuh"
#include "kernels/cuda/attention/reference.cuh"
#include "kernels/cuda/attention/sight.cuh"
#include "kernels/cuda/latent/latent.cuh"
#include "kernels/cuda/latent/layer.cuh"

namespace
{

template <typename AnyLayer>
__global__ void store_entries(AnyLayer layer, Sight sight, Batch batch, Selection selection)
{
    wait_for_previous();
    if (selection.holds_row(*batch.counts, blockIdx.x))
        layer.store_entry(blockIdx.x, batch.row_kv_index[blockIdx.x], sight.kv_scale(KV_SCALE_KEY));
}

template <typename T, typename Stored>
__device__ void absorb_query(float *absorbed, const LatentLayer<T, Stored> &layer, int row, int head)
{
    const T *query = layer.query(row, head);
    for (int column = threadIdx.x; column < layer.widths.width; column += WARP) {
        float sum = 0;
        for (int i = 0; i < layer.widths.key_width; i++)
            sum += float(query[i]) * float(layer.key_weights(head, i)[column]);
        absorbed[column] = sum;
    }
    for (int pair = threadIdx.x; pair < layer.rotated_width / 2; pair += WARP)
        store_floats(absorbed + layer.widths.width + 2 * pair,
                     layer.rotated(query + layer.widths.key_width, row, pair));
    __syncwarp();
}

template <typename T>
__device__ float warp_dot(const float *left, const T *right, int count)
{
    float sum = 0;
    for (int i = threadIdx.x; i < count; i += WARP)
        sum += left[i] * float(right[i]);
    return warp_sum(sum);
}

/* One warp for each head of each row, a token at a time. */
template <typename T, typename Stored>
__global__ void attend(LatentLayer<T, Stored> layer, Sight sight, Batch batch, Selection selection)
{
    extern __shared__ __align__(16) float totals[];
    const int row = blockIdx.x, head = blockIdx.y, lane = threadIdx.x, width = layer.widths.width;
    wait_for_previous();
    if (!selection.holds_row(*batch.counts, row))
        return;

    float *query = totals + width;
    absorb_query(query, layer, row, head);
    for (int i = lane; i < width; i += WARP)
        totals[i] = 0;

    const RowSight keys = sight.of(batch, row);
    const float kv_scale = sight.kv_scale(KV_SCALE_KEY);
    float max = -INFINITY, sum = 0;
    for (int token = 0; token <= keys.last_key; token++) {
        if (!keys.sees(token))
            continue;
        const Stored *entry = layer.entry(keys.kv_index(token));
        const float score = warp_dot(query, entry, width + layer.rotated_width) * layer.scale * kv_scale;
        const float new_max = fmaxf(max, score), correction = exp2f(max - new_max), weight = exp2f(score - new_max);
        max = new_max;
        sum = sum * correction + weight;
        for (int i = lane; i < width; i += WARP)
            totals[i] = totals[i] * correction + weight * float(entry[i]);
    }
    for (int i = 0; i < layer.widths.value_width; i++) {
        const float value = warp_dot(totals, layer.value_weights(head, i), width);
        if (lane == 0)
            layer.output(row, head)[i] = T(sum == 0 ? 0 : value / sum * kv_scale);
    }
}

bool run(const Context &context, const LatentAttentionOp &op, const Launch &step, void *, Linear *, Error *error)
{
    return with_kv_types(op.out->dtype, op.spec.kv_dtype, [&](auto zero, auto stored) {
        const LatentLayer<decltype(zero), decltype(stored)> layer(op);
        const Selection selection = {step.shape.has_short, step.shape.has_long};
        const Grid heads = {dim3(step.shape.rows, layer.heads), WARP,
                            (op.spec.latent.width + latent_entry_width(&op.spec)) * sizeof(float)};
        return run_store_entries(context, op, step, error) &&
               launch(context, attend<decltype(zero), decltype(stored)>, heads, error, layer, Sight(op), *step.batch,
                      selection);
    });
}

} // namespace

bool run_store_entries(const Context &context, const LatentAttentionOp &op, const Launch &step, Error *error)
{
    return with_kv_types(op.out->dtype, op.spec.kv_dtype, [&](auto zero, auto stored) {
        using AnyLayer = LatentLayer<decltype(zero), decltype(stored)>;
        return launch(context, store_entries<AnyLayer>, {dim3(step.shape.rows), WARP}, error, AnyLayer(op), Sight(op),
                      *step.batch, Selection{step.shape.has_short, step.shape.has_long});
    });
}

const AttentionBackend REFERENCE_LATENT_ATTENTION = {
    "reference", supports_everything, needs_no_workspace, needs_no_plan, nullptr, run};
