#include "tests/sim/fake_worker.h"

#include <string.h>

#include "common/arithmetic.h"
#include "proto/followers.h"
#include "tests/sim/fake_windows.h"
#include "tests/sim/toy_model.h"
#include "tests/unit/expect.h"

/* The last step to name a slot or a page, and for which admission. */
typedef struct {
    uint64_t steps_through; /* that step's number plus one; 0 if there was none */
    uint64_t tenancy;
} LastUse;

typedef struct {
    const Job *job;
    LastUse use;
    ARRAY(int32_t) pages;
    int32_t length;
    int32_t last_drawn; /* -1 until it has drawn */
    uint64_t seed;
    uint64_t grammar_state;
    bool has_grammar;
    Pb__Scoring scoring;
    JobMedia media; /* as the admission has it, with no content if that left the data out */
} Slot;

typedef struct {
    uint64_t id;
    bool was_answered;
} Grammar;

struct FakeWorker {
    Pb__Capacity capacity;
    const JobList *jobs;
    int32_t shard;
    bool returns_tokens;
    Speculation speculation;
    int32_t hit_percent;
    int32_t weights;
    Slot *slots;
    uint64_t *kv;
    LastUse *page_uses;
    FakeWindows *windows;
    ARRAY(Grammar) grammars;
    uint64_t tenancy_count;
    uint64_t step_count;
    uint64_t reported_steps;
};

/* One sequence of the step being run. */
typedef struct {
    Slot *slot;
    const int32_t *tokens;
    int32_t row_count;
    int32_t follower;
    Pb__SequenceResult *result;
    Arena *arena;
    int32_t guess_depth;
    int32_t drawn[GUESS_NODES_MAX];
    int32_t drawn_count;
} Run;

FakeWorker *fake_worker_create(const Pb__Capacity *capacity, const JobList *jobs, int32_t shard, bool returns_tokens)
{
    FakeWorker *worker = NEW(FakeWorker);
    *worker = (FakeWorker){
        .capacity = *capacity,
        .jobs = jobs,
        .shard = shard,
        .returns_tokens = returns_tokens,
        .slots = NEW_ARRAY(Slot, capacity->slot_count),
        .kv = NEW_ARRAY(uint64_t, (size_t)capacity->page_count * capacity->page_tokens),
        .page_uses = NEW_ARRAY(LastUse, capacity->page_count),
        .windows = fake_windows_create(capacity),
    };
    return worker;
}

void fake_worker_guess(FakeWorker *worker, Speculation speculation, int32_t hit_percent)
{
    worker->speculation = speculation;
    worker->hit_percent = hit_percent;
}

void fake_worker_set_weights(FakeWorker *worker, int32_t weights)
{
    worker->weights = weights;
}

void fake_worker_destroy(FakeWorker *worker)
{
    for (int32_t i = 0; i < worker->capacity.slot_count; i++)
        free(worker->slots[i].pages.items);
    free(worker->slots);
    free(worker->kv);
    free(worker->page_uses);
    fake_windows_destroy(worker->windows);
    free(worker->grammars.items);
    free(worker);
}

/* Grammars */

static Grammar *find_grammar(const FakeWorker *worker, uint64_t id)
{
    size_t i = 0;
    while (i < worker->grammars.count && worker->grammars.items[i].id != id)
        i++;
    EXPECT(i < worker->grammars.count, "grammar %d is not held", (int)id);
    return &worker->grammars.items[i];
}

Pb__Done fake_worker_prepare(FakeWorker *worker, const Pb__Prepare *prepare)
{
    array_push(&worker->grammars, (Grammar){.id = prepare->grammar_id});
    Pb__Done done = PB__DONE__INIT;
    done.has_grammar_id = true;
    done.grammar_id = prepare->grammar_id;
    done.ok = prepare->grammar->source.len > 0;
    done.message = done.ok ? NULL : BAD_GRAMMAR_MESSAGE;
    return done;
}

void fake_worker_note_answered(FakeWorker *worker, uint64_t grammar_id)
{
    find_grammar(worker, grammar_id)->was_answered = true;
}

void fake_worker_release_grammar(FakeWorker *worker, uint64_t grammar_id)
{
    Grammar *grammar = find_grammar(worker, grammar_id);
    EXPECT(grammar->was_answered, "a grammar was released while it was being prepared");
    *grammar = worker->grammars.items[--worker->grammars.count];
}

size_t fake_worker_grammar_count(const FakeWorker *worker)
{
    return worker->grammars.count;
}

/* Slots and pages */

static Slot *slot_at(const FakeWorker *worker, int32_t number)
{
    EXPECT(number >= 0 && number < worker->capacity.slot_count, "there is no slot %d", number);
    return &worker->slots[number];
}

