/* The address of another server, as a flag or a request gives it. */
#pragma once

#include <stdint.h>

#include "common/error.h"
#include "common/text.h"

enum {
    PEER_HOST_BYTES = 256,
};

typedef struct {
    char host[PEER_HOST_BYTES]; /* a name or a numeric address, without brackets */
    int32_t port;
} PeerAddress;

typedef struct {
    char text[PEER_HOST_BYTES + 16];
} PeerName;

/* An IPv6 address may have brackets. */
bool peer_address_make(Text host, int32_t port, PeerAddress *address, Error *error);
/* Reads HOST:PORT or [IPV6]:PORT. */
bool peer_address_parse(Text text, PeerAddress *address, Error *error);
PeerName peer_address_name(const PeerAddress *address);

static inline bool peer_address_equal(const PeerAddress *a, const PeerAddress *b)
{
    return a->port == b->port && strcmp(a->host, b->host) == 0;
}
