#include "scheduler_proc/remote/sources.h"

#include "common/arithmetic.h"

#define UNNAMED_LIFE_NS (600 * NS_PER_SECOND) /* of a source that only requests named, once they have stopped */

enum {
    REDIAL_HEARTBEATS = 4,
    GREETING_HEARTBEATS = 8, /* a closed port looks like a slow peer, and requests may be waiting */
};

_Static_assert(PREFILL_INSTANCES_MAX <= 8 * sizeof(SourceSet), "a SourceSet has a bit for each");

static RankRange all_ranks(const Sources *sources)
{
    return (RankRange){0, sources->terms->rank_count};
}

static void add_source(Sources *sources, const PeerAddress *address, const PeerAddress *server, int64_t now_ns)
{
    Source **place = NULL;
    for (Source **item = sources->items; item < sources->items + PREFILL_INSTANCES_MAX; item++) {
        if (*item && peer_address_equal(&(*item)->address, address))
            return;
        place = place || *item ? place : item;
    }
    if (!place)
        return;
    *place = NEW(Source);
    (*place)->address = *address;
    (*place)->server = *server;
    (*place)->named_ns = now_ns;
    sources->heartbeat_ns = 0;
    sources->has_news = true;
}

void sources_start(Sources *sources)
{
    PrefillServers servers;
    CHECK(disaggregation_read_servers(sources->scheduler->options, &servers, &(Error){0}));
    for (size_t i = 0; i < servers.count; i++)
        add_source(sources, &servers.items[i], &servers.items[i], 0);
}

void sources_release(Sources *sources)
{
    for (size_t i = 0; i < PREFILL_INSTANCES_MAX; i++)
        free(sources->items[i]);
}

void sources_introduce(Sources *sources, const PeerAddress *server, int64_t now_ns)
{
    if (sources->scheduler->options->prefill_servers)
        return;
    add_source(sources, server, server, now_ns);
    for (size_t i = 0; i < PREFILL_INSTANCES_MAX; i++)
        if (sources->items[i] && peer_address_equal(&sources->items[i]->server, server))
            sources->items[i]->named_ns = now_ns;
}

Source *sources_find(const Sources *sources, uint64_t line)
{
    for (size_t i = 0; i < PREFILL_INSTANCES_MAX; i++)
        if (sources->items[i] && sources->items[i]->state != SOURCE_DOWN && sources->items[i]->line == line)
            return sources->items[i];
    return NULL;
}

int32_t sources_up_count(const Sources *sources)
{
    int32_t count = 0;
    for (size_t i = 0; i < PREFILL_INSTANCES_MAX; i++)
        count += sources->items[i] && sources->items[i]->state == SOURCE_UP;
    return count;
}

void sources_report(Sources *sources, Outbox *outbox)
{
    if (!sources->has_news)
        return;
    sources->has_news = false;
    outbox_list_peers(outbox, PREFILL_INSTANCES_MAX);
    for (size_t i = 0; i < PREFILL_INSTANCES_MAX; i++) {
        const Source *source = sources->items[i];
        if (!source)
            continue;
        const char *reason = source->complaint.kind ? source->complaint.message : NULL;
        Pb__Peer__State state = source->state == SOURCE_UP ? PB__PEER__STATE__UP
                                : reason                   ? PB__PEER__STATE__DOWN
                                                           : PB__PEER__STATE__CONNECTING;
        outbox_add_peer(outbox, peer_address_name(&source->address).text, state, reason);
    }
}

/* Sessions */

/* A line that has ended stays so, and the next heartbeat finds that out. */
void sources_send(const Sources *sources, uint64_t line, const Pb__ToPrefill *message)
{
    sources->outlet.to_peer(sources->outlet.context, line, &message->base);
}

static void dial(Sources *sources, Source *source, int64_t now_ns)
{
    source->state = SOURCE_GREETING;
    source->line = ++sources->line_count;
    source->deadline_ns = now_ns + GREETING_HEARTBEATS * disaggregation_heartbeat_ns(sources->scheduler->options);
    sources->outlet.dial(sources->outlet.context, source->line, &source->address);
    Pb__Greeting greeting = terms_greeting(sources->terms, sources->scheduler);
    Pb__ToPrefill message = PB__TO_PREFILL__INIT;
    message.greeting = &greeting;
    sources_send(sources, source->line, &message);
}

