/* `sluice bench transfer`: the code that moves KV between servers, with no model around it, beside a plain TCP stream
 * between the same two processes. */
#include <errno.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bench/bench.h"
#include "bench/report.h"
#include "bench/tcp_stream.h"
#include "common/arithmetic.h"
#include "common/clock.h"
#include "common/peer_address.h"
#include "tp_worker/transfer/page_reader.h"
#include "tp_worker/transfer/page_server.h"

static const char usage[] =
    "Usage: sluice bench transfer [FLAGS]\n\n"
    "Times moving a prompt's KV from one process to another. The default shape is Llama-3.1-8B's. For two hosts, give\n"
    "one --listen and the other --connect, with the same address and flags. SLUICE_CLUSTER_KEY encrypts as it does in\n"
    "a server.";

enum {
    PAGE_TOKENS = 64,
    VALUE_BYTES = 2,
};

typedef struct {
    int32_t layers;
    int32_t kv_heads;
    int32_t head_width;
    int32_t tokens;
    int32_t rounds;
    int32_t gpus[2]; /* the reading side's, and the serving side's */
    const char *listen;
    const char *connect;
    const char *result_path;

    PeerAddress address;
    Options options;
    Topology topology;
    Backend *backend;
    KvMap map;
    Dock dock;
    int connection;

    /* What the reader has reported. */
    const char *transport;
    bool is_awaited;
    Error failure;
} TransferBench;

/* What the serving side says first. */
typedef struct {
    uint64_t incarnation;
    uint64_t port;
} Introduction;

static bool open_side(TransferBench *bench, bool serves, Error *error)
{
    const char *key = getenv("SLUICE_CLUSTER_KEY");
    bench->options.disaggregation_mode = serves ? "prefill" : "decode";
    bench->topology = (Topology){.host = bench->address.host, .machine = "", .cluster_key = key && *key ? key : NULL};
    BackendConfig config = {.dtype = DTYPE_BF16, .device_index = bench->gpus[serves], .thread_count = 1};
    Backend *backend = bench->backend = backend_open(bench->options.device, &config, error);
    KvMap *map = &bench->map;
    *map = (KvMap){{0, 1}, .page_count = 1 + DIVIDE_UP(bench->tokens, PAGE_TOKENS)};
    size_t head_bytes = (size_t)PAGE_TOKENS * bench->head_width * VALUE_BYTES;
    size_t plane_bytes = head_bytes * 2 * bench->kv_heads * map->page_count;
    if (!backend || !(map->allocation = backend->allocate(backend, plane_bytes * bench->layers, error)))
        return false;
    for (int32_t i = 0; i < bench->layers; i++)
        array_push(&map->planes, (KvPlane){map->allocation + i * plane_bytes, "", 2, bench->kv_heads, head_bytes});
    bench->dock = (Dock){.options = &bench->options, .topology = &bench->topology, .map = map};
    return dock_open(&bench->dock, backend, error);
}

static size_t total_bytes(const TransferBench *bench)
{
    return kv_map_page_bytes(&bench->map) * (size_t)(bench->map.page_count - 1);
}

/* Every byte of a piece of a page is the sum of their numbers. With `fills` that is made so, and otherwise it is
 * checked. */
static bool visit_pages(TransferBench *bench, bool fills, Error *error)
{
    Dock *dock = &bench->dock;
    KvSlice slice = kv_slice_make(&bench->map, bench->map.place, bench->map.place);
    bool ok = true;
    for (int32_t page = 1; ok && page < bench->map.page_count; page++)
        for (size_t piece = 0; ok && piece < slice.pieces.count; piece++) {
            Band band = kv_slice_band(&slice, piece, 0);
            KvEnd pool = {bench->map.planes.items, .pages = &page}, host = {.packed = dock->spare};
            char mark = (char)(page + piece);
            memset(dock->spare, fills ? mark : ~mark, band.page_bytes);
            ok = kv_slice_copy(&slice, band, dock->copier, fills ? host : pool, fills ? pool : host, 1, error) &&
                 ((dock->spare[0] == mark && memcmp(dock->spare, dock->spare + 1, band.page_bytes - 1) == 0) ||
                  error_set(error, ERROR_SYSTEM, "Page %d arrived with the wrong bytes.", page));
        }
    kv_slice_release(&slice);
    return ok;
}

