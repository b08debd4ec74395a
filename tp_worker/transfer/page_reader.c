#include "tp_worker/transfer/page_reader.h"

#include "common/disaggregation.h"
#include "proto/message.h"
#include "tp_worker/transfer/tap.h"

enum {
    ANSWERS_A_TURN_MAX = 16, /* answers lead to more reads, and orders must not wait for a long copy to end */
};

typedef struct {
    Errand errand;
    Arena arena;
} OwnedErrand;

/* A prefill instance. Its taps have consecutive lines. */
typedef struct {
    uint64_t id;
    bool is_reported;
    int32_t shard_ranks;
    size_t rank_count;
    uint64_t first_line;
    Tap *taps; /* by rank; zeroed where there is none */
    ARRAY(OwnedErrand *) errands;
} Source;

struct PageReader {
    Dock *dock;
    MoverReport *report;
    void *context;
    ARRAY(Source) sources;
    uint64_t line_count;
    int64_t heartbeat_ns;
};

PageReader *page_reader_create(Dock *dock, MoverReport *report, void *context)
{
    PageReader *reader = NEW(PageReader);
    *reader = (PageReader){.dock = dock, .report = report, .context = context};
    return reader;
}

static void report_copy(const PageReader *reader, uint64_t fetch, bool ok, uint64_t bytes)
{
    Pb__Copied copied = PB__COPIED__INIT;
    copied.fetch = fetch;
    copied.ok = ok;
    copied.bytes = bytes;
    Pb__FromMover message = PB__FROM_MOVER__INIT;
    message.copied = &copied;
    reader->report(reader->context, &message);
}

static void report_source(const PageReader *reader, const Source *source, const char *transport, const char *failure)
{
    Pb__SourceReport report = PB__SOURCE_REPORT__INIT;
    report.source = source->id;
    report.transport = (char *)transport;
    report.failure = (char *)failure;
    Pb__FromMover message = PB__FROM_MOVER__INIT;
    message.source = &report;
    reader->report(reader->context, &message);
}

static void end_errand(const PageReader *reader, Source *source, size_t place, bool ok)
{
    OwnedErrand *owned = source->errands.items[place];
    source->errands.items[place] = source->errands.items[--source->errands.count];
    for (size_t rank = 0; !ok && rank < source->rank_count; rank++)
        if (source->taps[rank].dock)
            tap_forget(&source->taps[rank], &owned->errand);
    report_copy(reader, owned->errand.copy->fetch, ok, owned->errand.bytes);
    arena_release(&owned->arena);
    free(owned);
}

static void detach(PageReader *reader, Source *source)
{
    while (source->errands.count)
        end_errand(reader, source, 0, false);
    for (size_t rank = 0; rank < source->rank_count; rank++)
        if (source->taps[rank].dock)
            tap_close(&source->taps[rank]);
    free(source->taps);
    free(source->errands.items);
    *source = reader->sources.items[--reader->sources.count];
}

void page_reader_destroy(PageReader *reader)
{
    if (!reader)
        return;
    while (reader->sources.count)
        detach(reader, reader->sources.items);
    free(reader->sources.items);
    free(reader);
}

static void give_up(PageReader *reader, Source *source, size_t rank, Error *error)
{
    error_write_prefix(error, "Its rank %zu", rank);
    report_source(reader, source, NULL, error->message);
    detach(reader, source);
}

/* Orders */

static Source *find_source(const PageReader *reader, uint64_t id)
{
    for (size_t i = 0; i < reader->sources.count; i++)
        if (reader->sources.items[i].id == id)
            return &reader->sources.items[i];
    return NULL;
}

/* One stopped rank stops a whole instance, so rank 0 keeps an ear on those that nobody may be reading too. */
static void attach(PageReader *reader, const Pb__Attach *order, int64_t now_ns)
{
    Dock *dock = reader->dock;
    Source source = {order->source, .shard_ranks = order->shard_ranks, .rank_count = order->n_ranks,
                     .first_line = reader->line_count};
    if (!kv_map_can_split(dock->map, source.shard_ranks)) {
        report_source(reader, &source, NULL, "Its ranks cannot share out this model's KV heads.");
        return;
    }
    source.taps = NEW_ARRAY(Tap, source.rank_count);
    for (size_t rank = 0; rank < source.rank_count; rank++) {
        Place place = {(int32_t)rank % source.shard_ranks, source.shard_ranks};
        KvSlice slice = kv_slice_make(dock->map, place, dock->map->place);
        if (slice.page_bytes || dock->topology->rank == 0)
            tap_open(&source.taps[rank], dock, source.first_line + rank, order->ranks[rank], slice, now_ns);
        else
            kv_slice_release(&slice);
    }
    reader->line_count += source.rank_count;
    array_push(&reader->sources, source);
}

