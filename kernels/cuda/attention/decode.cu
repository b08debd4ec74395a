/* A whole layer of attention for sequences of one row: norm, rotation, KV write, attention and the joining of splits.
 *
 * A block works through its list of segments. Each warp takes 16 tokens of every page, copies them through a ring of
 * its own, and keeps its own softmax, so warps meet only between segments. The ring runs on across segments, and is
 * first filled while the kernel that makes the queries is still running. */
#include "kernels/cuda/attention/kernels.cuh"
#include "kernels/cuda/attention/letters.cuh"
#include "kernels/cuda/attention/rotation.cuh"
#include "kernels/cuda/attention/slice_copiers.cuh"

namespace
{

constexpr int WARPS = PAGE_TOKENS / SLICE_TOKENS;
constexpr int THREADS = WARPS * WARP;

/* The rows of Shared.heads, after the queries. They hold what the pool does, so bytes fill only their first half. */
constexpr int NEW_KEY = BUNDLE_HEADS;
constexpr int NEW_VALUE = BUNDLE_HEADS + 1;

/* So that an SM has room for the blocks that decode_size() gives it, or for half of them beside a matrix product. */
constexpr int thread_registers(int head_width)
{
    return head_width == 64 ? 112 : 168;
}

/* Each begins where the swizzle does. */
template <typename Stored, int WIDTH>
union alignas(1024) Slice {
    PageSlice<Stored, WIDTH> page;
    SliceResult<WIDTH> result; /* after a segment's last page */
};

template <typename Stored, int WIDTH>
using Stage = Slice<Stored, WIDTH>[WARPS];

/* It follows the ring. */
template <int WIDTH, typename Copier>
struct Shared {
    SharedTile<NEW_VALUE + 1, WIDTH> heads;
    typename Copier::State copiers[WARPS];
};

template <typename T, typename Stored>
struct Arguments {
    Layer<T, Stored> layer;
    Plan plan;
    const int *page_table;
    ByteFormat format;
    bool is_fused;
};

/* Walks the block's pages ahead of the arithmetic. What a request needs was loaded during the one before. */
template <typename T, typename Stored, int WIDTH>
struct PageReader {
    const Arguments<T, Stored> &arguments;
    const int first_token = uniform_warp() * SLICE_TOKENS;
    Segment rest, following;
    int page;

    __device__ PageReader(const Arguments<T, Stored> &arguments, const Segment &first)
        : arguments(arguments), rest(first), following(arguments.plan.segments[first.next]),
          page(arguments.page_table[first.table_index])
    {
    }

    template <typename Copier>
    __device__ void request_next(Copier &copier, PageSlice<Stored, WIDTH> &slice, int stage)
    {
        copier.request(slice, stage, arguments.layer, arguments.layer.first_pool_row(page, rest.kv_head) + first_token,
                       rest.tokens - first_token);
        rest.table_index++;
        rest.tokens -= PAGE_TOKENS;
        if (rest.tokens <= 0) {
            rest = following;
            following = arguments.plan.segments[rest.next];
        }
        page = arguments.page_table[rest.table_index];
    }
};

/* This thread's share of one of a segment's query heads, or of its new key or value. */
template <typename T, typename Stored, int WIDTH>
struct NewHead {
    const Arguments<T, Stored> &arguments;
    const int slot = threadIdx.x / HEAD_LANES<WIDTH>;
    HeadShare<T, WIDTH> weight = {}, plain;
    AngleShare<WIDTH> angles;

    __device__ explicit NewHead(const Arguments<T, Stored> &arguments) : arguments(arguments)
    {
        if (arguments.layer.query_norm)
            weight.load(slot < NEW_KEY ? arguments.layer.query_norm : arguments.layer.key_norm);
    }

    __device__ int plane(const Segment &segment) const
    {
        return (slot == NEW_VALUE ? arguments.layer.kv_heads : 0) + segment.kv_head;
    }

    __device__ void load(const Segment &segment)
    {
        const Layer<T, Stored> &layer = arguments.layer;
        /* Slots with no head of their own load one that is ignored. */
        const int head = slot < NEW_KEY ? segment.first_head + (slot < segment.heads ? slot : 0)
                                        : layer.query_heads + plane(segment);
        plain.load(layer.input(segment.row, head));
        angles.load(layer.angles(segment.row));
    }

    __device__ void store(const Segment &segment, PoolScales scales, SharedTile<NEW_VALUE + 1, WIDTH> &heads) const
    {
        const Layer<T, Stored> &layer = arguments.layer;
        const FloatShare rotated = plain.rotated(angles, layer.query_norm, weight, layer.norm_epsilon);
        auto head = HeadShare<Operand<Stored>, WIDTH>::rounded(rotated);
        if constexpr (IS_BYTE<Stored>) {
            if (slot < NEW_KEY)
                share(head, heads);
            else if (slot <= NEW_VALUE)
                store_bytes(segment, slot == NEW_KEY ? rotated : plain.floats(), scales, heads);
        } else {
            if (slot == NEW_VALUE)
                head = plain;
            if (slot > NEW_VALUE)
                return;
            share(head, heads);
            if (slot >= NEW_KEY && segment.new_kv_index >= 0)
                head.store(layer.cached_at(segment.new_kv_index, plane(segment)));
        }
    }

