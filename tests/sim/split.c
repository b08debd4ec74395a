#include "tests/sim/split.h"

#include "common/arithmetic.h"
#include "common/disaggregation.h"
#include "proto/message.h"
#include "scheduler_proc/remote/fetch.h"
#include "scheduler_proc/remote/supply.h"
#include "tests/sim/random.h"
#include "tests/unit/expect.h"

enum {
    SETTLE_MS_MAX = 60000,
};

typedef struct Node Node;

/* Delivers in order. */
typedef struct {
    int64_t last_due_ms;
} Channel;

typedef struct {
    Node *decode;
    Node *prefill;
    uint64_t line; /* the decode side's; the prefill side's is the connection's index */
    bool is_closed;
    Channel up;
    Channel down;
} Connection;

typedef struct {
    const Pb__Copy *copy;
    int64_t due_ms;
} PendingCopy;

typedef struct {
    Channel orders;
    Channel reports;
    ARRAY(uint64_t) sources;
    ARRAY(PendingCopy) copies;
} FakeMover;

struct Node {
    Split *split;
    const Setup *setup;
    Simulation *simulation;
    Terms terms;
    Fetcher *fetcher;
    Supplier *supplier;
    FakeMover movers[SIMULATED_RANKS_MAX];
    int64_t fault_end_ms[FAULT_COUNT];
    bool has_news;
};

/* `place` is a connection's index, or a rank of `node`. The type of the message says which, and which way it goes. */
typedef struct {
    int64_t due_ms;
    Node *node;
    size_t place;
    const ProtobufCMessage *message;
} Letter;

struct Split {
    SplitSetup setup;
    Random random;
    int64_t now_ms;
    Node nodes[2 * SPLIT_SIDE_MAX]; /* the prefill servers first */
    int32_t node_count;
    ARRAY(Connection) connections;
    ARRAY(Letter) letters;
    Arena arena;
    SplitTotals totals;
};

static int64_t now_at(const Node *node)
{
    return simulation_observations(node->simulation)->now_ns;
}

static bool suffers(const Node *node, Fault fault)
{
    return node->split->now_ms < node->fault_end_ms[fault];
}

static bool is_out_of_reach(const Node *node)
{
    return suffers(node, FAULT_CUT) || suffers(node, FAULT_STOP);
}

static void post(Node *node, Channel *channel, size_t place, const ProtobufCMessage *message)
{
    Split *split = node->split;
    int64_t due_ms = split->now_ms + random_between(&split->random, 0, split->setup.delay_ms_max);
    channel->last_due_ms = MAX(channel->last_due_ms, due_ms);
    array_push(&split->letters, (Letter){channel->last_due_ms, node, place, message_copy(&split->arena, message)});
}

/* The outlet */

static Connection *connection_of(const Node *node, uint64_t line)
{
    Connection *connection = node->split->connections.items;
    if (node->supplier)
        return connection + line;
    while (connection->decode != node || connection->line != line)
        connection++;
    return connection;
}

static void to_movers(void *context, RankRange ranks, const Pb__ToMover *message)
{
    Node *node = context;
    for (int32_t rank = ranks.first; rank < ranks.first + ranks.count; rank++)
        post(node, &node->movers[rank].orders, (size_t)rank, &message->base);
}

static bool to_peer(void *context, uint64_t line, const ProtobufCMessage *message)
{
    Node *node = context;
    Connection *connection = connection_of(node, line);
    if (!connection->is_closed)
        post(node, node->fetcher ? &connection->up : &connection->down,
             (size_t)(connection - node->split->connections.items), message);
    return !connection->is_closed;
}

static void dial(void *context, uint64_t line, const PeerAddress *address)
{
    Node *node = context;
    assert_in_range(address->port - SPLIT_FIRST_PORT, 0, node->split->setup.prefill_count - 1);
    Node *prefill = &node->split->nodes[address->port - SPLIT_FIRST_PORT];
    array_push(&node->split->connections,
               (Connection){node, prefill, line, .is_closed = suffers(prefill, FAULT_CLOSE)});
}

