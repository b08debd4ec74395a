#include "tests/sim/simulation.h"

#include "common/arithmetic.h"
#include "proto/message.h"
#include "scheduler_proc/state.h"
#include "tests/sim/fake_front.h"
#include "tests/sim/fake_upkeep.h"
#include "tests/sim/random.h"
#include "tests/sim/wire.h"
#include "tests/unit/expect.h"

enum {
    STEPS_WITHOUT_OUTPUT_MAX = 2000, /* more than any prompt here needs, even a row at a time */
};

typedef struct {
    FakeWorker *worker;
    FakeUpkeep upkeep;
    int64_t busy_until_ns;
    uint64_t reported_steps;
    Wire results;
    Wire answers; /* a worker prepares grammars beside its steps, so these may overtake results, or fall behind */
} Rank;

struct Simulation {
    Setup setup;
    Random random;
    Scheduler *scheduler;
    FrontLimits limits;
    Wire from_front;
    Rank ranks[SIMULATED_RANKS_MAX];
    Observations seen;
    size_t last_output_step;
    Arena inbound;  /* the message that the scheduler is being given */
    Arena outbound; /* the message that it has just sent */
    int32_t step_messages;
    const Pb__StepHeader *header; /* of the latest step */
    Arena header_arena;
};

Setup setup_plain(void)
{
    Setup setup = {.capacity = PB__CAPACITY__INIT, .rank_count = 1, .step_ns = NS_PER_MS};
    options_set_defaults(&setup.options);
    setup.capacity.vocabulary_size = 1000;
    setup.capacity.context_tokens = 1 << 20;
    setup.capacity.page_tokens = 16;
    setup.capacity.page_count = 4096;
    setup.capacity.slot_count = 256;
    setup.capacity.step_tokens = 8192;
    return setup;
}

static void post(Simulation *simulation, Wire *wire, const ProtobufCMessage *message, int64_t sent_ns)
{
    wire_post(wire, message, sent_ns + random_between(&simulation->random, 0, simulation->setup.delay_ns_max));
}

/* Returns NULL if nothing is due. The message before it is forgotten, so ASan sees anything borrowed from that. */
static void *collect(Simulation *simulation, Wire *wire, const ProtobufCMessageDescriptor *type)
{
    arena_reset(&simulation->inbound);
    return wire_due_ns(wire) <= simulation->seen.now_ns ? wire_take(wire, type, &simulation->inbound) : NULL;
}

/* What the scheduler sends. Workers act on it at once, and it is their answers that take the time. */

static uint64_t steps_reported_by_all(const Simulation *simulation)
{
    uint64_t least = UINT64_MAX;
    for (int32_t i = 0; i < simulation->setup.rank_count; i++)
        least = MIN(least, simulation->ranks[i].reported_steps);
    return least;
}

static void record_step(Simulation *simulation, int32_t shard, const Pb__Step *step)
{
    Observations *seen = &simulation->seen;
    const Options *options = &simulation->setup.options;
    assert_int_equal(shard, simulation->step_messages++ % options_shard_count(options));
    if (shard == 0) {
        array_push(&seen->steps, (StepRecord){.issued_ns = seen->now_ns});
        arena_reset(&simulation->header_arena);
        simulation->header = step->header ? message_copy(&simulation->header_arena, &step->header->base) : NULL;
    }
    step_record_add(&seen->steps.items[seen->steps.count - 1], options, shard, step, simulation->header);
    EXPECT(options->chunked_prefill_size <= 0 || simulation->setup.capacity.keeps_prompts_whole ||
               step->n_tokens <= (size_t)MAX(options->chunked_prefill_size / options_shard_count(options), 1),
           "a step has more prompt rows than --chunked-prefill-size");

    uint64_t in_flight = seen->steps.count - steps_reported_by_all(simulation);
    seen->deepest_flight = MAX(seen->deepest_flight, in_flight);
    EXPECT(in_flight <= (options->disable_overlap_schedule ? 1 : 2), "too many steps are in flight");
    EXPECT(seen->steps.count - simulation->last_output_step < STEPS_WITHOUT_OUTPUT_MAX, "steps run but nothing comes");
}

