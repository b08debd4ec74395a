#include "scheduler_proc/admission.h"

#include "common/arithmetic.h"
#include "common/clock.h"

/* At balance, one request in 25 is preempted. */
#define RESERVE_SHARE_RISE 0.05
#define RESERVE_SHARE_FALL 0.002
#define RESERVE_SHARE_MIN 0.1

#define ESTIMATE_LIFE_NS (250 * NS_PER_MS)
#define OVERDUE_NS (10 * NS_PER_SECOND) /* after this, a request is no longer passed by longer cache hits */

enum {
    EXPECTED_GROWTH_TOKENS_MAX = 4096, /* many requests allow the whole context, and use little of it */
};

void admission_note_shortage(Shard *shard)
{
    shard->reserve_share = MIN(shard->reserve_share + RESERVE_SHARE_RISE, 1.0);
}

void admission_note_completion(Shard *shard)
{
    shard->reserve_share = MAX(shard->reserve_share - RESERVE_SHARE_FALL, RESERVE_SHARE_MIN);
}

static int32_t pages_for(const Shard *shard, int64_t token_count)
{
    return (int32_t)DIVIDE_UP(token_count, shard->scheduler->page_tokens);
}

static int32_t pages_to_reserve(const Shard *shard, const Request *request, int32_t held_pages)
{
    int32_t growth =
        MIN(pages_for(shard, request_row_limit(request)) - held_pages, pages_for(shard, EXPECTED_GROWTH_TOKENS_MAX));
    growth = MAX(growth, 0); /* a tree of guesses may have pages past the limit */
    return growth - (int32_t)(growth * (1.0 - shard->reserve_share));
}

/* `pages` is how many it has, or has reserved, from the first of its window on. */
static int32_t window_pages_to_reserve(const Shard *shard, int32_t pages, int32_t held_pages)
{
    return MAX(MIN(pages, shard->scheduler->window_span_pages) - held_pages, 0);
}

/* The longest-prefix policy */

static void estimate_hit(const Shard *shard, Request *request)
{
    if (request->has_run || shard->scheduler->now_ns - request->arrival_ns >= OVERDUE_NS) {
        request->estimated_hit_pages = INT32_MAX;
    } else if (shard->scheduler->now_ns >= request->estimate_expiry_ns) {
        request->estimated_hit_pages = page_pool_match(shard->pool, request_reusable_prefix(request)).page_count;
        request->estimate_expiry_ns = shard->scheduler->now_ns + ESTIMATE_LIFE_NS;
    }
}

static int compare_by_hit(const void *left, const void *right)
{
    const Request *a = *(Request *const *)left;
    const Request *b = *(Request *const *)right;
    if (a->priority != b->priority)
        return a->priority > b->priority ? -1 : 1;
    if (a->estimated_hit_pages != b->estimated_hit_pages)
        return a->estimated_hit_pages > b->estimated_hit_pages ? -1 : 1;
    return a->arrival_number < b->arrival_number ? -1 : a->arrival_number > b->arrival_number;
}

static void order_by_hit(Admission *admission)
{
    for (size_t i = 0; i < admission->candidate_count; i++)
        estimate_hit(admission->shard, admission->candidates[i]);
    qsort(admission->candidates, admission->candidate_count, sizeof *admission->candidates, compare_by_hit);
}

/* One step's pass */

/* The running request that `request` may push out, if any. */
static Request *find_outranked(const Shard *shard, const Request *request)
{
    Request *last = TAILQ_LAST(&shard->running, RequestQueue);
    return last && last->priority < request->priority && !shard->draining_count ? last : NULL;
}

static void count_reserve(Admission *admission)
{
    const Shard *shard = admission->shard;
    admission->reserved_pages = admission->reserved_window_pages = 0;
    for (Request *request = TAILQ_FIRST(&shard->running); request; request = TAILQ_NEXT(request, queue_entry)) {
        const PageTable *table = &request->table;
        int32_t growth = pages_to_reserve(shard, request, (int32_t)table->pages.count);
        admission->reserved_pages += growth;
        admission->reserved_window_pages += window_pages_to_reserve(
            shard, (int32_t)table->pages.count + growth - table->window_first, table->window_end - table->window_first);
    }
}

void admission_gather(Admission *admission)
{
    const Shard *shard = admission->shard;
    Request *request = TAILQ_FIRST(&shard->waiting);
    if (!request || (!shard->free_slots.count && !find_outranked(shard, request)))
        return;
    for (; request && admission->candidate_count < ADMISSION_CANDIDATES_MAX; request = TAILQ_NEXT(request, queue_entry))
        if (!state_awaits_grammar(request) && (!request->adapter || adapters_admit(shard->scheduler, request)))
            admission->candidates[admission->candidate_count++] = request;
    if (strcmp(shard->scheduler->options->schedule_policy, "lpm") == 0)
        order_by_hit(admission);
    count_reserve(admission);
}

static bool try_to_start(Admission *admission, Request *request, PrefixMatch match)
{
    Shard *shard = admission->shard;
    int32_t page_count = pages_for(shard, request_known_tokens(request));
    int32_t growth = pages_to_reserve(shard, request, page_count);
    int64_t reserved = admission->reserved_pages + growth;
    int64_t window_reserved =
        admission->reserved_window_pages +
        window_pages_to_reserve(shard, page_count + growth - match.window_first, match.page_count - match.window_first);
    int64_t needed = page_count - match.page_count + match.idle_count + reserved;
    if (!shard->free_slots.count || needed > page_pool_available_count(shard->pool) ||
        match.idle_window_count + window_reserved > page_pool_available_window_count(shard->pool))
        return false;
    admission->reserved_pages = reserved;
    admission->reserved_window_pages = window_reserved;
    state_start(shard, request, match);
    return true;
}

Request *admission_start_next(Admission *admission, const Request *rival)
{
    Shard *shard = admission->shard;
    while (admission->next < admission->candidate_count) {
        Request *request = admission->candidates[admission->next];
        if (rival && request->priority <= rival->priority)
            break;
        if (shard->scheduler->keeps_prompts_whole &&
            admission->step->row_count + request->prompt_tokens > shard->scheduler->step_rows_max)
            break;
        PrefixMatch match = page_pool_match(shard->pool, request_reusable_prefix(request));
        if (match.more_is_promised) {
            admission->next++;
            continue;
        }
        if (try_to_start(admission, request, match)) {
            admission->next++;
            return request;
        }
        /* Nobody passes a request that lacks room, or a long prompt could wait for ever. */
        Request *victim = find_outranked(shard, request);
        if (!victim)
            break;
        state_preempt(shard, victim);
        count_reserve(admission);
    }
    return NULL;
}

void admission_trim_queue(Shard *shard)
{
    int32_t limit = shard->scheduler->options->max_queued_requests;
    while (limit > 0 && shard->unstarted_count > limit) {
        Request *last = TAILQ_LAST(&shard->waiting, RequestQueue);
        while (last->has_run)
            last = TAILQ_PREV(last, RequestQueue, queue_entry);
        state_finish(shard, last, NULL, PB__FINISH__REASON__QUEUE_FULL, "The request queue is full.");
    }
}
