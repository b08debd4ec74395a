/* The scheduler's only I/O: it moves messages between the two links and the core, and sleeps when there are none. */
#include "scheduler_proc/scheduler_proc.h"

#include "common/arithmetic.h"
#include "common/log.h"
#include "common/memory.h"
#include "proto/folding.h"
#include "proto/link.h"
#include "scheduler_proc/handshake.h"
#include "scheduler_proc/remote/relay.h"
#include "scheduler_proc/scheduler.h"

enum {
    FRONT_MESSAGES_A_TURN_MAX = 1024, /* a flood of requests must not keep the next step from the device */
};

typedef struct {
    Link *front;
    Link *workers;
    Scheduler *scheduler;
    Relay *relay; /* under disaggregation */
    int32_t rank_count;
    Arena arena; /* the message being handled */
    Arena folding;
    Error send_error;
} Loop;

/* The core cannot act on a failed send, so the first failure is kept for the loop to find. */
static void note_send(Loop *loop, bool ok, const Error *error)
{
    if (!ok && loop->send_error.kind == ERROR_NONE)
        loop->send_error = *error;
}

static void send_to_workers(void *context, RankRange ranks, const Pb__ToWorker *message)
{
    Loop *loop = context;
    Error error;
    bool ok = link_broadcast(loop->workers, ranks.first, ranks.count, &message->base, &error) ||
              error_prefix(&error, "A rank is lost");
    note_send(loop, ok, &error);
}

static void send_to_front(void *context, const Pb__FromScheduler *message)
{
    Loop *loop = context;
    Pb__FromScheduler folded = *message;
    arena_reset(&loop->folding);
    outputs_fold(&folded, &loop->folding);
    Error error;
    note_send(loop, link_send(loop->front, LINK_BINDER, &folded.base, &error), &error);
}

static bool check_sends(const Loop *loop, Error *error)
{
    if (loop->send_error.kind == ERROR_NONE)
        return true;
    *error = loop->send_error;
    return false;
}

static void wait_until(Link *const *links, size_t count, int descriptor, int64_t deadline_ns)
{
    int64_t left_ns = deadline_ns - clock_now_ns();
    link_wait(links, count, descriptor, deadline_ns == NO_DEADLINE ? -1 : MAX(left_ns, 0));
}

/* What the movers send, on the same link, goes to the relay. */
static LinkStatus receive_from_worker(Loop *loop, int32_t *rank, Pb__FromWorker **message, Error *error)
{
    for (;;) {
        arena_reset(&loop->arena);
        LinkStatus status = link_receive(loop->workers, &pb__from_worker__descriptor, &loop->arena,
                                         (ProtobufCMessage **)message, rank, error);
        if (status != LINK_RECEIVED || *rank < loop->rank_count)
            return status;
        if (!relay_take_from_mover(loop->relay, *rank - loop->rank_count, (*message)->mover, error))
            return LINK_FAILED;
    }
}

/* Start-up */

static bool finish_stage(Loop *loop, Handshake *handshake, Error *error)
{
    for (HandshakeStage stage = handshake->stage; handshake->stage == stage;) {
        int32_t rank;
        Pb__FromWorker *message;
        LinkStatus status = receive_from_worker(loop, &rank, &message, error);
        if (status == LINK_FAILED)
            return error_prefix(error, "A rank was refused");
        if (status == LINK_RECEIVED ? !handshake_take(handshake, rank, message, clock_now_ns(), error)
                                    : !handshake_check_deadline(handshake, clock_now_ns(), error))
            return false;
        if (status == LINK_EMPTY)
            wait_until(&loop->workers, 1, -1, handshake->deadline_ns);
    }
    return true;
}

static bool send_start(Loop *loop, const Handshake *handshake, Error *error)
{
    Pb__Start start = PB__START__INIT;
    start.page_count = handshake->agreed->capacity->page_count;
    Pb__ToWorker message = PB__TO_WORKER__INIT;
    message.start = &start;
    send_to_workers(loop, (RankRange){0, handshake->rank_count}, &message);
    return check_sends(loop, error);
}

static bool send_ready(Loop *loop, const Topology *topology, const Handshake *handshake, Error *error)
{
    Pb__Build build = link_build();
    Pb__Ready ready = PB__READY__INIT;
    ready.build = &build;
    ready.instance = topology->instance;
    ready.life = topology->life;
    ready.capacity = handshake->agreed->capacity;
    ready.places = handshake->places;
    ready.n_places = (size_t)handshake->rank_count;
    ready.request_tokens_max = scheduler_request_tokens_max(loop->scheduler);
    Pb__FromScheduler message = PB__FROM_SCHEDULER__INIT;
    message.ready = &ready;
    return link_send(loop->front, LINK_BINDER, &message.base, error);
}