/* Attended positions that the cache lacks are still to be filled, so the slot begins before them. */
static void admit_media(Slot *slot, const Pb__Admission *admission)
{
    slot->media = (JobMedia){0};
    if (!admission->n_media)
        return;
    const Pb__Media *item = admission->media[0];
    slot->media =
        (JobMedia){item->data.len ? item->data.data[0] : 0, item->position, item->token_count, item->is_attended};
    assert_int_equal(item->data.len > 0, item->position + item->token_count > admission->cached_tokens);
    assert_int_equal(admission->computed_tokens,
                     MAX(admission->cached_tokens, item->is_attended ? item->token_count : 0));
    slot->length = admission->cached_tokens;
}

static void admit(FakeWorker *worker, const Pb__Admission *admission)
{
    Slot *slot = slot_at(worker, admission->slot);
    EXPECT(slot->use.steps_through <= worker->reported_steps, "slot %d was reused while a step named it",
           admission->slot);
    EXPECT(!admission->sampling->grammar, "an admission carries a grammar");
    slot->job = worker->jobs->items[admission->sampling->top_k];
    assert_int_equal(slot->job->spec.shard, worker->shard);
    slot->use.tenancy = ++worker->tenancy_count;
    slot->pages.count = 0;
    slot->length = admission->computed_tokens;
    admit_media(slot, admission);
    slot->last_drawn = -1;
    slot->seed = admission->sampling->seed;
    slot->scoring = admission->scoring ? *admission->scoring : (Pb__Scoring)PB__SCORING__INIT;
    slot->has_grammar = admission->has_grammar_id;
    slot->grammar_state = 0;
    for (size_t i = 0; i < admission->n_output; i++)
        slot->grammar_state = toy_grammar_accept(slot->grammar_state, admission->output[i]);
    assert_int_equal(admission->prompt_tokens, slot->job->spec.prompt_tokens);
    EXPECT(!slot->has_grammar || find_grammar(worker, admission->grammar_id)->was_answered,
           "a request was admitted before its grammar was ready");
}

static void write_page(FakeWorker *worker, const int32_t *triple)
{
    Slot *slot = slot_at(worker, triple[0]);
    EXPECT(triple[1] == (int32_t)slot->pages.count, "a page table has a gap");
    EXPECT(triple[2] > 0 && triple[2] < worker->capacity.page_count, "page %d is not for requests", triple[2]);
    array_push(&slot->pages, triple[2]);
}

uint64_t *fake_worker_page(const FakeWorker *worker, int32_t page)
{
    return worker->kv + (size_t)page * worker->capacity.page_tokens;
}

/* Reads the slot's KV so far, and notes that this step names its pages. */
static uint64_t read_context(FakeWorker *worker, const Slot *slot)
{
    int32_t page_tokens = worker->capacity.page_tokens;
    uint64_t context = 0;
    for (int32_t ordinal = 0; ordinal * page_tokens < slot->length; ordinal++) {
        const uint64_t *kv = fake_worker_page(worker, slot->pages.items[ordinal]);
        for (int32_t i = 0, count = MIN(page_tokens, slot->length - ordinal * page_tokens); i < count; i++)
            context = toy_attend(context, kv[i]);
        worker->page_uses[slot->pages.items[ordinal]] = slot->use;
    }
    return context;
}

static uint64_t append_kv(FakeWorker *worker, Slot *slot, uint64_t context, int32_t token)
{
    int32_t position = slot->length++;
    int32_t page = slot->pages.items[position / worker->capacity.page_tokens];
    LastUse *use = &worker->page_uses[page];
    EXPECT(use->tenancy == slot->use.tenancy || use->steps_through <= worker->reported_steps,
           "page %d was reused while a step named it", page);
    *use = slot->use;
    EXPECT(token == MEDIA_TOKEN || !toy_media_covers(slot->media, position),
           "a worker was sent a cache key for a token");
    uint64_t kv = toy_kv(&slot->job->spec, worker->weights, context, toy_input(slot->media, position, token));
    fake_worker_page(worker, page)[position % worker->capacity.page_tokens] = kv;
    fake_windows_run_row(worker->windows, (int32_t)(slot - worker->slots), position, worker->kv, slot->pages.items);
    return toy_attend(context, kv);
}

/* What rows yield */

