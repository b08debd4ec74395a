#include "kernels/cuda/attention/blend.cuh"
#include "kernels/cuda/attention/kernels.cuh"

namespace
{

constexpr int THREADS = 512;

template <typename T, int WIDTH>
__global__ void __launch_bounds__(THREADS) merge(Layer<T> layer, Plan plan)
{
    constexpr int HEAD_THREADS = WIDTH / 4;
    let_next_start();
    const int sequences = plan.counts->split_sequences;
    wait_for_previous();

    const int column = threadIdx.x % HEAD_THREADS * 4, stride = gridDim.x * THREADS / HEAD_THREADS;
    /* Heads are dealt round the grid without a break between sequences, so that several short ones go side by side. */
    int head = (blockIdx.x * THREADS + threadIdx.x) / HEAD_THREADS;
    for (int i = 0; i < sequences; i++) {
        const Source source = plan.sources[plan.split_sequences[i]];
        const int heads = source.rows * layer.query_heads;
        for (; head < heads; head += stride) {
            Blend blend;
            blend.add_parts<WIDTH>(plan, source.first_part + head * source.splits, source.splits, column);
            store_floats(layer.output(source.first_row, head) + column, blend.result());
        }
        head -= heads;
    }
}

} // namespace

bool run_merge(const LayerStep &step, Error *error)
{
    return with_head_type(step.op, [&](auto zero, auto width) {
        using T = decltype(zero);
        const Layer<T> layer(step.op);
        return launch(step.context, merge<T, width>, {dim3(step.context.sm_count), THREADS}, error, layer, step.plan);
    });
}
