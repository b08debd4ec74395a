#include "scheduler_proc/remote/supply.h"

#include <stdio.h>

#include "common/arithmetic.h"
#include "common/disaggregation.h"
#include "scheduler_proc/submit_check.h"

#define PEER_REQUEST_IDS (UINT64_C(1) << 63) /* the tokenizer process counts its own from the other end */

enum {
    CUSTOMERS_MAX = 4096,
    STALL_PATIENCES = 6, /* a step may take this many times --disaggregation-timeout */
};

/* A session with a decode instance. */
typedef struct {
    uint64_t line;
    int64_t deadline_ns;
    char host[HOST_NAME_MAX + 1];
} Customer;

struct Shipment {
    Request *request;
    uint64_t line;
    uint64_t id; /* the customer's */
    int32_t next_page;
    uint64_t weights_epoch;
    int64_t deadline_ns; /* for the customer to read it, once all is offered */
    TAILQ_ENTRY(Shipment) entry;
};

struct Supplier {
    Scheduler *scheduler;
    Terms *terms;
    SiblingHosts siblings;
    RemoteOutlet outlet;
    ARRAY(Customer) customers;
    bool customers_have_changed;
    TAILQ_HEAD(, Shipment) shipments;
    ARRAY(uint64_t) unwanted; /* requests that have lost their Shipment */
    uint64_t request_count;
    int64_t heartbeat_ns;
    Error complaint; /* the last one logged */
};

Supplier *supplier_create(Scheduler *scheduler, Terms *terms, SiblingHosts siblings, RemoteOutlet outlet)
{
    Supplier *supplier = scheduler->supplier = NEW(Supplier);
    *supplier = (Supplier){.scheduler = scheduler, .terms = terms, .siblings = siblings, .outlet = outlet};
    TAILQ_INIT(&supplier->shipments);
    return supplier;
}

void supplier_destroy(Supplier *supplier)
{
    if (!supplier)
        return;
    for (Shipment *shipment = TAILQ_FIRST(&supplier->shipments), *next; shipment; shipment = next) {
        next = TAILQ_NEXT(shipment, entry);
        free(shipment);
    }
    free(supplier->customers.items);
    free(supplier->unwanted.items);
    free(supplier);
}

static bool send_to(const Supplier *supplier, uint64_t line, Pb__FromPrefill message)
{
    const Scheduler *scheduler = supplier->scheduler;
    for (const Shard *shard = scheduler->shards; shard < state_shards_end(scheduler); shard++)
        message.pending_tokens += state_pending_tokens(shard);
    message.pending_tokens /= scheduler->layout.shard_count;
    message.has_pending_tokens = true;
    return supplier->outlet.to_peer(supplier->outlet.context, line, &message.base);
}

static void send_ending(const Supplier *supplier, uint64_t line, uint64_t id, const char *failure)
{
    Pb__Ending ending = PB__ENDING__INIT;
    ending.id = id;
    ending.failure = (char *)failure;
    Pb__FromPrefill message = PB__FROM_PREFILL__INIT;
    message.ending = &ending;
    send_to(supplier, line, message);
}

/* Shipments */

static void end_shipment(Supplier *supplier, Shipment *shipment)
{
    Request *request = shipment->request;
    request->shipment = NULL;
    request->shard->load.supplying_requests--;
    request->shard->load_has_changed = true;
    array_push(&supplier->unwanted, request->id);
    TAILQ_REMOVE(&supplier->shipments, shipment, entry);
    free(shipment);
}

void supply_revoke(Supplier *supplier, Request *request, const char *reason)
{
    send_ending(supplier, request->shipment->line, request->shipment->id, reason);
    end_shipment(supplier, request->shipment);
}

