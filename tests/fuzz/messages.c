/* The messages that a scheduler and a worker are sent. */
#include "common/clock.h"
#include "tests/fuzz/arbitrary.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/instance.h"
#include "tp_worker/step/step_plan.h"

static bool deliver_next(Instance *instance, Text *input, Error *error)
{
    Scheduler *scheduler = instance->scheduler;
    Arena *arena = &instance->arena;
    int64_t now_ns = instance->now_ns += NS_PER_MS;
    int kind = arbitrary_byte(input) % 8;
    if (kind == 1)
        return instance_submit(instance, arbitrary_message(input, &pb__submit__descriptor, arena), error);
    if (kind == 2)
        return scheduler_take_from_front(scheduler, arbitrary_message(input, &pb__to_scheduler__descriptor, arena),
                                         now_ns, error);
    if (kind == 3)
        return scheduler_take_from_worker(scheduler, 0, arbitrary_message(input, &pb__from_worker__descriptor, arena),
                                          now_ns, error);
    return instance_answer_step(instance, input, error);
}

void fuzz_scheduler(Text input)
{
    Error error;
    Instance instance;
    instance_start(&instance, 2, (char *[]){"--enable-priority-scheduling", "--max-queued-requests=4"});
    while (input.length && !scheduler_has_shut_down(instance.scheduler) && deliver_next(&instance, &input, &error) &&
           scheduler_advance(instance.scheduler, instance.now_ns, &error))
        continue;
    instance_release(&instance);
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
