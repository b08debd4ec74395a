/* The binder is a ROUTER and the others are DEALERs. A message is one frame. The binder also sends probes, which are
 * two empty frames and are never delivered: a send is the only way to learn that a ROUTER's peer has gone. */
#include "proto/link.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/random.h>

#include "common/arithmetic.h"
#include "common/clock.h"
#include "common/memory.h"
#include "proto/link_guard.h"
#include "proto/message.h"
#include "proto/socket.h"

enum {
    PROTOCOL_VERSION = 4,
    LINGER_MS = 500,
    RECONNECT_MS = 20,
    WAIT_LINKS_MAX = 8,
    IDENTITY_MARK = 'S', /* ZeroMQ keeps identities that start with a zero byte for itself */
};

/* The random part tells apart two processes that claim one number. ZeroMQ would ignore the second in silence. */
typedef struct __attribute__((packed)) {
    uint8_t mark;
    int32_t number;
    int32_t life;
    uint64_t incarnation;
} Identity;

struct Link {
    char *endpoint;
    void *context;
    void *socket;
    LinkGuard *guard;
    int32_t peer_count;
    Identity *peers; /* the binder's; zeroed until that peer is heard from */
};

static bool socket_error(const Link *link, const char *action, Error *error)
{
    return error_set(error, ERROR_SYSTEM, "Cannot %s %s: %s.", action, link->endpoint, zmq_strerror(errno));
}

static bool open_socket(Link *link, const Address *address, int type, Error *error)
{
    link->endpoint = string_copy(address->endpoint);
    link->context = zmq_ctx_new();
    link->socket = socket_open(link->context, type, LINGER_MS, RECONNECT_MS);
    /* With IPv6 on, ZeroMQ looks up a name's IPv6 address alone, so it is on only for such an address. */
    bool is_ipv6 = strchr(address->endpoint, '[') != NULL;
    if (!link->socket || !socket_set_option(link->socket, ZMQ_IPV6, is_ipv6))
        return socket_error(link, "open a socket for", error);
    link->guard = link_guard_start(link->context, link->socket, address, type == ZMQ_ROUTER, error);
    return link->guard != NULL;
}

static bool adopt_listener(const Link *link, int listener)
{
    return fcntl(listener, F_SETFL, fcntl(listener, F_GETFL) | O_NONBLOCK) == 0 &&
           socket_set_option(link->socket, ZMQ_USE_FD, listener);
}

static bool bind_socket(const Link *link, int listener, Error *error)
{
    if ((listener >= 0 && !adopt_listener(link, listener)) || zmq_bind(link->socket, link->endpoint) != 0)
        return socket_error(link, "listen at", error);
    return true;
}

static bool connect_socket(const Link *link, int32_t own_number, int32_t life, Error *error)
{
    uint64_t incarnation;
    if (getentropy(&incarnation, sizeof incarnation) != 0)
        return socket_error(link, "draw an identity for", error);
    Identity identity = {IDENTITY_MARK, own_number, life, incarnation};
    if (zmq_setsockopt(link->socket, ZMQ_ROUTING_ID, &identity, sizeof identity) != 0 ||
        zmq_connect(link->socket, link->endpoint) != 0)
        return socket_error(link, "connect to", error);
    return true;
}

Link *link_bind(const Address *address, int32_t peer_count, Error *error)
{
    Link *link = NEW(Link);
    link->peer_count = peer_count;
    link->peers = NEW_ARRAY(Identity, peer_count);
    if (open_socket(link, address, ZMQ_ROUTER, error) && bind_socket(link, address->listener, error))
        return link;
    link_close(link);
    return NULL;
}

Link *link_connect(const Address *address, int32_t own_number, Error *error)
{
    return link_connect_again(address, own_number, 0, error);
}

Link *link_connect_again(const Address *address, int32_t own_number, int32_t life, Error *error)
{
    Link *link = NEW(Link);
    if (open_socket(link, address, ZMQ_DEALER, error) && connect_socket(link, own_number, life, error))
        return link;
    link_close(link);
    return NULL;
}

void link_close(Link *link)
{
    if (!link)
        return;
    link_guard_close(link->guard, link->context, link->socket);
    free(link->peers);
    free(link->endpoint);
    free(link);
}

/* Sending */

static bool send_leading_frame(const Link *link, const void *bytes, size_t length)
{
    while (zmq_send(link->socket, bytes, length, ZMQ_SNDMORE | ZMQ_DONTWAIT) < 0)
        if (errno != EINTR)
            return false;
    return true;
}

