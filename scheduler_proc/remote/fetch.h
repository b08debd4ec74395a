/* The decode side of disaggregation: fills a request's pages from a prefill instance, as a prefix hit would have.
 *
 * A request that has just taken its slot and pages may get a Fetch, and gets no rows while it has one. It keeps both
 * whatever becomes of the fetch, so a failure is only a delay: another source is tried, and at last the request is
 * computed here. proto/transfer.proto has the protocol. */
#pragma once

#include "scheduler_proc/remote/outlet.h"
#include "scheduler_proc/remote/terms.h"
#include "scheduler_proc/state.h"

/* From then on the scheduler uses it. It borrows `terms`. */
Fetcher *fetcher_create(Scheduler *scheduler, Terms *terms, RemoteOutlet outlet);
void fetcher_destroy(Fetcher *fetcher);

void fetcher_take_from_peer(Fetcher *fetcher, uint64_t line, const Pb__FromPrefill *message, int64_t now_ns);
bool fetcher_take_from_mover(Fetcher *fetcher, int32_t rank, const Pb__FromMover *message, int64_t now_ns,
                             Error *error);
/* Call before scheduler_advance, and again by the deadline. */
void fetcher_advance(Fetcher *fetcher, int64_t now_ns);
int64_t fetcher_deadline_ns(const Fetcher *fetcher);

/* For the scheduler. The first gives a request that has just started a Fetch, if that is of use. */
void fetch_begin(Fetcher *fetcher, Request *request);
/* The request has stopped running. It keeps its Fetch until no mover can write its pages, and is then settled. */
void fetch_abandon(Fetcher *fetcher, Request *request);
