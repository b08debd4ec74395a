/* The messages between a decode rank's page reader and a prefill rank's page server. Each is changed on its way. */
#include "common/clock.h"
#include "tests/fuzz/arbitrary.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/stand_in.h"
#include "tp_worker/transfer/page_reader.h"
#include "tp_worker/transfer/page_server.h"

enum {
    PAGES = 8,
    HEADS = 2,
    HEAD_BYTES = 8,
    PAGE_BYTES = 2 * HEADS * HEAD_BYTES,
    ORDERED_PAGES = 3, /* from page 1 on; the reader must write no other */
    SOURCE = 1,
};

typedef struct {
    uint64_t line;
    void *message;
    Text cargo;
} Letter;

struct Switchboard {
    Text *input;
    Arena *arena;
    Switchboard *other;
    ARRAY(Letter) letters;
    size_t read_letters;
};

/* Every buffer is an allocation of its own, so that the sanitizer sees a copy that leaves it. */
typedef struct {
    Switchboard board;
    KvPlane plane;
    KvMap map;
    Dock dock;
} Side;

STAND_IN(switchboard_dial);
STAND_IN(switchboard_hang_up);
STAND_IN(switchboard_port);
STAND_IN(switchboard_send);
STAND_IN(switchboard_receive);

void fake_switchboard_dial(Switchboard *board, uint64_t line, const char *host, int32_t port)
{
    (void)board, (void)line, (void)host, (void)port;
}

void fake_switchboard_hang_up(Switchboard *board, uint64_t line)
{
    (void)board, (void)line;
}

int32_t fake_switchboard_port(const Switchboard *board)
{
    (void)board;
    return 1;
}

bool fake_switchboard_send(Switchboard *board, uint64_t line, const ProtobufCMessage *message, const Cargo *cargo)
{
    Letter letter = {line, .message = arbitrary_variant(board->input, message, board->arena)};
    int fate = arbitrary_byte(board->input) % 16;
    if (cargo)
        letter.cargo = arena_text(board->arena, (Text){cargo->bytes, cargo->length - (fate == 1)});
    if (cargo && cargo->release)
        cargo->release(cargo->bytes, cargo->context);
    for (int copies = fate == 2 ? 0 : fate == 3 ? 2 : 1; copies > 0; copies--)
        array_push(&board->other->letters, letter);
    return fate != 4;
}

void *fake_switchboard_receive(Switchboard *board, const ProtobufCMessageDescriptor *type, uint64_t *line, Text *cargo)
{
    (void)type;
    if (board->read_letters == board->letters.count)
        return NULL;
    const Letter *letter = &board->letters.items[board->read_letters++];
    *line = letter->line;
    if (cargo)
        *cargo = letter->cargo;
    return letter->message;
}

static bool copy_pages(Copier *copier, const PageCopy *copy, Error *error)
{
    (void)copier, (void)error;
    for (size_t i = 0; i < copy->page_count; i++)
        for (const Strip *strip = copy->strips; strip < copy->strips + copy->strip_count; strip++)
            memcpy(strip->to + (copy->to_pages ? (size_t)copy->to_pages[i] : i) * strip->to_stride,
                   strip->from + (copy->from_pages ? (size_t)copy->from_pages[i] : i) * strip->from_stride,
                   strip->bytes);
    return true;
}

static void open_side(Side *side, const Options *options, Switchboard board, char filling)
{
    static const Topology topology = {.host = "", .machine = ""};
    static Copier copier = {.needs_staging = true, .copy = copy_pages};
    char *pool = memset(arena_allocate(board.arena, PAGES, PAGE_BYTES), filling, (size_t)PAGES * PAGE_BYTES);
    *side = (Side){board, .plane = {pool, "heads", 2, HEADS, HEAD_BYTES}};
    side->map = (KvMap){{0, 1}, PAGES, pool, {&side->plane, 1, 1}};
    side->dock = (Dock){options,
                        &topology,
                        &side->map,
                        &copier,
                        .board = &side->board,
                        .crate_bytes = (size_t)ORDERED_PAGES * PAGE_BYTES};
    side->dock.spare = arena_allocate(board.arena, 1, side->dock.crate_bytes);
    for (Crate *crate = side->dock.crates; crate < side->dock.crates + CRATE_COUNT; crate++)
        *crate = (Crate){.bytes = arena_allocate(board.arena, 1, side->dock.crate_bytes), .haul.status = HAUL_DONE};
}

static void count_answer(void *context, Pb__FromMover *message)
{
    int *awaited_copies = context;
    CHECK(!message->copied || (*awaited_copies)-- > 0);
}

/* Of an order's fields, only the pages to be read come from the peer unchecked. Returns the copies that it orders. */
static int give_order(PageReader *reader, const PageServer *server, Text *input)
{
    Pb__PagePort port = page_server_port(server);
    Pb__Attach attach = PB__ATTACH__INIT;
    attach.source = SOURCE;
    attach.ranks = (Pb__PagePort *[]){&port};
    attach.n_ranks = attach.shard_ranks = 1;
    int32_t from[ORDERED_PAGES], to[ORDERED_PAGES];
    Pb__Copy copy = PB__COPY__INIT;
    copy.source = SOURCE;
    copy.from_pages = from;
    copy.to_pages = to;
    int kind = arbitrary_byte(input) % 8;
    copy.n_from_pages = copy.n_to_pages = kind < ORDERED_PAGES + 1 ? (size_t)kind : 0;
    for (size_t i = 0; i < copy.n_to_pages; i++) {
        from[i] = arbitrary_byte(input) % (PAGES + 2) - 1;
        to[i] = 1 + (int32_t)i;
    }
    Pb__ToMover order = PB__TO_MOVER__INIT;
    order.copy = copy.n_to_pages ? &copy : NULL;
    order.has_abandon = kind == 4;
    order.has_detach = kind == 5;
    order.detach = SOURCE;
    page_reader_obey(reader, &order, clock_now_ns());
    if (order.has_detach) {
        order = (Pb__ToMover)PB__TO_MOVER__INIT;
        order.attach = &attach;
        page_reader_obey(reader, &order, clock_now_ns());
    }
    fake_clock_advance(kind == 6 ? 3 * NS_PER_SECOND : NS_PER_MS);
    return order.copy != NULL;
}

void fuzz_pages(Text input)
{
    Options options;
    options_set_defaults(&options);
    Arena arena = {0};
    Side prefill, decode;
    open_side(&prefill, &options, (Switchboard){&input, &arena, .other = &decode.board}, 1);
    open_side(&decode, &options, (Switchboard){&input, &arena, .other = &prefill.board}, 0);
    fake_clock_start();

    int awaited_copies = 0;
    PageServer *server = page_server_create(&prefill.dock, &(Error){0});
    PageReader *reader = page_reader_create(&decode.dock, count_answer, &awaited_copies);
    while (input.length) {
        awaited_copies++; /* it may be answered at once */
        int ordered = give_order(reader, server, &input);
        awaited_copies += ordered - 1;
        page_server_advance(server, clock_now_ns());
        page_reader_advance(reader, clock_now_ns());
    }
    page_reader_destroy(reader);
    page_server_destroy(server);
    CHECK(awaited_copies == 0);
    for (size_t page = 0; page < PAGES; page++)
        CHECK((page >= 1 && page <= ORDERED_PAGES) || !memchr(decode.plane.data + page * PAGE_BYTES, 1, PAGE_BYTES));

    fake_clock_stop();
    free(prefill.board.letters.items);
    free(decode.board.letters.items);
    arena_release(&arena);
}
