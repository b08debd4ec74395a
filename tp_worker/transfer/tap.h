/* A decode rank's line to one prefill rank, through which it reads its slice of that rank's pages. This is the seam
 * between the transports. The first of these that both ends have is taken:
 *
 *   ipc   the other's pool is mapped here, and one kernel copies from page to page
 *   ucx   it packs the pages into a crate, which UCX carries into one of ours
 *   zmq   it packs them into a crate, which follows its answer on the line
 *
 * Bytes that are on their way land in a crate or a message. They reach a page only within a call to this module, and
 * only if their errand is still wanted, so a late chunk touches nothing. */
#pragma once

#include <sys/queue.h>

#include "proto/transfer.pb-c.h"
#include "tp_worker/transfer/dock.h"

/* A Copy, as far as all its taps have come with it. */
typedef struct {
    const Pb__Copy *copy;
    size_t open_reads;
    uint64_t bytes;
} Errand;

typedef struct Read Read;

typedef struct {
    Dock *dock;
    uint64_t line;
    KvSlice slice;
    int64_t deadline_ns;
    const char *transport; /* NULL until the other end has answered; empty if it has nothing for this rank */
    int32_t page_count;    /* the other end's */
    bool uses_carrier;
    char *mapping;
    KvPlane *mapped_planes;
    TAILQ_HEAD(, Read) reads; /* those answered and still landing, then those asked for, then the rest */
} Tap;

/* Takes over `slice`. The tap must not move. After any failure below, it is good only for tap_close. */
void tap_open(Tap *tap, Dock *dock, uint64_t line, const Pb__PagePort *port, KvSlice slice, int64_t now_ns);
void tap_close(Tap *tap);

/* Reads this tap's part of the errand, now or later. */
bool tap_run(Tap *tap, Errand *errand, Error *error);
/* Never touches the errand or its pages again. */
void tap_forget(Tap *tap, const Errand *errand);

bool tap_take(Tap *tap, const Pb__FromPageServer *message, Text cargo, int64_t now_ns, Error *error);
/* Unpacks what has landed, and asks for more. */
bool tap_advance(Tap *tap, Error *error);
/* Once a heartbeat. Fails if the other end is gone or silent. */
bool tap_beat(Tap *tap, int64_t now_ns, Error *error);
