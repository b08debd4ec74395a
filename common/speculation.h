/* What the --speculative-* flags come to, and the arithmetic of guesses that the scheduler and the workers share.
 *
 * A decoding request's guesses form a tree. Its root is the last token drawn, and each node takes a row of the step.
 * With one branch the tree is a chain. The scheduler chooses only its depth; the rest follows from that. */
#pragma once

#include "common/options.h"

enum {
    GUESS_NODES_MAX = 64, /* a path is a set of bits */
    GUESS_BRANCHES_MAX = 16,
    GUESS_STEP_ROWS_MAX = 1024, /* the room of all of a step's trees, so that one pass of the head serves them */
};

typedef enum {
    SPECULATION_NONE,
    SPECULATION_NGRAM,
    SPECULATION_STANDALONE,
    SPECULATION_EAGLE, /* NEXTN too: the draft's checkpoint tells them apart */
    SPECULATION_EAGLE3,
} SpeculationKind;

/* Off when zeroed. */
typedef struct {
    SpeculationKind kind;
    int32_t depth; /* the greatest */
    int32_t branches;
    int32_t nodes; /* at the greatest depth, with the root */
} Speculation;

Speculation speculation_of(const Options *options);
/* Refuses flags that do not fit together. */
bool speculation_check(const Options *options, Error *error);

/* Whether the draft's weights are left unread. */
bool speculation_has_dummy_draft(const Options *options);

static inline bool speculation_has_model(const Speculation *speculation)
{
    return speculation->kind > SPECULATION_NGRAM;
}

/* The rows that verify a tree of this depth: 1 at depth 0. */
int32_t speculation_rows(const Speculation *speculation, int32_t depth);
/* The positions, from the root's on, that need pages. Drafting may write more of them than verifying does. */
int32_t speculation_room(const Speculation *speculation, int32_t depth);
/* The nodes that drafting considers, of which the likeliest are verified. */
int32_t speculation_candidates(const Speculation *speculation, int32_t depth);
