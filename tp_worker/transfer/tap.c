#include "tp_worker/transfer/tap.h"

#include "common/arithmetic.h"
#include "common/disaggregation.h"

enum {
    READS_IN_FLIGHT_MAX = 4, /* enough for packing, sending and unpacking to overlap */
};

typedef enum {
    READ_QUEUED,
    READ_ASKED,
    READ_LANDING,
} ReadStage;

/* One band of some of an errand's pages. */
typedef struct {
    Band band;
    size_t first_page;
    size_t page_count;
} Parcel;

struct Read {
    ReadStage stage;
    Errand *errand; /* NULL once it is forgotten */
    Parcel parcel;
    Crate *crate; /* where the carrier may put it */
    int64_t deadline_ns;
    TAILQ_ENTRY(Read) entry;
};

void tap_open(Tap *tap, Dock *dock, uint64_t line, const Pb__PagePort *port, KvSlice slice, int64_t now_ns)
{
    *tap = (Tap){dock, line, slice, .deadline_ns = now_ns + disaggregation_patience_ns(dock->options)};
    TAILQ_INIT(&tap->reads);
    Pb__Open open = PB__OPEN__INIT;
    open.incarnation = port->incarnation;
    open.rank = dock->map->place.rank;
    open.rank_count = dock->map->place.count;
    open.has_carrier_address = dock->carrier != NULL;
    if (dock->carrier)
        open.carrier_address =
            (ProtobufCBinaryData){dock->carrier->address.length, (uint8_t *)dock->carrier->address.bytes};
    Pb__ToPageServer message = PB__TO_PAGE_SERVER__INIT;
    message.open = &open;
    switchboard_dial(dock->board, line, port->host, (int32_t)port->port);
    switchboard_send(dock->board, line, &message.base, NULL);
}

static void end_read(Tap *tap, Read *read)
{
    if (read->stage == READ_LANDING)
        tap->dock->carrier->cancel(tap->dock->carrier, &read->crate->haul);
    if (read->crate)
        crate_return(read->crate);
    TAILQ_REMOVE(&tap->reads, read, entry);
    free(read);
}

void tap_close(Tap *tap)
{
    for (Read *read = TAILQ_FIRST(&tap->reads), *next; read; read = next) {
        next = TAILQ_NEXT(read, entry);
        end_read(tap, read);
    }
    if (tap->mapping)
        tap->dock->copier->unmap(tap->dock->copier, tap->mapping);
    free(tap->mapped_planes);
    kv_slice_release(&tap->slice);
    switchboard_hang_up(tap->dock->board, tap->line);
}

/* Choosing the transport */

static bool map_pool(Tap *tap, const Pb__SharedPool *pool)
{
    Error error;
    const Dock *dock = tap->dock;
    MemoryHandle handle;
    if (!pool || !dock->copier->map || strcmp(pool->machine, dock->topology->machine) != 0 ||
        pool->handle.len != sizeof handle.bytes || pool->n_plane_offsets != dock->map->planes.count)
        return false;
    memcpy(handle.bytes, pool->handle.data, sizeof handle.bytes);
    if (!(tap->mapping = dock->copier->map(dock->copier, &handle, &error))) {
        log_warning("KV will not travel through CUDA IPC. %s", error.message);
        return false;
    }
    tap->mapped_planes = NEW_ARRAY(KvPlane, pool->n_plane_offsets);
    for (size_t i = 0; i < pool->n_plane_offsets; i++)
        tap->mapped_planes[i].data = tap->mapping + pool->plane_offsets[i];
    return true;
}

static bool take_opened(Tap *tap, const Pb__Opened *opened, Error *error)
{
    const Dock *dock = tap->dock;
    tap->page_count = opened->page_count;
    tap->uses_carrier = dock->carrier && opened->has_carrier;
    if (!tap->slice.page_bytes)
        tap->transport = "";
    else if (dock_may_use(dock, "ipc") && map_pool(tap, opened->shared_pool))
        tap->transport = "CUDA IPC";
    else if (tap->uses_carrier)
        tap->transport = "UCX";
    else if (dock_may_use(dock, "zmq"))
        tap->transport = "ZeroMQ";
    return tap->transport ||
           error_set(error, ERROR_UNAVAILABLE, "It cannot be reached by --disaggregation-transfer-backend %s.",
                     dock->options->disaggregation_transfer_backend);
}

/* Reading */

static size_t parcel_bytes(Parcel parcel)
{
    return parcel.page_count * parcel.band.page_bytes;
}

static bool copy_in(Tap *tap, Errand *errand, KvEnd source, Parcel parcel, Error *error)
{
    KvEnd own = {tap->dock->map->planes.items, .pages = errand->copy->to_pages + parcel.first_page};
    errand->bytes += parcel_bytes(parcel);
    return kv_slice_copy(&tap->slice, parcel.band, tap->dock->copier, source, own, parcel.page_count, error);
}

static void queue_reads(Tap *tap, Errand *errand, Band band)
{
    size_t page_count = errand->copy->n_from_pages, pages_a_read = MAX(READ_BYTES / band.page_bytes, 1);
    for (size_t first = 0; first < page_count; first += pages_a_read) {
        Read *read = NEW(Read);
        *read = (Read){READ_QUEUED, errand, .parcel = {band, first, MIN(pages_a_read, page_count - first)}};
        TAILQ_INSERT_TAIL(&tap->reads, read, entry);
        errand->open_reads++;
    }
}

