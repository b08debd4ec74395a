#include "bench/scheduler_peers.h"

#include "common/arithmetic.h"
#include "common/clock.h"
#include "common/limits.h"
#include "common/memory.h"
#include "proto/followers.h"
#include "proto/front.pb-c.h"
#include "proto/link.h"
#include "proto/worker.pb-c.h"

#define PATIENCE_NS (30 * NS_PER_SECOND)

enum {
    VOCABULARY_SIZE = 128256,
    PAGE_TOKENS = 16,
    STEP_TOKENS = 8192,
    FIRST_STOP_TOKEN = VOCABULARY_SIZE - 2,
};

struct SchedulerPeers {
    SchedulerWorkload workload;
    int32_t new_tokens;
    int32_t rank_count;
    Link *ranks[RANKS_MAX];
    Link *front;
    uint32_t token_state;
    size_t decoded_rows; /* in the last step */
    Arena arena;
};

/* Any token but a stop token. */
static int32_t next_token(SchedulerPeers *peers)
{
    peers->token_state = peers->token_state * 1664525 + 1013904223;
    return (int32_t)((peers->token_state >> 8) % FIRST_STOP_TOKEN);
}

static void *await(SchedulerPeers *peers, Link *link, const ProtobufCMessageDescriptor *type, Error *error)
{
    ProtobufCMessage *message;
    LinkStatus status;
    while ((status = link_receive(link, type, &peers->arena, &message, NULL, error)) == LINK_EMPTY) {
        if (!link_wait(&link, 1, -1, PATIENCE_NS)) {
            error_write(error, ERROR_UNAVAILABLE, "The scheduler sent no %s.", type->short_name);
            return NULL;
        }
    }
    return status == LINK_RECEIVED ? message : NULL;
}

static bool greet(const SchedulerPeers *peers, int32_t rank, Error *error)
{
    Pb__Capacity capacity = PB__CAPACITY__INIT;
    capacity.device = capacity.device_name = capacity.dtype = capacity.attention_backend = "none";
    capacity.vocabulary_size = VOCABULARY_SIZE;
    capacity.context_tokens = peers->workload.prompt_tokens + peers->new_tokens;
    capacity.page_tokens = PAGE_TOKENS;
    capacity.page_count = 1 + peers->workload.row_count * DIVIDE_UP(capacity.context_tokens, PAGE_TOKENS);
    capacity.slot_count = peers->workload.row_count;
    capacity.step_tokens = STEP_TOKENS + peers->workload.row_count;
    Pb__Build build = link_build();
    Pb__Hello hello = PB__HELLO__INIT;
    hello.build = &build;
    hello.rank = rank;
    hello.rank_count = peers->rank_count;
    hello.capacity = &capacity;
    Pb__FromWorker message = PB__FROM_WORKER__INIT;
    message.hello = &hello;
    return link_send(peers->ranks[rank], LINK_BINDER, &message.base, error);
}

static bool shake_hands(SchedulerPeers *peers, const Topology *topology, Error *error)
{
    for (int32_t rank = 0; rank < peers->rank_count; rank++) {
        peers->ranks[rank] = link_connect(&topology->workers, rank, error);
        if (!peers->ranks[rank] || !greet(peers, rank, error))
            return false;
    }
    Pb__FromWorker started = PB__FROM_WORKER__INIT;
    started.has_started = started.started = true;
    for (int32_t rank = 0; rank < peers->rank_count; rank++)
        if (!await(peers, peers->ranks[rank], &pb__to_worker__descriptor, error) ||
            !link_send(peers->ranks[rank], LINK_BINDER, &started.base, error))
            return false;
    return await(peers, peers->front, &pb__from_scheduler__descriptor, error);
}

