/* Decode's buffers for cached entries, and the two ways of filling them. A feeder walks its team's pages ahead of the
 * arithmetic. Issuing copies is slow, so each adding warp brings one band of the latents, and the first few do one more
 * thing each. */
#pragma once

#include "kernels/cuda/attention/key_loop.cuh"
#include "kernels/cuda/latent/itinerary.cuh"
#include "kernels/cuda/latent/octets.cuh"

constexpr int BAND_BYTES = PAGE_TOKENS * TILE_ROW_BYTES;
constexpr int TAIL_WIDTH = LATENT_WIDTH - OCTET_QUERY_WIDTH;
constexpr int BODY_BANDS = OCTET_QUERY_WIDTH / TILE_COLUMNS;
constexpr int TAIL_BANDS = TAIL_WIDTH / TILE_COLUMNS;
constexpr unsigned BODIES = 3;
constexpr unsigned TAILS = 2;

struct Body {
    SharedTile<PAGE_TOKENS, OCTET_QUERY_WIDTH> latents;
    SharedTile<PAGE_TOKENS, ROTATED_WIDTH> rotated; /* and then the weights */
};

/* What the scorer tells the adders of a page. */
struct Note {
    float corrections[BLOCK_QUERIES];
    float inverse_sums[BLOCK_QUERIES]; /* after a stretch's last page */
};

struct DecodeMemory {
    Buffers<Body, BODIES> bodies;
    Buffers<SharedTile<PAGE_TOKENS, TAIL_WIDTH>, TAILS> tails;
    SharedTile<BLOCK_QUERIES, TAIL_WIDTH + ROTATED_WIDTH> queries;
    Buffers<Note, BODIES> notes;
    Buffers<Barrier, BODIES> body_arrived, weighed;
    Buffers<Barrier, TAILS> tail_arrived;
    Barrier has_queries;
    Itinerary itinerary;
};

struct DecodeArguments {
    CUtensorMap kv_map;
    LatentPlan plan;
    const int *page_table; /* NULL with chosen tokens */
    const int *chosen_tokens;
    const uint16_t *entries;
    float scale;
};

struct PageWalk {
    const DecodeArguments &arguments;
    DecodeMemory &shared;
    int band;
    int stretches = 0; /* begun so far */
    int next_stretch = 0;
    int keys_left = 0;

    __device__ unsigned lead() const
    {
        return band < BODY_BANDS ? BODIES : TAILS;
    }

    /* Returns whether there is another page, and calls `begin` with a stretch that starts there. */
    template <typename Begin>
    __device__ bool advance(Begin begin)
    {
        keys_left -= PAGE_TOKENS;
        if (keys_left <= 0 && (stretches == 0 || next_stretch > 0)) {
            const Stretch &stretch = shared.itinerary.stretch(arguments.plan.stretches, stretches++, next_stretch);
            begin(stretch);
            keys_left = stretch.keys;
            next_stretch = stretch.next;
        }
        return keys_left > 0;
    }

    /* Where this warp's band of page number `use` goes. */
    __device__ void *buffer(unsigned use) const
    {
        return band < BODY_BANDS ? shared.bodies[use].latents.bands[band] : shared.tails[use].bands[band - BODY_BANDS];
    }

    __device__ Barrier &arrival(unsigned use) const
    {
        return band < BODY_BANDS ? shared.body_arrived[use] : shared.tail_arrived[use];
    }
};

/* Whole pages, by the copy engine. */
struct PageFeeder : PageWalk {
    static constexpr int BAND_ARRIVALS = 1;
    int table_index = 0;

    __device__ void start()
    {
    }

    __device__ static void after_arrival()
    {
    }

    /* Brings page number `use`. */
    __device__ void feed(unsigned use)
    {
        table_index++;
        if (!advance([&](const Stretch &stretch) { table_index = stretch.table_index; }))
            return;
        if (threadIdx.x % WARP == 0) {
            const int page = shared.itinerary.page(arguments.page_table, use, table_index);
            copy(buffer(use), page, band * TILE_COLUMNS, arrival(use));
            if (band < TAIL_BANDS)
                asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&arguments.kv_map),
                             "r"(OCTET_QUERY_WIDTH + band * TILE_COLUMNS), "r"(page * PAGE_TOKENS));
            else if (band == TAIL_BANDS)
                copy(&shared.bodies[use].rotated, page, LATENT_WIDTH, shared.body_arrived[use]);
        }
        __syncwarp();
    }

  private:
    __device__ void copy(void *to, int page, int column, Barrier &arrived) const
    {
        /* A team's blocks read the same pages at about the same time. */
        arrived.arrive_expecting(BAND_BYTES);
        copy_tile(to, arguments.kv_map, page * PAGE_TOKENS, column, arrived,
                  gridDim.x > 1 ? EVICT_NORMAL : EVICT_FIRST);
    }
};

/* A row's chosen tokens, made into pages entry by entry. The adders have no registers to spare, so the indices of the
 * next page wait in L1. */
struct ChosenFeeder : PageWalk {
    static constexpr int BAND_ARRIVALS = WARP;
    using Indices = unsigned[PAGE_TOKENS / WARP];
    int end_choice = 0; /* of the stretch */

    __device__ void start()
    {
        if (advance([&](const Stretch &stretch) { end_choice = stretch.table_index + stretch.keys; }))
            asm volatile("prefetch.global.L1 [%0];" ::"l"(choice(2 * lane())));
    }

    /* Unlike the copy engine's writes, these are not yet ordered before wgmma's reads. */
    __device__ static void after_arrival()
    {
        fence_async_proxy();
    }

    __device__ void feed(unsigned use)
    {
        if (keys_left <= 0)
            return;
        const Indices indices = {unsigned(*choice(lane())), unsigned(*choice(WARP + lane()))};
        gather(buffer(use), indices, band * TILE_COLUMNS, arrival(use));
        if (band < TAIL_BANDS) {
#pragma unroll
            for (unsigned index : indices)
                asm volatile("prefetch.global.L2 [%0];" ::"l"(entry(index) + OCTET_QUERY_WIDTH + band * TILE_COLUMNS));
        } else if (band == TAIL_BANDS) {
            gather(&shared.bodies[use].rotated, indices, LATENT_WIDTH, shared.body_arrived[use]);
        }
        start();
    }

  private:
    /* Volatile, so that what follows from it is not kept in registers. */
    __device__ static int lane()
    {
        int number;
        asm volatile("mov.u32 %0, %%laneid;" : "=r"(number));
        return number;
    }

    /* Past the last key, that one stands in. */
    __device__ const int *choice(int token) const
    {
        return arguments.chosen_tokens + (end_choice - max(keys_left - token, 1));
    }

    __device__ const uint16_t *entry(unsigned kv_index) const
    {
        return arguments.entries + size_t(kv_index) * ENTRY_WIDTH;
    }

    __device__ void gather(void *to, const Indices &indices, int column, Barrier &arrived) const
    {
        constexpr int PIECES = TILE_COLUMNS / 8, AT_ONCE = WARP / PIECES;
        auto &rows = *static_cast<SharedTile<PAGE_TOKENS, TILE_COLUMNS> *>(to);
        const unsigned own_lane = lane(), piece = own_lane % PIECES;
#pragma unroll
        for (int first = 0; first < PAGE_TOKENS; first += AT_ONCE) {
            const unsigned row = first + own_lane / PIECES;
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(&rows.piece(row, piece))),
                         "l"(entry(__shfl_sync(ALL_LANES, indices[first / WARP], row)) + column + piece * 8)
                         : "memory");
        }
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&arrived)) : "memory");
    }
};
