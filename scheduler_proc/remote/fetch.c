#include "scheduler_proc/remote/fetch.h"

#include <inttypes.h>

#include "common/arithmetic.h"
#include "scheduler_proc/remote/prompt_scores.h"
#include "scheduler_proc/remote/sources.h"

typedef enum {
    FETCH_CHOOSING, /* waits for a source to come up */
    FETCH_COPYING,
    FETCH_CONFIRMING, /* all is read; the source has yet to say that it was the right KV */
    FETCH_ABANDONING, /* waits for the movers to let go */
} FetchStage;

struct Fetch {
    Request *request;
    int32_t token_count;
    int64_t start_ns;
    SourceSet tried;
    TAILQ_ENTRY(Fetch) entry;

    /* Of the present attempt. */
    FetchStage stage;
    uint64_t id;
    uint64_t line;
    int32_t next_page;
    int32_t awaited_copies; /* over all ranks */
    int32_t cached_tokens;
};

struct Fetcher {
    Scheduler *scheduler;
    Sources sources;
    TAILQ_HEAD(, Fetch) fetches;
    uint64_t attempt_count;
};

Fetcher *fetcher_create(Scheduler *scheduler, Terms *terms, RemoteOutlet outlet)
{
    Fetcher *fetcher = scheduler->fetcher = NEW(Fetcher);
    fetcher->scheduler = scheduler;
    fetcher->sources = (Sources){.scheduler = scheduler, .terms = terms, .outlet = outlet};
    TAILQ_INIT(&fetcher->fetches);
    sources_start(&fetcher->sources);
    return fetcher;
}

void fetcher_destroy(Fetcher *fetcher)
{
    if (!fetcher)
        return;
    for (Fetch *fetch = TAILQ_FIRST(&fetcher->fetches), *next; fetch; fetch = next) {
        next = TAILQ_NEXT(fetch, entry);
        free(fetch);
    }
    sources_release(&fetcher->sources);
    free(fetcher);
}

static Pb__Load *changing_load(Shard *shard)
{
    shard->load_has_changed = true;
    return &shard->load;
}

static int32_t end_page(const Fetcher *fetcher, const Fetch *fetch)
{
    return DIVIDE_UP(fetch->token_count, fetcher->scheduler->page_tokens);
}

static void tell_movers(const Fetcher *fetcher, const Fetch *fetch, const Pb__ToMover *message)
{
    const RemoteOutlet *outlet = &fetcher->sources.outlet;
    outlet->to_movers(outlet->context, fetch->request->shard->ranks, message);
}

static void end_fetch(Fetcher *fetcher, Fetch *fetch)
{
    changing_load(fetch->request->shard)->fetching_requests--;
    fetch->request->fetch = NULL;
    TAILQ_REMOVE(&fetcher->fetches, fetch, entry);
    free(fetch);
}

/* Attempts */

static void ask(Fetcher *fetcher, Fetch *fetch, const Source *source)
{
    const Request *request = fetch->request;
    fetch->stage = FETCH_COPYING;
    fetch->id = ++fetcher->attempt_count;
    fetch->line = source->line;
    fetch->next_page = request->issued_rows / fetcher->scheduler->page_tokens;

    Pb__Fetch order = PB__FETCH__INIT;
    order.id = fetch->id;
    order.tokens = request->tokens.items;
    Pb__Scoring scoring;
    order.scoring = prompt_scores_are_owed(request, &scoring) ? &scoring : NULL;
    order.n_tokens = (size_t)fetch->token_count + (order.scoring ? 1 : 0);
    order.first_page = fetch->next_page;
    order.has_cache_salt = true;
    Text salt = request_client_salt(request);
    order.cache_salt = (ProtobufCBinaryData){salt.length, (uint8_t *)salt.bytes};
    order.weights_fingerprint = fetcher->scheduler->weights_fingerprint;
    order.has_adapter_fingerprint = request->adapter != NULL;
    order.adapter_fingerprint = request->adapter ? request->adapter->fingerprint : 0;
    order.priority = request->priority;
    Pb__ToPrefill message = PB__TO_PREFILL__INIT;
    message.fetch = &order;
    sources_send(&fetcher->sources, fetch->line, &message);
}

static void try_next_source(Fetcher *fetcher, Fetch *fetch)
{
    Request *request = fetch->request;
    SourceChoice choice = sources_choose(&fetcher->sources, request_prefix(request, fetch->token_count),
                                         request->prefill_server, &fetch->tried);
    fetch->stage = FETCH_CHOOSING;
    if (choice.source) {
        ask(fetcher, fetch, choice.source);
    } else if (!choice.is_worth_wait) {
        request->shard->load.local_prefills++;
        end_fetch(fetcher, fetch);
    }
}