  private:
    __device__ void share(const HeadShare<Operand<Stored>, WIDTH> &head, SharedTile<NEW_VALUE + 1, WIDTH> &heads) const
    {
        heads.piece(slot, threadIdx.x % HEAD_LANES<WIDTH>) = head.low;
        heads.piece(slot, threadIdx.x % HEAD_LANES<WIDTH> + HEAD_LANES<WIDTH>) = head.high;
    }

    __device__ void store_bytes(const Segment &segment, const FloatShare &head, PoolScales scales,
                                SharedTile<NEW_VALUE + 1, WIDTH> &heads) const
    {
        const ByteShare<WIDTH> bytes =
            arguments.format.template narrow<WIDTH>(head, slot == NEW_KEY ? scales.key : scales.value);
        heads.half_piece(slot, threadIdx.x % HEAD_LANES<WIDTH>) = bytes.low;
        heads.half_piece(slot, threadIdx.x % HEAD_LANES<WIDTH> + HEAD_LANES<WIDTH>) = bytes.high;
        if (segment.new_kv_index >= 0)
            bytes.store(arguments.layer.cached_at(segment.new_kv_index, plane(segment)));
    }
};

template <typename Stored, int WIDTH>
__device__ auto start_attention(SharedTile<NEW_VALUE + 1, WIDTH> &heads, const ByteFormat &format, float value_scale)
{
    if constexpr (IS_BYTE<Stored>)
        return ByteSliceAttention<WIDTH>(heads, format, value_scale);
    else
        return SliceAttention<Stored, WIDTH>(heads);
}

/* The page was requested before the new token was in it, and the values after that token may be NaN. */
template <typename Stored, int WIDTH>
__device__ void insert_new_token(PageSlice<Stored, WIDTH> &slice, int token, SharedTile<NEW_VALUE + 1, WIDTH> &heads)
{
    constexpr int PIECES = decltype(slice.keys)::PIECES;
    const int piece = threadIdx.x % PIECES, own_row = threadIdx.x % WARP / PIECES;
    const uint4 key = heads.piece(NEW_KEY, piece), value = heads.piece(NEW_VALUE, piece);
    if (own_row == 0)
        slice.keys.piece(token, piece) = key;
#pragma unroll
    for (int row = own_row; row < SLICE_TOKENS; row += WARP / PIECES)
        if (row >= token)
            slice.values.piece(row, piece) = row == token ? value : uint4{};
    __syncwarp();
}

/* Only a block's last segment can have senders. */
template <bool IS_LAST, typename T, typename Stored, int WIDTH>
__device__ void finish_segment(const Arguments<T, Stored> &arguments, const Segment &segment,
                               Stage<Stored, WIDTH> &slices)
{
    constexpr int HEAD_LETTERS = WIDTH / 4, BLOCK_LETTERS = BUNDLE_HEADS * HEAD_LETTERS;
#pragma unroll 1
    for (int index = threadIdx.x; index < segment.heads * HEAD_LETTERS; index += THREADS) {
        const int head = index / HEAD_LETTERS, column = index % HEAD_LETTERS * 4;
        Blend blend;
#pragma unroll
        for (const Slice<Stored, WIDTH> &slice : slices)
            blend.add(*reinterpret_cast<const float4 *>(&slice.result.totals[head][column]),
                      slice.result.max_and_sum[head].x, slice.result.max_and_sum[head].y);

        Letter *own_letter = arguments.plan.letters + blockIdx.x * BLOCK_LETTERS + index;
        if (segment.senders == SENDS_RESULT) {
            send_letter(own_letter, blend);
            continue;
        }
        blend.add_parts<WIDTH>(arguments.plan, segment.first_part + head * segment.parts, segment.parts, column);
        if (IS_LAST)
            receive_letters(blend, own_letter - BLOCK_LETTERS, -BLOCK_LETTERS, segment.senders);
        store_floats(arguments.layer.output(segment.row, segment.first_head + head) + column, blend.result());
    }
}

template <typename T, typename Stored, int WIDTH, typename Copier>
__device__ void decode_segments(const Arguments<T, Stored> &arguments, const typename Copier::Map &pool)
{
    extern __shared__ __align__(1024) char memory[];
    const int stages = arguments.plan.decode_stages;
    auto *ring = reinterpret_cast<Stage<Stored, WIDTH> *>(memory);
    auto &shared = *reinterpret_cast<Shared<WIDTH, Copier> *>(ring + stages);
    let_next_start();
    Segment segment = arguments.plan.segments[1 + blockIdx.x];
    if (segment.tokens == 0)
        return;
    /* The inputs are complete already, but L1 may hold those of an earlier layer. Hopper's fence empties it. */
    if (arguments.is_fused)
        __threadfence();

    const int warp = uniform_warp();
    NewHead<T, Stored, WIDTH> new_head(arguments);
    PageReader<T, Stored, WIDTH> reader(arguments, segment);
    Copier copier(pool, shared.copiers[warp], stages);
    int stage = 0;
    auto refill = [&] {
        reader.request_next(copier, ring[stage][warp].page, stage);
        stage = stage + 1 == stages ? 0 : stage + 1;
    };
#pragma unroll 1
    for (int i = 0; i < stages; i++)
        refill();
    Segment next = arguments.plan.segments[segment.next];
    const PoolScales scales = pool_scales<Stored>(arguments.format);
    if (!arguments.is_fused)
        wait_for_previous();
    new_head.load(segment);
    new_head.store(segment, scales, shared.heads);
    __syncthreads();

    while (true) {
        auto attention = start_attention<Stored>(shared.heads, arguments.format, scales.value);
        for (int tokens = segment.tokens;; tokens -= PAGE_TOKENS) {
            Slice<Stored, WIDTH> &slice = ring[stage][warp];
            const int visible = tokens - warp * SLICE_TOKENS;
            copier.wait(stage);
            if (visible > 0) {
                if (segment.new_kv_index >= 0 && visible <= SLICE_TOKENS)
                    insert_new_token(slice.page, visible - 1, shared.heads);
                attention.attend(slice.page.keys, slice.page.values, visible, arguments.layer.scale * scales.key);
            }
            if (tokens <= PAGE_TOKENS)
                break;
            copier.after_using_slice();
            __syncwarp();
            refill();
        }
        __syncwarp();
        attention.leave(ring[stage][warp].result);
        __syncthreads();
        if (next.tokens == 0)
            return finish_segment<true>(arguments, segment, ring[stage]);

        copier.after_using_slice();
        new_head.load(next);
        finish_segment<false>(arguments, segment, ring[stage]);
        segment = next;
        next = arguments.plan.segments[segment.next];
        new_head.store(segment, scales, shared.heads);
        __syncthreads();
        refill();
    }
}

template <typename T, typename Stored, int WIDTH, typename Copier>
__global__ void __maxnreg__(thread_registers(WIDTH))
    decode([[maybe_unused]] const __grid_constant__ typename Copier::Map pool,
           [[maybe_unused]] const __grid_constant__ Arguments<T, Stored> arguments)
{
    if constexpr (COMPILING_FOR_HOPPER || !std::is_same_v<Copier, EngineCopier>)
        decode_segments<T, Stored, WIDTH, Copier>(arguments, pool);
    wait_in_first_block();
}

template <typename T, typename Stored, int WIDTH, typename Copier>
bool run_decode(const LayerStep &step, Error *error)
{
    const size_t shared_bytes = step.plan.decode_stages * sizeof(Stage<Stored, WIDTH>) + sizeof(Shared<WIDTH, Copier>);
    const Grid grid = {dim3(step.plan.decode_blocks), THREADS, shared_bytes};
    const Arguments<T, Stored> arguments = {Layer<T, Stored>(step.op), step.plan, step.batch.page_table,
                                            ByteFormat(step.op), step.route.is_fused};
    typename Copier::Map pool;
    return Copier::describe(&pool, step.op, error) &&
           launch(step.context, decode<T, Stored, WIDTH, Copier>, grid, error, pool, arguments);
}

} // namespace

