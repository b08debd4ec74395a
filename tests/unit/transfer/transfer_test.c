/* Page servers and readers over real sockets, driven in turn by one thread. */
#include "common/arithmetic.h"
#include "common/clock.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/unit/expect.h"
#include "tp_worker/transfer/page_reader.h"
#include "tp_worker/transfer/page_server.h"

enum {
    PAGE_COUNT = 40,
    SMALL_HEAD_BYTES = 24,
    LARGE_HEAD_BYTES = 100000, /* so that a copy takes more reads than may be in flight */
    SIDE_RANKS_MAX = 4,
    PATIENCE_SECONDS = 120,
    SOURCE = 7,
};

typedef struct {
    Options options;
    Topology topology;
    Backend *backend;
    KvMap map;
    Dock dock;
    PageServer *server;
    PageReader *reader;

    char transport[16];
    bool is_lost;
    int32_t copies[2]; /* that failed, and that did not */
} Rank;

typedef struct {
    int32_t heads;
    size_t head_bytes;
    int32_t source_count;
    int32_t reader_count;
    bool shares_memory;
    Rank sources[SIDE_RANKS_MAX];
    Rank readers[SIDE_RANKS_MAX];
} Rig;

/* Within one process, an address is its own handle. */
static bool share(Copier *copier, void *allocation, MemoryHandle *handle, Error *error)
{
    (void)copier, (void)error;
    memcpy(handle->bytes, &allocation, sizeof allocation);
    return true;
}

static char *map(Copier *copier, const MemoryHandle *handle, Error *error)
{
    (void)copier, (void)error;
    char *allocation;
    memcpy(&allocation, handle->bytes, sizeof allocation);
    return allocation;
}

static void unmap(Copier *copier, char *mapping)
{
    (void)copier, (void)mapping;
}

static void take_report(void *context, Pb__FromMover *message)
{
    Rank *rank = context;
    if (message->copied)
        rank->copies[message->copied->ok]++;
    else if (message->source->failure)
        rank->is_lost = true;
    else
        strncpy(rank->transport, message->source->transport, sizeof rank->transport - 1);
}

/* With `fills`, gives each head of a page bytes that tell of `contents`. Otherwise returns whether it has them. */
static bool visit_page(const Rank *rank, int32_t page, int32_t contents, bool fills)
{
    Place place = rank->map.place;
    for (size_t i = 0; i < rank->map.planes.count; i++) {
        const KvPlane *plane = &rank->map.planes.items[i];
        int32_t held = MAX(plane->all_heads / place.count, 1), first = place.rank * plane->all_heads / place.count;
        for (int32_t run = 0; run < plane->parts * held; run++) {
            char *bytes = plane->data + ((size_t)page * plane->parts * held + run) * plane->head_bytes;
            char mark =
                (char)(contents ? 1 + contents * 11 + (int32_t)i * 101 + run / held * 53 + first + run % held : 0);
            if (fills)
                memset(bytes, mark, plane->head_bytes);
            else if (bytes[0] != mark || memcmp(bytes, bytes + 1, plane->head_bytes - 1) != 0)
                return false;
        }
    }
    return true;
}