bool tap_run(Tap *tap, Errand *errand, Error *error)
{
    const Pb__Copy *copy = errand->copy;
    if (!tap->slice.page_bytes)
        return true;
    if (!tap->transport || !kv_pages_are_valid(copy->from_pages, copy->n_from_pages, tap->page_count))
        return error_set(error, ERROR_BAD_REQUEST, "It does not have the pages that were offered.");
    if (tap->mapping) {
        Parcel all = {kv_slice_band(&tap->slice, 0, SIZE_MAX), 0, copy->n_from_pages};
        return copy_in(tap, errand, (KvEnd){tap->mapped_planes, .pages = copy->from_pages}, all, error);
    }
    for (Band band = {0}; (band = kv_slice_band(&tap->slice, band.end_piece, READ_BYTES)).page_bytes;)
        queue_reads(tap, errand, band);
    return true;
}

void tap_forget(Tap *tap, const Errand *errand)
{
    for (Read *read = TAILQ_FIRST(&tap->reads), *next; read; read = next) {
        next = TAILQ_NEXT(read, entry);
        if (read->errand == errand && read->stage == READ_QUEUED)
            end_read(tap, read);
        else if (read->errand == errand)
            read->errand = NULL;
    }
}

static void ask(Tap *tap, Read *read)
{
    Dock *dock = tap->dock;
    Pb__Read order = PB__READ__INIT;
    order.pages = read->errand->copy->from_pages + read->parcel.first_page;
    order.n_pages = read->parcel.page_count;
    order.has_first_piece = true;
    order.first_piece = (uint32_t)read->parcel.band.first_piece;
    read->stage = READ_ASKED;
    read->crate = tap->uses_carrier ? dock_lend(dock) : NULL;
    if (read->crate) {
        order.has_carrier_tag = true;
        order.carrier_tag = ++dock->tag_count;
        read->crate->haul =
            (Haul){HAUL_DONE, order.carrier_tag, read->crate->bytes, .length = parcel_bytes(read->parcel)};
    }
    Pb__ToPageServer message = PB__TO_PAGE_SERVER__INIT;
    message.read = &order;
    switchboard_send(dock->board, tap->line, &message.base, NULL);
}

static bool unpack(Tap *tap, Read *read, const char *bytes, Error *error)
{
    Errand *errand = read->errand;
    bool ok = !errand || copy_in(tap, errand, (KvEnd){.packed = (char *)bytes}, read->parcel, error);
    if (ok && errand)
        errand->open_reads--;
    end_read(tap, read);
    return ok;
}

static bool take_answer(Tap *tap, bool is_carried, Text cargo, Error *error)
{
    Dock *dock = tap->dock;
    Read *read = TAILQ_FIRST(&tap->reads);
    while (read && read->stage == READ_LANDING)
        read = TAILQ_NEXT(read, entry);
    if (!read || read->stage != READ_ASKED || (is_carried ? !read->crate : cargo.length != parcel_bytes(read->parcel)))
        return error_set(error, ERROR_BAD_REQUEST, "It sent pages that were not asked for.");
    if (!is_carried)
        return unpack(tap, read,
                      dock->copier->needs_staging ? memcpy(dock->spare, cargo.bytes, cargo.length) : cargo.bytes,
                      error);
    read->stage = READ_LANDING;
    read->deadline_ns = tap->deadline_ns;
    dock->carrier->receive(dock->carrier, &read->crate->haul);
    return true;
}

bool tap_take(Tap *tap, const Pb__FromPageServer *message, Text cargo, int64_t now_ns, Error *error)
{
    tap->deadline_ns = now_ns + disaggregation_patience_ns(tap->dock->options);
    if (message->refusal)
        return error_set(error, ERROR_UNAVAILABLE, "%.500s", message->refusal);
    if (message->opened && !tap->transport)
        return take_opened(tap, message->opened, error);
    return !message->has_is_carried || take_answer(tap, message->is_carried, cargo, error);
}

bool tap_advance(Tap *tap, Error *error)
{
    size_t in_flight = 0;
    for (Read *read = TAILQ_FIRST(&tap->reads), *next; read && in_flight < READS_IN_FLIGHT_MAX; read = next) {
        next = TAILQ_NEXT(read, entry);
        HaulStatus status = read->stage == READ_LANDING ? read->crate->haul.status : HAUL_UNDER_WAY;
        if (status == HAUL_FAILED)
            return error_set(error, ERROR_UNAVAILABLE, "UCX lost pages on their way from it.");
        if (read->stage == READ_QUEUED)
            ask(tap, read);
        if (status == HAUL_UNDER_WAY)
            in_flight++;
        else if (!unpack(tap, read, read->crate->bytes, error))
            return false;
    }
    return true;
}

bool tap_beat(Tap *tap, int64_t now_ns, Error *error)
{
    const Read *oldest = TAILQ_FIRST(&tap->reads);
    const Pb__ToPageServer heartbeat = PB__TO_PAGE_SERVER__INIT;
    if (oldest && oldest->stage == READ_LANDING && now_ns >= oldest->deadline_ns)
        return error_set(error, ERROR_UNAVAILABLE, "Its pages do not arrive through UCX (--disaggregation-timeout).");
    if (now_ns >= tap->deadline_ns)
        return error_set(error, ERROR_UNAVAILABLE, "It is silent (--disaggregation-timeout).");
    return switchboard_send(tap->dock->board, tap->line, &heartbeat.base, NULL) ||
           error_set(error, ERROR_UNAVAILABLE, "It has hung up.");
}
