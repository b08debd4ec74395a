/* What the flags of prefill/decode disaggregation mean to every process. */
#pragma once

#include "common/clock.h"
#include "common/options.h"
#include "common/peer_address.h"

enum {
    PREFILL_INSTANCES_MAX = 64, /* that one decode instance knows at a time */
};

static inline bool disaggregation_is_prefill(const Options *options)
{
    return strcmp(options->disaggregation_mode, "prefill") == 0;
}

static inline bool disaggregation_is_decode(const Options *options)
{
    return strcmp(options->disaggregation_mode, "decode") == 0;
}

/* How long a peer may be silent. */
static inline int64_t disaggregation_patience_ns(const Options *options)
{
    return (int64_t)(options->disaggregation_timeout * NS_PER_SECOND);
}

/* A failed send is also how a closed connection is noticed, so heartbeats are frequent whatever the patience. */
static inline int64_t disaggregation_heartbeat_ns(const Options *options)
{
    int64_t share_ns = disaggregation_patience_ns(options) / 10;
    return share_ns < NS_PER_SECOND / 4 ? share_ns : NS_PER_SECOND / 4;
}

typedef struct {
    PeerAddress items[PREFILL_INSTANCES_MAX];
    size_t count;
} PrefillServers;

bool disaggregation_read_servers(const Options *options, PrefillServers *servers, Error *error);
bool disaggregation_check(const Options *options, Error *error);