static void hang_up(void *context, uint64_t line)
{
    connection_of(context, line)->is_closed = true;
}

/* The movers */

static void report(Node *node, int32_t rank, Pb__SourceReport *source, Pb__Copied *copied)
{
    Pb__FromMover message = PB__FROM_MOVER__INIT;
    message.source = source;
    message.copied = copied;
    post(node, &node->movers[rank].reports, (size_t)rank, &message.base);
}

static void answer_copy(Node *node, int32_t rank, size_t place, bool ok)
{
    FakeMover *mover = &node->movers[rank];
    Pb__Copied copied = PB__COPIED__INIT;
    copied.fetch = mover->copies.items[place].copy->fetch;
    copied.ok = ok;
    report(node, rank, NULL, &copied);
    mover->copies.items[place] = mover->copies.items[--mover->copies.count];
    node->split->totals.abandoned_copies += !ok;
}

static bool is_attached(const FakeMover *mover, uint64_t source)
{
    for (size_t i = 0; i < mover->sources.count; i++)
        if (mover->sources.items[i] == source)
            return true;
    return false;
}

static void obey(Node *node, int32_t rank, const Pb__ToMover *order)
{
    Split *split = node->split;
    FakeMover *mover = &node->movers[rank];
    if (order->attach) {
        Pb__SourceReport attached = PB__SOURCE_REPORT__INIT;
        attached.source = order->attach->source;
        attached.transport = "make-believe";
        array_push(&mover->sources, attached.source);
        report(node, rank, &attached, NULL);
    }
    if (order->copy) {
        EXPECT(is_attached(mover, order->copy->source), "a copy names a source that is not attached");
        int64_t due_ms = split->now_ms + random_between(&split->random, 0, split->setup.copy_ms_max);
        array_push(&mover->copies, (PendingCopy){order->copy, due_ms});
    }
    for (size_t i = mover->sources.count; order->has_detach && i-- > 0;)
        if (mover->sources.items[i] == order->detach)
            mover->sources.items[i] = mover->sources.items[--mover->sources.count];
    for (size_t i = mover->copies.count; i-- > 0;) {
        const Pb__Copy *copy = mover->copies.items[i].copy;
        if (!is_attached(mover, copy->source) || (order->has_abandon && copy->fetch == order->abandon))
            answer_copy(node, rank, i, false);
    }
}

/* Once the connection has ended, the source owes this reader nothing. */
static void copy_pages(Node *node, int32_t rank, const Pb__Copy *copy, const Connection *connection)
{
    const Node *source = connection->prefill;
    const Scheduler *theirs = simulation_scheduler(source->simulation);
    FakeWorker *from = simulation_worker(source->simulation, copy->shard * theirs->layout.shard_ranks);
    for (size_t i = 0; i < copy->n_to_pages; i++) {
        uint64_t *page = fake_worker_page(simulation_worker(node->simulation, rank), copy->to_pages[i]);
        memcpy(page, fake_worker_page(from, copy->from_pages[i]), (size_t)theirs->page_tokens * sizeof *page);
        page[0] += connection->is_closed;
    }
    node->split->totals.early_copies += theirs->issued_steps > theirs->retired_steps;
}

static void run_mover(Node *node, int32_t rank)
{
    FakeMover *mover = &node->movers[rank];
    for (size_t i = mover->copies.count; i-- > 0;) {
        PendingCopy pending = mover->copies.items[i];
        if (pending.due_ms > node->split->now_ms)
            continue;
        const Connection *connection = connection_of(node, pending.copy->source);
        if (!is_out_of_reach(connection->prefill)) {
            copy_pages(node, rank, pending.copy, connection);
            answer_copy(node, rank, i, true);
        }
    }
}

/* Time */