static void add_score(const Run *run, uint64_t context, int32_t token)
{
    size_t top_count = (size_t)run->slot->scoring.top_count, most_rows = (size_t)run->row_count + run->guess_depth;
    Pb__Scores *scores = run->result->scores;
    if (!scores) {
        scores = run->result->scores = ARENA_NEW(run->arena, Pb__Scores);
        pb__scores__init(scores);
        scores->first_position = run->slot->length;
        scores->logprobs = ARENA_ARRAY(run->arena, float, most_rows);
        scores->top_tokens = ARENA_ARRAY(run->arena, int32_t, top_count * most_rows);
        scores->top_logprobs = ARENA_ARRAY(run->arena, float, top_count *most_rows);
    }
    scores->logprobs[scores->n_logprobs++] = toy_score(context, token, 0);
    for (size_t rank = 1; rank <= top_count; rank++)
        scores->top_logprobs[scores->n_top_logprobs++] = toy_score(context, token, (int32_t)rank);
    scores->n_top_tokens = scores->n_top_logprobs;
}

static void add_hidden_state(const Run *run, uint64_t context)
{
    Pb__HiddenStates *states = run->result->hidden_states;
    if (!states) {
        states = run->result->hidden_states = ARENA_NEW(run->arena, Pb__HiddenStates);
        pb__hidden_states__init(states);
        states->first_position = run->slot->length - 1;
        states->values = ARENA_ARRAY(run->arena, float, (size_t)HIDDEN_WIDTH *(run->row_count + run->guess_depth));
    }
    for (int32_t column = 0; column < HIDDEN_WIDTH; column++)
        states->values[states->n_values++] = toy_hidden_state(context, column);
}

static int32_t draw(const FakeWorker *worker, Run *run, uint64_t context)
{
    Slot *slot = run->slot;
    const JobSpec *spec = &slot->job->spec;
    EXPECT(slot->length >= spec->prompt_tokens, "a token is drawn inside the prompt");
    EXPECT(slot->length < spec->prompt_tokens + spec->max_new_tokens, "a row runs past max_new_tokens");
    slot->last_drawn = toy_draw(context, slot->seed, slot->grammar_state, worker->capacity.vocabulary_size);
    if (slot->has_grammar)
        slot->grammar_state = toy_grammar_accept(slot->grammar_state, slot->last_drawn);
    run->result->has_grammar_ended = run->result->grammar_ended = toy_grammar_has_ended(slot->grammar_state);
    if (slot->length == spec->failing_position)
        run->result->failure = FAILURE_MESSAGE;
    return run->drawn[run->drawn_count++] = slot->last_drawn;
}

/* Scores output that is being computed again too, as worker.proto allows, for the scheduler to cut off. */
static bool is_scored(const Slot *slot)
{
    if (slot->length >= slot->job->spec.prompt_tokens)
        return slot->scoring.outputs;
    return slot->scoring.has_prompt_start && slot->length >= slot->scoring.prompt_start;
}

/* Leaves rubbish in all the room that the guesses may use. */
static void write_guesses(FakeWorker *worker, Slot *slot, int32_t depth)
{
    int32_t root = slot->length, end = root + speculation_room(&worker->speculation, depth);
    EXPECT(depth <= worker->speculation.depth && end <= (int32_t)slot->pages.count * worker->capacity.page_tokens,
           "a guess has no page");
    EXPECT(end <= worker->capacity.context_tokens, "a guess runs past the context");
    EXPECT(root + depth + 1 < slot->job->spec.prompt_tokens + slot->job->spec.max_new_tokens,
           "a guess runs past max_new_tokens");
    EXPECT(root + 1 - slot->job->spec.prompt_tokens >= slot->job->spec.min_new_tokens,
           "a guess is made while stop tokens are banned");
    while (slot->length < end)
        append_kv(worker, slot, 0, -1);
    slot->length = root;
}

/* As on a device, a guess is not accepted if it ends the grammar or if nothing can be drawn after it. */
static bool accepts_guess(const FakeWorker *worker, const Run *run, uint64_t context)
{
    return run->drawn_count <= run->guess_depth && !run->result->grammar_ended && !run->result->failure &&
           run->slot->length + 1 != run->slot->job->spec.failing_position &&
           mix(context, 1) % 100 < (uint64_t)worker->hit_percent;
}

