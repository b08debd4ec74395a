#include "tp_worker/transfer/page_server.h"

#include <errno.h>
#include <sys/random.h>

#include "common/disaggregation.h"
#include "common/limits.h"

typedef struct {
    uint64_t line;
    int64_t deadline_ns;
    KvSlice slice;
    Route *route; /* or NULL */
} Client;

struct PageServer {
    Dock *dock;
    uint64_t incarnation;
    bool is_shared;
    MemoryHandle handle;
    uint64_t *plane_offsets;
    ARRAY(Client) clients;
};

static bool share_pool(PageServer *server, Error *error)
{
    Dock *dock = server->dock;
    const KvMap *map = dock->map;
    server->plane_offsets = NEW_ARRAY(uint64_t, map->planes.count);
    for (size_t i = 0; i < map->planes.count; i++)
        server->plane_offsets[i] = (uint64_t)(map->planes.items[i].data - map->allocation);
    if (!dock->copier->share || !dock_may_use(dock, "ipc"))
        return true;
    server->is_shared = dock->copier->share(dock->copier, map->allocation, &server->handle, error);
    if (!server->is_shared && dock_may_use(dock, "zmq"))
        log_warning("KV will not travel through CUDA IPC. %s", error->message);
    return server->is_shared || dock_may_use(dock, "zmq");
}

PageServer *page_server_create(Dock *dock, Error *error)
{
    PageServer *server = NEW(PageServer);
    server->dock = dock;
    if (getentropy(&server->incarnation, sizeof server->incarnation) != 0)
        error_write(error, ERROR_SYSTEM, "Cannot draw a random number: %s.", strerror(errno));
    else if (share_pool(server, error))
        return server;
    page_server_destroy(server);
    return NULL;
}

static void forget_client(PageServer *server, Client *client)
{
    if (client->route)
        server->dock->carrier->disconnect(server->dock->carrier, client->route);
    kv_slice_release(&client->slice);
    *client = server->clients.items[--server->clients.count];
}

void page_server_destroy(PageServer *server)
{
    if (!server)
        return;
    while (server->clients.count)
        forget_client(server, server->clients.items);
    free(server->clients.items);
    free(server->plane_offsets);
    free(server);
}

Pb__PagePort page_server_port(const PageServer *server)
{
    Pb__PagePort port = PB__PAGE_PORT__INIT;
    port.host = (char *)server->dock->topology->host;
    port.port = (uint32_t)switchboard_port(server->dock->board);
    port.incarnation = server->incarnation;
    return port;
}

static void send_opened(PageServer *server, const Client *client)
{
    Pb__SharedPool pool = PB__SHARED_POOL__INIT;
    pool.machine = (char *)server->dock->topology->machine;
    pool.handle = (ProtobufCBinaryData){sizeof server->handle.bytes, server->handle.bytes};
    pool.plane_offsets = server->plane_offsets;
    pool.n_plane_offsets = server->dock->map->planes.count;
    Pb__Opened opened = PB__OPENED__INIT;
    opened.page_count = server->dock->map->page_count;
    opened.shared_pool = server->is_shared ? &pool : NULL;
    opened.has_carrier = client->route != NULL;
    Pb__FromPageServer message = PB__FROM_PAGE_SERVER__INIT;
    message.opened = &opened;
    switchboard_send(server->dock->board, client->line, &message.base, NULL);
}

static Client *open_client(PageServer *server, uint64_t line, const Pb__Open *open, Error *error)
{
    Dock *dock = server->dock;
    if (!open || open->incarnation != server->incarnation) {
        error_write(error, ERROR_UNAVAILABLE, "It does not know this session.");
        return NULL;
    }
    if (open->rank < 0 || open->rank >= open->rank_count || open->rank_count > RANKS_MAX ||
        !kv_map_can_split(dock->map, open->rank_count)) {
        error_write(error, ERROR_BAD_REQUEST, "It has no heads for rank %d of %d.", open->rank, open->rank_count);
        return NULL;
    }
    Client client = {line, .slice = kv_slice_make(dock->map, dock->map->place, (Place){open->rank, open->rank_count})};
    Text address = {(const char *)open->carrier_address.data, open->carrier_address.len};
    if (dock->carrier && address.length && !(client.route = dock->carrier->connect(dock->carrier, address, error)))
        log_warning("%s", error->message);
    send_opened(server, &client);
    array_push(&server->clients, client);
    return &server->clients.items[server->clients.count - 1];
}

static void return_cargo(void *bytes, void *crate)
{
    (void)bytes;
    crate_return(crate);
}

static bool serve_read(Dock *dock, const Client *client, const Pb__Read *read, Error *error)
{
    Band band = kv_slice_band(&client->slice, read->first_piece, READ_BYTES);
    size_t length = read->n_pages * band.page_bytes;
    if (!length || length > dock->crate_bytes || !kv_pages_are_valid(read->pages, read->n_pages, dock->map->page_count))
        return error_set(error, ERROR_BAD_REQUEST, "It was asked for pages that it does not have, or for too many.");
    Crate *crate = dock_lend(dock);
    Cargo cargo = {crate ? crate->bytes : dock->spare, length, crate ? return_cargo : NULL, crate};
    bool ok = kv_slice_copy(&client->slice, band, dock->copier, (KvEnd){dock->map->planes.items, .pages = read->pages},
                            (KvEnd){.packed = cargo.bytes}, read->n_pages, error);
    Pb__FromPageServer message = PB__FROM_PAGE_SERVER__INIT;
    message.has_is_carried = true;
    message.is_carried = crate && client->route && read->has_carrier_tag;
    if (ok)
        switchboard_send(dock->board, client->line, &message.base, message.is_carried ? NULL : &cargo);
    if (ok && crate && message.is_carried) {
        crate->haul = (Haul){.tag = read->carrier_tag, .bytes = crate->bytes, .length = length};
        dock->carrier->send(dock->carrier, client->route, &crate->haul);
    }
    if (crate && (!ok || message.is_carried))
        crate_return(crate);
    return ok;
}

static bool answer(PageServer *server, uint64_t line, const Pb__ToPageServer *message, int64_t now_ns, Error *error)
{
    Client *client = NULL;
    for (size_t i = 0; i < server->clients.count; i++)
        client = server->clients.items[i].line == line ? &server->clients.items[i] : client;
    bool is_new = !client;
    if (is_new && !(client = open_client(server, line, message->open, error)))
        return false;
    client->deadline_ns = now_ns + 2 * disaggregation_patience_ns(server->dock->options);
    if (message->read)
        return serve_read(server->dock, client, message->read, error);
    const Pb__FromPageServer heartbeat = PB__FROM_PAGE_SERVER__INIT;
    if (!is_new)
        switchboard_send(server->dock->board, line, &heartbeat.base, NULL);
    return true;
}

void page_server_advance(PageServer *server, int64_t now_ns)
{
    Switchboard *board = server->dock->board;
    uint64_t line;
    for (const Pb__ToPageServer *message;
         (message = switchboard_receive(board, &pb__to_page_server__descriptor, &line, NULL));) {
        Error error;
        Pb__FromPageServer refusal = PB__FROM_PAGE_SERVER__INIT;
        refusal.refusal = error.message;
        if (!answer(server, line, message, clock_now_ns(), &error))
            switchboard_send(board, line, &refusal.base, NULL);
    }
    for (size_t i = server->clients.count; i-- > 0;)
        if (now_ns >= server->clients.items[i].deadline_ns)
            forget_client(server, &server->clients.items[i]);
}
