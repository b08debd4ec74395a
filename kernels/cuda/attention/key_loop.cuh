/* The inner loop of prefill on Hopper, after FlashAttention-3 (Shah and others, 2024).
 *
 * One thread has the copy engine bring tiles of keys and values. Each consumer warpgroup owns 64 rows. It weighs one
 * key tile's scores while the tensor cores add up the previous tile's values, and the warpgroups take turns to issue,
 * so that one's softmax runs beside another's products. */
#pragma once

#include "kernels/cuda/attention/plan.cuh"
#include "kernels/cuda/attention/shared_tile.cuh"
#include "kernels/cuda/attention/softmax.cuh"
#include "kernels/cuda/wgmma.cuh"

constexpr int CONSUMER_ROWS = 64;

/* Buffers that the producer fills and the consumers empty in turn. Both sides number their uses from zero. */
template <typename Buffer, unsigned STAGES>
struct Buffers {
    Buffer buffers[STAGES];

    __device__ Buffer &operator[](unsigned use)
    {
        return buffers[use % STAGES];
    }
};

template <unsigned STAGES>
struct BufferBarriers {
    Barrier full[STAGES], empty[STAGES];

    __device__ void start(int consumer_warps, int producer_warps = 1)
    {
        for (unsigned stage = 0; stage < STAGES; stage++) {
            full[stage].start(producer_warps);
            empty[stage].start(consumer_warps);
        }
    }

    /* Returns the barrier that the copies must complete on. */
    __device__ Barrier &acquire(unsigned use)
    {
        empty[use % STAGES].wait(use / STAGES + 1);
        return full[use % STAGES];
    }

    __device__ void wait(unsigned use)
    {
        full[use % STAGES].wait(use / STAGES);
    }

    __device__ void release(unsigned use)
    {
        if (threadIdx.x % WARP == 0)
            empty[use % STAGES].arrive();
    }
};

template <int KEY_WIDTH, int VALUE_WIDTH>
struct KeyBuffers {
    static constexpr unsigned STAGES = 2;
    Buffers<SharedTile<KEY_TILE, KEY_WIDTH>, STAGES> keys;
    Buffers<SharedTile<KEY_TILE, VALUE_WIDTH>, STAGES> values;
    BufferBarriers<STAGES> key_barriers, value_barriers;

    __device__ void start(int consumer_warps, int producer_warps = 1)
    {
        key_barriers.start(consumer_warps, producer_warps);
        value_barriers.start(consumer_warps, producer_warps);
    }
};

/* Two pages, by the rows at which they begin in `pool`. */
template <int WIDTH>
__device__ inline void copy_key_tile(SharedTile<KEY_TILE, WIDTH> &to, const CUtensorMap &pool, int first_row,
                                     int second_row, Barrier &arrival)
{
    arrival.arrive_expecting(sizeof(to));
#pragma unroll
    for (int half = 0; half < 2; half++)
#pragma unroll
        for (int band = 0; band < to.BANDS; band++)
            copy_tile(to.bands[band][half * PAGE_TOKENS], pool, half ? second_row : first_row, band * TILE_COLUMNS,
                      arrival, EVICT_NORMAL);
}

struct KeyRange {
    int first;
    int end;
    int first_hidden; /* from the tile's first row */
};

/* One consumer's part. It uses the named barriers from 1 to CONSUMERS. */
template <typename T, int CONSUMERS, int KEY_WIDTH, int VALUE_WIDTH>
struct KeyLoop {
    static constexpr int ROWS = CONSUMERS * CONSUMER_ROWS;
    using Weights = uint32_t[KEY_TILE / 16][4];

    KeyBuffers<KEY_WIDTH, VALUE_WIDTH> &shared;
    const int number;
    const float scale;

    /* Once, before all else. */
    __device__ void begin() const
    {
        if (number == CONSUMERS - 1)
            pass_turn();
    }

    /* `adjust(scores, key, is_masked)` is called with each tile's scores from `key` on, and hides what a row does not
     * see. `after_scores()` is called when the queries have been read for the last time. */
    template <typename Adjust, typename AfterScores>
    __device__ void run(Fragments<VALUE_WIDTH> &totals, Softmax &softmax, SharedTile<ROWS, KEY_WIDTH> &query_tile,
                        KeyRange range, unsigned &use, Adjust adjust, AfterScores after_scores) const
    {
        const uint64_t queries = wgmma_operand(query_tile.bands[0][number * CONSUMER_ROWS]);
        const int last_unmasked_key = min(range.first_hidden, range.end) - KEY_TILE;
        int key = range.first;
        Fragments<KEY_TILE> scores;
        Weights weights;

        auto weigh = [&](auto masked, unsigned scored_use) {
            wgmma_pin(flat(scores));
            shared.key_barriers.release(scored_use);
            adjust(scores, key, bool(masked));
            softmax.weigh(scores, scale);
        };
        shared.key_barriers.wait(use);
        start_scores(scores, queries, use);
        wgmma_wait<0>();
        weigh(std::true_type(), use);
        pack_weights<T>(weights, scores);

        auto next_keys = [&](auto masked) {
            shared.key_barriers.wait(use + 1);
            wait_for_turn();
            start_scores(scores, queries, use + 1);
            start_totals(totals, weights, use);
            pass_turn();
            wgmma_wait<1>();
            weigh(masked, use + 1);
            wgmma_pin(flat(scores));
            finish_totals(totals, use++);
            softmax.correct(totals);
            pack_weights<T>(weights, scores);
        };
#pragma unroll 1
        for (key += KEY_TILE; key <= last_unmasked_key; key += KEY_TILE)
            next_keys(std::false_type());
#pragma unroll 1
        for (; key < range.end; key += KEY_TILE)
            next_keys(std::true_type());

        after_scores();
        start_totals(totals, weights, use);
        finish_totals(totals, use++);
    }

  private:
    __device__ void wait_for_turn() const
    {
        sync_named<2 * WARPGROUP>(1 + number);
    }

    __device__ void pass_turn() const
    {
        asm volatile("bar.arrive %0, %1;" ::"r"(number + 1 == CONSUMERS ? 1 : number + 2), "n"(2 * WARPGROUP));
    }

    /* An operand moves on in pieces of 16 bytes, of which a band's row has 8. */
    __device__ void start_scores(Fragments<KEY_TILE> &scores, uint64_t queries, unsigned use) const
    {
        const uint64_t keys = wgmma_operand(&shared.keys[use]);
        wgmma_begin();
#pragma unroll
        for (int piece = 0; piece < KEY_WIDTH / 8; piece += 2)
            wgmma<T>(flat(scores), queries + piece / 8 * ROWS * 8 + piece % 8,
                     keys + piece / 8 * KEY_TILE * 8 + piece % 8, piece > 0);
        wgmma_commit();
    }

    __device__ void start_totals(Fragments<VALUE_WIDTH> &totals, const Weights &weights, unsigned use) const
    {
        const uint64_t values = wgmma_operand(&shared.values[use], KEY_TILE * TILE_ROW_BYTES);
        shared.value_barriers.wait(use);
        wgmma_pin(flat(totals));
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < KEY_TILE / 16; i++)
            wgmma<T, true>(flat(totals), weights[i], values + i * 16 * 8);
        wgmma_commit();
    }

    __device__ void finish_totals(Fragments<VALUE_WIDTH> &totals, unsigned use) const
    {
        wgmma_wait<0>();
        wgmma_pin(flat(totals));
        shared.value_barriers.release(use);
    }
};