void fetch_begin(Fetcher *fetcher, Request *request)
{
    const Scheduler *scheduler = fetcher->scheduler;
    int32_t token_count = prompt_scores_are_owed(request, &(Pb__Scoring){0})
                              ? request->prompt_tokens - 1
                              : request_reusable_prefix(request).token_count;
    int32_t missing = token_count - request->issued_rows;
    bool is_tail_of_hit = request->issued_rows > 0 && missing < scheduler->page_tokens;
    if (missing < scheduler->options->disaggregation_min_tokens || is_tail_of_hit)
        return;
    if (request->prefill_server)
        sources_introduce(&fetcher->sources, request->prefill_server, scheduler->now_ns);
    Fetch *fetch = request->fetch = NEW(Fetch);
    *fetch = (Fetch){.request = request, .token_count = token_count, .start_ns = scheduler->now_ns};
    TAILQ_INSERT_TAIL(&fetcher->fetches, fetch, entry);
    changing_load(request->shard)->fetching_requests++;
    try_next_source(fetcher, fetch);
}

static void call_off(Fetcher *fetcher, Fetch *fetch)
{
    if (fetch->stage == FETCH_COPYING && sources_find(&fetcher->sources, fetch->line)) {
        Pb__ToPrefill cancel = PB__TO_PREFILL__INIT;
        cancel.has_cancel = true;
        cancel.cancel = fetch->id;
        sources_send(&fetcher->sources, fetch->line, &cancel);
    }
    if (fetch->stage == FETCH_COPYING && fetch->awaited_copies) {
        Pb__ToMover abandon = PB__TO_MOVER__INIT;
        abandon.has_abandon = true;
        abandon.abandon = fetch->id;
        tell_movers(fetcher, fetch, &abandon);
    }
    fetch->stage = FETCH_ABANDONING;
}

void fetch_abandon(Fetcher *fetcher, Request *request)
{
    call_off(fetcher, request->fetch);
    if (!request->fetch->awaited_copies)
        end_fetch(fetcher, request->fetch);
}

static bool is_under_way(const Fetch *fetch)
{
    return fetch->stage == FETCH_COPYING || fetch->stage == FETCH_CONFIRMING;
}

static void fail_attempt(Fetcher *fetcher, Fetch *fetch)
{
    changing_load(fetch->request->shard)->fetch_failures++;
    call_off(fetcher, fetch);
}

/* Makes any move that was waiting for the movers or for a source. */
static void settle(Fetcher *fetcher, Fetch *fetch)
{
    Request *request = fetch->request;
    if (fetch->awaited_copies)
        return;
    if (request->state != REQUEST_RUNNING) {
        end_fetch(fetcher, fetch);
        state_settle(request->shard, request);
    } else if (!is_under_way(fetch)) {
        try_next_source(fetcher, fetch);
    } else if (fetch->stage == FETCH_COPYING && fetch->next_page == end_page(fetcher, fetch)) {
        Pb__ToPrefill message = PB__TO_PREFILL__INIT;
        message.has_confirm = true;
        message.confirm = fetch->id;
        sources_send(&fetcher->sources, fetch->line, &message);
        fetch->stage = FETCH_CONFIRMING;
    }
}

static void credit_source_hit(const Fetch *fetch)
{
    Request *request = fetch->request;
    if (!request->has_reported && !request->preemptions)
        request->cached_tokens = MAX(request->cached_tokens, MIN(fetch->cached_tokens, fetch->token_count));
}

static void complete(Fetcher *fetcher, Fetch *fetch)
{
    Request *request = fetch->request;
    Pb__Load *load = changing_load(request->shard);
    load->fetches++;
    load->fetched_tokens += (uint64_t)(fetch->token_count - request->issued_rows);
    load->fetch_seconds += (double)(fetcher->scheduler->now_ns - fetch->start_ns) / NS_PER_SECOND;
    page_pool_fulfil(request->shard->pool, &request->table, request->issued_rows, fetch->token_count);
    request->issued_rows = fetch->token_count;
    credit_source_hit(fetch);
    end_fetch(fetcher, fetch);
}

/* Messages */

static Fetch *find_attempt(const Fetcher *fetcher, uint64_t id)
{
    Fetch *fetch = TAILQ_FIRST(&fetcher->fetches);
    while (fetch && (fetch->id != id || fetch->stage == FETCH_CHOOSING))
        fetch = TAILQ_NEXT(fetch, entry);
    return fetch;
}

