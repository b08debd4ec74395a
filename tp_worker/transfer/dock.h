/* What a mover works with on either side: the rank's pages, the means to copy them, its lines, and a fixed set of
 * buffers for pages in transit. */
#pragma once

#include <stdatomic.h>

#include "common/options.h"
#include "common/topology.h"
#include "kernels/backend.h"
#include "proto/link.h"
#include "proto/switchboard.h"
#include "tp_worker/transfer/carrier.h"
#include "tp_worker/transfer/kv_map.h"

enum {
    CRATE_COUNT = 12,
    READ_BYTES = 1 << 20, /* the most that one Read asks for, unless a single piece is larger */
};

/* A buffer in staging memory. */
typedef struct {
    atomic_bool is_lent;
    char *bytes;
    Haul haul; /* while one is under way, the crate is not lent again */
} Crate;

typedef struct {
    const Options *options;
    const Topology *topology;
    const KvMap *map;
    Copier *copier;
    Carrier *carrier; /* or NULL */
    Switchboard *board;
    uint64_t tag_count; /* of the hauls asked for */
    size_t crate_bytes;
    Crate crates[CRATE_COUNT];
    char *spare; /* as large as a crate, for use within one call */
} Dock;

/* Fill in the first three fields, then call this, and dock_close whether or not it succeeds. */
bool dock_open(Dock *dock, Backend *backend, Error *error);
void dock_close(Dock *dock);

/* Whether --disaggregation-transfer-backend allows it. */
bool dock_may_use(const Dock *dock, const char *transport);

/* NULL while all are out, as when a peer has stalled; the spare then serves, at the price of a copy. */
Crate *dock_lend(Dock *dock);
/* On any thread. */
void crate_return(Crate *crate);

/* Moves the hauls on, and sleeps until there may be work or for a heartbeat. Returns false once `stop_descriptor` (-1
 * for none) has input. `link` may be NULL. */
bool dock_wait(Dock *dock, const Link *link, int stop_descriptor);
