/* How an 8-bit pool reaches prefill's key loop. The producer has its pages copied into a queue, and the other warps of
 * the producer's warpgroup widen them from there into the buffers that the copy engine fills for a 16-bit pool. */
#pragma once

#include "kernels/cuda/attention/byte_format.cuh"
#include "kernels/cuda/attention/key_loop.cuh"

constexpr int WIDENER_WARPS = WARPGROUP / WARP - 1;

enum class Queued {
    KEYS,
    VALUES,
    END,
};

template <int WIDTH>
struct ByteQueue {
    static constexpr unsigned STAGES = 2;
    using Bytes = uint2[KEY_TILE][WIDTH / 8]; /* not swizzled */
    alignas(128) Buffers<Bytes, STAGES> bytes;
    Buffers<Queued, STAGES> contents;
    BufferBarriers<STAGES> barriers;

    static bool describe(CUtensorMap *map, const Tensor &pool, Error *error)
    {
        return describe_plain_tiles(map, pool.data, uint64_t(pool.rows) * (pool.columns / WIDTH), WIDTH, WIDTH,
                                    PAGE_TOKENS, WIDTH, error);
    }

    /* For the producer. The rows are those of two pages, from Layer::first_pool_row. */
    __device__ void push(unsigned use, Queued content, const CUtensorMap &pool, int first_row, int second_row)
    {
        Barrier &arrival = barriers.acquire(use);
        contents[use] = content;
        arrival.arrive_expecting(sizeof(Bytes));
        copy_tile(bytes[use][0], pool, first_row, 0, arrival, EVICT_NORMAL);
        copy_tile(bytes[use][PAGE_TOKENS], pool, second_row, 0, arrival, EVICT_NORMAL);
    }

    __device__ void close(unsigned use)
    {
        Barrier &arrival = barriers.acquire(use);
        contents[use] = Queued::END;
        arrival.arrive();
    }
};

/* One warp's part. */
template <int WIDTH>
struct Widener {
    ByteQueue<WIDTH> &queue;
    KeyBuffers<WIDTH, WIDTH> &kv;
    const unsigned number;

    __device__ void run(const ByteFormat &format) const
    {
        format.with_codec([&](auto codec) { drain_queue(codec); });
    }

  private:
    template <typename Codec>
    __device__ void drain_queue(Codec codec) const
    {
        for (unsigned queue_use = 0, key_use = 0;; queue_use++) {
            queue.barriers.wait(queue_use);
            const Queued content = queue.contents[queue_use];
            if (content == Queued::END)
                return;
            const bool is_keys = content == Queued::KEYS;
            const unsigned use = is_keys ? key_use++ : queue_use - key_use;
            Barrier &arrival = (is_keys ? kv.key_barriers : kv.value_barriers).acquire(use);
            widen(codec, (is_keys ? kv.keys : kv.values)[use], queue.bytes[queue_use]);
            /* Both for wgmma, which reads what was written, and for the copy that overwrites what was read. */
            fence_async_proxy();
            __syncwarp();
            if (threadIdx.x % WARP == 0)
                arrival.arrive();
            queue.barriers.release(queue_use);
        }
    }

    /* The warps take rounds in turn, and load each while they widen the one before. In a round, a lane has the same
     * piece of PASSES rows that are 8 apart, and so are swizzled alike. */
    template <typename Codec>
    __device__ void widen(Codec codec, SharedTile<KEY_TILE, WIDTH> &to,
                          const typename ByteQueue<WIDTH>::Bytes &from) const
    {
        constexpr unsigned PIECES = WIDTH / 8, AT_ONCE = WARP / PIECES;
        constexpr unsigned PASSES = WIDTH / 32; /* narrow heads leave this warpgroup fewer registers */
        constexpr unsigned ROUNDS = KEY_TILE / (PASSES * AT_ONCE);
        const unsigned piece = threadIdx.x % PIECES;
        auto first_row = [](unsigned round) {
            const unsigned index = round * AT_ONCE + threadIdx.x % WARP / PIECES;
            return index / 8 * (8 * PASSES) + index % 8;
        };
        uint2 loaded[PASSES];
#pragma unroll
        for (unsigned pass = 0; pass < PASSES; pass++)
            loaded[pass] = from[first_row(number) + 8 * pass][piece];
#pragma unroll 1
        for (unsigned round = number; round < ROUNDS; round += WIDENER_WARPS) {
            uint4 *first = &to.piece(first_row(round), piece);
#pragma unroll
            for (unsigned pass = 0; pass < PASSES; pass++) {
                const uint2 low = codec.widen(loaded[pass].x), high = codec.widen(loaded[pass].y);
                if (round + WIDENER_WARPS < ROUNDS)
                    loaded[pass] = from[first_row(round + WIDENER_WARPS) + 8 * pass][piece];
                first[8 * pass * TILE_ROW_BYTES / sizeof(uint4)] = {low.x, low.y, high.x, high.y};
            }
        }
    }
};