static void start_copy(PageReader *reader, const Pb__Copy *copy)
{
    Source *source = find_source(reader, copy->source);
    if (!source) {
        report_copy(reader, copy->fetch, false, 0);
        return;
    }
    size_t first_rank = (size_t)copy->shard * source->shard_ranks;
    CHECK(first_rank < source->rank_count && copy->n_to_pages == copy->n_from_pages &&
          kv_pages_are_valid(copy->to_pages, copy->n_to_pages, reader->dock->map->page_count));
    OwnedErrand *owned = NEW(OwnedErrand);
    owned->errand.copy = message_copy(&owned->arena, &copy->base);
    array_push(&source->errands, owned);
    for (size_t rank = first_rank; rank < first_rank + source->shard_ranks; rank++) {
        Error error;
        if (source->taps[rank].dock && !tap_run(&source->taps[rank], &owned->errand, &error)) {
            give_up(reader, source, rank, &error);
            return;
        }
    }
}

static void abandon(const PageReader *reader, Source *source, uint64_t fetch)
{
    for (size_t place = source->errands.count; place-- > 0;)
        if (source->errands.items[place]->errand.copy->fetch == fetch)
            end_errand(reader, source, place, false);
}

void page_reader_obey(PageReader *reader, const Pb__ToMover *order, int64_t now_ns)
{
    if (order->attach)
        attach(reader, order->attach, now_ns);
    if (order->copy)
        start_copy(reader, order->copy);
    for (size_t i = 0; order->has_abandon && i < reader->sources.count; i++)
        abandon(reader, &reader->sources.items[i], order->abandon);
    Source *detached = order->has_detach ? find_source(reader, order->detach) : NULL;
    if (detached)
        detach(reader, detached);
}

/* Advancing */

static void take_answer(PageReader *reader, uint64_t line, const Pb__FromPageServer *message, Text cargo)
{
    for (size_t i = 0; i < reader->sources.count; i++) {
        Source *source = &reader->sources.items[i];
        uint64_t rank = line - source->first_line;
        if (rank >= source->rank_count)
            continue;
        Error error;
        Tap *tap = &source->taps[rank];
        if (!tap_take(tap, message, cargo, clock_now_ns(), &error) || !tap_advance(tap, &error))
            give_up(reader, source, rank, &error);
        return;
    }
}

static void report_if_open(const PageReader *reader, Source *source)
{
    const char *transport = "";
    for (const Tap *tap = source->taps; tap < source->taps + source->rank_count; tap++) {
        if (tap->dock && !tap->transport)
            return;
        transport = *transport || !tap->dock ? transport : tap->transport;
    }
    source->is_reported = true;
    report_source(reader, source, transport, NULL);
}

static void advance_source(PageReader *reader, Source *source, bool is_heartbeat, int64_t now_ns)
{
    for (size_t rank = 0; rank < source->rank_count; rank++) {
        Error error;
        Tap *tap = &source->taps[rank];
        if (tap->dock && (!tap_advance(tap, &error) || (is_heartbeat && !tap_beat(tap, now_ns, &error)))) {
            give_up(reader, source, rank, &error);
            return;
        }
    }
    if (!source->is_reported)
        report_if_open(reader, source);
    for (size_t place = source->errands.count; place-- > 0;)
        if (!source->errands.items[place]->errand.open_reads)
            end_errand(reader, source, place, true);
}

void page_reader_advance(PageReader *reader, int64_t now_ns)
{
    Switchboard *board = reader->dock->board;
    uint64_t line;
    Text cargo;
    const Pb__FromPageServer *message;
    for (int i = 0; i < ANSWERS_A_TURN_MAX &&
                    (message = switchboard_receive(board, &pb__from_page_server__descriptor, &line, &cargo));
         i++)
        take_answer(reader, line, message, cargo);

    bool is_heartbeat = now_ns >= reader->heartbeat_ns;
    if (is_heartbeat)
        reader->heartbeat_ns = now_ns + disaggregation_heartbeat_ns(reader->dock->options);
    for (size_t i = reader->sources.count; i-- > 0;)
        advance_source(reader, &reader->sources.items[i], is_heartbeat, now_ns);
}
