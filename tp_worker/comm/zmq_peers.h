/* The collectives of common/peers.h over links, for ranks that MPI did not start. Every call goes through rank 0. */
#pragma once

#include "common/peers.h"
#include "common/topology.h"

/* Joins the other ranks at topology->peers, and returns once all have arrived. That, and each collective, fails when
 * a rank has left or has been silent for `timeout_seconds`. */
Peers *zmq_peers_create(const Topology *topology, double timeout_seconds, Error *error);