static void end_session(Sources *sources, Source *source)
{
    if (source->state >= SOURCE_ATTACHING) {
        Pb__ToMover message = PB__TO_MOVER__INIT;
        message.has_detach = true;
        message.detach = source->line;
        sources->outlet.to_movers(sources->outlet.context, all_ranks(sources), &message);
    }
    if (source->state != SOURCE_DOWN)
        sources->outlet.hang_up(sources->outlet.context, source->line);
    source->state = SOURCE_DOWN;
}

void sources_drop(Sources *sources, Source *source, const char *reason, int64_t now_ns)
{
    Error complaint;
    error_write(&complaint, ERROR_UNAVAILABLE, "%s", reason);
    if (strcmp(complaint.message, source->complaint.message) != 0) {
        log_warning("Not using the prefill server at %s. %s", peer_address_name(&source->address).text, reason);
        sources->has_news = true;
    }
    source->complaint = complaint;
    source->has_failed = true;
    source->deadline_ns = now_ns + REDIAL_HEARTBEATS * disaggregation_heartbeat_ns(sources->scheduler->options);
    end_session(sources, source);
}

static bool locate(const Source *source, const char *host, int64_t port, PeerAddress *address, Error *error)
{
    if (port < 1 || port > UINT16_MAX)
        return error_set(error, ERROR_BAD_REQUEST, "It names port %ld.", port);
    return peer_address_make(text_of(*host ? host : source->server.host), (int32_t)port, address, error);
}

static bool attach(Sources *sources, Source *source, const Pb__Welcome *welcome, Arena *arena, Error *error)
{
    if (welcome->shard_ranks < 1 || !welcome->n_ranks || welcome->n_ranks > RANKS_MAX ||
        welcome->n_ranks % (size_t)welcome->shard_ranks)
        return error_set(error, ERROR_BAD_REQUEST, "It has %zu ranks in shards of %d.", welcome->n_ranks,
                         welcome->shard_ranks);
    Pb__Attach order = PB__ATTACH__INIT;
    order.source = source->line;
    order.shard_ranks = welcome->shard_ranks;
    order.ranks = ARENA_ARRAY(arena, Pb__PagePort *, welcome->n_ranks);
    for (; order.n_ranks < welcome->n_ranks; order.n_ranks++) {
        Pb__PagePort *port = arena_copy(arena, welcome->ranks[order.n_ranks], sizeof *port);
        PeerAddress *address = ARENA_NEW(arena, PeerAddress);
        if (!locate(source, port->host, port->port, address, error))
            return false;
        port->host = address->host;
        order.ranks[order.n_ranks] = port;
    }
    Pb__ToMover message = PB__TO_MOVER__INIT;
    message.attach = &order;
    sources->outlet.to_movers(sources->outlet.context, all_ranks(sources), &message);
    source->state = SOURCE_ATTACHING;
    source->attached = (RankSet){0};
    source->shard_count = (int32_t)welcome->n_ranks / welcome->shard_ranks;
    return true;
}

static bool take_welcome(Sources *sources, Source *source, const Pb__Welcome *welcome, Error *error)
{
    if (!terms_check(sources->terms, sources->scheduler, welcome->greeting, error))
        return false;
    for (size_t i = 0; i < welcome->n_sibling_hosts; i++) {
        PeerAddress sibling;
        if (!locate(source, welcome->sibling_hosts[i], source->address.port + (int64_t)i + 1, &sibling, error))
            return false;
        add_source(sources, &sibling, &source->server, source->named_ns);
    }
    Arena arena = {0};
    bool ok = attach(sources, source, welcome, &arena, error);
    arena_release(&arena);
    return ok;
}

Source *sources_take_message(Sources *sources, uint64_t line, const Pb__FromPrefill *message, int64_t now_ns)
{
    Source *source = sources_find(sources, line);
    if (!source)
        return NULL;
    Error error;
    if (message->dismissal)
        sources_drop(sources, source, message->dismissal, now_ns);
    else if (source->state == SOURCE_GREETING && message->welcome &&
             !take_welcome(sources, source, message->welcome, &error))
        sources_drop(sources, source, error.message, now_ns);
    if (source->state >= SOURCE_ATTACHING)
        source->deadline_ns = now_ns + disaggregation_patience_ns(sources->scheduler->options);
    if (message->has_pending_tokens)
        source->pending_tokens = MIN(MAX(message->pending_tokens, 0), INT32_MAX);
    return source->state == SOURCE_UP ? source : NULL;
}

