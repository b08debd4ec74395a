/* What the tokenizer process knows of one replica: an instance or, under DP attention, one of its shards. The API calls
 * it a DP rank. */
#pragma once

#include "proto/front.pb-c.h"

typedef struct {
    Pb__Capacity capacity;
    int64_t kv_tokens;
    int32_t request_tokens_max;
    int32_t restarts;
    Pb__Load load;            /* as last reported; its totals begin again with each restart */
    double tokens_per_second; /* generated, over about the last busy second */

    /* Private */
    int64_t window_start_ns;
    uint64_t window_start_tokens;
    uint64_t logged_steps;
} ReplicaStatus;

double replica_token_usage(const ReplicaStatus *replica);    /* the part of the KV pool that requests hold */
double replica_cache_hit_rate(const ReplicaStatus *replica); /* over all prompt tokens since the start */
double replica_throughput(const ReplicaStatus *replica);     /* tokens_per_second, or 0 when idle */
/* Since the start: the tokens that a round of speculation yields, and the part of all guesses that were right. */
double replica_accept_length(const ReplicaStatus *replica);
double replica_accept_rate(const ReplicaStatus *replica);

/* For a replica that is given work while idle, so that the idle time does not lower its throughput. */
void replica_start_window(ReplicaStatus *replica, int64_t now_ns);
/* Also logs the throughput, at most once in `log_steps`. */
void replica_take_load(ReplicaStatus *replica, int32_t number, const Pb__Load *load, int32_t log_steps, int64_t now_ns);