static bool serve_pages(TransferBench *bench, int listener, Error *error)
{
    if (!open_side(bench, true, error) || !visit_pages(bench, true, error) ||
        (bench->connection = tcp_stream_accept(listener, error)) < 0)
        return false;
    PageServer *server = page_server_create(&bench->dock, error);
    if (!server)
        return false;
    Pb__PagePort port = page_server_port(server);
    Introduction introduction = {port.incarnation, port.port};
    bool ok = tcp_stream_send(bench->connection, &introduction, sizeof introduction, error) &&
              tcp_stream_pour(bench->connection, total_bytes(bench) * bench->rounds, error);
    while (ok && dock_wait(&bench->dock, NULL, bench->connection))
        page_server_advance(server, clock_now_ns());
    page_server_destroy(server);
    return ok;
}

static void take_report(void *context, Pb__FromMover *message)
{
    TransferBench *bench = context;
    bench->is_awaited = false;
    if (message->source && message->source->failure)
        error_write(&bench->failure, ERROR_UNAVAILABLE, "The serving side failed. %s", message->source->failure);
    else if (message->source)
        bench->transport = message->source->transport;
}

static bool carry_out(TransferBench *bench, PageReader *reader, const Pb__ToMover *order, Error *error)
{
    bench->is_awaited = true;
    page_reader_obey(reader, order, clock_now_ns());
    for (page_reader_advance(reader, clock_now_ns()); bench->is_awaited; page_reader_advance(reader, clock_now_ns()))
        dock_wait(&bench->dock, NULL, -1);
    *error = bench->failure;
    return error->kind == ERROR_NONE;
}

/* The first round, which touches the memory, is not timed. */
static bool time_copies(TransferBench *bench, Introduction introduction, double *seconds, Error *error)
{
    Pb__PagePort port = PB__PAGE_PORT__INIT;
    port.host = bench->address.host;
    port.port = (uint32_t)introduction.port;
    port.incarnation = introduction.incarnation;
    Pb__Attach attach = PB__ATTACH__INIT;
    attach.ranks = (Pb__PagePort *[]){&port};
    attach.n_ranks = attach.shard_ranks = 1;
    Pb__Copy copy = PB__COPY__INIT;
    copy.n_from_pages = copy.n_to_pages = (size_t)bench->map.page_count - 1;
    copy.from_pages = copy.to_pages = NEW_ARRAY(int32_t, copy.n_to_pages);
    for (size_t i = 0; i < copy.n_to_pages; i++)
        copy.to_pages[i] = (int32_t)i + 1;
    Pb__ToMover attaching = PB__TO_MOVER__INIT, copying = PB__TO_MOVER__INIT;
    attaching.attach = &attach;
    copying.copy = &copy;

    PageReader *reader = page_reader_create(&bench->dock, take_report, bench);
    bool ok = carry_out(bench, reader, &attaching, error) && carry_out(bench, reader, &copying, error);
    int64_t start_ns = clock_now_ns();
    for (int32_t round = 0; ok && round < bench->rounds; round++)
        ok = carry_out(bench, reader, &copying, error);
    *seconds = clock_seconds_since(start_ns);
    page_reader_destroy(reader);
    free(copy.to_pages);
    return ok;
}

static bool read_pages(TransferBench *bench, Report *report, Error *error)
{
    Introduction introduction;
    if (!open_side(bench, false, error) || (bench->connection = tcp_stream_connect(&bench->address, error)) < 0 ||
        !tcp_stream_receive(bench->connection, &introduction, sizeof introduction, error))
        return false;
    size_t bytes = total_bytes(bench) * bench->rounds;
    int64_t start_ns = clock_now_ns();
    if (!tcp_stream_drain(bench->connection, bytes, error))
        return false;
    double tcp_seconds = clock_seconds_since(start_ns), seconds;
    if (!time_copies(bench, introduction, &seconds, error) || !visit_pages(bench, false, error))
        return false;
    log_info("Moved KV over %s, %s a key, to %s.", bench->transport, bench->topology.cluster_key ? "with" : "without",
             bench->backend->info.name);
    report_begin(report);
    report_integer(report, "bytes", "Bytes of KV", (int64_t)total_bytes(bench));
    report_real(report, "transfer_ms", "One transfer, ms", seconds / bench->rounds * 1e3);
    report_real(report, "gb_per_second", "KV, GB a second", (double)bytes / seconds / 1e9);
    report_real(report, "tcp_gb_per_second", "Plain TCP, GB a second", (double)bytes / tcp_seconds / 1e9);
    report_real(report, "percent_of_tcp", "Share of plain TCP, %", 100 * tcp_seconds / seconds);
    return report_end(report, error);
}

