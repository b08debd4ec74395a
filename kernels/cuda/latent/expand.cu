/* Gets the long sequences ready for prefill.cu. */
#include "kernels/cuda/latent/kernels.cuh"
#include "kernels/cuda/linear/linear.cuh"

namespace
{

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP;

/* A block for each row. */
template <typename T>
__global__ void __launch_bounds__(THREADS) prepare(LatentLayer<T> layer, Batch batch)
{
    let_next_start();
    const BatchCounts counts = *batch.counts;
    const int row = counts.short_sequences + blockIdx.x, warp = threadIdx.x / WARP, pair = threadIdx.x % WARP;
    wait_for_previous();
    if (row >= counts.rows)
        return;
    if (warp == 0)
        return layer.store_entry(row, batch.row_kv_index[row]);
    for (int head = warp - 1; head < layer.heads; head += WARPS - 1) {
        T *columns = layer.query(row, head) + PLAIN_KEY_WIDTH;
        store_floats(columns + 2 * pair, layer.rotated(columns, row, pair));
    }
}

/* A block for each page. */
__global__ void __launch_bounds__(THREADS) gather(const uint4 *kv, LatentPlan plan, const int *page_table, Chunk chunk)
{
    constexpr int PIECES = LATENT_WIDTH / 8, ENTRY_PIECES = ENTRY_WIDTH / 8, AT_ONCE = THREADS / PIECES;
    let_next_start();
    const int page = chunk.first_page + blockIdx.x;
    const Prompt prompt = find_last(plan.prompts, plan.counts->prompts + 1, &Prompt::first_page, page);
    const int tokens = prompt.kv_length - (page - prompt.first_page) * PAGE_TOKENS;
    const size_t source = tokens > 0 ? page_table[prompt.table_index + page - prompt.first_page] : 0;
    wait_for_previous();

    const uint4 *from = kv + source * PAGE_TOKENS * ENTRY_PIECES + threadIdx.x % PIECES;
    uint4 *to = static_cast<uint4 *>(plan.chunk_latents) + size_t(blockIdx.x) * PAGE_TOKENS * PIECES + threadIdx.x;
    uint4 pieces[PAGE_TOKENS / AT_ONCE];
#pragma unroll
    for (int i = 0; i < PAGE_TOKENS / AT_ONCE; i++) {
        const int token = i * AT_ONCE + threadIdx.x / PIECES;
        pieces[i] = token < tokens ? from[token * ENTRY_PIECES] : uint4{};
    }
#pragma unroll
    for (int i = 0; i < PAGE_TOKENS / AT_ONCE; i++)
        to[i * THREADS] = pieces[i];
}

} // namespace

bool run_prepare_prompts(const LatentStep &step, Error *error)
{
    return with_narrow_type(step.op.spec.kv_dtype, [&](auto zero) {
        using T = decltype(zero);
        return launch(step.context, prepare<T>, {dim3(step.rows), THREADS}, error, LatentLayer<T>(step.op), step.batch);
    });
}

bool run_expand(const LatentStep &step, Chunk chunk, Linear *linear, Error *error)
{
    const int tokens = chunk.pages * PAGE_TOKENS;
    const DType dtype = step.op.spec.kv_dtype;
    const Tensor latents = {step.plan.chunk_latents, dtype, tokens, LATENT_WIDTH, {}};
    const Tensor keys_and_values = {step.plan.keys_and_values, dtype, tokens, step.op.expansion->rows, {}};
    LinearOp product = {};
    product.in.values = &latents;
    product.weight = step.op.expansion;
    product.epilogue = LINEAR_STORE;
    product.out = &keys_and_values;
    return launch(step.context, gather, {dim3(chunk.pages), THREADS}, error, data_of<const uint4>(step.op.kv),
                  step.plan, step.batch.page_table, chunk) &&
           run_linear(linear, step.context, product, tokens, error);
}