/* It has a plane of keys and values, and one that is the same on all ranks. */
static void open_rank(const Rig *rig, Rank *rank, Place place, bool serves)
{
    Error error;
    options_set_defaults(&rank->options);
    rank->options.disaggregation_mode = serves ? "prefill" : "decode";
    rank->options.disaggregation_timeout = PATIENCE_SECONDS;
    rank->options.disaggregation_transfer_backend = rig->shares_memory ? "auto" : "zmq";
    rank->topology = (Topology){.rank = place.rank, .host = "127.0.0.1", .machine = "here"};
    rank->backend = cpu_backend_create(&(BackendConfig){.thread_count = 1}, &error);
    size_t plane_bytes = rig->head_bytes * PAGE_COUNT * 2 * MAX(rig->heads / place.count, 1);
    char *pool = rank->backend->allocate(rank->backend, 2 * plane_bytes, &error);
    rank->map = (KvMap){place, PAGE_COUNT, .allocation = pool};
    array_push(&rank->map.planes, (KvPlane){pool, "heads", 2, rig->heads, rig->head_bytes});
    array_push(&rank->map.planes, (KvPlane){pool + plane_bytes, "latent", 1, 1, SMALL_HEAD_BYTES});
    rank->dock = (Dock){.options = &rank->options, .topology = &rank->topology, .map = &rank->map};
    EXPECT(dock_open(&rank->dock, rank->backend, &error), "%s", error.message);
    rank->dock.copier->share = share;
    rank->dock.copier->map = map;
    rank->dock.copier->unmap = unmap;
    for (int32_t page = 1; serves && page < PAGE_COUNT; page++)
        visit_page(rank, page, page, true);
    rank->server = serves ? page_server_create(&rank->dock, &error) : NULL;
    rank->reader = serves ? NULL : page_reader_create(&rank->dock, take_report, rank);
}

static void close_rank(Rank *rank)
{
    page_reader_destroy(rank->reader);
    page_server_destroy(rank->server);
    dock_close(&rank->dock);
    rank->backend->destroy(rank->backend);
    free(rank->map.planes.items);
}

static void take_turn(Rig *rig, int64_t start_ns)
{
    EXPECT(clock_seconds_since(start_ns) < PATIENCE_SECONDS, "what is awaited never happens");
    for (int32_t i = 0; i < rig->source_count; i++)
        page_server_advance(rig->sources[i].server, clock_now_ns());
    for (int32_t i = 0; i < rig->reader_count; i++)
        page_reader_advance(rig->readers[i].reader, clock_now_ns());
    nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
}

#define RUN_UNTIL(rig, condition)                          \
    for (int64_t start_ns = clock_now_ns(); !(condition);) \
    take_turn(rig, start_ns)

static void open_rig(Rig *rig, uint64_t incarnation_error)
{
    Pb__PagePort ports[SIDE_RANKS_MAX], *list[SIDE_RANKS_MAX];
    for (int32_t i = 0; i < rig->source_count; i++) {
        open_rank(rig, &rig->sources[i], (Place){i, rig->source_count}, true);
        ports[i] = page_server_port(rig->sources[i].server);
        ports[i].incarnation += incarnation_error;
        list[i] = &ports[i];
    }
    Pb__Attach attach = PB__ATTACH__INIT;
    attach.source = SOURCE;
    attach.ranks = list;
    attach.n_ranks = attach.shard_ranks = rig->source_count;
    Pb__ToMover order = PB__TO_MOVER__INIT;
    order.attach = &attach;
    for (int32_t i = 0; i < rig->reader_count; i++) {
        open_rank(rig, &rig->readers[i], (Place){i, rig->reader_count}, false);
        page_reader_obey(rig->readers[i].reader, &order, clock_now_ns());
    }
    for (const Rank *reader = rig->readers; reader < rig->readers + rig->reader_count; reader++)
        RUN_UNTIL(rig, *reader->transport || reader->is_lost);
}

static void close_rig(Rig *rig)
{
    for (int32_t i = 0; i < rig->reader_count; i++)
        close_rank(&rig->readers[i]);
    for (int32_t i = 0; i < rig->source_count; i++)
        close_rank(&rig->sources[i]);
}

/* Page `first + i` there becomes page `PAGE_COUNT - first - i` here. */
static void order_copy(Rank *reader, uint64_t fetch, int32_t first, int32_t count)
{
    int32_t from[PAGE_COUNT], to[PAGE_COUNT];
    for (int32_t i = 0; i < count; i++) {
        from[i] = first + i;
        to[i] = MAX(PAGE_COUNT - from[i], 1);
    }
    Pb__Copy copy = PB__COPY__INIT;
    copy.fetch = fetch;
    copy.source = SOURCE;
    copy.from_pages = from;
    copy.to_pages = to;
    copy.n_from_pages = copy.n_to_pages = (size_t)count;
    Pb__ToMover order = PB__TO_MOVER__INIT;
    order.copy = &copy;
    page_reader_obey(reader->reader, &order, clock_now_ns());
    page_reader_advance(reader->reader, clock_now_ns());
}

