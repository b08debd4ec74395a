#include "dp_attention/layout.h"

#include "common/arithmetic.h"
#include "common/speculation.h"

enum {
    GUESS_GRAPH_ROWS_MIN = 4,
    MIXED_ROWS_STRIDE = 64,
    MIXED_ROWS_MAX = 512, /* over all shards, since one prompt pads them all */
};

Layout layout_make(const Options *options, int32_t rank_count, int32_t graph_rows, int32_t step_rows)
{
    int32_t shard_count = options_shard_count(options);
    return (Layout){
        .shard_count = shard_count,
        .shard_ranks = rank_count / shard_count,
        .split_rows = options->enable_two_batch_overlap ? options->two_batch_min_tokens : 0,
        .decode_rows = graph_rows,
        .mixed_rows = graph_rows ? MIN(MAX(MIXED_ROWS_MAX / shard_count, MIXED_ROWS_STRIDE), step_rows) : 0,
        .has_guesses = speculation_of(options).kind != SPECULATION_NONE,
    };
}

int32_t layout_share_of(const Options *options, int32_t limit)
{
    return MAX(limit / options_shard_count(options), 1);
}

/* 1, 2, 4, 8, 16, 24, 32, 48, 64 ... 128, 160 ... 256, 320 ... */
static int32_t round_up_decode_rows(int32_t rows)
{
    int32_t stride = rows <= 2 ? 1 : rows <= 4 ? 4 : rows <= 32 ? 8 : rows <= 128 ? 16 : rows <= 256 ? 32 : 64;
    return ROUND_UP(rows, stride);
}

int32_t layout_graph_rows(const Layout *layout, StepKind kind, int32_t rows)
{
    int32_t most = kind.has_long ? layout->mixed_rows : layout->decode_rows;
    if (kind.is_split)
        most = layout_half_rows(most, 0);
    if (rows > most)
        return 0;
    if (!kind.has_long)
        return MIN(round_up_decode_rows(rows), most);
    bool is_fine = layout->has_guesses && rows < MIXED_ROWS_STRIDE;
    return MIN(is_fine ? round_up_decode_rows(MAX(rows, GUESS_GRAPH_ROWS_MIN)) : ROUND_UP(rows, MIXED_ROWS_STRIDE),
               most);
}

StepSize layout_size_step(const Layout *layout, const int32_t *shard_rows, bool has_long, int32_t *sizes)
{
    int32_t count = layout->shard_count, most = 0;
    for (int32_t shard = 0; shard < count; shard++)
        most = MAX(most, shard_rows[shard]);
    StepKind kind = {has_long, .is_split = layout->split_rows > 0 && most >= layout->split_rows};
    int32_t padded = layout_graph_rows(layout, kind, kind.is_split ? layout_half_rows(most, 0) : most);

    StepSize size = {kind, .is_captured = padded > 0, .size_count = kind.is_split ? 2 * count : count};
    for (int32_t i = 0; i < size.size_count; i++) {
        int32_t rows = shard_rows[i % count];
        sizes[i] = padded ? padded : kind.is_split ? layout_half_rows(rows, i / count) : rows;
    }
    return size;
}
