/* Attention with a running softmax, one path for decode and prefill.
 *
 * Blocks of tokens begin at fixed positions. Each is widened once for all the queries, and its keys are transposed, so
 * both products are sums of a scalar times a vector, with no sum across lanes. A token that a query does not see has
 * a weight of exactly 0, so a query's bits do not depend on the queries beside it. A block that nobody sees is skipped.
 */
#pragma once

#include <float.h>

#include "kernels/cpu/routines.h"
#include "kernels/cpu/simd/vector.h"
#include "kernels/guess_path.h"

enum {
    TILE_QUERIES = 6,
    TILE_COLUMNS = ATTEND_TILE_VECTORS * LANES,
    BLOCK_VECTORS = ATTEND_BLOCK_TOKENS / LANES,
};

typedef struct {
    const KvHead *head;
    const Query *queries;
    AttendScratch *scratch;
    size_t stride; /* of queries, values and sums: the head's width, in whole tiles */
    int32_t first_token;
    int32_t token_count;
    int32_t lowest_token; /* that any of the queries sees */
} Block;

INLINE size_t token_offset(const KvHead *head, int32_t token, DType dtype)
{
    if (head->path)
        token = path_stored_position(head->path, head->path_end, token);
    size_t in_page = token & ((1 << head->page_shift) - 1);
    return head->pages[token >> head->page_shift] * head->page_bytes + in_page * head->width * dtype_bytes(dtype);
}

/* Pages are scattered, so the hardware cannot guess what comes next. */
INLINE void prefetch_token(const KvHead *head, int32_t token, DType dtype)
{
    size_t offset = token_offset(head, token, dtype), end = offset + head->width * dtype_bytes(dtype);
    for (; offset < end; offset += 64) {
        __builtin_prefetch(head->keys + offset, 0, 2);
        __builtin_prefetch(head->values + offset, 0, 2);
    }
}

INLINE void widen_values(float *to, const char *from, int32_t width, size_t stride, DType dtype)
{
    int32_t column = 0;
    for (; column + TILE_COLUMNS <= width; column += TILE_COLUMNS) {
        UNROLL
        for (int i = 0; i < TILE_COLUMNS; i += LANES)
            store(to + column + i, load_as(element(from, column + i, dtype), dtype));
    }
    for (; column < (int32_t)stride; column += LANES)
        store(to + column, load_within(from, column, width, dtype));
}

/* Transposes the keys of LANES tokens. Pairs of bf16 move as one, which halves the shuffles. */
INLINE void widen_keys(float *to, const char *const from[LANES], int32_t width, DType dtype)
{
    Vector square[LANES];
    int32_t column = 0;
    for (; dtype == DTYPE_BF16 && column + 2 * LANES <= width; column += 2 * LANES) {
        UNROLL
        for (int i = 0; i < LANES; i++)
            square[i] = load(element(from[i], column, dtype));
        transpose(square);
        UNROLL
        for (int i = 0; i < LANES; i++) {
            store(&to[(size_t)(column + 2 * i) * ATTEND_BLOCK_TOKENS], widen_pairs(square[i], 0));
            store(&to[(size_t)(column + 2 * i + 1) * ATTEND_BLOCK_TOKENS], widen_pairs(square[i], 1));
        }
    }
    for (; column < width; column += LANES) {
        UNROLL
        for (int i = 0; i < LANES; i++)
            square[i] = load_within(from[i], column, width, dtype);
        transpose(square);
        UNROLL
        for (int i = 0; i < LANES; i++)
            store(&to[(size_t)(column + i) * ATTEND_BLOCK_TOKENS], square[i]);
    }
}

INLINE void widen_block(const Block *block, int32_t kv_length, DType dtype)
{
    const KvHead head = *block->head;
    AttendScratch *scratch = block->scratch;
    size_t stride = block->stride;
    for (int32_t first = 0; first < block->token_count; first += LANES) {
        const char *keys[LANES];
        for (int i = 0; i < LANES; i++) {
            /* What lies outside the queries' range is never read: its nearer end stands in for it. */
            int32_t token = MIN(MAX(block->first_token + first + i, block->lowest_token), kv_length - 1);
            size_t offset = token_offset(&head, token, dtype);
            if (token + ATTEND_BLOCK_TOKENS < kv_length)
                prefetch_token(&head, token + ATTEND_BLOCK_TOKENS, dtype);
            keys[i] = head.keys + offset;
            widen_values(scratch->values + (first + i) * stride, head.values + offset, head.width, stride, dtype);
        }
        widen_keys(scratch->keys + first, keys, head.width, dtype);
    }
}

/* out = out * keep + left * right, for one tile. `out` and `right` have the same stride. With no `keep`, out is new. */
INLINE void product_tile(float *out, const float *keep, const float *left, size_t left_stride, const float *right,
                         size_t stride, int32_t depth, int rows)
{
    Vector sums[TILE_QUERIES][ATTEND_TILE_VECTORS];
    UNROLL
    for (int row = 0; row < rows; row++) {
        UNROLL
        for (size_t i = 0; i < ATTEND_TILE_VECTORS; i++)
            sums[row][i] = keep ? load(out + row * stride + i * LANES) * keep[row] : splat(0);
    }
    for (int32_t k = 0; k < depth; k++, right += stride) {
        UNROLL
        for (int row = 0; row < rows; row++) {
            Vector factor = splat(left[row * left_stride + k]);
            UNROLL
            for (size_t i = 0; i < ATTEND_TILE_VECTORS; i++)
                sums[row][i] = multiply_add(factor, load(right + i * LANES), sums[row][i]);
        }
    }
    UNROLL
    for (int row = 0; row < rows; row++) {
        UNROLL
        for (size_t i = 0; i < ATTEND_TILE_VECTORS; i++)
            store(out + row * stride + i * LANES, sums[row][i]);
    }
}