void supply_note_progress(Supplier *supplier, Request *request, int32_t end, Pb__Scores *scores)
{
    const Scheduler *scheduler = supplier->scheduler;
    Shipment *shipment = request->shipment;
    if (shipment->weights_epoch != scheduler->weights_epoch) {
        supply_revoke(supplier, request, "Its weights have been updated.");
        return;
    }
    bool is_whole = end == request->prompt_tokens;
    int32_t page_count = DIVIDE_UP(request->prompt_tokens - (request->scoring ? 1 : 0), scheduler->page_tokens);
    int32_t end_page = is_whole ? page_count : MIN(end / scheduler->page_tokens, page_count - 1);
    end_page = MAX(end_page, shipment->next_page);
    if (is_whole)
        shipment->deadline_ns = deadline_after(scheduler->now_ns, scheduler->options->watchdog_timeout);
    if (end_page == shipment->next_page && !scores)
        return;
    Pb__Offer offer = PB__OFFER__INIT;
    offer.id = shipment->id;
    offer.shard = (int32_t)(request->shard - scheduler->shards);
    offer.pages = request->table.pages.items + shipment->next_page;
    offer.n_pages = (size_t)(end_page - shipment->next_page);
    offer.cached_tokens = request->cached_tokens;
    offer.scores = scores;
    Pb__FromPrefill message = PB__FROM_PREFILL__INIT;
    message.offer = &offer;
    send_to(supplier, shipment->line, message);
    shipment->next_page = end_page;
}

/* The one that should have the request's KV soonest. */
static Shard *choose_shard(const Scheduler *scheduler, const Request *request)
{
    Shard *best = scheduler->shards;
    int64_t least_work = INT64_MAX;
    for (Shard *shard = scheduler->shards; shard < state_shards_end(scheduler); shard++) {
        PrefixMatch match = page_pool_match(shard->pool, request_reusable_prefix(request));
        int64_t work = state_pending_tokens(shard) - (int64_t)match.page_count * scheduler->page_tokens;
        if (work < least_work ||
            (work == least_work && shard->load.prompt_tokens_computed < best->load.prompt_tokens_computed)) {
            best = shard;
            least_work = work;
        }
    }
    return best;
}

static Request *make_request(Supplier *supplier, const Pb__Fetch *fetch, Error *error)
{
    const Scheduler *scheduler = supplier->scheduler;
    Pb__Sampling sampling = PB__SAMPLING__INIT;
    Pb__Submit submit = PB__SUBMIT__INIT;
    submit.id = PEER_REQUEST_IDS + supplier->request_count++;
    submit.prompt = fetch->tokens;
    submit.n_prompt = fetch->n_tokens;
    submit.sampling = &sampling;
    submit.scoring = fetch->scoring;
    submit.cache_salt = fetch->cache_salt;
    if (!submit_check(&submit, scheduler->vocabulary_size, scheduler->request_tokens_max, error))
        return NULL;
    size_t kv_tokens = fetch->n_tokens - (fetch->scoring ? 1 : 0);
    if (fetch->first_page < 0 || (size_t)fetch->first_page * scheduler->page_tokens >= kv_tokens ||
        (fetch->scoring && fetch->scoring->hidden_states != PB__SCORING__HIDDEN_STATES__NONE)) {
        error_write(error, ERROR_BAD_REQUEST, "It was asked for hidden states, or for pages past the prompt.");
        return NULL;
    }
    Adapter *adapter = NULL;
    if (fetch->has_adapter_fingerprint &&
        !(adapter = adapters_find_fingerprint(&scheduler->adapters, fetch->adapter_fingerprint))) {
        error_write(error, ERROR_NOT_FOUND, "It has not loaded the request's LoRA adapter.");
        return NULL;
    }
    submit.adapter_id = adapter ? adapter->id : 0;
    Request *request = request_create(&submit, scheduler->vocabulary_size);
    request->adapter = adapter;
    request_set_epoch(request, scheduler->weights_epoch);
    request->is_for_peer = true;
    request->priority = scheduler->options->enable_priority_scheduling ? fetch->priority : 0;
    return request;
}

