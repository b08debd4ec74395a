/* The messages between a decode scheduler and a prefill scheduler. Each is changed on its way, and whatever a peer
 * says, neither instance may fail. */
#include "common/clock.h"
#include "proto/message.h"
#include "scheduler_proc/remote/fetch.h"
#include "scheduler_proc/remote/supply.h"
#include "tests/fuzz/arbitrary.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/instance.h"

typedef struct {
    uint64_t line;
    const ProtobufCMessage *message; /* its type says where it goes */
} Letter;

typedef struct {
    Text input;
    Instance prefill;
    Instance decode;
    Terms terms;
    Supplier *supplier;
    Fetcher *fetcher;
    ARRAY(Letter) letters;
    size_t delivered_letters;
} Pair;

static bool to_peer(void *context, uint64_t line, const ProtobufCMessage *message)
{
    Pair *pair = context;
    array_push(&pair->letters, (Letter){line, message_copy(&pair->decode.arena, message)});
    return true;
}

static void to_movers(void *context, RankRange ranks, const Pb__ToMover *order)
{
    (void)ranks;
    to_peer(context, 0, &order->base);
}

static void dial(void *context, uint64_t line, const PeerAddress *address)
{
    (void)context, (void)line;
    CHECK(address->port >= 1 && address->port <= UINT16_MAX && *address->host);
}

static void hang_up(void *context, uint64_t line)
{
    (void)context, (void)line;
}

/* A mover relies on its scheduler for the pages that it writes. */
static void play_mover(Pair *pair, const Pb__ToMover *order)
{
    Pb__SourceReport source = PB__SOURCE_REPORT__INIT;
    Pb__Copied copied = PB__COPIED__INIT;
    Pb__FromMover answer = PB__FROM_MOVER__INIT;
    if (order->attach) {
        CHECK(order->attach->shard_ranks > 0 && order->attach->n_ranks % (size_t)order->attach->shard_ranks == 0);
        source.source = order->attach->source;
        source.transport = "none";
        answer.source = &source;
    }
    if (order->copy) {
        for (size_t i = 0; i < order->copy->n_to_pages; i++)
            CHECK(order->copy->to_pages[i] > 0 && order->copy->to_pages[i] < PAGES);
        copied.fetch = order->copy->fetch;
        copied.ok = arbitrary_byte(&pair->input) % 8 != 1;
        answer.copied = &copied;
    }
    CHECK(fetcher_take_from_mover(pair->fetcher, 0, &answer, pair->decode.now_ns, &(Error){0}));
}

/* The played rank reports none of its own. */
static void add_scores(Pb__Offer *offer, size_t count, Arena *arena)
{
    pb__scores__init(offer->scores = ARENA_NEW(arena, Pb__Scores));
    offer->scores->first_position = 1;
    offer->scores->logprobs = ARENA_ARRAY(arena, float, count);
    offer->scores->n_logprobs = count;
}

static void deliver(Pair *pair, Letter letter)
{
    const ProtobufCMessageDescriptor *type = letter.message->descriptor;
    if (type == &pb__to_mover__descriptor) {
        play_mover(pair, (const Pb__ToMover *)letter.message);
        return;
    }
    Pb__Offer *offer = type == &pb__from_prefill__descriptor ? ((const Pb__FromPrefill *)letter.message)->offer : NULL;
    size_t score_count = offer ? arbitrary_byte(&pair->input) % CONTEXT_TOKENS : 0;
    if (score_count)
        add_scores(offer, score_count, &pair->decode.arena);
    const void *variant = arbitrary_variant(&pair->input, letter.message, &pair->decode.arena);
    if (type == &pb__to_prefill__descriptor)
        supplier_take_from_peer(pair->supplier, letter.line, variant, pair->prefill.now_ns);
    else
        fetcher_take_from_peer(pair->fetcher, letter.line, variant, pair->decode.now_ns);
}

