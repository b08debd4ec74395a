#include "bench/tcp_stream.h"

#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <unistd.h>

#include "common/arithmetic.h"
#include "common/memory.h"

enum {
    BUFFER_BYTES = 1 << 20,
};

static int open_socket(const PeerAddress *address, bool listens, Error *error)
{
    char service[16];
    snprintf(service, sizeof service, "%d", address->port);
    struct addrinfo *found;
    int status = getaddrinfo(address->host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (status != 0) {
        error_write(error, ERROR_BAD_REQUEST, "Cannot resolve '%s': %s.", address->host, gai_strerror(status));
        return -1;
    }
    int descriptor = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    bool ok = descriptor >= 0 && setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
              (listens ? bind(descriptor, found->ai_addr, found->ai_addrlen) == 0 && listen(descriptor, 1) == 0
                       : connect(descriptor, found->ai_addr, found->ai_addrlen) == 0);
    if (!ok)
        error_write(error, ERROR_UNAVAILABLE, "Cannot %s %s: %s.", listens ? "listen at" : "connect to",
                    peer_address_name(address).text, strerror(errno));
    if (!ok && descriptor >= 0)
        close(descriptor);
    freeaddrinfo(found);
    return ok ? descriptor : -1;
}

int tcp_stream_listen(PeerAddress *address, Error *error)
{
    int listener = open_socket(address, true, error);
    struct sockaddr_in6 bound = {0}; /* both families keep the port in the same place */
    if (listener >= 0 && getsockname(listener, (struct sockaddr *)&bound, &(socklen_t){sizeof bound}) == 0)
        address->port = ntohs(bound.sin6_port);
    return listener;
}

int tcp_stream_accept(int listener, Error *error)
{
    int connection = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (connection < 0)
        error_write(error, ERROR_SYSTEM, "Cannot accept a connection: %s.", strerror(errno));
    close(listener);
    return connection;
}

int tcp_stream_connect(const PeerAddress *address, Error *error)
{
    return open_socket(address, false, error);
}

static bool move(int connection, char *bytes, size_t length, bool sends, Error *error)
{
    while (length) {
        ssize_t moved = sends ? send(connection, bytes, length, MSG_NOSIGNAL) : recv(connection, bytes, length, 0);
        if (moved <= 0)
            return error_set(error, ERROR_UNAVAILABLE, "The other side has gone: %s.", strerror(moved ? errno : EPIPE));
        bytes += moved;
        length -= (size_t)moved;
    }
    return true;
}

bool tcp_stream_send(int connection, const void *bytes, size_t length, Error *error)
{
    return move(connection, (char *)bytes, length, true, error);
}

bool tcp_stream_receive(int connection, void *bytes, size_t length, Error *error)
{
    return move(connection, bytes, length, false, error);
}

static bool move_filler(int connection, size_t length, bool sends, Error *error)
{
    char *buffer = memset(memory_allocate(BUFFER_BYTES, 1), 1, BUFFER_BYTES);
    bool ok = true;
    for (size_t done = 0; ok && done < length; done += BUFFER_BYTES)
        ok = move(connection, buffer, MIN(length - done, BUFFER_BYTES), sends, error);
    free(buffer);
    return ok;
}

bool tcp_stream_pour(int connection, size_t length, Error *error)
{
    return move_filler(connection, length, true, error);
}

bool tcp_stream_drain(int connection, size_t length, Error *error)
{
    return move_filler(connection, length, false, error);
}
