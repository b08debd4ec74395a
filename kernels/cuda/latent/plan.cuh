/* How a step's latent attention is shared out between blocks. The plan is made on the device, once for all layers. */
#pragma once

#include "kernels/cuda/attention/plan.cuh"

constexpr int LATENT_WIDTH = 512;
constexpr int ROTATED_WIDTH = 64;
constexpr int ENTRY_WIDTH = LATENT_WIDTH + ROTATED_WIDTH;
constexpr int PLAIN_KEY_WIDTH = 128;
constexpr int VALUE_WIDTH = 128;

/* Absorbed rows. A query is one head of one row. An item is as many consecutive rows of a sequence as a team of blocks
 * has room for; each block of the team takes BLOCK_QUERIES of their queries over the same pages. All items' pages are
 * laid end to end and cut into equal runs, one for each team. A stretch is what one team does of one item. */

constexpr int BLOCK_QUERIES = 64;

struct alignas(16) Stretch {
    int table_index; /* of its first page, in Batch.page_table; or of its first chosen token */
    int keys;        /* 0 ends a team's list */
    int next;        /* index of the team's next stretch */
    int first_query;
    int queries;
    int first_visible; /* how many keys the first row sees, counted from this stretch's first */
    int first_part;    /* of the first query, or NO_PARTS when this is the whole item */
    int splits;
};

/* A row's parts are [heads][splits]. With one split it has none. */
struct alignas(8) RowParts {
    int first_part;
    int splits;
};

/* Expanded rows. The long sequences' pages are laid end to end, and expanded a chunk at a time. */

constexpr int PROMPT_TILE_ROWS = 128;

struct Prompt {
    int table_index;
    int first_row;
    int rows;
    int kv_length;
    int first_page; /* among those laid end to end */
    int first_tile;
};

struct Chunk {
    int first_page;
    int pages;
};

struct LatentCounts {
    int split_rows;
    int prompts;
    unsigned claims; /* counts up while a prefill kernel runs, and wraps to zero with its last claim */
};

struct LatentPlan {
    int heads;
    Selection absorbed;
    bool expands;
    bool splits_keys;
    int chosen_count; /* if not 0, each row is an item, over at most so many tokens of its own choice */
    LatentCounts *counts;

    int item_rows;
    int team_blocks;
    int teams;
    Stretch *stretches; /* one that stays empty, each team's first, then one for each row that may begin an item */
    RowParts *row_parts;
    int *split_rows;
    float *part_columns;  /* [parts][LATENT_WIDTH], in octets */
    float *part_log_sums; /* the base-2 logarithm of the softmax's divisor */
    void *queries;        /* [rows][heads][ENTRY_WIDTH], see octets.cuh; each is replaced by its mix of latents */

    int chunk_pages;
    Prompt *prompts;       /* followed by one that holds only the totals, in first_page and first_tile */
    float *log_sums;       /* [rows][heads], over the chunks so far */
    void *chunk_latents;   /* [tokens][LATENT_WIDTH] */
    void *keys_and_values; /* [tokens][heads][PLAIN_KEY_WIDTH + VALUE_WIDTH] */
};

bool plan_latent_step(const Context &context, const LatentPlan &plan, const Batch &batch, Error *error);