/* Returns false if it has to wait. */
static bool deliver(Split *split, Letter letter)
{
    Node *node = letter.node;
    const ProtobufCMessageDescriptor *type = letter.message->descriptor;
    const void *message = letter.message;
    Error error;
    if (type == &pb__to_mover__descriptor) {
        obey(node, (int32_t)letter.place, message);
        return true;
    }
    if (type == &pb__from_mover__descriptor) {
        EXPECT(fetcher_take_from_mover(node->fetcher, (int32_t)letter.place, message, now_at(node), &error), "%s",
               error.message);
        return node->has_news = true;
    }
    Connection connection = split->connections.items[letter.place];
    if (connection.is_closed || is_out_of_reach(connection.prefill))
        return connection.is_closed;
    Node *receiver = node->fetcher ? connection.prefill : connection.decode;
    if (receiver->supplier)
        supplier_take_from_peer(receiver->supplier, letter.place, message, now_at(receiver));
    else
        fetcher_take_from_peer(receiver->fetcher, connection.line, message, now_at(receiver));
    return receiver->has_news = true;
}

static void run_node(Node *node)
{
    simulation_run_for(node->simulation, MAX(node->split->now_ms * NS_PER_MS - now_at(node), 0));
    for (int32_t rank = 0; rank < node->setup->rank_count; rank++)
        run_mover(node, rank);
}

static void wake_node(Node *node)
{
    int64_t deadline_ns = node->fetcher ? fetcher_deadline_ns(node->fetcher) : supplier_deadline_ns(node->supplier);
    if (!node->has_news && now_at(node) < deadline_ns)
        return;
    node->has_news = false;
    if (node->fetcher)
        fetcher_advance(node->fetcher, now_at(node));
    else
        supplier_advance(node->supplier, now_at(node));
    simulation_wake(node->simulation);
}

static void tick(Split *split)
{
    split->now_ms++;
    for (Node *node = split->nodes; node < split->nodes + split->node_count; node++)
        if (!suffers(node, FAULT_STOP))
            run_node(node);
    size_t kept = 0;
    for (size_t i = 0; i < split->letters.count; i++) {
        Letter letter = split->letters.items[i];
        if (letter.due_ms > split->now_ms || !deliver(split, letter))
            split->letters.items[kept++] = letter;
    }
    split->letters.count = kept;
    for (Node *node = split->nodes; node < split->nodes + split->node_count; node++)
        if (!suffers(node, FAULT_STOP))
            wake_node(node);
}

void split_run_for(Split *split, int32_t duration_ms)
{
    for (int32_t i = 0; i < duration_ms; i++)
        tick(split);
}

void split_break(Split *split, int32_t prefill, Fault fault, int32_t duration_ms)
{
    split->nodes[prefill].fault_end_ms[fault] = split->now_ms + duration_ms;
    for (size_t i = 0; fault == FAULT_CLOSE && i < split->connections.count; i++)
        split->connections.items[i].is_closed |= split->connections.items[i].prefill == &split->nodes[prefill];
}

static bool is_busy(const Node *node)
{
    return job_list_has_open(&simulation_observations(node->simulation)->jobs) ||
           simulation_scheduler(node->simulation)->requests.count > 0;
}

void split_settle(Split *split)
{
    int64_t end_ms = split->now_ms + SETTLE_MS_MAX;
    for (int32_t quiet = 0; quiet < split->node_count;) {
        quiet = is_busy(&split->nodes[quiet]) ? 0 : quiet + 1;
        if (quiet == 0)
            split_run_for(split, 4);
        EXPECT(split->now_ms < end_ms, "a request never ends, or never gives up its pages");
    }
    for (Node *node = split->nodes; node < split->nodes + split->node_count; node++) {
        simulation_settle(node->simulation);
        const Scheduler *scheduler = simulation_scheduler(node->simulation);
        for (const Shard *shard = scheduler->shards; shard < state_shards_end(scheduler); shard++)
            assert_true(!shard->load.fetching_requests && !shard->load.supplying_requests);
    }
}

