/* Protobuf messages over ZeroMQ, with ZeroMQ's silent drops and endless waits turned into errors.
 *
 * The side that binds talks to many peers, each known by the number that it connected with; the side that connects
 * talks to one. A link belongs to one thread. Messages from one peer arrive whole, once and in order, for as long as
 * its connection holds. */
#pragma once

#include <protobuf-c/protobuf-c.h>

#include "common/arena.h"
#include "common/error.h"
#include "common/topology.h"
#include "proto/request.pb-c.h"

typedef struct Link Link;

enum {
    LINK_BINDER = -1,   /* the peer of a link that connected */
    LINK_STRANGER = -2, /* the sender of a refused message, when it is none of the binder's peers */
    LINK_MESSAGE_BYTES_MAX = 1 << 30,
};

typedef enum {
    LINK_RECEIVED,
    LINK_EMPTY,
    LINK_FAILED, /* a malformed message, an unknown or repeated peer, or a socket error; `error` says which */
} LinkStatus;

/* Peers are numbered from 0 to peer_count - 1. The link takes over address->listener. An IPv6 host is written in
 * brackets. A peer without the secret is logged, and nothing that it sends is delivered. */
Link *link_bind(const Address *address, int32_t peer_count, Error *error);
/* May be called before the other side binds; messages wait until it has. */
Link *link_connect(const Address *address, int32_t own_number, Error *error);
/* For a peer that was restarted `life` times. Once the binder hears from it, it takes the place of its earlier lives,
 * and whatever is still to come from those is dropped. */
Link *link_connect_again(const Address *address, int32_t own_number, int32_t life, Error *error);
/* Gives queued messages a moment to leave. */
void link_close(Link *link);

/* Never blocks. The binder can send only to peers that it has heard from. */
bool link_send(Link *link, int32_t peer, const ProtobufCMessage *message, Error *error);
/* To a run of peers, packing the message once. */
bool link_broadcast(Link *link, int32_t first_peer, int32_t peer_count, const ProtobufCMessage *message, Error *error);
bool link_send_bytes(Link *link, int32_t peer, const void *bytes, size_t length, Error *error);

/* Never blocks. What is received lives in `arena`. `peer` may be NULL. */
LinkStatus link_receive(Link *link, const ProtobufCMessageDescriptor *type, Arena *arena, ProtobufCMessage **message,
                        int32_t *peer, Error *error);
LinkStatus link_receive_bytes(Link *link, Arena *arena, Text *bytes, int32_t *peer, Error *error);

/* Returns true when one of `links`, or `descriptor` (-1 for none), has input. Returns false after `timeout_ns`
 * (-1 for never), or on a signal. */
bool link_wait(Link *const *links, size_t count, int descriptor, int64_t timeout_ns);

/* Whether a peer that was once connected has gone. What it sent before that can still be received. */
bool link_is_lost(Link *link, int32_t peer);

/* For an event loop. The descriptor signals edges, and a send can swallow one: receive until LINK_EMPTY when it
 * fires, and ask link_has_input after sending. */
int link_descriptor(const Link *link);
bool link_has_input(const Link *link);

/* This program's side of the handshake, and the check of the other's. `peer_name` goes into the message. */
Pb__Build link_build(void);
bool link_check_build(const Pb__Build *theirs, const char *peer_name, Error *error);
