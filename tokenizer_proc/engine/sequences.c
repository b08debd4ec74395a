/* The open sequences, and the replica that each is on. */
#include "common/clock.h"
#include "tokenizer_proc/engine/state.h"
#include "tokenizer_proc/limits.h"

static Sequence *find_sequence(Engine *engine, uint64_t id)
{
    size_t row = id % OPEN_SEQUENCES_MAX;
    return id && row < engine->sequences.count && engine->sequences.items[row].id == id ? &engine->sequences.items[row]
                                                                                        : NULL;
}

static Sequence *add_sequence(Engine *engine)
{
    if (!engine->free_rows.count) {
        CHECK(engine->sequences.count < OPEN_SEQUENCES_MAX);
        array_push(&engine->free_rows, (uint32_t)engine->sequences.count);
        array_push(&engine->sequences, (Sequence){0});
    }
    uint32_t row = engine->free_rows.items[--engine->free_rows.count];
    engine->sequences.items[row].id = ++engine->serial * OPEN_SEQUENCES_MAX + row;
    return &engine->sequences.items[row];
}

static void leave_replica(Engine *engine, Sequence *sequence)
{
    if (sequence->replica < 0)
        return;
    engine->backlogs[sequence->replica].sequences--;
    engine->backlogs[sequence->replica].tokens -= sequence->tokens;
    sequence->replica = -1;
    sequence->is_running = false;
}

static void forget_sequence(Engine *engine, Sequence *sequence)
{
    leave_replica(engine, sequence);
    array_push(&engine->free_rows, (uint32_t)(sequence->id % OPEN_SEQUENCES_MAX));
    sequence->id = 0;
}

static void join_replica(Engine *engine, Sequence *sequence, int32_t replica)
{
    int32_t instance = replica / engine->shard_count;
    if (!instances_has_work(engine, instance))
        engine->instances[instance].heard_ns = clock_now_ns();
    sequence->replica = *sequence->owner.replica = replica;
    engine->backlogs[replica].tokens += sequence->tokens;
    if (engine->backlogs[replica].sequences++ == 0)
        replica_start_window(&engine->replicas[replica], clock_now_ns());
}

static bool can_place(const Engine *engine, const Sequence *sequence)
{
    return sequence->pinned >= 0 ? !engine->backlogs[sequence->pinned].is_down : engine_live_count(engine) > 0;
}

static void place(Engine *engine, Sequence *sequence)
{
    Pb__Submit submit = PB__SUBMIT__INIT;
    Pb__Resume resume = PB__RESUME__INIT;
    submit.id = sequence->id;
    submit.resume = sequence->crashes ? &resume : NULL;
    arena_reset(&engine->submit_arena);
    sequence->owner.describe(sequence->owner.context, &submit, &engine->submit_arena);

    RoutedPrompt prompt = {submit.prompt, submit.n_prompt,
                           (Text){(const char *)submit.cache_salt.data, submit.cache_salt.len}};
    sequence->tokens = (int32_t)prompt.count + submit.max_new_tokens;
    join_replica(engine, sequence, router_place(engine->router, prompt, engine->backlogs, sequence->pinned));

    Pb__ToScheduler message = PB__TO_SCHEDULER__INIT;
    message.submits = (Pb__Submit *[]){&submit};
    message.n_submits = 1;
    submit.shard = sequence->replica % engine->shard_count;
    instances_post(engine, sequence->replica / engine->shard_count, &message);
}

uint64_t engine_submit(Engine *engine, SequenceOwner owner, int32_t pinned)
{
    Sequence *sequence = add_sequence(engine);
    *sequence = (Sequence){.id = sequence->id, .replica = -1, .pinned = pinned, .owner = owner};
    if (can_place(engine, sequence))
        place(engine, sequence);
    return sequence->id;
}

void engine_cancel(Engine *engine, uint64_t id)
{
    Sequence *sequence = find_sequence(engine, id);
    if (!sequence)
        return;
    Pb__ToScheduler message = PB__TO_SCHEDULER__INIT;
    message.n_cancels = 1;
    message.cancels = &id;
    if (sequence->replica >= 0)
        instances_post(engine, sequence->replica / engine->shard_count, &message);
    forget_sequence(engine, sequence);
}

void sequences_take_start(Engine *engine, uint64_t id)
{
    Sequence *sequence = find_sequence(engine, id);
    if (sequence)
        sequence->is_running = true;
}

void sequences_take_output(Engine *engine, const Pb__Output *output)
{
    Sequence *sequence = find_sequence(engine, output->id);
    if (!sequence)
        return;
    SequenceOwner owner = sequence->owner;
    sequence->is_running = true;
    if (output->finish)
        forget_sequence(engine, sequence);
    owner.receive(owner.context, output);
}

static void give_up(Engine *engine, const Sequence *sequence)
{
    Pb__Finish finish = PB__FINISH__INIT;
    finish.reason = PB__FINISH__REASON__FAILED;
    finish.message = "The request was running in two crashes, so it may be their cause and is not tried again.";
    Pb__Output output = PB__OUTPUT__INIT;
    output.id = sequence->id;
    output.finish = &finish;
    sequences_take_output(engine, &output);
}

void sequences_take_back(Engine *engine, int32_t instance)
{
    for (size_t row = 0; row < engine->sequences.count; row++) {
        Sequence *sequence = &engine->sequences.items[row];
        if (!sequence->id || sequence->replica < 0 || sequence->replica / engine->shard_count != instance)
            continue;
        sequence->crashes += sequence->is_running;
        leave_replica(engine, sequence);
        if (sequence->crashes == CRASHES_MAX)
            give_up(engine, sequence);
    }
}

static int compare_ids(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return a < b ? -1 : a > b;
}

void sequences_place_waiting(Engine *engine)
{
    uint64_t *ids = NEW_ARRAY(uint64_t, engine->sequences.count);
    size_t count = 0;
    for (size_t row = 0; row < engine->sequences.count; row++) {
        const Sequence *sequence = &engine->sequences.items[row];
        if (sequence->id && sequence->replica < 0 && can_place(engine, sequence))
            ids[count++] = sequence->id;
    }
    qsort(ids, count, sizeof *ids, compare_ids);
    for (size_t i = 0; i < count; i++)
        place(engine, find_sequence(engine, ids[i]));
    free(ids);
}
