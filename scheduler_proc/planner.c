#include "scheduler_proc/planner.h"

#include "common/arithmetic.h"
#include "common/clock.h"
#include "scheduler_proc/admission.h"
#include "scheduler_proc/guesses.h"

#define STALL_TARGET_NS (100 * NS_PER_MS) /* the longest that prompts should hold up a stream */

enum {
    ROW_TILE = 128,        /* matrix kernels waste what a step leaves of its last tile */
    EFFICIENT_ROWS = 1024, /* smaller steps spend much of their time reading weights */
};

/* One whose guesses reach its limit waits to learn how many were right. */
static bool wants_row(const Request *request)
{
    return request_is_decoding(request) && request->issued_rows < request_row_limit(request);
}

static void issue_rows(Shard *shard, Step *step, Request *request, int32_t count)
{
    step_add_window_page_writes(step, request, shard->pool);
    step_add_rows(step, request, count);
    if (request->issued_rows == request_row_limit(request) && !request->open_guesses)
        state_drain(shard, request);
}

/* Frees pages for a request, by preempting from the end of the queue. It fails while pages are on their way back from
 * draining requests, and when the request has had to preempt itself. */
static bool push_out_last(Shard *shard, const Request *request)
{
    if (shard->draining_count)
        return false;
    Request *victim = TAILQ_LAST(&shard->running, RequestQueue);
    admission_note_shortage(shard);
    state_preempt(shard, victim);
    return victim != request;
}

static bool find_page(Shard *shard, Step *step, Request *request)
{
    int32_t page_count = (int32_t)request->table.pages.count;
    if (request->issued_rows < (int64_t)page_count * shard->scheduler->page_tokens)
        return true;
    while (!page_pool_extend(shard->pool, &request->table, 1))
        if (!push_out_last(shard, request))
            return false;
    step_add_page_write(step, request, page_count);
    return true;
}

/* A chunk of a prompt holds window pages beyond its window, so while one is in flight it is enough to wait. */
static bool clear_window_page(Shard *shard, const Step *step, const Request *request)
{
    if (request->issued_rows < (int64_t)request->table.window_end * shard->scheduler->page_tokens)
        return true;
    bool awaits_chunk = shard->scheduler->retired_steps < step->number && state_step(shard, step->number - 1)->has_long;
    while (page_pool_available_window_count(shard->pool) == 0)
        if (awaits_chunk || !push_out_last(shard, request))
            return false;
    return true;
}

/* For the request's next row. Nothing is taken unless it all fits, since a step with no rows is never sent. */
static bool find_room(Shard *shard, Step *step, Request *request)
{
    if (!clear_window_page(shard, step, request) || !find_page(shard, step, request))
        return false;
    page_pool_open_window(shard->pool, &request->table, request->issued_rows + 1);
    return true;
}

/* Prompts under way find room for a row here too, in their turn. Returns whether all found it. */
static bool add_decodes(Shard *shard, Step *step)
{
    bool all_fit = true;
    for (Request *request = TAILQ_FIRST(&shard->running), *next; request; request = next) {
        bool decodes = wants_row(request);
        bool fits = request->issued_rows == request_row_limit(request) || find_room(shard, step, request);
        all_fit = all_fit && fits;
        /* Only now, since finding room may have preempted the next request, or this one if it was the last. */
        next = request->state == REQUEST_RUNNING ? TAILQ_NEXT(request, queue_entry) : NULL;
        if (decodes && fits && !guesses_issue(shard, step, request))
            issue_rows(shard, step, request, 1);
    }
    return all_fit;
}

/* The size at which to cut a shard's step off, if there is that much prompt to compute. All shards wait for the
 * longest, so a stream on any of them counts. */
