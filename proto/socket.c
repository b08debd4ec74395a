#include "proto/socket.h"

#include <errno.h>

#include "proto/link.h"

bool socket_set_option(void *socket, int option, int value)
{
    return zmq_setsockopt(socket, option, &value, sizeof value) == 0;
}

void *socket_open(void *context, int type, int linger_ms, int reconnect_ms)
{
    void *socket = context ? zmq_socket(context, type) : NULL;
    /* These fail only for a value that ZeroMQ does not know. */
    CHECK(!socket ||
          (socket_set_option(socket, ZMQ_LINGER, linger_ms) &&
           socket_set_option(socket, ZMQ_RECONNECT_IVL, reconnect_ms) && socket_set_option(socket, ZMQ_SNDHWM, 0) &&
           socket_set_option(socket, ZMQ_RCVHWM, 0) && socket_set_option(socket, ZMQ_TCP_KEEPALIVE, 1) &&
           (type != ZMQ_ROUTER || socket_set_option(socket, ZMQ_ROUTER_MANDATORY, 1)) &&
           zmq_setsockopt(socket, ZMQ_MAXMSGSIZE, &(int64_t){LINK_MESSAGE_BYTES_MAX}, sizeof(int64_t)) == 0));
    return socket;
}

static int read_option(void *socket, int option)
{
    int value = 0;
    while (zmq_getsockopt(socket, option, &value, &(size_t){sizeof value}) != 0)
        CHECK(errno == EINTR);
    return value;
}

int socket_descriptor(void *socket)
{
    return read_option(socket, ZMQ_FD);
}

bool socket_has_input(void *socket)
{
    return read_option(socket, ZMQ_EVENTS) & ZMQ_POLLIN;
}

bool socket_send_frame(void *socket, zmq_msg_t *frame, bool has_more)
{
    while (zmq_msg_send(frame, socket, ZMQ_DONTWAIT | (has_more ? ZMQ_SNDMORE : 0)) < 0)
        if (errno != EINTR)
            return false;
    return true;
}

bool socket_read_frame(void *socket, zmq_msg_t *frame)
{
    while (zmq_msg_recv(frame, socket, ZMQ_DONTWAIT) < 0)
        if (errno != EINTR)
            return false;
    return true;
}
