/* Disaggregation's I/O in the scheduler process: it carries messages between the core of this side, the movers and the
 * other side's schedulers. */
#pragma once

#include "common/topology.h"
#include "proto/link.h"
#include "proto/transfer.pb-c.h"
#include "scheduler_proc/scheduler.h"

typedef struct Relay Relay;

/* On the prefill side, takes the bootstrap port. `workers` is borrowed; the movers are its peers after the ranks. */
Relay *relay_open(const Options *options, const Topology *topology, Link *workers, Error *error);
void relay_close(Relay *relay);

/* A mover may say hello before relay_start. */
bool relay_take_from_mover(Relay *relay, int32_t rank, const Pb__FromMover *message, Error *error);
void relay_start(Relay *relay, Scheduler *scheduler);

/* Call before each scheduler_advance, and again by the deadline or when the descriptor signals. */
bool relay_advance(Relay *relay, Error *error);
int64_t relay_deadline_ns(const Relay *relay);
int relay_descriptor(const Relay *relay);