static int32_t choose_row_budget(const Scheduler *scheduler, int32_t decode_rows, bool has_streams)
{
    const Options *options = scheduler->options;
    int64_t budget = scheduler->step_rows_max;
    if (options->chunked_prefill_size > 0)
        budget = MIN(budget, (int64_t)decode_rows + layout_share_of(options, options->chunked_prefill_size));
    if (has_streams && scheduler->row_cost_ns)
        budget = MIN(budget, MAX(STALL_TARGET_NS / scheduler->row_cost_ns / scheduler->layout.shard_count,
                                 decode_rows + layout_share_of(options, EFFICIENT_ROWS)));
    int64_t whole_tiles = budget / ROW_TILE * ROW_TILE;
    return (int32_t)(whole_tiles - decode_rows >= ROW_TILE ? whole_tiles : budget);
}

static void add_chunk(Shard *shard, Step *step, Request *request, int32_t row_budget)
{
    if (request->fetch)
        return;
    if (!request->is_known_to_workers)
        step_add_admission(step, request);
    request->is_known_to_workers = true;
    int32_t count = MIN(request->admitted_tokens - request->issued_rows, row_budget - step->row_count);
    if (shard->scheduler->keeps_prompts_whole && request->issued_rows == 0)
        count = request->prompt_tokens;
    count = page_pool_open_window(shard->pool, &request->table, request->issued_rows + count) - request->issued_rows;
    shard->load.prompt_tokens_computed += (uint64_t)count;
    if (count > 0)
        issue_rows(shard, step, request, count);
}

static void start_prompts(Admission *admission, Step *step, int32_t row_budget, const Request *rival)
{
    Request *request;
    while (step->row_count < row_budget && (request = admission_start_next(admission, rival))) {
        /* An encoder's work has no rows in the step, but takes as long. */
        int32_t encoded_tokens = MAX(request->media.attended_tokens - request->hit_tokens, 0);
        add_chunk(admission->shard, step, request, row_budget);
        row_budget -= encoded_tokens;
    }
}

/* A prompt under way goes before the waiting ones, but for those of a higher priority, which may also preempt it. */
static void add_prompts(Admission *admission, Step *step, int32_t row_budget)
{
    for (Request *request = TAILQ_FIRST(&admission->shard->running), *next; request; request = next) {
        if (!request_is_decoding(request))
            start_prompts(admission, step, row_budget, request);
        if (request->state != REQUEST_RUNNING)
            break;
        next = TAILQ_NEXT(request, queue_entry);
        if (!request_is_decoding(request) && step->row_count < row_budget)
            add_chunk(admission->shard, step, request, row_budget);
    }
    start_prompts(admission, step, row_budget, NULL);
}

static void fill_with_prompts(Shard *shard, Step *step, bool has_streams)
{
    size_t decode_count = step->sequences.count;
    Admission admission = {.shard = shard, .step = step};
    if (shard->has_room)
        admission_gather(&admission);
    add_prompts(&admission, step, choose_row_budget(shard->scheduler, step->row_count, has_streams));

    /* Last, so that no sequence reads what another writes in the same step. */
    for (size_t i = decode_count; i < step->sequences.count; i++) {
        const StepSequence *chunk = &step->sequences.items[i];
        int32_t start = chunk->start == chunk->request->media.attended_tokens ? 0 : chunk->start;
        page_pool_fulfil(shard->pool, &chunk->request->table, start, chunk->end);
    }
}

bool planner_fill(Scheduler *scheduler, uint64_t number)
{
    bool has_streams = false, has_rows = false;
    guesses_begin_step(scheduler);
    for (Shard *shard = scheduler->shards; shard < state_shards_end(scheduler); shard++) {
        Step *step = state_step(shard, number);
        step_begin(step, number);
        shard->has_room = add_decodes(shard, step);
        has_streams |= step->row_count > 0;
    }
    for (Shard *shard = scheduler->shards; shard < state_shards_end(scheduler); shard++) {
        Step *step = state_step(shard, number);
        fill_with_prompts(shard, step, has_streams);
        has_rows |= step->row_count > 0;
    }
    return has_rows;
}

void planner_note_duration(Scheduler *scheduler, int64_t row_count, int64_t duration_ns)
{
    if (row_count >= EFFICIENT_ROWS)
        scheduler->row_cost_ns = duration_ns / row_count;
}
