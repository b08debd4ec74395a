/* The messages that a scheduler and a worker are sent. */
#include "common/clock.h"
#include "proto/message.h"
#include "scheduler_proc/scheduler.h"
#include "tests/fuzz/arbitrary.h"
#include "tests/fuzz/fuzz.h"
#include "tp_worker/step/step_plan.h"

enum {
    VOCABULARY_SIZE = 32,
    CONTEXT_TOKENS = 48,
    PAGE_TOKENS = 2,
    PAGES = 24,
    SLOTS = 3,
    STEP_ROWS = 16,
};

/* A scheduler with one rank, and the steps that this has yet to answer. */
typedef struct {
    Scheduler *scheduler;
    Arena arena;
    ARRAY(Pb__Step *) steps;
    size_t answered_steps;
    uint64_t submits;
    int64_t now_ns;
} Instance;

static void keep_step(void *context, RankRange ranks, const Pb__ToWorker *message)
{
    (void)ranks;
    Instance *instance = context;
    Pb__ToWorker *copy = message_copy(&instance->arena, &message->base);
    if (copy->step)
        array_push(&instance->steps, copy->step);
}

static void read_through(void *context, const Pb__FromScheduler *message)
{
    Instance *instance = context;
    message_copy(&instance->arena, &message->base);
}

/* A result with the right number and count of tokens, so that its other parts are looked at. */
static Pb__FromWorker *make_answer(Instance *instance, Text *input)
{
    const Pb__Step *step = instance->steps.items[instance->answered_steps++];
    Pb__FromWorker *message = arbitrary_message(&(Text){0}, &pb__from_worker__descriptor, &instance->arena);
    Pb__StepResult *result = message->step_result = arbitrary_message(
        arbitrary_byte(input) % 4 == 1 ? input : &(Text){0}, &pb__step_result__descriptor, &instance->arena);
    result->number = step->number;
    result->tokens = ARENA_ARRAY(&instance->arena, int32_t, step->n_followers);
    result->n_tokens = 0;
    for (size_t i = 0; i < step->n_followers; i++)
        if (step->followers[i] == FOLLOWER_DRAW)
            result->tokens[result->n_tokens++] = arbitrary_byte(input) % VOCABULARY_SIZE;
    return message;
}

/* Likewise, one that is not refused for its id or its shard. */
static Pb__ToScheduler *make_submit(Instance *instance, Text *input)
{
    Pb__ToScheduler *message = arbitrary_message(&(Text){0}, &pb__to_scheduler__descriptor, &instance->arena);
    Pb__Submit *submit = arbitrary_message(input, &pb__submit__descriptor, &instance->arena);
    submit->id = instance->submits++;
    submit->shard = 0;
    message->submits = arena_copy(&instance->arena, &submit, sizeof submit);
    message->n_submits = 1;
    return message;
}

static bool deliver_next(Instance *instance, Text *input, Error *error)
{
    Scheduler *scheduler = instance->scheduler;
    int64_t now_ns = instance->now_ns += NS_PER_MS;
    int kind = arbitrary_byte(input) % 8;
    if (kind == 1)
        return scheduler_take_from_front(scheduler, make_submit(instance, input), now_ns, error);
    if (kind == 2)
        return scheduler_take_from_front(
            scheduler, arbitrary_message(input, &pb__to_scheduler__descriptor, &instance->arena), now_ns, error);
    if (kind == 3)
        return scheduler_take_from_worker(
            scheduler, 0, arbitrary_message(input, &pb__from_worker__descriptor, &instance->arena), now_ns, error);
    return instance->answered_steps == instance->steps.count ||
           scheduler_take_from_worker(scheduler, 0, make_answer(instance, input), now_ns, error);
}

void fuzz_scheduler(Text input)
{
    Error error;
    Options options;
    CHECK(options_parse(&options, 2, (char *[]){"--enable-priority-scheduling", "--max-queued-requests=4"}, &error));
    Pb__Capacity capacity = PB__CAPACITY__INIT;
    capacity.vocabulary_size = VOCABULARY_SIZE;
    capacity.context_tokens = CONTEXT_TOKENS;
    capacity.page_tokens = PAGE_TOKENS;
    capacity.page_count = PAGES;
    capacity.slot_count = SLOTS;
    capacity.step_tokens = STEP_ROWS;
    Instance instance = {0};
    instance.scheduler =
        scheduler_create(&options, &capacity, 1, (SchedulerOutlet){.context = &instance, keep_step, read_through});
    while (input.length && !scheduler_has_shut_down(instance.scheduler) && deliver_next(&instance, &input, &error) &&
           scheduler_advance(instance.scheduler, instance.now_ns, &error))
        continue;
    scheduler_destroy(instance.scheduler);
    free(instance.steps.items);
    arena_release(&instance.arena);
    options_release(&options);
}

/* A run of steps, as far as the worker's checks let them through, and the input that the device would be given. */
void fuzz_step(Text input)
{
    BatchLimits limits = {.rows = STEP_ROWS,
                          .slots = SLOTS,
                          .logit_rows = SLOTS,
                          .page_tokens = PAGE_TOKENS,
                          .pages_per_slot = CONTEXT_TOKENS / PAGE_TOKENS};
    SlotTable table = {.limits = limits,
                       .page_count = PAGES,
                       .context_tokens = CONTEXT_TOKENS,
                       .sampling.vocabulary_size = VOCABULARY_SIZE};
    slot_table_start(&table);
    StepInput *packed = memory_allocate(1, step_input_capacity(&limits));
    Arena arena = {0};
    StepPlan plan;
    while (input.length && step_plan_make(&plan, &table, arbitrary_message(&input, &pb__step__descriptor, &arena), true,
                                          &arena, &(Error){0})) {
        while (!step_plan_fits(&plan, &limits))
            step_plan_pack_page_writes(&plan, &limits, packed);
        CHECK(step_plan_pack(&plan, &limits, packed) <= step_input_capacity(&limits));
    }
    arena_release(&arena);
    free(packed);
    slot_table_release(&table);
}