static bool start(Loop *loop, const Options *options, const Topology *topology, Error *error)
{
    Handshake handshake = handshake_begin(topology->rank_count, options->dist_timeout, clock_now_ns());
    bool ok = finish_stage(loop, &handshake, error) && send_start(loop, &handshake, error) &&
              finish_stage(loop, &handshake, error);
    if (ok) {
        SchedulerOutlet outlet = {loop, send_to_workers, send_to_front};
        loop->scheduler = scheduler_create(options, handshake.agreed->capacity, topology->rank_count, outlet);
        if (loop->relay)
            relay_start(loop->relay, loop->scheduler);
        ok = send_ready(loop, topology, &handshake, error);
    }
    handshake_release(&handshake);
    return ok;
}

/* Serving */

static bool read_workers(Loop *loop, Error *error)
{
    for (;;) {
        int32_t rank;
        Pb__FromWorker *message;
        LinkStatus status = receive_from_worker(loop, &rank, &message, error);
        if (status == LINK_FAILED && rank == LINK_STRANGER && error->kind == ERROR_BAD_REQUEST) {
            log_warning("Ignored a message: %s", error->message);
            return true;
        }
        if (status != LINK_RECEIVED)
            return status == LINK_EMPTY;
        if (!scheduler_take_from_worker(loop->scheduler, rank, message, clock_now_ns(), error))
            return false;
    }
}

static bool read_front(Loop *loop, Error *error)
{
    for (int i = 0; i < FRONT_MESSAGES_A_TURN_MAX && !scheduler_has_shut_down(loop->scheduler); i++) {
        ProtobufCMessage *message;
        arena_reset(&loop->arena);
        LinkStatus status =
            link_receive(loop->front, &pb__to_scheduler__descriptor, &loop->arena, &message, NULL, error);
        if (status != LINK_RECEIVED)
            return status == LINK_EMPTY;
        if (!scheduler_take_from_front(loop->scheduler, (Pb__ToScheduler *)message, clock_now_ns(), error))
            return false;
    }
    return true;
}

static bool serve(Loop *loop, Error *error)
{
    Link *links[] = {loop->workers, loop->front};
    for (;;) {
        /* Asked before reading, so that a SHUT_DOWN sent just before the end is seen. ZeroMQ would connect again, but
         * requests and outputs may have been lost on the way. */
        bool front_is_lost = link_is_lost(loop->front, LINK_BINDER);
        if (!read_workers(loop, error) || !read_front(loop, error))
            return false;
        if (scheduler_has_shut_down(loop->scheduler))
            return true;
        if (front_is_lost)
            return error_set(error, ERROR_UNAVAILABLE, "The connection to the tokenizer process has broken.");
        if ((loop->relay && !relay_advance(loop->relay, error)) ||
            !scheduler_advance(loop->scheduler, clock_now_ns(), error) || !check_sends(loop, error))
            return false;
        int64_t relay_ns = loop->relay ? relay_deadline_ns(loop->relay) : NO_DEADLINE;
        wait_until(links, COUNT_OF(links), loop->relay ? relay_descriptor(loop->relay) : -1,
                   MIN(scheduler_deadline_ns(loop->scheduler), relay_ns));
    }
}

bool scheduler_proc_run(const Options *options, const Topology *topology, Error *error)
{
    bool has_movers = options_is_disaggregated(options);
    Loop loop = {.workers = link_bind(&topology->workers, topology->rank_count * (has_movers ? 2 : 1), error),
                 .rank_count = topology->rank_count};
    loop.front = loop.workers ? link_connect_again(&topology->front, topology->instance, topology->life, error) : NULL;
    loop.relay = loop.front && has_movers ? relay_open(options, topology, loop.workers, error) : NULL;
    bool ok =
        loop.front && (loop.relay || !has_movers) && start(&loop, options, topology, error) && serve(&loop, error);
    relay_close(loop.relay);
    scheduler_destroy(loop.scheduler);
    link_close(loop.workers);
    link_close(loop.front);
    arena_release(&loop.arena);
    arena_release(&loop.folding);
    return ok;
}
