#include "tp_worker/transfer/dock.h"

#include <malloc.h>
#include <poll.h>

#include "common/arithmetic.h"
#include "common/disaggregation.h"

enum {
    HAUL_WAIT_MS = 1,                  /* not all of UCX's paths signal their descriptor for everything */
    HEAP_MESSAGE_BYTES_MAX = 16 << 20, /* half of the highest threshold that glibc takes */
};

static bool insists_on(const Dock *dock, const char *transport)
{
    return strcmp(dock->options->disaggregation_transfer_backend, transport) == 0;
}

bool dock_may_use(const Dock *dock, const char *transport)
{
    return insists_on(dock, "auto") || insists_on(dock, transport);
}

/* Without RDMA, UCX has nothing to offer over ZeroMQ. */
static bool open_carrier(Dock *dock, Error *error)
{
    if (!insists_on(dock, "ucx") && !(insists_on(dock, "auto") && carrier_finds_rdma()))
        return true;
    /* UCX leaves shared memory out for routes that must survive a peer's death, unless it is told that it can. */
    setenv("UCX_MM_ERROR_HANDLING", "y", false);
    dock->carrier = carrier_open(error);
    if (!dock->carrier && insists_on(dock, "auto"))
        log_warning("KV will not travel over RDMA. %s", error->message);
    return dock->carrier || insists_on(dock, "auto");
}

static bool make_crates(Dock *dock, Backend *backend, Error *error)
{
    dock->crate_bytes = ROUND_UP(MAX(kv_map_part_bytes(dock->map), READ_BYTES), TENSOR_ALIGNMENT);
    dock->spare = backend->allocate_staging(backend, (CRATE_COUNT + 1) * dock->crate_bytes, error);
    for (size_t i = 0; dock->spare && i < CRATE_COUNT; i++)
        dock->crates[i] = (Crate){.bytes = dock->spare + (i + 1) * dock->crate_bytes, .haul.status = HAUL_DONE};
    return dock->spare != NULL;
}

/* ZeroMQ allocates each message that it receives. Left to itself, the C library returns that memory to the kernel after
 * every few reads, and the next ones fault it in again. */
static void keep_freed_messages(size_t message_bytes)
{
    int bytes = (int)MIN(message_bytes, HEAP_MESSAGE_BYTES_MAX);
    mallopt(M_MMAP_THRESHOLD, 2 * bytes);
    mallopt(M_TRIM_THRESHOLD, CRATE_COUNT * bytes);
}

bool dock_open(Dock *dock, Backend *backend, Error *error)
{
    const Topology *topology = dock->topology;
    dock->copier = backend->open_copier(backend, error);
    if (!dock->copier || !make_crates(dock, backend, error) || !open_carrier(dock, error))
        return false;
    if (insists_on(dock, "ipc") && !dock->copier->share)
        return error_set(error, ERROR_BAD_REQUEST, "--disaggregation-transfer-backend ipc needs a GPU.");
    if (disaggregation_is_decode(dock->options))
        keep_freed_messages(dock->crate_bytes);
    const char *host = *topology->host ? topology->host : dock->options->host;
    dock->board = disaggregation_is_prefill(dock->options) ? switchboard_listen(host, 0, topology->cluster_key, error)
                                                           : switchboard_for_dialling(topology->cluster_key, error);
    return dock->board != NULL;
}

void dock_close(Dock *dock)
{
    switchboard_close(dock->board);
    if (dock->carrier)
        dock->carrier->destroy(dock->carrier);
    if (dock->copier)
        dock->copier->destroy(dock->copier);
}

Crate *dock_lend(Dock *dock)
{
    for (Crate *crate = dock->crates; crate < dock->crates + CRATE_COUNT; crate++)
        if (crate->haul.status != HAUL_UNDER_WAY && !atomic_exchange(&crate->is_lent, true))
            return crate;
    return NULL;
}

void crate_return(Crate *crate)
{
    atomic_store(&crate->is_lent, false);
}

static bool has_hauls(const Dock *dock)
{
    for (const Crate *crate = dock->crates; crate < dock->crates + CRATE_COUNT; crate++)
        if (crate->haul.status == HAUL_UNDER_WAY)
            return true;
    return false;
}

bool dock_wait(Dock *dock, const Link *link, int stop_descriptor)
{
    bool may_sleep = (!dock->carrier || dock->carrier->advance(dock->carrier)) && !(link && link_has_input(link)) &&
                     !switchboard_has_input(dock->board);
    int timeout_ms = has_hauls(dock) ? HAUL_WAIT_MS : (int)(disaggregation_heartbeat_ns(dock->options) / NS_PER_MS);
    struct pollfd watched[] = {{stop_descriptor, .events = POLLIN},
                               {link ? link_descriptor(link) : -1, .events = POLLIN},
                               {switchboard_descriptor(dock->board), .events = POLLIN},
                               {dock->carrier ? dock->carrier->descriptor : -1, .events = POLLIN}};
    poll(watched, COUNT_OF(watched), may_sleep ? timeout_ms : 0);
    return !watched[0].revents;
}
