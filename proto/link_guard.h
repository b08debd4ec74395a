/* Stands at the door of one link's socket. It encrypts the socket, lets in only holders of the secret, and notes
 * connections that fail or end. ZeroMQ asks about peers at any time, so the guard has a thread of its own. */
#pragma once

#include "common/error.h"
#include "common/topology.h"

enum {
    LINK_KEY_BYTES = 32,
};

typedef struct {
    uint8_t secret_key[LINK_KEY_BYTES];
    uint8_t public_key[LINK_KEY_BYTES];
} LinkKeys;

typedef struct LinkGuard LinkGuard;

/* Each holder of a secret derives the same two pairs: the binder's, and the one that all its peers use. */
bool link_guard_derive_keys(const char *secret, bool binds, LinkKeys *keys);

/* Call before `socket` binds or connects. It must be the only socket of `context`. */
LinkGuard *link_guard_start(void *context, void *socket, const Address *address, bool binds, Error *error);
/* Ends all three, in the one order that does not hang. Any may be NULL. */
void link_guard_close(LinkGuard *guard, void *context, void *socket);

/* For the side that connects: whether a connection that had been established has ended. */
bool link_guard_saw_loss(const LinkGuard *guard);