static void submit_prompt(Pair *pair)
{
    Arena *arena = &pair->decode.arena;
    Pb__Submit *submit = arbitrary_message(&(Text){0}, &pb__submit__descriptor, arena);
    pb__sampling__init(submit->sampling);
    submit->n_prompt = 1 + arbitrary_byte(&pair->input) % (CONTEXT_TOKENS / 2);
    submit->prompt = ARENA_ARRAY(arena, int32_t, submit->n_prompt);
    submit->prompt[0] = arbitrary_byte(&pair->input) % VOCABULARY_SIZE;
    submit->max_new_tokens = 2;
    if (arbitrary_byte(&pair->input) % 2) {
        pb__scoring__init(submit->scoring = ARENA_NEW(arena, Pb__Scoring));
        submit->scoring->has_prompt_start = true;
        submit->scoring->prompt_start = 1;
    }
    CHECK(instance_submit(&pair->decode, submit, &(Error){0}));
}

static void cancel_last(Instance *instance)
{
    Pb__ToScheduler message = PB__TO_SCHEDULER__INIT;
    message.cancels = (uint64_t[]){instance->submits - 1};
    message.n_cancels = instance->submits > 0;
    CHECK(scheduler_take_from_front(instance->scheduler, &message, instance->now_ns, &(Error){0}));
}

/* A message that has been delivered may come again. */
static void take_turn(Pair *pair)
{
    int kind = arbitrary_byte(&pair->input) % 8;
    pair->prefill.now_ns = pair->decode.now_ns += kind == 1 ? NS_PER_SECOND : NS_PER_MS;
    if (kind == 2)
        submit_prompt(pair);
    if (kind == 3)
        cancel_last(&pair->decode);
    if (kind == 4 && pair->delivered_letters) {
        Letter letter = pair->letters.items[arbitrary_byte(&pair->input) % pair->delivered_letters];
        if (letter.message->descriptor != &pb__to_mover__descriptor)
            deliver(pair, letter);
    }
    for (size_t end = kind == 5 ? 0 : pair->letters.count; pair->delivered_letters < end;)
        deliver(pair, pair->letters.items[pair->delivered_letters++]);
    supplier_advance(pair->supplier, pair->prefill.now_ns);
    fetcher_advance(pair->fetcher, pair->decode.now_ns);
    Instance *instances[] = {&pair->prefill, &pair->decode};
    for (size_t i = 0; i < COUNT_OF(instances); i++)
        CHECK(instance_answer_step(instances[i], &(Text){0}, &(Error){0}) &&
              scheduler_advance(instances[i]->scheduler, instances[i]->now_ns, &(Error){0}));
}

static void agree_on_terms(Terms *terms)
{
    terms_start(terms, 1);
    fact_list_add(&terms->facts, "0", "0");
    Pb__PagePort port = PB__PAGE_PORT__INIT;
    port.host = "";
    port.port = 1;
    Pb__MoverHello hello = PB__MOVER_HELLO__INIT;
    hello.port = &port;
    terms_take_hello(terms, 0, &hello);
}

void fuzz_peers(Text input)
{
    Pair pair = {.input = input};
    instance_start(&pair.prefill, 2, (char *[]){"--disaggregation-mode=prefill", "--enable-priority-scheduling"});
    instance_start(&pair.decode, 2, (char *[]){"--disaggregation-mode=decode", "--prefill-servers=peer:1"});
    agree_on_terms(&pair.terms);
    RemoteOutlet outlet = {&pair, to_movers, to_peer, dial, hang_up};
    pair.supplier = supplier_create(pair.prefill.scheduler, &pair.terms, (SiblingHosts){0}, outlet);
    pair.fetcher = fetcher_create(pair.decode.scheduler, &pair.terms, outlet);
    while (pair.input.length)
        take_turn(&pair);
    instance_release(&pair.prefill);
    instance_release(&pair.decode);
    supplier_destroy(pair.supplier);
    fetcher_destroy(pair.fetcher);
    terms_release(&pair.terms);
    free(pair.letters.items);
}
