#include "tp_worker/comm/zmq_peers.h"

#include "common/clock.h"
#include "common/memory.h"
#include "proto/link.h"

#define LOSS_CHECK_INTERVAL_NS (200 * NS_PER_MS)

typedef struct {
    Peers base;
    Link *link;
    double timeout_seconds;
    Arena arena;  /* what the current collective has received */
    Text *shares; /* by the rank that sent it; its bytes are NULL until then */
} ZmqPeers;

/* The first rank that the current collective still waits for, at or after `from`; the rank count if there is none. */
static int32_t next_awaited(const ZmqPeers *peers, int32_t from)
{
    int32_t end = peers->base.rank == 0 ? peers->base.count : 1;
    for (int32_t rank = from; rank < end; rank++)
        if (rank != peers->base.rank && !peers->shares[rank].bytes)
            return rank;
    return peers->base.count;
}

static bool check_awaited(ZmqPeers *peers, int64_t start_ns, Error *error)
{
    for (int32_t rank = next_awaited(peers, 0); rank < peers->base.count; rank = next_awaited(peers, rank + 1))
        if (link_is_lost(peers->link, peers->base.rank == 0 ? rank : LINK_BINDER) && !link_has_input(peers->link))
            return error_set(error, ERROR_UNAVAILABLE, "Rank %d has left, while rank %d waited for it.", rank,
                             peers->base.rank);
    if (peers->timeout_seconds > 0 && clock_seconds_since(start_ns) >= peers->timeout_seconds)
        return error_set(error, ERROR_UNAVAILABLE, "Rank %d heard nothing from rank %d for %g s.", peers->base.rank,
                         next_awaited(peers, 0), peers->timeout_seconds);
    return true;
}

static bool keep_share(ZmqPeers *peers, int32_t sender, Text share, size_t bytes, Error *error)
{
    int32_t rank = sender == LINK_BINDER ? 0 : sender;
    if (next_awaited(peers, rank) != rank)
        return error_set(error, ERROR_SYSTEM, "Rank %d is out of step with rank %d.", rank, peers->base.rank);
    if (share.length != bytes)
        return error_set(error, ERROR_SYSTEM, "Rank %d sent %zu bytes where rank %d expected %zu.", rank, share.length,
                         peers->base.rank, bytes);
    peers->shares[rank] = share;
    return true;
}

/* Rank 0 receives `bytes` from each of the others, and they from rank 0. */
static bool receive_shares(ZmqPeers *peers, size_t bytes, Error *error)
{
    arena_reset(&peers->arena);
    memset(peers->shares, 0, (size_t)peers->base.count * sizeof *peers->shares);
    int64_t start_ns = clock_now_ns();
    while (next_awaited(peers, 0) < peers->base.count) {
        int32_t sender;
        Text share;
        LinkStatus status = link_receive_bytes(peers->link, &peers->arena, &share, &sender, error);
        if (status == LINK_FAILED || (status == LINK_RECEIVED && !keep_share(peers, sender, share, bytes, error)))
            return false;
        if (status == LINK_EMPTY && !link_wait(&peers->link, 1, -1, LOSS_CHECK_INTERVAL_NS) &&
            !check_awaited(peers, start_ns, error))
            return false;
    }
    return true;
}

static bool send_to_others(ZmqPeers *peers, const void *result, size_t bytes, Error *error)
{
    for (int32_t rank = 1; rank < peers->base.count; rank++)
        if (!link_send_bytes(peers->link, rank, result, bytes, error))
            return error_prefix(error, "Rank %d is lost", rank);
    return true;
}

/* The whole of a collective, for a rank other than 0. */
static bool trade(ZmqPeers *peers, const void *mine, size_t bytes, void *result, size_t result_bytes, Error *error)
{
    if (!link_send_bytes(peers->link, LINK_BINDER, mine, bytes, error) || !receive_shares(peers, result_bytes, error))
        return false;
    if (result_bytes)
        memcpy(result, peers->shares[0].bytes, result_bytes);
    return true;
}

static bool all_gather(Peers *base, const void *mine, size_t bytes, void *all, Error *error)
{
    ZmqPeers *peers = (ZmqPeers *)base;
    size_t all_bytes = bytes * (size_t)base->count;
    if (base->rank != 0)
        return trade(peers, mine, bytes, all, all_bytes, error);
    if (!receive_shares(peers, bytes, error))
        return false;
    for (int32_t rank = 0; bytes && rank < base->count; rank++)
        memmove((char *)all + (size_t)rank * bytes, rank ? peers->shares[rank].bytes : mine, bytes);
    return send_to_others(peers, all, all_bytes, error);
}

static void add_values(float *restrict sums, const float *restrict values, size_t count)
{
    for (size_t i = 0; i < count; i++)
        sums[i] += values[i];
}

static bool all_reduce(Peers *base, float *values, size_t value_count, Error *error)
{
    ZmqPeers *peers = (ZmqPeers *)base;
    size_t bytes = value_count * sizeof *values;
    if (base->rank != 0)
        return trade(peers, values, bytes, values, bytes, error);
    if (!receive_shares(peers, bytes, error))
        return false;
    for (int32_t rank = 1; rank < base->count; rank++)
        add_values(values, (const float *)peers->shares[rank].bytes, value_count);
    return send_to_others(peers, values, bytes, error);
}

static void destroy(Peers *base)
{
    ZmqPeers *peers = (ZmqPeers *)base;
    link_close(peers->link);
    arena_release(&peers->arena);
    free(peers->shares);
    free(peers);
}

Peers *zmq_peers_create(const Topology *topology, double timeout_seconds, Error *error)
{
    ZmqPeers *peers = NEW(ZmqPeers);
    *peers = (ZmqPeers){
        .base = {topology->rank, topology->rank_count, all_gather, all_reduce, destroy},
        .link = topology->rank == 0 ? link_bind(&topology->peers, topology->rank_count, error)
                                    : link_connect(&topology->peers, topology->rank, error),
        .timeout_seconds = timeout_seconds,
        .shares = NEW_ARRAY(Text, topology->rank_count),
    };
    char nothing;
    if (peers->link && all_gather(&peers->base, "", 0, &nothing, error))
        return &peers->base;
    destroy(&peers->base);
    return NULL;
}
