/* How a step's attention is shared out between blocks. The plan is made on the device, once for all layers. */
#pragma once

#include "kernels/cuda/attention/layer.cuh"

/* Decode. An item is one sequence's pages for a bundle of query heads that share a KV head. All items' pages are laid
 * end to end and cut into equal runs, one for each block. A segment is what one block does of one item. */

constexpr int BUNDLE_HEADS = 8;
constexpr int SENDS_RESULT = -1;

struct alignas(16) Segment {
    int table_index; /* of its first page, in Batch.page_table */
    int tokens;      /* 0 ends a block's list */
    int next;        /* index of the block's next segment */
    int16_t kv_head;
    int16_t first_head;
    int row;
    int new_kv_index; /* where the row's own key and value go if they are this segment's last token, or else -1 */
    int first_part;   /* of the first head's results over a shared prefix */
    int8_t parts;     /* of each head */
    int8_t heads;
    int16_t senders; /* how many of the blocks just before this one send it the rest of the item, or SENDS_RESULT */
};

/* Four columns of a block's result for an item that another block finishes. See letters.cuh. */
using Letter = uint4;

/* Prefill. A source is a run of rows that attend to one page table: a long sequence or a prefix group. A tile is some
 * of a source's rows, for some query heads of one KV head, over some of its keys. */

constexpr int KEY_TILE = 2 * PAGE_TOKENS;
constexpr int SPLITS_MAX = 16;
constexpr int NO_PARTS = -1;

struct Source {
    int table_index;
    int first_row;
    int rows;
    int first_position; /* for a prefix group, kv_length: no key is in its future */
    int kv_length;
    int splits;
    int first_tile;
    int first_part; /* or NO_PARTS when its tiles write the output itself */
};

/* Its matrix rows run through `Plan.tile_tokens` tokens of its first head, then of its second, and so on. */
struct alignas(16) Tile {
    int table_index; /* of position 0 */
    int first_key;   /* a multiple of KEY_TILE, and in no row's future */
    int end_key;
    int first_position;
    int first_row;
    int rows;
    int first_part; /* of its first row and head, or NO_PARTS */
    int splits;
    int first_head;
    int kv_head;
};

struct PrefillCounts {
    int tiles;
    int blocks;            /* that take tiles; each holds a whole SM */
    bool is_beside_decode; /* the pass is fused, and this step has something to decode */
    int split_sequences;
    unsigned claims; /* counts up while a prefill kernel runs, and wraps to zero with its last claim */
};

/* Sizes that the host knows, and the arrays in the workspace. */
struct Plan {
    int query_heads;
    int kv_heads;

    int decode_blocks;
    int decode_stages;
    int bundles_per_kv_head;
    Segment *segments; /* one that stays empty, each block's first, then one for the start of each item */
    Letter *letters;   /* [decode_blocks][BUNDLE_HEADS * width / 4] */

    int prefill_blocks; /* one for each SM */
    float page_work;    /* the time that an SM needs to decode a page, in that of a tile over KEY_TILE keys */
    int tile_heads;
    int tile_tokens;  /* a multiple of 8 */
    int cache_tokens; /* how many keys and values of one head can be counted on to stay in L2 */
    PrefillCounts *counts;
    Source *sources;      /* prefix groups first */
    int *split_sequences; /* indices of the sources that `merge` must finish */
    Tile *tiles;

    /* A part is one head's result over some of its keys. A source's parts are [rows][query_heads][splits]. */
    float *part_columns;  /* [parts][width] */
    float *part_log_sums; /* the base-2 logarithm of the softmax's divisor */
};

/* Which kernels a step needs. */
struct Route {
    bool decodes;
    bool prefills;
    Selection prefilled;
    bool shares_prefixes;
    bool splits_keys;
    /* Prefill and decode run as one pass, each on its share of the SMs: one needs the tensor cores and the other the
     * memory. Prefill lets decode start only once their inputs are complete, and decode waits for it at its end. */
    bool is_fused;
};

bool plan_step(const Context &context, const Plan &plan, const Batch &batch, const Route &route, Error *error);

/* The tile that this block does after its present one. A block starts with tile blockIdx.x. */
__device__ inline int claim_tile(unsigned *claims, int tiles, int blocks = gridDim.x)
{
    return blocks + atomicInc(claims, tiles - 1);
}