static void take_fetch(Supplier *supplier, uint64_t line, const Pb__Fetch *fetch)
{
    Error error;
    Request *request = make_request(supplier, fetch, &error);
    if (!request) {
        send_ending(supplier, line, fetch->id, error.message);
        return;
    }
    Shipment *shipment = request->shipment = NEW(Shipment);
    *shipment = (Shipment){
        request, line, fetch->id, fetch->first_page, supplier->scheduler->weights_epoch, .deadline_ns = NO_DEADLINE};
    TAILQ_INSERT_TAIL(&supplier->shipments, shipment, entry);
    state_accept(choose_shard(supplier->scheduler, request), request);
    request->shard->load.supplying_requests++;
}

static Shipment *find_shipment(const Supplier *supplier, uint64_t line, uint64_t id)
{
    Shipment *shipment = TAILQ_FIRST(&supplier->shipments);
    while (shipment && (shipment->line != line || shipment->id != id))
        shipment = TAILQ_NEXT(shipment, entry);
    return shipment;
}

/* A shipment that is not here has been revoked, and its Ending is on the way. */
static void take_confirm(Supplier *supplier, uint64_t line, uint64_t id)
{
    Shipment *shipment = find_shipment(supplier, line, id);
    if (!shipment)
        return;
    send_ending(supplier, line, id, shipment->request->is_finished ? NULL : "It was confirmed before it was computed.");
    end_shipment(supplier, shipment);
}

/* Sessions */

static void dismiss(const Supplier *supplier, uint64_t line, const char *reason)
{
    Pb__FromPrefill message = PB__FROM_PREFILL__INIT;
    message.dismissal = (char *)reason;
    send_to(supplier, line, message);
}

static bool is_stalled(const Scheduler *scheduler)
{
    return scheduler->issued_steps > scheduler->retired_steps &&
           scheduler->now_ns - scheduler->busy_since_ns >
               STALL_PATIENCES * disaggregation_patience_ns(scheduler->options);
}

/* Why it can serve nobody just now, or NULL. */
static const char *find_hindrance(const Supplier *supplier)
{
    if (!terms_are_complete(supplier->terms))
        return "It is still starting.";
    if (supplier->scheduler->upkeep.is_paused)
        return "It is paused.";
    return is_stalled(supplier->scheduler) ? "One of its steps has stalled (--disaggregation-timeout)." : NULL;
}

/* A peer with other terms is sent ours all the same, so that it too can say what differs. */
static bool take_greeting(Supplier *supplier, uint64_t line, const Pb__Greeting *theirs)
{
    const char *hindrance =
        supplier->customers.count < CUSTOMERS_MAX ? find_hindrance(supplier) : "It has too many decode servers.";
    if (hindrance) {
        dismiss(supplier, line, hindrance);
        return false;
    }
    Pb__Greeting greeting = terms_greeting(supplier->terms, supplier->scheduler);
    Pb__Welcome welcome = PB__WELCOME__INIT;
    welcome.greeting = &greeting;
    welcome.shard_ranks = supplier->scheduler->layout.shard_ranks;
    Error complaint;
    bool agrees = terms_check(supplier->terms, supplier->scheduler, theirs, &complaint);
    if (agrees) {
        welcome.ranks = supplier->terms->ports;
        welcome.n_ranks = (size_t)supplier->terms->rank_count;
        welcome.sibling_hosts = supplier->siblings.items;
        welcome.n_sibling_hosts = supplier->siblings.count;
    } else if (strcmp(complaint.message, supplier->complaint.message) != 0) {
        log_warning("Refused a decode server. %s", complaint.message);
        supplier->complaint = complaint;
    }
    Pb__FromPrefill message = PB__FROM_PREFILL__INIT;
    message.welcome = &welcome;
    send_to(supplier, line, message);
    return agrees;
}

static void add_customer(Supplier *supplier, uint64_t line, const Pb__Greeting *greeting)
{
    Customer customer = {.line = line};
    snprintf(customer.host, sizeof customer.host, "%s", greeting->host ? greeting->host : "");
    array_push(&supplier->customers, customer);
    supplier->customers_have_changed = true;
}

