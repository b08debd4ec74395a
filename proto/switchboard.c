/* Both ends are ROUTER sockets, and a line's number is its routing id. */
#include "proto/switchboard.h"

#include <errno.h>
#include <netdb.h>

#include "common/memory.h"
#include "proto/link_guard.h"
#include "proto/message.h"
#include "proto/socket.h"

enum {
    NO_RECONNECTING = -1,
    ANSWERED_ID_BYTES = 5, /* the ids that ZeroMQ makes up */
    DIALLED_MARK = 'L',    /* ours must not start with a zero byte, as those do */
};

typedef struct {
    uint8_t bytes[1 + sizeof(uint64_t)];
    size_t length;
} RoutingId;

typedef struct {
    uint64_t line;
    char *endpoint;
} Dialled;

struct Switchboard {
    bool listens;
    void *context;
    void *socket;
    LinkGuard *guard;
    ARRAY(Dialled) dialled;
    Arena arena; /* the last message received */
    zmq_msg_t cargo;
};

/* With IPv6 on, ZeroMQ looks up a name's IPv6 address alone, so it is on only for such an address. */
static char *aim_at(const Switchboard *board, const char *host, int32_t port)
{
    bool is_ipv6 = strchr(host, ':') != NULL;
    socket_set_option(board->socket, ZMQ_IPV6, is_ipv6);
    return string_format(is_ipv6 ? "tcp://[%s]:%d" : "tcp://%s:%d", host, port);
}

static Switchboard *open_board(const char *name, const char *secret, bool listens, Error *error)
{
    Switchboard *board = NEW(Switchboard);
    board->listens = listens;
    zmq_msg_init(&board->cargo);
    board->context = zmq_ctx_new();
    board->socket = socket_open(board->context, ZMQ_ROUTER, 0, NO_RECONNECTING);
    if (board->socket)
        board->guard = link_guard_start(board->context, board->socket, &(Address){name, -1, secret}, listens, error);
    else
        error_write(error, ERROR_SYSTEM, "Cannot open a socket for %s: %s.", name, zmq_strerror(errno));
    if (board->guard)
        return board;
    switchboard_close(board);
    return NULL;
}