/* Setting up */

static void start_relay(Node *node)
{
    terms_start(&node->terms, node->setup->rank_count);
    Pb__PagePort port = PB__PAGE_PORT__INIT;
    port.host = "";
    port.port = 1;
    Pb__MoverHello hello = PB__MOVER_HELLO__INIT;
    hello.port = &port;
    for (int32_t rank = 0; rank < node->setup->rank_count; rank++)
        terms_take_hello(&node->terms, rank, &hello);
    RemoteOutlet outlet = {node, to_movers, to_peer, dial, hang_up};
    Scheduler *scheduler = simulation_scheduler(node->simulation);
    if (disaggregation_is_prefill(&node->setup->options))
        node->supplier = supplier_create(scheduler, &node->terms, (SiblingHosts){0}, outlet);
    else
        node->fetcher = fetcher_create(scheduler, &node->terms, outlet);
}

static void end_relay(Node *node)
{
    fetcher_destroy(node->fetcher);
    supplier_destroy(node->supplier);
    terms_release(&node->terms);
    for (FakeMover *mover = node->movers; mover < node->movers + COUNT_OF(node->movers); mover++) {
        free(mover->sources.items);
        free(mover->copies.items);
        *mover = (FakeMover){0};
    }
}

static void start_node(Split *split, const Setup *setup)
{
    Node *node = &split->nodes[split->node_count++];
    *node = (Node){split, setup, .simulation = simulation_create(setup)};
    start_relay(node);
}

/* A new decode instance numbers its lines afresh, so the old connections lose theirs. */
void split_restart(Split *split, Simulation *simulation)
{
    Node *node = split->nodes;
    while (node->simulation != simulation)
        node++;
    for (size_t i = 0; i < split->connections.count; i++) {
        Connection *connection = &split->connections.items[i];
        connection->is_closed |= connection->decode == node || connection->prefill == node;
        connection->line = connection->decode == node ? 0 : connection->line;
    }
    size_t kept = 0;
    for (size_t i = 0; i < split->letters.count; i++)
        if (split->letters.items[i].node != node)
            split->letters.items[kept++] = split->letters.items[i];
    split->letters.count = kept;
    end_relay(node);
    simulation_restart(simulation);
    start_relay(node);
}

Split *split_create(const SplitSetup *setup)
{
    Split *split = NEW(Split);
    *split = (Split){*setup, .random = {setup->seed}};
    for (int32_t i = 0; i < setup->prefill_count; i++)
        start_node(split, &split->setup.prefills[i]);
    for (int32_t i = 0; i < setup->decode_count; i++)
        start_node(split, &split->setup.decodes[i]);
    return split;
}

void split_destroy(Split *split)
{
    split_settle(split);
    for (Node *node = split->nodes; node < split->nodes + split->node_count; node++) {
        simulation_destroy(node->simulation);
        end_relay(node);
    }
    free(split->connections.items);
    free(split->letters.items);
    arena_release(&split->arena);
    free(split);
}

Simulation *split_prefill(Split *split, int32_t number)
{
    return split->nodes[number].simulation;
}

Simulation *split_decode(Split *split, int32_t number)
{
    return split->nodes[split->setup.prefill_count + number].simulation;
}

SplitTotals split_totals(const Split *split)
{
    SplitTotals totals = split->totals;
    totals.peers = INT32_MAX;
    for (int32_t i = split->setup.prefill_count; i < split->node_count; i++) {
        const Scheduler *scheduler = simulation_scheduler(split->nodes[i].simulation);
        for (const Shard *shard = scheduler->shards; shard < state_shards_end(scheduler); shard++) {
            totals.fetches += shard->load.fetches;
            totals.fetched_tokens += shard->load.fetched_tokens;
            totals.failures += shard->load.fetch_failures;
            totals.local_prefills += shard->load.local_prefills;
            totals.peers = MIN(totals.peers, shard->load.peers);
        }
    }
    return totals;
}
