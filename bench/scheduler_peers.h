/* Stands in for the tokenizer process and for all the ranks of a real scheduler process. The ranks compute nothing,
 * and answer each step at once. */
#pragma once

#include "common/error.h"
#include "common/topology.h"

typedef struct {
    int32_t row_count; /* requests, all running at once */
    int32_t prompt_tokens;
    int32_t step_count; /* that each request lasts, at least */
} SchedulerWorkload;

typedef struct SchedulerPeers SchedulerPeers;

/* Shakes hands, submits the requests, and returns once all of them are decoding. */
SchedulerPeers *scheduler_peers_start(const Topology *topology, SchedulerWorkload workload, Error *error);
/* Answers one step of row_count rows, and reads its outputs. */
bool scheduler_peers_run_step(SchedulerPeers *peers, Error *error);
void scheduler_peers_destroy(SchedulerPeers *peers);
