/* How the two cores of disaggregation, fetch.h and supply.h, reach the world. Like the scheduler's own, they do no I/O
 * and read no clock. A message is valid only during the call, which must not come back into the core. */
#pragma once

#include "common/log.h"
#include "common/peer_address.h"
#include "proto/transfer.pb-c.h"
#include "scheduler_proc/rank_set.h"

typedef struct {
    void *context;
    void (*to_movers)(void *context, RankRange ranks, const Pb__ToMover *message);
    /* Lines are as in proto/switchboard.h. */
    bool (*to_peer)(void *context, uint64_t line, const ProtobufCMessage *message);
    void (*dial)(void *context, uint64_t line, const PeerAddress *address);
    void (*hang_up)(void *context, uint64_t line);
} RemoteOutlet;
