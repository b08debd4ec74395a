/* The prefill side of disaggregation: runs each Fetch as a request that only reads its prompt, offers its pages as
 * their steps retire, and keeps them until the decode side has read them or is gone. proto/transfer.proto has the
 * protocol. */
#pragma once

#include "scheduler_proc/remote/outlet.h"
#include "scheduler_proc/remote/terms.h"
#include "scheduler_proc/state.h"

typedef struct {
    char **items;
    size_t count;
} SiblingHosts;

/* It borrows `terms` and `siblings`, which are Welcome.sibling_hosts. */
Supplier *supplier_create(Scheduler *scheduler, Terms *terms, SiblingHosts siblings, RemoteOutlet outlet);
void supplier_destroy(Supplier *supplier);

void supplier_take_from_peer(Supplier *supplier, uint64_t line, const Pb__ToPrefill *message, int64_t now_ns);
/* Call before scheduler_advance, and again by the deadline. */
void supplier_advance(Supplier *supplier, int64_t now_ns);
int64_t supplier_deadline_ns(const Supplier *supplier);

/* For the scheduler, about a request with a Shipment. Its rows up to `end` have been computed, and the latest have
 * yielded `scores`, or NULL. */
void supply_note_progress(Supplier *supplier, Request *request, int32_t end, Pb__Scores *scores);
/* It is about to lose its pages. It is left without its Shipment, and is finished by the next supplier_advance. */
void supply_revoke(Supplier *supplier, Request *request, const char *reason);
