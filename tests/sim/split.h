/* Simulated prefill and decode servers, joined by a network and by fake movers that do the worst that real ones may: a
 * copy reads its source late, whatever that holds by then, and writes as late as its answer allows. */
#pragma once

#include "tests/sim/simulation.h"

enum {
    SPLIT_SIDE_MAX = 2,
    SPLIT_FIRST_PORT = 1, /* of the prefill servers, whose host is SPLIT_HOST */
};

#define SPLIT_HOST "prefill"

typedef struct {
    Setup prefills[SPLIT_SIDE_MAX];
    Setup decodes[SPLIT_SIDE_MAX];
    int32_t prefill_count;
    int32_t decode_count;
    int32_t delay_ms_max; /* of a message */
    int32_t copy_ms_max;
    uint64_t seed;
} SplitSetup;

typedef enum {
    FAULT_CLOSE, /* its connections end, as when either side dies, and it takes no new ones meanwhile */
    FAULT_CUT,   /* it runs on, but nothing passes */
    FAULT_STOP,  /* it stands still */
    FAULT_COUNT,
} Fault;

/* Over all decode servers. */
typedef struct {
    uint64_t fetches;
    uint64_t fetched_tokens;
    uint64_t failures;
    uint64_t local_prefills;
    uint64_t abandoned_copies;
    uint64_t early_copies; /* made while the prefill server still had steps to run */
    int32_t peers;         /* the fewest that one of them uses */
} SplitTotals;

typedef struct Split Split;

Split *split_create(const SplitSetup *setup);
/* Settles first. */
void split_destroy(Split *split);

Simulation *split_prefill(Split *split, int32_t number);
Simulation *split_decode(Split *split, int32_t number);
SplitTotals split_totals(const Split *split);

void split_run_for(Split *split, int32_t duration_ms);
void split_break(Split *split, int32_t prefill, Fault fault, int32_t duration_ms);
/* As simulation_restart, for one of its servers, whose connections end too. */
void split_restart(Split *split, Simulation *simulation);
/* Runs until no server has a request, and then checks each as simulation_settle does. */
void split_settle(Split *split);