void supplier_take_from_peer(Supplier *supplier, uint64_t line, const Pb__ToPrefill *message, int64_t now_ns)
{
    supplier->scheduler->now_ns = now_ns;
    size_t place = 0;
    while (place < supplier->customers.count && supplier->customers.items[place].line != line)
        place++;
    if (place == supplier->customers.count) {
        if (!message->greeting)
            dismiss(supplier, line, "It has ended the session.");
        if (!message->greeting || !take_greeting(supplier, line, message->greeting))
            return;
        add_customer(supplier, line, message->greeting);
    }
    supplier->customers.items[place].deadline_ns = now_ns + disaggregation_patience_ns(supplier->scheduler->options);
    if (message->fetch && message->fetch->weights_fingerprint != supplier->scheduler->weights_fingerprint)
        dismiss(supplier, line, "One side has had its weights updated.");
    else if (message->fetch)
        take_fetch(supplier, line, message->fetch);
    if (message->has_confirm)
        take_confirm(supplier, line, message->confirm);
    Shipment *cancelled = message->has_cancel ? find_shipment(supplier, line, message->cancel) : NULL;
    if (cancelled)
        end_shipment(supplier, cancelled);
}

static void forget_customer(Supplier *supplier, size_t place)
{
    uint64_t line = supplier->customers.items[place].line;
    supplier->customers.items[place] = supplier->customers.items[--supplier->customers.count];
    supplier->customers_have_changed = true;
    for (Shipment *shipment = TAILQ_FIRST(&supplier->shipments), *next; shipment; shipment = next) {
        next = TAILQ_NEXT(shipment, entry);
        if (shipment->line == line)
            end_shipment(supplier, shipment);
    }
}

static void beat(Supplier *supplier)
{
    int64_t now_ns = supplier->scheduler->now_ns;
    const char *hindrance = find_hindrance(supplier);
    for (size_t place = supplier->customers.count; place-- > 0;) {
        Customer customer = supplier->customers.items[place];
        if (hindrance)
            dismiss(supplier, customer.line, hindrance);
        if (hindrance || now_ns >= customer.deadline_ns ||
            !send_to(supplier, customer.line, (Pb__FromPrefill)PB__FROM_PREFILL__INIT))
            forget_customer(supplier, place);
    }
    for (Shipment *shipment = TAILQ_FIRST(&supplier->shipments), *next; shipment; shipment = next) {
        next = TAILQ_NEXT(shipment, entry);
        if (now_ns >= shipment->deadline_ns)
            supply_revoke(supplier, shipment->request, "Its pages were not read within --watchdog-timeout.");
    }
}

static void report_customers(Supplier *supplier)
{
    Scheduler *scheduler = supplier->scheduler;
    supplier->customers_have_changed = false;
    outbox_list_peers(&scheduler->outbox, supplier->customers.count);
    for (size_t i = 0; i < supplier->customers.count; i++)
        outbox_add_peer(&scheduler->outbox, supplier->customers.items[i].host, PB__PEER__STATE__UP, NULL);
    for (Shard *shard = scheduler->shards; shard < state_shards_end(scheduler); shard++) {
        shard->load.peers = (int32_t)supplier->customers.count;
        shard->load_has_changed = true;
    }
}

void supplier_advance(Supplier *supplier, int64_t now_ns)
{
    Scheduler *scheduler = supplier->scheduler;
    scheduler->now_ns = now_ns;
    if (now_ns >= supplier->heartbeat_ns) {
        supplier->heartbeat_ns = now_ns + disaggregation_heartbeat_ns(scheduler->options);
        beat(supplier);
    }
    for (size_t i = 0; i < supplier->unwanted.count; i++) {
        Request *request = request_table_find(&scheduler->requests, supplier->unwanted.items[i]);
        if (request && request->is_finished)
            state_settle(request->shard, request);
        else if (request)
            state_finish(request->shard, request, NULL, PB__FINISH__REASON__CANCELLED, NULL);
    }
    supplier->unwanted.count = 0;
    if (supplier->customers_have_changed)
        report_customers(supplier);
}

int64_t supplier_deadline_ns(const Supplier *supplier)
{
    return supplier->unwanted.count ? 0 : supplier->heartbeat_ns;
}
