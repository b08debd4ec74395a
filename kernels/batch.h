/* What a step is made of, as the device sees it. Host and device code share these layouts.
 *
 * The host packs a StepInput and uploads it. OP_BEGIN_STEP joins it with the slot table, which holds what the host
 * cannot know yet, and fills the Batch arrays that the other ops read. Those arrays never move, so a captured graph
 * serves every step that fits its Shape. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Fixed for the life of a worker. */
typedef struct {
    int32_t rows;           /* tokens in one step, padding included */
    int32_t slots;          /* and so sequences in one step */
    int32_t logit_rows;     /* rows in one pass of the head */
    int32_t page_tokens;    /* a power of two */
    int32_t pages_per_slot; /* the width of the page table */
    int32_t window_tokens;  /* of the sliding layers, if they have pages of their own; otherwise 0 */
} BatchLimits;

/* What the host knows of a step when it launches it. Grids depend on this alone. */
typedef struct {
    int32_t rows;           /* at least BatchCounts.rows; the rest are padding */
    bool has_short;         /* there may be sequences of one row */
    bool has_long;          /* there may be sequences of several */
    bool has_prefix_groups; /* there may be PrefixGroups */
    /* Sums over the long sequences, or 0 where the host does not know them, as in a captured step. */
    int32_t long_pages; /* of their pages; it may be too high, but not too low */
    int64_t long_pairs; /* of their rows times their KV length */
} Shape;

/* Short sequences come first, so the i-th of them is also the i-th row. */
typedef struct {
    int32_t sequences;
    int32_t short_sequences;
    int32_t rows;
    int32_t prefix_groups;
} BatchCounts;

typedef struct {
    int32_t slot;
    int32_t index; /* in the slot's page table */
    int32_t page;
} PageWrite;

enum {
    FROM_SLOT = -1, /* in place of a position or a token: take it from the slot table */
};

typedef struct {
    int32_t slot;
    int32_t first_row;
    int32_t row_count;
    int32_t first_position; /* or FROM_SLOT */
} SequenceInput;

/* Consecutive short sequences whose page tables begin with the same full pages. It is a hint that those pages can be
 * read once for all of them; results do not depend on it. Groups ascend and do not overlap. */
typedef struct {
    int32_t first_sequence;
    int32_t sequence_count;
    int32_t page_count;
} PrefixGroup;

enum {
    PREFIX_GROUPS_MAX = 16,
};

/* Followed without gaps by SequenceInput[sequences], PrefixGroup[prefix_groups], one int32_t token (or FROM_SLOT) for
 * each row, and PageWrite[page_writes]. No two page writes name the same entry. */
typedef struct {
    BatchCounts counts;
    int32_t page_writes;
} StepInput;

typedef struct {
    int32_t slot;
    int32_t first_row;
    int32_t row_count;
    int32_t kv_length; /* with this step's rows */
} Sequence;

/* Every pointer is to device memory. */
typedef struct {
    BatchLimits limits;
    const StepInput *input;

    /* The slot table lasts from step to step. */
    int32_t *page_table;  /* [slots][pages_per_slot], and as many rows again for any window pages */
    int32_t *slot_length; /* [slots] tokens whose KV is written or being written */
    int32_t *slot_token;  /* [slots] the last token drawn */
    int32_t *kv_tokens;   /* [pages * page_tokens] the token behind each KV entry: the history that penalties read */

    /* Written by OP_BEGIN_STEP. A padding row has token 0, position 0 and KV index 0, which is in page 0. */
    BatchCounts *counts;
    Sequence *sequences;        /* [slots] */
    PrefixGroup *prefix_groups; /* [PREFIX_GROUPS_MAX] */
    int32_t *row_token;         /* [rows] */
    int32_t *row_position;      /* [rows] */
    int32_t *row_kv_index;      /* [rows] page * page_tokens + offset */
    /* [rows] see guess_path.h; 0 for a row that sees all the entries before it. NULL unless guesses can branch. */
    uint64_t *row_path;
} Batch;
