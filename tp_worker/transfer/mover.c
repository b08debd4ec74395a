#include "tp_worker/transfer/mover.h"

#include <errno.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/disaggregation.h"
#include "proto/link.h"
#include "proto/worker.pb-c.h"
#include "tp_worker/transfer/page_reader.h"
#include "tp_worker/transfer/page_server.h"

struct Mover {
    KvMap map;
    Dock dock;
    Link *link;
    Arena inbox;
    PageServer *server; /* one of the two */
    PageReader *reader;
    int stop_descriptor;
    bool is_running;
    pthread_t thread;
};

/* A lost scheduler is the worker's own to notice. */
static void tell_scheduler(void *context, Pb__FromMover *report)
{
    Mover *mover = context;
    Pb__FromWorker message = PB__FROM_WORKER__INIT;
    message.mover = report;
    link_send(mover->link, LINK_BINDER, &message.base, &(Error){0});
}

static void take_orders(Mover *mover)
{
    for (;;) {
        ProtobufCMessage *order;
        Error error;
        arena_reset(&mover->inbox);
        LinkStatus status = link_receive(mover->link, &pb__to_mover__descriptor, &mover->inbox, &order, NULL, &error);
        if (status == LINK_EMPTY)
            return;
        CHECK(status == LINK_RECEIVED && mover->reader);
        page_reader_obey(mover->reader, (Pb__ToMover *)order, clock_now_ns());
    }
}

static void *run(void *argument)
{
    Mover *mover = argument;
    do {
        take_orders(mover);
        if (mover->reader)
            page_reader_advance(mover->reader, clock_now_ns());
        else
            page_server_advance(mover->server, clock_now_ns());
    } while (dock_wait(&mover->dock, mover->link, mover->stop_descriptor));
    return NULL;
}

static void say_hello(Mover *mover, const FactList *facts)
{
    Pb__PagePort port;
    Pb__MoverHello hello = PB__MOVER_HELLO__INIT;
    hello.facts = facts->items;
    hello.n_facts = facts->count;
    if (mover->server) {
        port = page_server_port(mover->server);
        hello.port = &port;
    }
    Pb__FromMover message = PB__FROM_MOVER__INIT;
    message.hello = &hello;
    tell_scheduler(mover, &message);
}

static bool start(Mover *mover, Backend *backend, const FactList *facts, Error *error)
{
    const Topology *topology = mover->dock.topology;
    if (!dock_open(&mover->dock, backend, error) ||
        !(mover->link = link_connect(&topology->workers, topology->rank_count + topology->rank, error)))
        return false;
    if (disaggregation_is_decode(mover->dock.options))
        mover->reader = page_reader_create(&mover->dock, tell_scheduler, mover);
    else if (!(mover->server = page_server_create(&mover->dock, error)))
        return false;
    say_hello(mover, facts);
    mover->stop_descriptor = eventfd(0, EFD_CLOEXEC);
    int status = mover->stop_descriptor < 0 ? errno : pthread_create(&mover->thread, NULL, run, mover);
    mover->is_running = status == 0;
    return status == 0 ||
           error_set(error, ERROR_SYSTEM, "Cannot start the thread that moves KV: %s.", strerror(status));
}

Mover *mover_start(const Options *options, const Topology *topology, Backend *backend, KvMap map, const FactList *facts,
                   Error *error)
{
    Mover *mover = NEW(Mover);
    *mover =
        (Mover){map, .dock = {.options = options, .topology = topology, .map = &mover->map}, .stop_descriptor = -1};
    if (start(mover, backend, facts, error))
        return mover;
    mover_stop(mover);
    return NULL;
}

void mover_stop(Mover *mover)
{
    if (!mover)
        return;
    if (mover->is_running) {
        eventfd_write(mover->stop_descriptor, 1);
        pthread_join(mover->thread, NULL);
    }
    if (mover->stop_descriptor >= 0)
        close(mover->stop_descriptor);
    page_reader_destroy(mover->reader);
    page_server_destroy(mover->server);
    dock_close(&mover->dock);
    link_close(mover->link);
    arena_release(&mover->inbox);
    free(mover->map.planes.items);
    free(mover);
}