/* A small step takes just under half of an H100 SM, so that it overlaps the matrix products on either side. A larger
 * one gains more by filling the SM, where some blocks cover the pauses between others' segments. */
DecodeSize decode_size(const Context &context, const AttentionSpec &spec, int items, bool shares_prefixes)
{
    const int sms = context.sm_count;
    const bool is_small = 2 * items <= sms;
    if (spec.head_width == 64)
        return {is_small ? 2 * sms : 4 * sms, RING_STAGES_MAX};
    /* Pages of bytes go by twice as fast between the same pauses, and leave room for a third block. */
    if (dtype_is_fp8(spec.kv_dtype) && items > 3 * sms)
        return {3 * sms, RING_STAGES_MAX};
    /* Reading a prefix's parts makes the pauses longer, and a third block is then worth more than a third stage. */
    if (shares_prefixes && items > 3 * sms)
        return {3 * sms, RING_STAGES_MAX - 1};
    return {is_small ? sms : 2 * sms, RING_STAGES_MAX};
}

bool run_decode_ampere(const LayerStep &step, Error *error)
{
    return with_head_type(step.op, [&](auto zero, auto width) {
        return run_decode<decltype(zero), decltype(zero), width, LaneCopier>(step, error);
    });
}

bool run_decode_hopper(const LayerStep &step, Error *error)
{
    return with_pool_types(step.op, [&](auto zero, auto stored, auto width) {
        return run_decode<decltype(zero), decltype(stored), width, EngineCopier>(step, error);
    });
}