static int run_side(TransferBench *bench, int listener)
{
    Error error;
    Report report = {0};
    bool ok = listener >= 0 ? serve_pages(bench, listener, &error)
                            : report_open(&report, bench->result_path, &error) && read_pages(bench, &report, &error);
    if (!ok)
        log_error("%s", error.message);
    report_close(&report);
    dock_close(&bench->dock);
    if (bench->connection >= 0)
        close(bench->connection);
    if (bench->backend)
        bench->backend->destroy(bench->backend);
    free(bench->map.planes.items);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

/* CUDA IPC needs two processes, and the fork must come before CUDA starts. */
static int run_both_sides(TransferBench *bench, int listener)
{
    pid_t server = fork();
    if (server == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        _exit(run_side(bench, listener));
    }
    close(listener);
    if (server < 0) {
        log_error("Cannot start the serving side: %s.", strerror(errno));
        return EXIT_FAILURE;
    }
    int status = run_side(bench, -1);
    if (status != EXIT_SUCCESS)
        kill(server, SIGKILL);
    waitpid(server, NULL, 0);
    return status;
}

static int run(TransferBench *bench)
{
    Error error;
    const char *address = bench->listen ? bench->listen : bench->connect;
    if (address && !peer_address_parse(text_of(address), &bench->address, &error)) {
        log_error("%s", error.message);
        return EXIT_USAGE;
    }
    if (!bench->listen && bench->connect)
        return run_side(bench, -1);
    int listener = tcp_stream_listen(&bench->address, &error);
    if (listener >= 0)
        return bench->listen ? run_side(bench, listener) : run_both_sides(bench, listener);
    log_error("%s", error.message);
    return EXIT_FAILURE;
}

int bench_transfer_main(int count, char **arguments)
{
    TransferBench bench = {32, 8, 128, 8192, 5, .address = {"127.0.0.1", 0}, .connection = -1};
    options_set_defaults(&bench.options);
    bench.options.disaggregation_timeout = 600;
    const CommandFlag table[] = {
        {"device", "Where the pages are.", .string = &bench.options.device, .choices = "auto|cuda|cpu"},
        {"transport", "As a server's --disaggregation-transfer-backend.",
         .string = &bench.options.disaggregation_transfer_backend, .choices = "auto|ipc|ucx|zmq"},
        {"layers", "Layers of the model.", .integer = &bench.layers, .lowest = 1, .highest = 1024},
        {"kv-heads", "KV heads of a layer.", .integer = &bench.kv_heads, .lowest = 1, .highest = 128},
        {"head-dim", "Values of 16 bits in a head.", .integer = &bench.head_width, .lowest = 1, .highest = 1024},
        {"tokens", "Tokens of the prompt.", .integer = &bench.tokens, .lowest = 1, .highest = 1 << 20},
        {"rounds", "Transfers that are timed.", .integer = &bench.rounds, .lowest = 1, .highest = 10000},
        {"gpu", "The GPU that reads.", .integer = &bench.gpus[0]},
        {"source-gpu", "The GPU that is read.", .integer = &bench.gpus[1]},
        {"listen", "HOST:PORT. Only serve the pages, to one reader.", .string = &bench.listen},
        {"connect", "HOST:PORT. Only read them.", .string = &bench.connect},
        {"result-filename", "Append the result to this file, as a line of JSON.", .string = &bench.result_path},
    };
    CommandFlags flags = {0};
    command_flags_add(&flags, table, COUNT_OF(table));
    int status;
    if (command_flags_parse(&flags, usage, count, arguments, NULL, &status))
        status = run(&bench);
    options_release(&bench.options);
    return status;
}