static void order_copy(Fetcher *fetcher, Fetch *fetch, const Pb__Offer *offer)
{
    Pb__Copy copy = PB__COPY__INIT;
    copy.fetch = fetch->id;
    copy.source = fetch->line;
    copy.shard = offer->shard;
    copy.from_pages = offer->pages;
    copy.to_pages = fetch->request->table.pages.items + fetch->next_page;
    copy.n_from_pages = copy.n_to_pages = offer->n_pages;
    Pb__ToMover message = PB__TO_MOVER__INIT;
    message.copy = &copy;
    tell_movers(fetcher, fetch, &message);
    fetch->next_page += (int32_t)offer->n_pages;
    fetch->awaited_copies += fetch->request->shard->ranks.count;
}

static bool take_offer(Fetcher *fetcher, Fetch *fetch, const Source *source, const Pb__Offer *offer)
{
    if (offer->shard < 0 || offer->shard >= source->shard_count ||
        offer->n_pages > (size_t)(end_page(fetcher, fetch) - fetch->next_page))
        return false;
    fetch->cached_tokens = offer->cached_tokens;
    if (offer->n_pages)
        order_copy(fetcher, fetch, offer);
    if (!offer->scores)
        return true;
    credit_source_hit(fetch);
    return prompt_scores_take(fetch->request, offer->scores);
}

static bool take_ending(Fetcher *fetcher, Fetch *fetch, const Source *source, const Pb__Ending *ending)
{
    if (ending->failure) {
        log_info("The prefill server at %s gave up a prompt: %s", peer_address_name(&source->address).text,
                 ending->failure);
        fail_attempt(fetcher, fetch);
    } else if (fetch->stage == FETCH_CONFIRMING && !prompt_scores_are_owed(fetch->request, &(Pb__Scoring){0})) {
        complete(fetcher, fetch);
    } else {
        return false;
    }
    return true;
}

void fetcher_take_from_peer(Fetcher *fetcher, uint64_t line, const Pb__FromPrefill *message, int64_t now_ns)
{
    fetcher->scheduler->now_ns = now_ns;
    Source *source = sources_take_message(&fetcher->sources, line, message, now_ns);
    if (!source || (!message->offer && !message->ending))
        return;
    Fetch *fetch = find_attempt(fetcher, message->offer ? message->offer->id : message->ending->id);
    if (!fetch || fetch->line != line || !is_under_way(fetch))
        return;
    if (!(message->offer ? take_offer(fetcher, fetch, source, message->offer)
                         : take_ending(fetcher, fetch, source, message->ending)))
        sources_drop(&fetcher->sources, source, "What it sent does not fit the prompt that it was given.", now_ns);
}

bool fetcher_take_from_mover(Fetcher *fetcher, int32_t rank, const Pb__FromMover *message, int64_t now_ns, Error *error)
{
    fetcher->scheduler->now_ns = now_ns;
    if (message->source)
        sources_take_report(&fetcher->sources, rank, message->source, now_ns);
    const Pb__Copied *copied = message->copied;
    if (!copied)
        return true;
    Fetch *fetch = find_attempt(fetcher, copied->fetch);
    if (!fetch || !fetch->awaited_copies)
        return error_set(error, ERROR_SYSTEM, "Rank %d answered for fetch %" PRIu64 ", which was not awaited from it.",
                         rank, copied->fetch);
    fetch->awaited_copies--;
    changing_load(fetch->request->shard)->fetched_bytes += copied->bytes;
    if (!copied->ok && is_under_way(fetch))
        fail_attempt(fetcher, fetch);
    return true;
}

/* A request that waits on a live source is no sign of a stall, so its shard is heard from at every heartbeat. */
static void report_sources(Fetcher *fetcher, bool is_heartbeat)
{
    Scheduler *scheduler = fetcher->scheduler;
    int32_t up_count = sources_up_count(&fetcher->sources);
    bool is_idle = scheduler->issued_steps == scheduler->retired_steps;
    for (Shard *shard = scheduler->shards; shard < state_shards_end(scheduler); shard++)
        if (shard->load.peers != up_count || (is_heartbeat && is_idle && shard->load.fetching_requests))
            changing_load(shard)->peers = up_count;
    sources_report(&fetcher->sources, &scheduler->outbox);
}

void fetcher_advance(Fetcher *fetcher, int64_t now_ns)
{
    bool is_heartbeat = now_ns >= fetcher_deadline_ns(fetcher);
    fetcher->scheduler->now_ns = now_ns;
    sources_advance(&fetcher->sources, now_ns);
    for (Fetch *fetch = TAILQ_FIRST(&fetcher->fetches), *next; fetch; fetch = next) {
        next = TAILQ_NEXT(fetch, entry);
        if (is_under_way(fetch) && !sources_find(&fetcher->sources, fetch->line))
            fail_attempt(fetcher, fetch);
        settle(fetcher, fetch);
    }
    report_sources(fetcher, is_heartbeat);
}

int64_t fetcher_deadline_ns(const Fetcher *fetcher)
{
    return fetcher->sources.heartbeat_ns;
}
