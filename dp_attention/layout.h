/* The arithmetic that the scheduler and the workers share: which ranks form a shard, and what size a step runs at.
 *
 * A small step is padded to the size of a captured graph, alike on every shard, since all ranks must replay the same
 * one. Any other step runs with exactly the rows that each shard has. */
#pragma once

#include "common/options.h"

typedef struct {
    int32_t shard_count;
    int32_t shard_ranks; /* consecutive ones */
    int32_t split_rows;  /* a step is split in two when some shard has this many; 0 for never */
    int32_t decode_rows; /* of a shard, in the largest graph with one row for each sequence; 0 without graphs */
    int32_t mixed_rows;  /* and in the largest with prompts too */
    bool has_guesses;    /* steps with long sequences are then often small, and have finer sizes */
} Layout;

/* What sets the graphs of one size apart. */
typedef struct {
    bool has_long; /* some sequence has several rows */
    bool is_split;
} StepKind;

/* `graph_rows` is the largest decode step that is captured, and `step_rows` the largest step of all. */
Layout layout_make(const Options *options, int32_t rank_count, int32_t graph_rows, int32_t step_rows);

static inline int32_t layout_shard_of(const Layout *layout, int32_t rank)
{
    return rank / layout->shard_ranks;
}

/* A shard's first rank reports its tokens. */
static inline bool layout_leads_shard(const Layout *layout, int32_t rank)
{
    return rank % layout->shard_ranks == 0;
}

/* One shard's part of a limit that the flags give for the whole server. */
int32_t layout_share_of(const Options *options, int32_t limit);

/* The first half gets an odd row. */
static inline int32_t layout_half_rows(int32_t rows, int32_t half)
{
    return (rows + 1 - half) / 2;
}

/* The rows of the smallest graph that holds `rows`, or 0 if none does. In a split step both count one half. */
int32_t layout_graph_rows(const Layout *layout, StepKind kind, int32_t rows);

typedef struct {
    StepKind kind;
    bool is_captured;
    int32_t size_count;
} StepSize;

/* From each shard's rows, writes the rows that it is to run: `sizes` gets one for each shard, and then as many again
 * if the step is split. */
StepSize layout_size_step(const Layout *layout, const int32_t *shard_rows, bool has_long, int32_t *sizes);
