/* Masks for speculative decoding. */
#pragma once

#include "kernels/guess.h"
#include "tp_worker/grammar/grammar.h"

/* A tree of guesses whose root is the last token that its matcher has accepted. */
typedef struct {
    Matcher *matcher;
    const GuessNode *nodes;
    int32_t node_count;
    uint32_t *masks; /* one for each node, without gaps */
} GuessMasks;

/* Like grammars_fill_masks, for the token after each node but the root, whose mask must be there already. It leaves
 * the matchers as they were. Nothing is allowed after a guess that the grammar refuses, or that ends it. */
void grammars_fill_guess_masks(Grammars *grammars, const GuessMasks *trees, int32_t count);