/* And nothing else. */
static void expect_pages(const Rank *reader, int32_t first, int32_t count)
{
    for (int32_t page = 0; page < PAGE_COUNT; page++) {
        int32_t origin = PAGE_COUNT - page;
        EXPECT(visit_page(reader, page, origin >= first && origin < first + count ? origin : 0, false),
               "page %d of rank %d of %d is wrong", page, reader->map.place.rank, reader->map.place.count);
    }
}

static void every_rank_gets_its_own_heads(void **state)
{
    (void)state;
    static const int32_t splits[][3] = {{2, 1, 4}, {2, 4, 1}, {2, 2, 4}, {2, 4, 4},
                                        {4, 1, 2}, {8, 4, 2}, {6, 2, 3}, {1, 3, 2}};
    for (size_t i = 0; i < 2 * COUNT_OF(splits); i++) {
        const int32_t *split = splits[i / 2];
        Rig rig = {split[0], SMALL_HEAD_BYTES, split[1], split[2], .shares_memory = i % 2};
        open_rig(&rig, 0);
        for (Rank *reader = rig.readers; reader < rig.readers + rig.reader_count; reader++) {
            assert_string_equal(reader->transport, rig.shares_memory ? "CUDA IPC" : "ZeroMQ");
            order_copy(reader, 1, 3, 20);
            RUN_UNTIL(&rig, reader->copies[true]);
            expect_pages(reader, 3, 20);
        }
        close_rig(&rig);
    }
}

static void a_late_chunk_touches_nothing(void **state)
{
    (void)state;
    Rig rig = {2, LARGE_HEAD_BYTES, 1, .reader_count = 1};
    open_rig(&rig, 0);
    Rank *reader = rig.readers;
    rig.readers[0].dock.copier->needs_staging = true;
    order_copy(reader, 1, 30, 9);
    Pb__ToMover abandon = PB__TO_MOVER__INIT;
    abandon.has_abandon = true;
    abandon.abandon = 1;
    page_reader_obey(reader->reader, &abandon, clock_now_ns());
    assert_int_equal(reader->copies[false], 1);

    /* Answers come in order, so by the end of this copy the abandoned one's have come too. */
    order_copy(reader, 2, 1, 28);
    RUN_UNTIL(&rig, reader->copies[true]);
    expect_pages(reader, 1, 28);
    assert_false(reader->is_lost);
    close_rig(&rig);
}

static void pages_flow_while_a_stalled_peer_has_all_the_crates(void **state)
{
    (void)state;
    Rig rig = {2, LARGE_HEAD_BYTES, 1, .reader_count = 1};
    open_rig(&rig, 0);
    while (dock_lend(&rig.sources[0].dock))
        continue;
    order_copy(rig.readers, 1, 1, 30);
    RUN_UNTIL(&rig, rig.readers[0].copies[true]);
    expect_pages(rig.readers, 1, 30);
    close_rig(&rig);
}

static void a_wrong_process_or_page_loses_the_source(void **state)
{
    (void)state;
    for (int32_t is_stranger = 0; is_stranger < 2; is_stranger++) {
        Rig rig = {2, SMALL_HEAD_BYTES, 1, 1, .shares_memory = true};
        open_rig(&rig, (uint64_t)is_stranger);
        assert_int_equal(rig.readers[0].is_lost, is_stranger);
        order_copy(rig.readers, 1, is_stranger ? 1 : PAGE_COUNT, 1);
        assert_true(rig.readers[0].is_lost && rig.readers[0].copies[false] == 1);
        expect_pages(rig.readers, 0, 0);
        close_rig(&rig);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_rank_gets_its_own_heads),
        cmocka_unit_test(a_late_chunk_touches_nothing),
        cmocka_unit_test(pages_flow_while_a_stalled_peer_has_all_the_crates),
        cmocka_unit_test(a_wrong_process_or_page_loses_the_source),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
