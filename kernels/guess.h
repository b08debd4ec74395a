/* Speculative decoding, as the device sees it. Host and device code share these layouts.
 *
 * Before the forward pass, each guessing sequence gets a tree whose root is its last token. The nodes take consecutive
 * rows and KV entries, parents first. The head draws a token at every node, exactly as plain decoding would have, and
 * the path is accepted on which each node is the token drawn at its parent. Nothing here waits for the host, and
 * every count is read on the device, so a stage may be launched on more items than there are. */
#pragma once

#include <stdalign.h>

#include "kernels/batch.h"
#include "kernels/sampling.h"
#include "kernels/tensor.h"

typedef struct {
    int32_t token;
    int32_t parent; /* an earlier node; -1 for the root */
} GuessNode;

/* A sequence that guesses in this step. They are sorted by depth, deepest first. */
typedef struct {
    int32_t slot;
    int32_t depth;
    int32_t node_count;
    float temperature;
    uint64_t seed;
} Guesser;

typedef struct {
    int32_t root_position;
    uint64_t accepted; /* a bit for each node of the path, with the root */
} GuessTree;

/* One of the step's sequences, in the pass with which the draft model catches up. Those of one row come first. */
typedef struct {
    int32_t slot;
    int32_t guesser; /* or -1 */
    int32_t first_row;
    int32_t row_count; /* for a guesser, that of the longest path; rows past the accepted ones mean nothing */
    int32_t follower;  /* the token after the last row, or FROM_SLOT */

    /* Where the target ran it: so many rows from the first, and then those in a split step's second half. */
    int32_t first_target_row;
    int32_t leading_rows;
    int32_t first_trailing_row;
} DraftSequence;

/* Uploaded for each step. It is followed without gaps by its Guessers, and then by the draft's DraftSequences. */
typedef struct {
    alignas(Guesser) int32_t guessers;
    BatchCounts draft_counts; /* as it catches up */
} GuessInput;

/* A token that the draft model proposes. Level l proposes those at depth l + 1. */
typedef struct {
    int32_t token;
    int32_t parent;       /* a candidate, or -1 for the root */
    int32_t branch;       /* the parent's place in its level */
    int32_t node;         /* 0 until it is chosen to be verified */
    float score;          /* the log-probability of its path */
    bool is_expanded;     /* it has a row in the next level */
    uint64_t parent_path; /* in the draft's KV */
} Candidate;

/* Every pointer is to device memory. */
typedef struct {
    int32_t nodes_max;
    int32_t branches;
    int32_t candidates_max;
    int32_t match_tokens_max; /* for GUESS_LOOK_UP */
    /* The draft's row at a position takes the target's hidden state there, and the token after it. Otherwise it takes
     * that position's token, as any model does. */
    bool reads_next_token;

    const GuessInput *input;
    const int32_t *token_map; /* the token of each of the draft's logits; NULL if it is the index */

    int32_t *slot_guesser; /* [slots] 1 + the index of its guesser, from drafting until acceptance; otherwise 0 */
    GuessTree *trees;      /* [slots], by guesser like the next four */
    GuessNode *nodes;      /* [slots][nodes_max] */
    LogitResult *drawn;    /* [slots][nodes_max] what the head drew at each node */
    Candidate *candidates; /* [slots][candidates_max] */
    int32_t *expanded;     /* [slots][branches] the candidates that are the next level's rows */
    TokenValue *choices;   /* [logit_rows][branches] tokens and log-probabilities, best first */

    /* [rows] of the draft's pass. A row's hidden state comes from a row of the target or from a saved state, and is
     * saved as state branch * slots + slot, or with -1 not at all. */
    int32_t *row_source;
    int32_t *row_state;
} GuessTable;

/* Each works on Launch.shape.rows items, which are independent. */
typedef enum {
    GUESS_LOOK_UP,    /* guessers: a chain, from where the sequence's latest tokens last occurred at greatest length */
    GUESS_LEVEL_ROWS, /* rows of a level: fills in the draft's batch */
    GUESS_CHOOSE,     /* rows of a level: their `choices`, from `tensor`, which it may overwrite */
    GUESS_GROW,       /* guessers: takes in the choices, and after the last level makes the tree */
    GUESS_PLACE,      /* rows of the forward pass, after OP_BEGIN_STEP: gives nodes their tokens and positions */
    GUESS_ACCEPT,     /* guessers, after the head: moves the slot table on */
    GUESS_MOVE_KV,    /* guessers: closes the gaps in the accepted path's entries in the `pools` */
    GUESS_CATCH_UP_ROWS, /* rows of the draft sequences: fills in the draft's batch */
} GuessStage;

typedef struct {
    GuessStage stage;
    const GuessTable *table; /* on the host, like the next */
    const Batch *target;     /* where the launch's batch is the draft's */
    int32_t level;
    const Tensor *tensor;
    const Tensor *const *pools; /* alike in all but their data */
    int32_t pool_count;
    /* The logits in `tensor` that are not padding, or the values of one token in one plane of a pool. */
    int32_t columns;
} GuessOp;

typedef enum {
    ROWS_IN_ORDER,
    ROWS_FROM_SOURCE, /* reads row GuessTable.row_source[i] */
    ROWS_FROM_STATE,  /* reads row GuessTable.row_state[i], or any for -1 */
    ROWS_TO_STATE,    /* writes it */
} RowOrder;

/* Copies whole rows of `in` into some of the columns of `out`. Either may be an activation or f32. */
typedef struct {
    const Tensor *in;
    const Tensor *out;
    int32_t first_column;
    RowOrder order;
    const GuessTable *table;
} CopyRowsOp;
