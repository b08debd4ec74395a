/* The two ways in which a decode warp brings its slices of pages into its ring. Each `request` is matched, in order, by
 * one `wait` for the same stage, and may be for no tokens. Rows past a slice's tokens may hold anything. */
#pragma once

#include "kernels/cuda/attention/slice_bytes.cuh"

/* A ring has this many stages, or one fewer. */
constexpr int RING_STAGES_MAX = 3;

template <typename Stored, int WIDTH>
struct PageSlice {
    std::conditional_t<IS_BYTE<Stored>, ByteSlice<WIDTH>, SharedTile<SLICE_TOKENS, WIDTH>> keys, values;
};

/* Every lane copies with cp.async. The pool has 16 bits. */
struct LaneCopier {
    struct Map {
    };
    struct State {
    };

    static bool describe(Map *, const AttentionOp &, Error *)
    {
        return true;
    }

    const int stages;

    __device__ LaneCopier(const Map &, State &, int stages) : stages(stages)
    {
    }

    template <typename T, int WIDTH>
    __device__ void request(PageSlice<T, WIDTH> &slice, int, const Layer<T> &layer, size_t pool_row, int tokens)
    {
        if (tokens > 0) {
            const T *keys = layer.kv + pool_row * WIDTH, *values = keys + layer.kv_heads * (PAGE_TOKENS * WIDTH);
            const uint64_t policy = read_once_policy();
            slice.keys.template request<WARP>([&](int row) { return keys + row * WIDTH; }, tokens, policy);
            slice.values.template request<WARP>([&](int row) { return values + row * WIDTH; }, tokens, policy);
        }
        commit_requests();
    }

    __device__ void wait(int)
    {
        if (stages == RING_STAGES_MAX)
            wait_for_requests<RING_STAGES_MAX - 1>();
        else
            wait_for_requests<RING_STAGES_MAX - 2>();
        __syncwarp();
    }

    __device__ void after_using_slice()
    {
    }
};

/* Hopper's copy engine does it. An SM's ordinary loads return in order, so those of queries and page numbers would
 * otherwise wait behind the whole ring. */
struct EngineCopier {
    using Map = CUtensorMap;
    using State = Barrier[RING_STAGES_MAX];

    const Map &map;
    State &arrivals;
    unsigned phases = 0; /* a bit for each stage */

    static bool describe(Map *map, const AttentionOp &op, Error *error)
    {
        return describe_pool(map, op, SLICE_TOKENS, error);
    }

    __device__ EngineCopier(const Map &map, State &arrivals, int) : map(map), arrivals(arrivals)
    {
        if (threadIdx.x % WARP == 0) {
            for (Barrier &arrival : arrivals)
                arrival.start(1);
            fence_async_proxy();
        }
        __syncwarp();
    }

    template <typename T, typename Stored, int WIDTH>
    __device__ void request(PageSlice<Stored, WIDTH> &slice, int stage, const Layer<T, Stored> &layer, size_t pool_row,
                            int tokens)
    {
        constexpr int JOINED = joined_pool_rows(WIDTH * sizeof(Stored));
        if (threadIdx.x % WARP != 0)
            return;
        arrivals[stage].arrive_expecting(tokens > 0 ? sizeof(slice) : 0);
        if (tokens <= 0)
            return;
#pragma unroll
        for (int band = 0; band < slice.keys.BANDS; band++)
            copy_tile(slice.keys.bands[band], map, pool_row / JOINED, band * TILE_COLUMNS, arrivals[stage],
                      EVICT_FIRST);
#pragma unroll
        for (int band = 0; band < slice.values.BANDS; band++)
            copy_tile(slice.values.bands[band], map, (pool_row + layer.kv_heads * PAGE_TOKENS) / JOINED,
                      band * TILE_COLUMNS, arrivals[stage], EVICT_FIRST);
    }

    __device__ void wait(int stage)
    {
        arrivals[stage].wait(phases >> stage);
        phases ^= 1 << stage;
    }

    /* Nothing else keeps the next copy from overtaking reads and writes that are still queued. */
    __device__ void after_using_slice()
    {
        fence_async_proxy();
    }
};
