#include "tests/fuzz/instance.h"

#include "proto/followers.h"
#include "proto/message.h"
#include "tests/fuzz/arbitrary.h"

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

bool instance_answer_step(Instance *instance, Text *input, Error *error)
{
    return instance->answered_steps == instance->steps.count ||
           scheduler_take_from_worker(instance->scheduler, 0, make_answer(instance, input), instance->now_ns, error);
}

bool instance_submit(Instance *instance, Pb__Submit *submit, Error *error)
{
    submit->id = instance->submits++;
    submit->shard = 0;
    Pb__ToScheduler message = PB__TO_SCHEDULER__INIT;
    message.submits = &submit;
    message.n_submits = 1;
    return scheduler_take_from_front(instance->scheduler, &message, instance->now_ns, error);
}

void instance_start(Instance *instance, int flag_count, char **flags)
{
    *instance = (Instance){0};
    CHECK(options_parse(&instance->options, flag_count, flags, &(Error){0}));
    Pb__Capacity capacity = PB__CAPACITY__INIT;
    capacity.vocabulary_size = VOCABULARY_SIZE;
    capacity.context_tokens = CONTEXT_TOKENS;
    capacity.page_tokens = PAGE_TOKENS;
    capacity.page_count = PAGES;
    capacity.slot_count = SLOTS;
    capacity.step_tokens = STEP_ROWS;
    instance->scheduler = scheduler_create(&instance->options, &capacity, 1,
                                           (SchedulerOutlet){.context = instance, keep_step, read_through});
}

void instance_release(Instance *instance)
{
    scheduler_destroy(instance->scheduler);
    free(instance->steps.items);
    arena_release(&instance->arena);
    options_release(&instance->options);
}