static void run_step(Simulation *simulation, Rank *rank, const Pb__Step *step)
{
    int32_t row_count = simulation->seen.steps.items[step->number].row_count;
    fake_upkeep_check_step(&rank->upkeep, step, &simulation->seen.jobs);
    Pb__FromWorker reply = PB__FROM_WORKER__INIT;
    reply.step_result = fake_worker_run(rank->worker, step, steps_reported_by_all(simulation), &simulation->outbound);
    rank->busy_until_ns = MAX(rank->busy_until_ns, simulation->seen.now_ns) + simulation->setup.step_ns +
                          row_count * simulation->setup.row_ns;
    post(simulation, &rank->results, &reply.base, rank->busy_until_ns);
}

static void answer(Simulation *simulation, Rank *rank, Pb__Done done)
{
    Pb__FromWorker reply = PB__FROM_WORKER__INIT;
    reply.done = (Pb__Done *[]){&done};
    reply.n_done = 1;
    int64_t work_ns = random_between(&simulation->random, 0, simulation->setup.errand_ns_max);
    post(simulation, &rank->answers, &reply.base, simulation->seen.now_ns + work_ns);
}

static void obey_order(Simulation *simulation, Rank *rank, const Pb__Upkeep *order)
{
    const Pb__Capacity *capacity = &simulation->setup.capacity;
    if (order->kind == PB__UPKEEP__KIND__COMMIT_WEIGHTS)
        fake_worker_set_weights(rank->worker, (int32_t)order->fingerprint);
    if (order->kind == PB__UPKEEP__KIND__RELEASE_MEMORY && order->kv_cache)
        memset(fake_worker_page(rank->worker, 0), 0, sizeof(uint64_t) * capacity->page_count * capacity->page_tokens);
    Pb__UpkeepDone done;
    Pb__FromWorker reply = PB__FROM_WORKER__INIT;
    reply.upkeep_done = &done;
    int64_t work_ns = random_between(&simulation->random, 0, simulation->setup.errand_ns_max);
    if (fake_upkeep_obey(&rank->upkeep, order, steps_reported_by_all(simulation), &done))
        post(simulation, &rank->answers, &reply.base, simulation->seen.now_ns + work_ns);
    simulation->seen.adapter_placements = rank->upkeep.placements;
    simulation->seen.loaded_adapters = rank->upkeep.loaded.count;
}

/* The workers know a request by its job, so one that a decode server has sent is given a job that awaits nothing. */
static void adopt_peer_requests(Simulation *simulation, int32_t shard, const Pb__Step *plan)
{
    const Step *step = state_step(&simulation->scheduler->shards[shard], plan->number);
    for (size_t i = 0; i < plan->n_admissions; i++) {
        const StepSequence *sequence = step->sequences.items;
        while (sequence->request->slot != plan->admissions[i]->slot)
            sequence++;
        const Request *request = sequence->request;
        if (!request->is_for_peer)
            continue;
        JobSpec spec = {.prompt = request->tokens.items,
                        .prompt_tokens = request->prompt_tokens,
                        .shard = shard,
                        .adapter = request->adapter ? request->adapter->id : 0};
        Text salt = request_client_salt(request);
        if (salt.length)
            memcpy(&spec.salt, salt.bytes, sizeof spec.salt);
        Job *job = job_create(simulation->seen.jobs.count, &spec);
        job->is_finished = job->is_for_peer = true;
        array_push(&simulation->seen.jobs, job);
        plan->admissions[i]->sampling->top_k = (int32_t)job->id;
        simulation->last_output_step = simulation->seen.steps.count;
    }
}

static void to_workers(void *context, RankRange ranks, const Pb__ToWorker *sent)
{
    Simulation *simulation = context;
    arena_reset(&simulation->outbound);
    const Pb__ToWorker *message = message_copy(&simulation->outbound, &sent->base);
    if (message->step) {
        adopt_peer_requests(simulation, ranks.first / ranks.count, message->step);
        record_step(simulation, ranks.first / ranks.count, message->step);
    }
    for (Rank *rank = simulation->ranks + ranks.first; rank < simulation->ranks + ranks.first + ranks.count; rank++) {
        for (size_t i = 0; i < message->n_prepares; i++)
            answer(simulation, rank, fake_worker_prepare(rank->worker, message->prepares[i]));
        if (message->upkeep)
            obey_order(simulation, rank, message->upkeep);
        if (message->step)
            run_step(simulation, rank, message->step);
        for (size_t i = 0; i < message->n_released_grammars; i++)
            fake_worker_release_grammar(rank->worker, message->released_grammars[i]);
        if (message->profile)
            answer(simulation, rank, (Pb__Done){PROTOBUF_C_MESSAGE_INIT(&pb__done__descriptor), .ok = true});
    }
}