static bool address_peer(const Link *link, int32_t peer, Error *error)
{
    if (!link->peers)
        return true;
    CHECK(peer >= 0 && peer < link->peer_count);
    if (!link->peers[peer].mark)
        return error_set(error, ERROR_UNAVAILABLE, "Peer %d has not connected to %s.", peer, link->endpoint);
    if (send_leading_frame(link, &link->peers[peer], sizeof(Identity)))
        return true;
    if (errno == EHOSTUNREACH || errno == EAGAIN)
        return error_set(error, ERROR_UNAVAILABLE, "Peer %d has left %s.", peer, link->endpoint);
    return socket_error(link, "send on", error);
}

/* Closes `frame` whether or not it is sent. */
static bool send_frame(const Link *link, int32_t peer, zmq_msg_t *frame, Error *error)
{
    bool ok = address_peer(link, peer, error) &&
              (socket_send_frame(link->socket, frame, false) || socket_error(link, "send on", error));
    zmq_msg_close(frame);
    return ok;
}

static bool make_frame(const Link *link, zmq_msg_t *frame, size_t length, Error *error)
{
    if (length > LINK_MESSAGE_BYTES_MAX)
        return error_set(error, ERROR_BAD_REQUEST, "A message of %zu bytes is larger than the limit of %d.", length,
                         LINK_MESSAGE_BYTES_MAX);
    return zmq_msg_init_size(frame, length) == 0 || socket_error(link, "make a message for", error);
}

static bool pack_frame(const Link *link, zmq_msg_t *frame, const ProtobufCMessage *message, Error *error)
{
    if (!make_frame(link, frame, protobuf_c_message_get_packed_size(message), error))
        return false;
    protobuf_c_message_pack(message, zmq_msg_data(frame));
    return true;
}

bool link_send(Link *link, int32_t peer, const ProtobufCMessage *message, Error *error)
{
    zmq_msg_t frame;
    return pack_frame(link, &frame, message, error) && send_frame(link, peer, &frame, error);
}

bool link_broadcast(Link *link, int32_t first_peer, int32_t peer_count, const ProtobufCMessage *message, Error *error)
{
    zmq_msg_t packed;
    CHECK(link->peers);
    if (!pack_frame(link, &packed, message, error))
        return false;
    bool ok = true;
    /* One peer that has left must not keep the others from hearing, say, that they are to shut down. */
    for (int32_t peer = first_peer; peer < first_peer + peer_count; peer++) {
        zmq_msg_t shared;
        zmq_msg_init(&shared);
        zmq_msg_copy(&shared, &packed);
        ok = send_frame(link, peer, &shared, error) && ok;
    }
    zmq_msg_close(&packed);
    return ok;
}

bool link_send_bytes(Link *link, int32_t peer, const void *bytes, size_t length, Error *error)
{
    zmq_msg_t frame;
    if (!make_frame(link, &frame, length, error))
        return false;
    if (length)
        memcpy(zmq_msg_data(&frame), bytes, length);
    return send_frame(link, peer, &frame, error);
}

bool link_is_lost(Link *link, int32_t peer)
{
    if (!link->peers)
        return link_guard_saw_loss(link->guard);
    CHECK(peer >= 0 && peer < link->peer_count);
    if (!link->peers[peer].mark)
        return false;
    Error ignored;
    return !address_peer(link, peer, &ignored) || !send_leading_frame(link, "", 0) ||
           zmq_send(link->socket, "", 0, ZMQ_DONTWAIT) < 0;
}

/* Receiving */

static LinkStatus read_frame(const Link *link, zmq_msg_t *frame, Error *error)
{
    if (socket_read_frame(link->socket, frame))
        return LINK_RECEIVED;
    if (errno == EAGAIN)
        return LINK_EMPTY;
    socket_error(link, "receive on", error);
    return LINK_FAILED;
}

/* Returns how many frames followed `frame`, which is left holding the last of them. */
static size_t read_last_frame(const Link *link, zmq_msg_t *frame, Error *error)
{
    size_t count = 0;
    while (zmq_msg_more(frame) && read_frame(link, frame, error) == LINK_RECEIVED)
        count++;
    return count;
}

static bool is_outlived(const Link *link, const Identity *sender)
{
    return sender->mark == IDENTITY_MARK && sender->number >= 0 && sender->number < link->peer_count &&
           sender->life < link->peers[sender->number].life;
}

static bool recognize(Link *link, const Identity *sender, Error *error)
{
    if (sender->mark != IDENTITY_MARK)
        return error_set(error, ERROR_BAD_REQUEST, "Something other than Sluice sent a message to %s.", link->endpoint);
    if (sender->number < 0 || sender->number >= link->peer_count)
        return error_set(error, ERROR_BAD_REQUEST, "A peer at %s claims number %d, but they run from 0 to %d.",
                         link->endpoint, sender->number, link->peer_count - 1);
    Identity *known = &link->peers[sender->number];
    if (known->mark && known->life == sender->life && known->incarnation != sender->incarnation)
        return error_set(error, ERROR_BAD_REQUEST, "Two peers at %s claim number %d.", link->endpoint, sender->number);
    *known = *sender;
    return true;
}