/* Turns a query's scores into weights. Returns the factor by which its earlier sums shrink. */
static float weigh_scores(const Block *block, int32_t query, float *scores)
{
    AttendScratch *scratch = block->scratch;
    uint64_t seen = scratch->seen[query];
    float earlier = scratch->maxima[query], soft_cap = block->head->soft_cap;
    Vector masked[BLOCK_VECTORS], largest = splat(earlier);
    UNROLL
    for (int i = 0; i < BLOCK_VECTORS; i++) {
        masked[i] = load(scores + (size_t)i * LANES);
        if (soft_cap > 0)
            masked[i] = hyperbolic_tangent(masked[i] / soft_cap) * soft_cap;
        if (seen != UINT64_MAX) {
            Words own_bits = (uint32_t)(seen >> i * LANES) & (Words)(1 << lane_numbers());
            masked[i] = choose(own_bits != 0, masked[i], splat(-INFINITY));
        }
        largest = larger(masked[i], largest);
    }
    float maximum = largest_lane(largest);
    Vector keep = exponential(splat(earlier - maximum)), total = load(scratch->weight_sums[query]) * keep;
    UNROLL
    for (int i = 0; i < BLOCK_VECTORS; i++) {
        Vector weights = exponential(masked[i] - maximum);
        store(scores + (size_t)i * LANES, weights);
        total += weights;
    }
    store(scratch->weight_sums[query], total);
    scratch->maxima[query] = maximum;
    return keep[0];
}

INLINE void attend_tile(const Block *block, int32_t first_query, int rows)
{
    AttendScratch *scratch = block->scratch;
    size_t stride = block->stride;
    uint64_t seen = 0;
    for (int row = 0; row < rows; row++)
        seen |= scratch->seen[first_query + row];
    if (!seen)
        return;
    int32_t tokens = ATTEND_BLOCK_TOKENS - __builtin_clzll(seen);
    _Alignas(64) float scores[TILE_QUERIES * ATTEND_BLOCK_TOKENS];
    float keep[TILE_QUERIES];
    for (int32_t token = 0; token < tokens; token += TILE_COLUMNS)
        product_tile(scores + token, NULL, scratch->queries + first_query * stride, stride, scratch->keys + token,
                     ATTEND_BLOCK_TOKENS, block->head->width, rows);
    for (int row = 0; row < rows; row++)
        keep[row] = weigh_scores(block, first_query + row, scores + (size_t)row * ATTEND_BLOCK_TOKENS);
    for (size_t column = 0; column < stride; column += TILE_COLUMNS)
        product_tile(scratch->sums + first_query * stride + column, keep, scores, ATTEND_BLOCK_TOKENS,
                     scratch->values + column, stride, tokens, rows);
}

static void attend_block(const Block *block, int32_t query_count)
{
    for (int32_t query = 0; query < query_count; query += TILE_QUERIES) {
        int32_t tile_rows = MIN(TILE_QUERIES, query_count - query);
        UNROLL
        for (int rows = 1; rows <= TILE_QUERIES; rows++)
            if (rows == tile_rows)
                attend_tile(block, query, rows);
    }
}

static uint64_t tokens_seen(const Query *query, int32_t first_token)
{
    int32_t first = MAX(query->first_token - first_token, 0);
    int32_t last = MIN(query->last_token - first_token, ATTEND_BLOCK_TOKENS - 1);
    if (first > last)
        return 0;
    uint64_t range = (UINT64_MAX << first) & (UINT64_MAX >> (ATTEND_BLOCK_TOKENS - 1 - last));
    return query->sieve ? range & query->sieve(query->sieve_context, first_token) : range;
}

static void attend(const KvHead *head, const Query *queries, int32_t count, AttendScratch *scratch)
{
    int32_t width = head->width, lowest = INT32_MAX, kv_length = 0;
    size_t stride = ROUND_UP((size_t)width, TILE_COLUMNS);
    memset(scratch->sums, 0, count * stride * sizeof(float));
    memset(scratch->weight_sums, 0, count * sizeof *scratch->weight_sums);
    for (int32_t i = 0; i < count; i++) {
        memcpy(scratch->queries + i * stride, queries[i].query, width * sizeof(float));
        /* Finite, so that a block in which a query sees nothing leaves its sums as they are. */
        scratch->maxima[i] = queries[i].sink ? *queries[i].sink : -FLT_MAX;
        scratch->weight_sums[i][0] = queries[i].sink ? 1 : 0;
        lowest = MIN(lowest, queries[i].first_token);
        kv_length = MAX(kv_length, queries[i].last_token + 1);
    }
    for (int32_t first = lowest - lowest % ATTEND_BLOCK_TOKENS; first < kv_length; first += ATTEND_BLOCK_TOKENS) {
        uint64_t seen = 0;
        for (int32_t i = 0; i < count; i++)
            seen |= scratch->seen[i] = tokens_seen(&queries[i], first);
        if (!seen)
            continue;
        Block block = {head, queries, scratch, stride, first, MIN(ATTEND_BLOCK_TOKENS, kv_length - first), lowest};
        WITH_KV_DTYPE(head->dtype, widen_block, &block, kv_length);
        attend_block(&block, count);
    }
    for (int32_t i = 0; i < count; i++) {
        float total = sum_lanes(load(scratch->weight_sums[i])), scale = total == 0 ? 0 : 1 / total;
        for (int32_t column = 0; column < width; column += LANES)
            store_within(queries[i].out, column, width, load(scratch->sums + i * stride + column) * scale);
    }
}