static void take_load(Simulation *simulation, const Pb__Load *load)
{
    const Pb__Capacity *capacity = &simulation->setup.capacity;
    assert_in_range(load->shard, 0, options_shard_count(&simulation->setup.options) - 1);
    assert_in_range(load->used_tokens + load->cached_tokens, 0,
                    (int64_t)(capacity->page_count - 1) * capacity->page_tokens);
    assert_in_range(load->running_requests, 0, capacity->slot_count);

    Pb__Load *sum = &simulation->seen.load, *last = &simulation->seen.shard_loads[load->shard];
    sum->accepted_guesses += load->accepted_guesses - last->accepted_guesses;
    sum->running_requests += load->running_requests - last->running_requests;
    sum->waiting_requests += load->waiting_requests - last->waiting_requests;
    sum->used_tokens += load->used_tokens - last->used_tokens;
    sum->cached_tokens += load->cached_tokens - last->cached_tokens;
    sum->pending_tokens += load->pending_tokens - last->pending_tokens;
    sum->prompt_tokens_computed += load->prompt_tokens_computed - last->prompt_tokens_computed;
    sum->prompt_tokens_cached += load->prompt_tokens_cached - last->prompt_tokens_cached;
    sum->tokens_generated += load->tokens_generated - last->tokens_generated;
    sum->preemptions += load->preemptions - last->preemptions;
    sum->steps = load->steps;
    *last = *load;
}

static void to_front(void *context, const Pb__FromScheduler *sent)
{
    Simulation *simulation = context;
    Observations *seen = &simulation->seen;
    arena_reset(&simulation->outbound);
    const Pb__FromScheduler *message = message_copy(&simulation->outbound, &sent->base);
    for (size_t i = 0; i < message->n_loads; i++)
        take_load(simulation, message->loads[i]);
    for (size_t i = 0; i < message->n_started; i++)
        seen->jobs.items[message->started[i]]->has_started = true;
    for (size_t i = 0; i < message->n_outputs; i++) {
        const Pb__Output *output = message->outputs[i];
        job_take_output(seen->jobs.items[output->id], output, seen->load.steps, &simulation->limits);
        simulation->last_output_step = seen->steps.count;
    }
    for (size_t i = 0; i < message->n_control_results; i++)
        ++*(message->control_results[i]->ok ? &seen->controls_granted : &seen->controls_refused);
}

/* Time */

static void deliver_from_rank(Simulation *simulation, int32_t number, Wire *wire)
{
    Rank *rank = &simulation->ranks[number];
    for (const Pb__FromWorker *message; (message = collect(simulation, wire, &pb__from_worker__descriptor));) {
        rank->reported_steps += message->step_result != NULL;
        if (message->upkeep_done)
            fake_upkeep_note_answered(&rank->upkeep, message->upkeep_done);
        if (message->n_done && message->done[0]->has_grammar_id)
            fake_worker_note_answered(rank->worker, message->done[0]->grammar_id);
        Error error;
        EXPECT(scheduler_take_from_worker(simulation->scheduler, number, message, simulation->seen.now_ns, &error),
               "%s", error.message);
    }
}

void simulation_wake(Simulation *simulation)
{
    Error error;
    for (int32_t i = 0; i < simulation->setup.rank_count; i++) {
        deliver_from_rank(simulation, i, &simulation->ranks[i].results);
        deliver_from_rank(simulation, i, &simulation->ranks[i].answers);
    }
    const Pb__ToScheduler *message;
    while ((message = collect(simulation, &simulation->from_front, &pb__to_scheduler__descriptor)))
        EXPECT(scheduler_take_from_front(simulation->scheduler, message, simulation->seen.now_ns, &error), "%s",
               error.message);
    EXPECT(scheduler_advance(simulation->scheduler, simulation->seen.now_ns, &error), "%s", error.message);
}

