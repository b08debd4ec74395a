#include "tests/unit/scheduler/messages.h"

#include "proto/link.h"
#include "proto/message.h"

Pb__FromWorker *make_hello(Arena *arena, int32_t rank, int32_t rank_count)
{
    Pb__Capacity capacity = PB__CAPACITY__INIT;
    capacity.device = capacity.device_name = "cpu";
    capacity.dtype = "bfloat16";
    capacity.attention_backend = "reference";
    capacity.vocabulary_size = TEST_VOCABULARY_SIZE;
    capacity.context_tokens = TEST_CONTEXT_TOKENS;
    capacity.page_tokens = 4;
    capacity.page_count = 32;
    capacity.slot_count = 4;
    capacity.step_tokens = 16;
    Pb__Build build = link_build();
    Pb__Hello hello = PB__HELLO__INIT;
    hello.build = &build;
    hello.rank = rank;
    hello.rank_count = rank_count;
    hello.capacity = &capacity;
    Pb__FromWorker message = PB__FROM_WORKER__INIT;
    message.hello = &hello;
    return message_copy(arena, &message.base);
}

Pb__FromWorker *make_started(Arena *arena)
{
    Pb__FromWorker message = PB__FROM_WORKER__INIT;
    message.has_started = message.started = true;
    return message_copy(arena, &message.base);
}

Pb__FromWorker *make_result(Arena *arena, uint64_t step_number, int32_t token)
{
    Pb__StepResult result = PB__STEP_RESULT__INIT;
    result.number = step_number;
    result.checksum = (uint64_t)token;
    result.tokens = &token;
    result.n_tokens = 1;
    Pb__FromWorker message = PB__FROM_WORKER__INIT;
    message.step_result = &result;
    return message_copy(arena, &message.base);
}

Pb__FromWorker *make_done(Arena *arena, bool ok, const char *message)
{
    Pb__Done done = PB__DONE__INIT;
    done.ok = ok;
    done.message = (char *)message;
    Pb__FromWorker reply = PB__FROM_WORKER__INIT;
    reply.done = (Pb__Done *[]){&done};
    reply.n_done = 1;
    return message_copy(arena, &reply.base);
}

Pb__ToScheduler *make_submit(Arena *arena, uint64_t id)
{
    Pb__Sampling sampling = PB__SAMPLING__INIT;
    Pb__Scoring scoring = PB__SCORING__INIT;
    Pb__Submit submit = PB__SUBMIT__INIT;
    submit.id = id;
    submit.prompt = (int32_t[]){1, 2, 3};
    submit.n_prompt = 3;
    submit.max_new_tokens = 2;
    submit.sampling = &sampling;
    submit.scoring = &scoring;
    Pb__ToScheduler message = PB__TO_SCHEDULER__INIT;
    message.submits = (Pb__Submit *[]){&submit};
    message.n_submits = 1;
    return message_copy(arena, &message.base);
}

Pb__ToScheduler *make_control(Arena *arena, Pb__Control__Kind kind)
{
    Pb__Profile profile = PB__PROFILE__INIT;
    Pb__Control control = PB__CONTROL__INIT;
    control.kind = kind;
    control.profile = kind == PB__CONTROL__KIND__PROFILE ? &profile : NULL;
    Pb__ToScheduler message = PB__TO_SCHEDULER__INIT;
    message.controls = (Pb__Control *[]){&control};
    message.n_controls = 1;
    return message_copy(arena, &message.base);
}