static void run_rows(FakeWorker *worker, Run *run)
{
    Slot *slot = run->slot;
    EXPECT(slot->job && slot->use.steps_through < worker->step_count, "a slot is empty, or twice in a step");
    int32_t first_row = MAX(slot->length, slot->media.is_attended ? slot->media.token_count : 0);
    EXPECT(first_row + run->row_count <= (int32_t)slot->pages.count * worker->capacity.page_tokens,
           "a row has no page");
    int32_t prompt_tokens = slot->job->spec.prompt_tokens;
    EXPECT(!worker->capacity.keeps_prompts_whole || first_row >= prompt_tokens ||
               (first_row == 0 && run->row_count >= prompt_tokens),
           "a prompt that must run whole is cut");
    if (slot->has_grammar)
        find_grammar(worker, slot->job->id);
    slot->use.steps_through = worker->step_count;

    uint64_t context = read_context(worker, slot);
    while (slot->length < first_row)
        context = append_kv(worker, slot, context, MEDIA_TOKEN);
    if (run->guess_depth > 0)
        write_guesses(worker, slot, run->guess_depth);
    for (int32_t row = 0; row < run->row_count || (run->guess_depth > 0 && accepts_guess(worker, run, context));
         row++) {
        int32_t token = row < run->row_count ? run->tokens[row] : slot->last_drawn;
        EXPECT(token >= 0, "a row reads a token that its slot has not drawn");
        context = append_kv(worker, slot, context, token);
        int32_t next = row + 1 < run->row_count ? run->tokens[row + 1] : run->follower;
        bool draws = next == FOLLOWER_DRAW;
        if (draws)
            next = draw(worker, run, context);
        if (next != FOLLOWER_NOTHING && is_scored(slot))
            add_score(run, context, next);
        if (slot->scoring.hidden_states >= (draws ? PB__SCORING__HIDDEN_STATES__LAST : PB__SCORING__HIDDEN_STATES__ALL))
            add_hidden_state(run, context);
    }
}

/* Steps */

static Run *describe_runs(const FakeWorker *worker, const Pb__Step *step, Arena *arena)
{
    EXPECT((step->n_slots > 0 || step->header) && step->n_token_counts == step->n_slots &&
               step->n_followers == step->n_slots,
           "a step is empty or uneven");
    Run *runs = ARENA_ARRAY(arena, Run, step->n_slots);
    size_t token_count = 0;
    int32_t row_count = 0;
    for (size_t i = 0; i < step->n_slots; i++) {
        Slot *slot = slot_at(worker, step->slots[i]);
        const int32_t *tokens = step->token_counts[i] ? step->tokens + token_count : &slot->last_drawn;
        runs[i] = (Run){slot,
                        tokens,
                        MAX(step->token_counts[i], 1),
                        step->followers[i],
                        ARENA_NEW(arena, Pb__SequenceResult),
                        arena,
                        .guess_depth = step->n_guess_depths ? step->guess_depths[i] : 0};
        pb__sequence_result__init(runs[i].result);
        runs[i].result->sequence = (int32_t)i;
        token_count += (size_t)step->token_counts[i];
        row_count += runs[i].row_count + speculation_rows(&worker->speculation, runs[i].guess_depth) - 1;
    }
    assert_int_equal(token_count, step->n_tokens);
    EXPECT(row_count <= worker->capacity.step_tokens, "a step has %d rows", row_count);
    return runs;
}

static Pb__StepResult *gather_result(const FakeWorker *worker, const Pb__Step *step, const Run *runs, Arena *arena)
{
    Pb__StepResult *result = ARENA_NEW(arena, Pb__StepResult);
    pb__step_result__init(result);
    result->number = step->number;
    result->tokens = ARENA_ARRAY(arena, int32_t, step->n_slots * (worker->speculation.depth + 1));
    result->accepted_guesses = ARENA_ARRAY(arena, int32_t, step->n_slots);
    result->sequences = ARENA_ARRAY(arena, Pb__SequenceResult *, step->n_slots);
    for (size_t i = 0; i < step->n_slots; i++) {
        Pb__SequenceResult *extra = runs[i].result;
        for (const int32_t *token = runs[i].drawn; token < runs[i].drawn + runs[i].drawn_count; token++) {
            result->checksum = mix(result->checksum, (uint64_t)*token);
            result->tokens[result->n_tokens++] = extra->failure ? -1 : *token;
        }
        if (runs[i].guess_depth > 0)
            result->accepted_guesses[result->n_accepted_guesses++] = runs[i].drawn_count - 1;
        if (extra->scores || extra->hidden_states || extra->grammar_ended || extra->failure)
            result->sequences[result->n_sequences++] = extra;
    }
    if (!worker->returns_tokens)
        result->n_tokens = result->n_sequences = result->n_accepted_guesses = 0;
    return result;
}

Pb__StepResult *fake_worker_run(FakeWorker *worker, const Pb__Step *step, uint64_t reported_steps, Arena *arena)
{
    assert_int_equal(step->number, worker->step_count++);
    worker->reported_steps = reported_steps;
    for (size_t i = 0; i < step->n_admissions; i++)
        admit(worker, step->admissions[i]);
    for (size_t i = 0; i < step->n_page_writes; i += 3)
        write_page(worker, step->page_writes + i);
    fake_windows_begin_step(worker->windows, step, reported_steps);

    /* Last first: on a device they run together, so none may depend on an earlier one. */
    Run *runs = describe_runs(worker, step, arena);
    for (size_t i = step->n_slots; i-- > 0;)
        run_rows(worker, &runs[i]);
    return gather_result(worker, step, runs, arena);
}
