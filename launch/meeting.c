#include "launch/meeting.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/peer_address.h"
#include "launch/channel.h"
#include "launch/network.h"

#define LOOPBACK "127.0.0.1"

enum {
    RETRY_MICROSECONDS = 50000,
};

static bool read_address(const char *address, Arena *arena, Meeting *meeting, Error *error)
{
    PeerAddress *parsed = ARENA_NEW(arena, PeerAddress);
    if (!peer_address_parse(text_of(address), parsed, error))
        return error_prefix(error, "--dist-init-addr");
    meeting->host = strcmp(parsed->host, "localhost") == 0 ? LOOPBACK : parsed->host;
    meeting->port = parsed->port;
    /* A host's own name often resolves to loopback there, and to its real address everywhere else. */
    meeting->listen_host = network_is_numeric(meeting->host) ? meeting->host : NULL;
    return true;
}

static bool open_door(Meeting *meeting, Error *error)
{
    meeting->listener = network_listen(meeting->listen_host, meeting->port, error);
    if (meeting->listener < 0 && error->kind == ERROR_NOT_FOUND && !network_is_loopback(meeting->host)) {
        log_warning("%s is not an address of this host, though this is node 0. Listening on every interface.",
                    meeting->host);
        meeting->listen_host = NULL;
        meeting->listener = network_listen(NULL, meeting->port, error);
    }
    if (meeting->listener < 0)
        return error_prefix(error, "--dist-init-addr");
    meeting->host = meeting->listen_host ? meeting->listen_host : LOOPBACK;
    meeting->port = network_port_of(meeting->listener);
    return true;
}

/* The name may not resolve until node 0's host is up, so every kind of failure is tried again. */
static bool find_door(const Options *options, int64_t deadline_ns, Arena *arena, Meeting *meeting, Error *error)
{
    const char *address = network_format_address(meeting->host, meeting->port, arena);
    Route *route = ARENA_NEW(arena, Route);
    for (bool is_first = true; !network_find_route(meeting->host, meeting->port, route, error); is_first = false) {
        if (clock_now_ns() >= deadline_ns)
            return error_prefix(error, "Node 0 did not answer at %s within %g s (--dist-timeout)", address,
                                options->dist_timeout);
        if (is_first)
            log_info("Waiting for node 0 at %s.", address);
        usleep(RETRY_MICROSECONDS);
    }
    meeting->host = route->remote;
    if (!network_is_loopback(route->local))
        meeting->own_host = meeting->listen_host = route->local;
    return true;
}

static bool draw_secret(Arena *arena, Meeting *meeting, Error *error)
{
    uint64_t words[4];
    if (getentropy(words, sizeof words) != 0)
        return error_set(error, ERROR_SYSTEM, "Cannot draw a secret: %s.", strerror(errno));
    meeting->secret = arena_format(arena, "%016lx%016lx%016lx%016lx", words[0], words[1], words[2], words[3]);
    return true;
}

static bool share_invitation(const Options *options, const Node *node, Child *worker, int64_t deadline_ns, Arena *arena,
                             Meeting *meeting, Error *error)
{
    Pb__Order order = PB__ORDER__INIT;
    Pb__Invitation ours = PB__INVITATION__INIT;
    if (node->rank == 0) {
        if (!draw_secret(arena, meeting, error))
            return false;
        ours.n_hosts = meeting->listen_host ? 0 : network_own_hosts(arena, &ours.hosts);
        ours.port = (uint32_t)meeting->port;
        ours.secret = (char *)meeting->secret;
        order.invitation = &ours;
    }
    if (!channel_send(worker->channel, &order.base, error))
        return false;
    if (!channel_wait(worker->channel, deadline_ns))
        return error_set(error, ERROR_UNAVAILABLE, "Not all %d MPI ranks had started within %g s (--dist-timeout).",
                         node->count, options->dist_timeout);
    const Pb__Invitation *invitation = channel_receive(worker->channel, &pb__invitation__descriptor, arena, error);
    if (!invitation)
        return error_set(error, ERROR_UNAVAILABLE, "%s ended before it had joined MPI.", worker->description);

    meeting->secret = invitation->secret;
    meeting->port = (int32_t)invitation->port;
    const char *host = network_choose_host(invitation->hosts, invitation->n_hosts);
    if (host && !options->dist_init_addr)
        meeting->host = host;
    return true;
}

static void read_secret(Meeting *meeting)
{
    const char *secret = getenv("SLUICE_CLUSTER_KEY");
    if (secret && *secret)
        meeting->secret = secret;
    else
        log_warning("SLUICE_CLUSTER_KEY is not set, so the links between nodes are neither authenticated nor "
                    "encrypted. Set it to the same secret on every node.");
}

bool meeting_arrange(const Options *options, const Node *node, Child *mpi_worker, int64_t deadline_ns, Arena *arena,
                     Meeting *meeting, Error *error)
{
    *meeting = (Meeting){
        .host = LOOPBACK,
        .listener = -1,
        .own_host = "",
        .listen_host = node->host_count == node->count ? LOOPBACK : NULL,
    };
    if (options->dist_init_addr && !read_address(options->dist_init_addr, arena, meeting, error))
        return false;
    if (node->rank == 0 && !open_door(meeting, error))
        return false;
    if (!mpi_worker)
        read_secret(meeting);
    else if (!share_invitation(options, node, mpi_worker, deadline_ns, arena, meeting, error))
        return false;
    return node->rank == 0 || find_door(options, deadline_ns, arena, meeting, error);
}