/* ZeroMQ would take a name for that of an interface. IPv4 goes first, as it does for those who dial. */
static bool find_address(const char *host, char numeric[NI_MAXHOST], Error *error)
{
    struct addrinfo *found;
    int status = getaddrinfo(*host ? host : "0.0.0.0", NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (status == 0) {
        const struct addrinfo *chosen = found;
        while (chosen->ai_family != AF_INET && chosen->ai_next)
            chosen = chosen->ai_next;
        status = getnameinfo(chosen->ai_addr, chosen->ai_addrlen, numeric, NI_MAXHOST, NULL, 0, NI_NUMERICHOST);
        freeaddrinfo(found);
    }
    return status == 0 ||
           error_set(error, ERROR_BAD_REQUEST, "Cannot resolve the host name '%s': %s.", host, gai_strerror(status));
}

Switchboard *switchboard_listen(const char *host, int32_t port, const char *secret, Error *error)
{
    char numeric[NI_MAXHOST];
    Switchboard *board = find_address(host, numeric, error) ? open_board(numeric, secret, true, error) : NULL;
    if (!board)
        return NULL;
    char *endpoint = aim_at(board, numeric, port);
    if (zmq_bind(board->socket, endpoint) != 0) {
        error_write(error, ERROR_UNAVAILABLE, "Cannot listen on port %d of %s: %s.", port, numeric,
                    zmq_strerror(errno));
        switchboard_close(board);
        board = NULL;
    }
    free(endpoint);
    return board;
}

Switchboard *switchboard_for_dialling(const char *secret, Error *error)
{
    return open_board("a prefill server", secret, false, error);
}

void switchboard_close(Switchboard *board)
{
    if (!board)
        return;
    zmq_msg_close(&board->cargo);
    link_guard_close(board->guard, board->context, board->socket);
    for (size_t i = 0; i < board->dialled.count; i++)
        free(board->dialled.items[i].endpoint);
    free(board->dialled.items);
    arena_release(&board->arena);
    free(board);
}

int32_t switchboard_port(const Switchboard *board)
{
    char endpoint[NI_MAXHOST];
    CHECK(zmq_getsockopt(board->socket, ZMQ_LAST_ENDPOINT, endpoint, &(size_t){sizeof endpoint}) == 0);
    const char *colon = strrchr(endpoint, ':');
    return colon ? (int32_t)strtol(colon + 1, NULL, 10) : 0;
}

static RoutingId id_of(const Switchboard *board, uint64_t line)
{
    RoutingId id = {{board->listens ? 0 : DIALLED_MARK}, board->listens ? ANSWERED_ID_BYTES : sizeof id.bytes};
    for (size_t i = 1; i < id.length; i++, line >>= 8)
        id.bytes[i] = (uint8_t)line;
    return id;
}

/* A caller may have chosen an id of its own, which then names no line. */
static bool read_line(const Switchboard *board, zmq_msg_t *frame, uint64_t *line)
{
    RoutingId expected = id_of(board, 0);
    const uint8_t *bytes = zmq_msg_data(frame);
    if (zmq_msg_size(frame) != expected.length || bytes[0] != expected.bytes[0])
        return false;
    *line = 0;
    for (size_t i = expected.length - 1; i > 0; i--)
        *line = *line << 8 | bytes[i];
    return true;
}

void switchboard_dial(Switchboard *board, uint64_t line, const char *host, int32_t port)
{
    RoutingId id = id_of(board, line);
    char *endpoint = aim_at(board, host, port);
    if (zmq_setsockopt(board->socket, ZMQ_CONNECT_ROUTING_ID, id.bytes, id.length) == 0 &&
        zmq_connect(board->socket, endpoint) == 0)
        array_push(&board->dialled, (Dialled){line, endpoint});
    else
        free(endpoint);
}

void switchboard_hang_up(Switchboard *board, uint64_t line)
{
    for (size_t i = 0; i < board->dialled.count; i++) {
        Dialled dialled = board->dialled.items[i];
        if (dialled.line == line) {
            zmq_disconnect(board->socket, dialled.endpoint);
            free(dialled.endpoint);
            board->dialled.items[i] = board->dialled.items[--board->dialled.count];
            return;
        }
    }
}

static void copy_into_frame(zmq_msg_t *frame, const void *bytes, size_t length)
{
    CHECK(zmq_msg_init_size(frame, length) == 0);
    memcpy(zmq_msg_data(frame), bytes, length);
}

bool switchboard_send(Switchboard *board, uint64_t line, const ProtobufCMessage *message, const Cargo *cargo)
{
    zmq_msg_t frames[3];
    RoutingId id = id_of(board, line);
    copy_into_frame(&frames[0], id.bytes, id.length);
    CHECK(zmq_msg_init_size(&frames[1], protobuf_c_message_get_packed_size(message)) == 0);
    protobuf_c_message_pack(message, zmq_msg_data(&frames[1]));
    if (cargo && cargo->release)
        CHECK(zmq_msg_init_data(&frames[2], cargo->bytes, cargo->length, cargo->release, cargo->context) == 0);
    else if (cargo)
        copy_into_frame(&frames[2], cargo->bytes, cargo->length);

    bool ok = true;
    for (size_t i = 0, count = cargo ? 3 : 2; i < count; i++) {
        ok = ok && socket_send_frame(board->socket, &frames[i], i + 1 < count);
        zmq_msg_close(&frames[i]);
    }
    return ok;
}

void *switchboard_receive(Switchboard *board, const ProtobufCMessageDescriptor *type, uint64_t *line, Text *cargo)
{
    zmq_msg_t *frame = &board->cargo;
    while (socket_read_frame(board->socket, frame)) {
        arena_reset(&board->arena);
        bool is_named = read_line(board, frame, line);
        void *message = NULL;
        size_t count = 0;
        for (; zmq_msg_more(frame) && socket_read_frame(board->socket, frame); count++)
            if (count == 0 && is_named)
                message = message_unpack(&board->arena, type, zmq_msg_data(frame), zmq_msg_size(frame));
        if (cargo)
            *cargo = (Text){zmq_msg_data(frame), count == 2 ? zmq_msg_size(frame) : 0};
        if (message)
            return message;
    }
    return NULL;
}

int switchboard_descriptor(const Switchboard *board)
{
    return socket_descriptor(board->socket);
}

bool switchboard_has_input(const Switchboard *board)
{
    return socket_has_input(board->socket);
}