static LinkStatus refuse_parts(const Link *link, Error *error)
{
    error_write(error, ERROR_BAD_REQUEST, "A peer at %s sent a message of several parts.", link->endpoint);
    return LINK_FAILED;
}

static LinkStatus receive_as_binder(Link *link, zmq_msg_t *frame, int32_t *peer, Error *error)
{
    Identity sender;
    size_t part_count;
    do {
        LinkStatus status = read_frame(link, frame, error);
        if (status != LINK_RECEIVED)
            return status;
        sender = (Identity){0};
        if (zmq_msg_size(frame) == sizeof sender)
            memcpy(&sender, zmq_msg_data(frame), sizeof sender);
        part_count = read_last_frame(link, frame, error);
    } while (is_outlived(link, &sender));
    if (!recognize(link, &sender, error))
        return LINK_FAILED;
    *peer = sender.number;
    return part_count == 1 ? LINK_RECEIVED : refuse_parts(link, error);
}

static LinkStatus receive_from_binder(const Link *link, zmq_msg_t *frame, Error *error)
{
    for (;;) {
        LinkStatus status = read_frame(link, frame, error);
        if (status != LINK_RECEIVED || !zmq_msg_more(frame))
            return status;
        bool is_probe = read_last_frame(link, frame, error) == 1 && zmq_msg_size(frame) == 0;
        if (!is_probe)
            return refuse_parts(link, error);
    }
}

/* The caller closes `frame`, whatever the status. */
static LinkStatus receive_frame(Link *link, zmq_msg_t *frame, int32_t *peer, Error *error)
{
    int32_t sender = link->peers ? LINK_STRANGER : LINK_BINDER;
    zmq_msg_init(frame);
    LinkStatus status =
        link->peers ? receive_as_binder(link, frame, &sender, error) : receive_from_binder(link, frame, error);
    if (peer)
        *peer = sender;
    return status;
}

LinkStatus link_receive(Link *link, const ProtobufCMessageDescriptor *type, Arena *arena, ProtobufCMessage **message,
                        int32_t *peer, Error *error)
{
    zmq_msg_t frame;
    LinkStatus status = receive_frame(link, &frame, peer, error);
    if (status == LINK_RECEIVED) {
        *message = message_unpack(arena, type, zmq_msg_data(&frame), zmq_msg_size(&frame));
        if (!*message) {
            error_write(error, ERROR_BAD_REQUEST, "A peer at %s sent %zu bytes that are not a valid %s.",
                        link->endpoint, zmq_msg_size(&frame), type->short_name);
            status = LINK_FAILED;
        }
    }
    zmq_msg_close(&frame);
    return status;
}

LinkStatus link_receive_bytes(Link *link, Arena *arena, Text *bytes, int32_t *peer, Error *error)
{
    zmq_msg_t frame;
    LinkStatus status = receive_frame(link, &frame, peer, error);
    if (status == LINK_RECEIVED)
        *bytes = arena_text(arena, (Text){zmq_msg_data(&frame), zmq_msg_size(&frame)});
    zmq_msg_close(&frame);
    return status;
}

/* Waiting */

bool link_wait(Link *const *links, size_t count, int descriptor, int64_t timeout_ns)
{
    zmq_pollitem_t items[WAIT_LINKS_MAX + 1];
    CHECK(count <= WAIT_LINKS_MAX);
    for (size_t i = 0; i < count; i++)
        items[i] = (zmq_pollitem_t){.socket = links[i]->socket, .events = ZMQ_POLLIN};
    if (descriptor >= 0)
        items[count++] = (zmq_pollitem_t){.fd = descriptor, .events = ZMQ_POLLIN};
    long timeout_ms = timeout_ns < 0 ? -1 : DIVIDE_UP(MIN(timeout_ns, INT32_MAX * NS_PER_MS), NS_PER_MS);
    return zmq_poll(items, (int)count, timeout_ms) > 0;
}

int link_descriptor(const Link *link)
{
    return socket_descriptor(link->socket);
}

bool link_has_input(const Link *link)
{
    return socket_has_input(link->socket);
}

/* The handshake */

Pb__Build link_build(void)
{
    Pb__Build build = PB__BUILD__INIT;
    build.protocol = PROTOCOL_VERSION;
    build.version = SLUICE_VERSION;
    return build;
}

bool link_check_build(const Pb__Build *theirs, const char *peer_name, Error *error)
{
    Pb__Build ours = link_build();
    if (theirs->protocol == ours.protocol && strcmp(theirs->version, ours.version) == 0)
        return true;
    return error_set(error, ERROR_BAD_REQUEST,
                     "The build differs: %s runs Sluice %.64s (protocol %u), and this is Sluice %s (protocol %u).",
                     peer_name, theirs->version, theirs->protocol, ours.version, ours.protocol);
}