static int64_t next_due_ns(const Simulation *simulation)
{
    int64_t due_ns = wire_due_ns(&simulation->from_front);
    for (const Rank *rank = simulation->ranks; rank < simulation->ranks + simulation->setup.rank_count; rank++)
        due_ns = MIN(due_ns, MIN(wire_due_ns(&rank->results), wire_due_ns(&rank->answers)));
    return due_ns;
}

/* The scheduler wakes up late too, and may then find several messages. */
static void run_until(Simulation *simulation, int64_t end_ns)
{
    for (int64_t due_ns; (due_ns = next_due_ns(simulation)) < end_ns;) {
        int64_t lateness_ns = random_between(&simulation->random, 0, simulation->setup.delay_ns_max);
        simulation->seen.now_ns = MAX(simulation->seen.now_ns, due_ns + lateness_ns);
        simulation_wake(simulation);
    }
}

void simulation_run_for(Simulation *simulation, int64_t duration_ns)
{
    int64_t end_ns = simulation->seen.now_ns + duration_ns;
    run_until(simulation, end_ns);
    simulation->seen.now_ns = MAX(simulation->seen.now_ns, end_ns);
}

void simulation_settle(Simulation *simulation)
{
    run_until(simulation, NO_DEADLINE);
    const Observations *seen = &simulation->seen;
    uint64_t token_count = 0;
    for (size_t id = 0; id < seen->jobs.count; id++) {
        EXPECT(seen->jobs.items[id]->is_finished, "request %zu never finished", id);
        token_count += seen->jobs.items[id]->received.tokens.count;
    }
    assert_int_equal(seen->load.tokens_generated, token_count);
    assert_int_equal(seen->controls_granted + seen->controls_refused, seen->controls_sent);
    assert_true(!seen->load.running_requests && !seen->load.waiting_requests);
    assert_true(!seen->load.used_tokens && !seen->load.pending_tokens);

    const Scheduler *scheduler = simulation->scheduler;
    for (const Shard *shard = scheduler->shards; shard < state_shards_end(scheduler); shard++) {
        assert_int_equal(page_pool_available_count(shard->pool), simulation->setup.capacity.page_count - 1);
        if (simulation->setup.capacity.window_tokens)
            assert_int_equal(page_pool_available_window_count(shard->pool),
                             simulation->setup.capacity.window_page_count - 1);
        assert_int_equal(shard->free_slots.count, simulation->setup.capacity.slot_count);
    }
    assert_int_equal(scheduler->requests.count, 0);
    assert_int_equal(scheduler_deadline_ns(scheduler), NO_DEADLINE);
    for (int32_t i = 0; i < simulation->setup.rank_count; i++)
        assert_int_equal(fake_worker_grammar_count(simulation->ranks[i].worker), 0);
}

/* The front's actions */

static void send_job(Simulation *simulation, const Job *job)
{
    Pb__ToScheduler message = PB__TO_SCHEDULER__INIT;
    message.submits = (Pb__Submit *[]){job_submit(job, &simulation->outbound)};
    message.n_submits = 1;
    post(simulation, &simulation->from_front, &message.base, simulation->seen.now_ns);
}

const Job *simulation_submit(Simulation *simulation, const JobSpec *spec)
{
    Job *job = job_create(simulation->seen.jobs.count, spec);
    array_push(&simulation->seen.jobs, job);
    send_job(simulation, job);
    return job;
}

void simulation_cancel(Simulation *simulation, uint64_t id)
{
    if (id < simulation->seen.jobs.count)
        simulation->seen.jobs.items[id]->was_cancelled = true;
    Pb__ToScheduler message = PB__TO_SCHEDULER__INIT;
    message.cancels = &id;
    message.n_cancels = 1;
    post(simulation, &simulation->from_front, &message.base, simulation->seen.now_ns);
}

static void send_control(Simulation *simulation, Pb__Control__Kind kind, Pb__Upkeep *order)
{
    Pb__Profile profile = PB__PROFILE__INIT;
    Pb__Control control = PB__CONTROL__INIT;
    control.id = (uint64_t)simulation->seen.controls_sent++;
    control.kind = kind;
    control.upkeep = order;
    control.profile = kind == PB__CONTROL__KIND__PROFILE ? &profile : NULL;
    Pb__ToScheduler message = PB__TO_SCHEDULER__INIT;
    message.controls = (Pb__Control *[]){&control};
    message.n_controls = 1;
    post(simulation, &simulation->from_front, &message.base, simulation->seen.now_ns);
}

