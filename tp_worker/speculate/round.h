/* The device's work on either side of a step's forward pass and head, and the graphs that hold it. It reads all its
 * counts from the step's GuessInput, so a graph serves every step that is no larger. */
#pragma once

#include "common/speculation.h"
#include "dp_attention/layout.h"
#include "tp_worker/speculate/drafter.h"

/* One level of guessing, or the settling. */
typedef struct {
    int32_t level;
    int32_t size;  /* guessers; or for settling, rows */
    bool has_long; /* for settling, as in a Shape */
} RoundPart;

typedef struct {
    RoundPart part;
    Graph *graph;
} RoundGraph;

typedef struct {
    Backend *backend;
    const Batch *batch;
    const GuessTable *table;
    const Drafter *drafter;      /* NULL where guesses are looked up */
    ARRAY(const Tensor *) pools; /* the target's */
    int32_t entry_values;        /* in one plane of each */
    ARRAY(RoundGraph) graphs;
} Round;

/* In the target's forward pass. */
void round_find_pools(Round *round, OpList forward);
/* Before any step, while the GuessInput is still empty. The layout bounds the sizes. */
bool round_capture(Round *round, const Layout *layout, int32_t depth, Error *error);
void round_release(Round *round);

/* Makes the trees. `guessers` is the host's copy. */
bool round_guess(const Round *round, const Guesser *guessers, int32_t count, Error *error);
/* Accepts a path in each tree, closes the gaps in its KV, and catches any draft model up on the rows in `shape`. */
bool round_settle(const Round *round, int32_t guesser_count, Shape shape, Error *error);