void sources_take_report(Sources *sources, int32_t rank, const Pb__SourceReport *report, int64_t now_ns)
{
    Source *source = sources_find(sources, report->source);
    if (source && report->failure) {
        sources_drop(sources, source, report->failure, now_ns);
    } else if (source && rank_set_add(&source->attached, rank) && source->attached.count == all_ranks(sources).count) {
        source->state = SOURCE_UP;
        source->complaint = (Error){0};
        source->prefixes = (PrefixMemory){0};
        sources->has_news = true;
        log_info("Using the prefill server at %s, over %s.", peer_address_name(&source->address).text,
                 report->transport);
    }
}

static void tend(Sources *sources, Source *source, int64_t now_ns)
{
    static const char unanswered[] = "It does not answer. The port must be its --disaggregation-bootstrap-port, and "
                                     "SLUICE_CLUSTER_KEY the same on both sides.";
    const Pb__ToPrefill heartbeat = PB__TO_PREFILL__INIT;
    bool is_due = now_ns >= source->deadline_ns;
    if (source->state == SOURCE_DOWN) {
        if (is_due)
            dial(sources, source, now_ns);
    } else if (is_due || !sources->outlet.to_peer(sources->outlet.context, source->line, &heartbeat.base)) {
        const char *loss = is_due ? "It has fallen silent (--disaggregation-timeout)." : "It has hung up.";
        sources_drop(sources, source, source->state == SOURCE_GREETING ? unanswered : loss, now_ns);
    }
}

void sources_advance(Sources *sources, int64_t now_ns)
{
    if (now_ns < sources->heartbeat_ns)
        return;
    sources->heartbeat_ns = now_ns + disaggregation_heartbeat_ns(sources->scheduler->options);
    for (size_t i = 0; i < PREFILL_INSTANCES_MAX && terms_are_complete(sources->terms); i++) {
        Source *source = sources->items[i];
        if (source && !sources->scheduler->options->prefill_servers && now_ns - source->named_ns > UNNAMED_LIFE_NS) {
            end_session(sources, source);
            free(source);
            sources->items[i] = NULL;
            sources->has_news = true;
        } else if (source) {
            tend(sources, source, now_ns);
        }
    }
}

/* Choosing */

/* With `server`, among its instances alone. Of equals, the one chosen longest ago wins. */
static SourceChoice choose_among(Sources *sources, Prefix prefix, const PeerAddress *server, SourceSet *tried)
{
    SourceChoice choice = {0};
    int64_t least_work = INT64_MAX;
    size_t place = 0;
    for (size_t i = 0; i < PREFILL_INSTANCES_MAX; i++) {
        Source *source = sources->items[i];
        if (!source || *tried >> i & 1 || (server && !peer_address_equal(&source->server, server)))
            continue;
        if (source->state != SOURCE_UP) {
            choice.is_worth_wait |= !source->has_failed;
            continue;
        }
        int64_t work = source->pending_tokens + prefix.token_count - prefix_memory_match(&source->prefixes, prefix);
        if (!choice.source || work < least_work ||
            (work == least_work && source->last_choice < choice.source->last_choice)) {
            choice.source = source;
            least_work = work;
            place = i;
        }
    }
    if (choice.source) {
        *tried |= (SourceSet)1 << place;
        choice.source->pending_tokens += (least_work - choice.source->pending_tokens) / choice.source->shard_count;
        choice.source->last_choice = ++sources->choice_count;
        prefix_memory_add(&choice.source->prefixes, prefix);
    }
    return choice;
}

/* A server that only other requests have named is not offered this one's prompt. */
SourceChoice sources_choose(Sources *sources, Prefix prefix, const PeerAddress *server, SourceSet *tried)
{
    SourceChoice choice = server ? choose_among(sources, prefix, server, tried) : (SourceChoice){0};
    if (choice.source || choice.is_worth_wait || !sources->scheduler->options->prefill_servers)
        return choice;
    return choose_among(sources, prefix, NULL, tried);
}