void simulation_control(Simulation *simulation, Pb__Control__Kind kind)
{
    send_control(simulation, kind, NULL);
}

void simulation_order(Simulation *simulation, Pb__Upkeep *order)
{
    send_control(simulation, PB__CONTROL__KIND__UPKEEP, order);
}

/* The instance's lives */

static void start_instance(Simulation *simulation)
{
    const Setup *setup = &simulation->setup;
    const Pb__Capacity *capacity = &setup->capacity;
    simulation->scheduler = scheduler_create(&setup->options, capacity, setup->rank_count,
                                             (SchedulerOutlet){simulation, to_workers, to_front});
    int32_t shard_ranks = setup->rank_count / options_shard_count(&setup->options);
    for (int32_t i = 0; i < setup->rank_count; i++) {
        simulation->ranks[i].worker =
            fake_worker_create(capacity, &simulation->seen.jobs, i / shard_ranks, i % shard_ranks == 0);
        fake_worker_guess(simulation->ranks[i].worker, speculation_of(&setup->options), setup->guess_hit_percent);
    }
}

static void end_instance(Simulation *simulation)
{
    scheduler_destroy(simulation->scheduler);
    wire_cut(&simulation->from_front);
    for (Rank *rank = simulation->ranks; rank < simulation->ranks + simulation->setup.rank_count; rank++) {
        fake_worker_destroy(rank->worker);
        free(rank->upkeep.loaded.items);
        wire_cut(&rank->results);
        wire_cut(&rank->answers);
        *rank = (Rank){0};
    }
}

void simulation_restart(Simulation *simulation)
{
    Observations *seen = &simulation->seen;
    end_instance(simulation);
    start_instance(simulation);
    seen->steps.count = simulation->last_output_step = 0;
    seen->controls_refused = seen->controls_sent - seen->controls_granted;
    seen->load.running_requests = seen->load.waiting_requests = 0;
    seen->load.used_tokens = seen->load.cached_tokens = seen->load.pending_tokens = 0;
    memset(seen->shard_loads, 0, sizeof seen->shard_loads);
}

void simulation_resubmit(Simulation *simulation)
{
    const Observations *seen = &simulation->seen;
    for (size_t id = 0; id < seen->jobs.count; id++) {
        Job *job = seen->jobs.items[id];
        if (job->is_finished)
            continue;
        job->is_resumed = job->has_started;
        if (job->was_cancelled)
            job_abandon(job, &simulation->limits);
        else
            send_job(simulation, job);
    }
}

Simulation *simulation_create(const Setup *setup)
{
    const Pb__Capacity *capacity = &setup->capacity;
    Simulation *simulation = NEW(Simulation);
    simulation->setup = *setup;
    simulation->random = (Random){setup->seed};
    simulation->limits = (FrontLimits){
        .vocabulary_size = capacity->vocabulary_size,
        .request_tokens_max = MIN(capacity->context_tokens, (capacity->page_count - 1) * capacity->page_tokens),
        .prompt_tokens_max = capacity->keeps_prompts_whole ? capacity->step_tokens : INT32_MAX,
        .bounds_queue = setup->options.max_queued_requests > 0,
    };
    start_instance(simulation);
    return simulation;
}

void simulation_destroy(Simulation *simulation)
{
    simulation_settle(simulation);
    end_instance(simulation);
    for (size_t id = 0; id < simulation->seen.jobs.count; id++)
        job_destroy(simulation->seen.jobs.items[id]);
    free(simulation->seen.jobs.items);
    free(simulation->seen.steps.items);
    arena_release(&simulation->header_arena);
    arena_release(&simulation->inbound);
    arena_release(&simulation->outbound);
    free(simulation);
}

const Observations *simulation_observations(const Simulation *simulation)
{
    return &simulation->seen;
}

Scheduler *simulation_scheduler(const Simulation *simulation)
{
    return simulation->scheduler;
}

FakeWorker *simulation_worker(const Simulation *simulation, int32_t rank)
{
    return simulation->ranks[rank].worker;
}