static bool submit_requests(SchedulerPeers *peers, Error *error)
{
    Pb__Sampling sampling = PB__SAMPLING__INIT;
    sampling.stop_tokens = (int32_t[]){FIRST_STOP_TOKEN, FIRST_STOP_TOKEN + 1};
    sampling.n_stop_tokens = 2;
    Pb__ToScheduler message = PB__TO_SCHEDULER__INIT;
    message.n_submits = (size_t)peers->workload.row_count;
    message.submits = ARENA_ARRAY(&peers->arena, Pb__Submit *, message.n_submits);
    for (size_t id = 0; id < message.n_submits; id++) {
        Pb__Submit *submit = message.submits[id] = ARENA_NEW(&peers->arena, Pb__Submit);
        pb__submit__init(submit);
        submit->id = id;
        submit->max_new_tokens = peers->new_tokens;
        submit->sampling = &sampling;
        submit->prompt = ARENA_ARRAY(&peers->arena, int32_t, peers->workload.prompt_tokens);
        while (submit->n_prompt < (size_t)peers->workload.prompt_tokens)
            submit->prompt[submit->n_prompt++] = next_token(peers);
    }
    return link_send(peers->front, 0, &message.base, error) &&
           await(peers, peers->front, &pb__from_scheduler__descriptor, error);
}

static Pb__StepResult compute(SchedulerPeers *peers, const Pb__Step *step)
{
    peers->decoded_rows = step->n_tokens ? 0 : step->n_slots;
    Pb__StepResult result = PB__STEP_RESULT__INIT;
    result.number = step->number;
    result.checksum = ~step->number;
    result.tokens = ARENA_ARRAY(&peers->arena, int32_t, step->n_slots);
    for (size_t i = 0; i < step->n_slots; i++)
        if (step->followers[i] == FOLLOWER_DRAW)
            result.tokens[result.n_tokens++] = next_token(peers);
    return result;
}

/* As in service, the ranks finish together, and the scheduler handles each step alone and sleeps in between. */
static bool run_step(SchedulerPeers *peers, Error *error)
{
    arena_reset(&peers->arena);
    const Pb__ToWorker *order = NULL;
    for (int32_t rank = 0; rank < peers->rank_count; rank++) {
        order = await(peers, peers->ranks[rank], &pb__to_worker__descriptor, error);
        if (!order)
            return false;
    }
    CHECK(order && order->step);
    Pb__StepResult result = compute(peers, order->step);
    Pb__FromWorker message = PB__FROM_WORKER__INIT;
    message.step_result = &result;
    for (int32_t rank = 0; rank < peers->rank_count; rank++) {
        if (!link_send(peers->ranks[rank], LINK_BINDER, &message.base, error))
            return false;
        result.n_tokens = 0; /* only rank 0 returns them */
    }
    return await(peers, peers->front, &pb__from_scheduler__descriptor, error);
}

bool scheduler_peers_run_step(SchedulerPeers *peers, Error *error)
{
    if (!run_step(peers, error))
        return false;
    CHECK(peers->decoded_rows == (size_t)peers->workload.row_count);
    return true;
}

SchedulerPeers *scheduler_peers_start(const Topology *topology, SchedulerWorkload workload, Error *error)
{
    /* The first requests decode while the others' prompts are read. */
    int32_t prompt_steps = DIVIDE_UP(workload.row_count * workload.prompt_tokens, STEP_TOKENS / 2);
    SchedulerPeers *peers = NEW(SchedulerPeers);
    peers->workload = workload;
    peers->new_tokens = prompt_steps + workload.step_count + 2 * STEPS_IN_FLIGHT_MAX;
    peers->rank_count = topology->rank_count;
    peers->front = link_bind(&topology->front, 1, error);
    bool ok = peers->front && shake_hands(peers, topology, error) && submit_requests(peers, error);
    while (ok && peers->decoded_rows < (size_t)workload.row_count)
        ok = run_step(peers, error);
    if (ok)
        return peers;
    scheduler_peers_destroy(peers);
    return NULL;
}

void scheduler_peers_destroy(SchedulerPeers *peers)
{
    for (int32_t rank = 0; rank < peers->rank_count; rank++)
        link_close(peers->ranks[rank]);
    link_close(peers->front);
    arena_release(&peers->arena);
    free(peers);
}
