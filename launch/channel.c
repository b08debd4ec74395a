#include "launch/channel.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>

#include "common/arithmetic.h"
#include "common/clock.h"
#include "common/memory.h"
#include "proto/message.h"

enum {
    MESSAGE_BYTES_MAX = 16 << 20,
};

static bool send_all(int channel, const void *bytes, size_t length)
{
    for (size_t sent = 0; sent < length;) {
        ssize_t count = send(channel, (const char *)bytes + sent, length - sent, MSG_NOSIGNAL);
        if (count < 0 && errno != EINTR)
            return false;
        sent += (size_t)MAX(count, 0);
    }
    return true;
}

static bool receive_all(int channel, void *bytes, size_t length)
{
    for (size_t received = 0; received < length;) {
        ssize_t count = recv(channel, (char *)bytes + received, length - received, 0);
        if (count == 0 || (count < 0 && errno != EINTR))
            return false;
        received += (size_t)MAX(count, 0);
    }
    return true;
}

bool channel_send(int channel, const ProtobufCMessage *message, Error *error)
{
    uint64_t length = protobuf_c_message_get_packed_size(message);
    uint8_t *bytes = NEW_ARRAY(uint8_t, length + 1);
    protobuf_c_message_pack(message, bytes);
    bool sent = send_all(channel, &length, sizeof length) && send_all(channel, bytes, length);
    if (!sent)
        error_write(error, ERROR_UNAVAILABLE, "A process of this node ended as it started: %s.", strerror(errno));
    free(bytes);
    return sent;
}

bool channel_wait(int channel, int64_t deadline_ns)
{
    for (int64_t left_ns; (left_ns = deadline_ns - clock_now_ns()) > 0;) {
        struct timespec timeout = {left_ns / NS_PER_SECOND, left_ns % NS_PER_SECOND};
        if (ppoll(&(struct pollfd){.fd = channel, .events = POLLIN}, 1, &timeout, NULL) > 0)
            return true;
    }
    return false;
}

void *channel_receive(int channel, const ProtobufCMessageDescriptor *type, Arena *arena, Error *error)
{
    uint64_t length;
    if (receive_all(channel, &length, sizeof length) && length <= MESSAGE_BYTES_MAX) {
        char *bytes = ARENA_ARRAY(arena, char, length + 1);
        if (receive_all(channel, bytes, length))
            return channel_unpack((Text){bytes, length}, type, arena, error);
    }
    error_write(error, ERROR_UNAVAILABLE, "The channel to the supervisor is closed.");
    return NULL;
}

void *channel_unpack(Text bytes, const ProtobufCMessageDescriptor *type, Arena *arena, Error *error)
{
    void *message = message_unpack(arena, type, bytes.bytes, bytes.length);
    if (!message)
        error_write(error, ERROR_BAD_REQUEST, "Received a malformed %s.", type->short_name);
    return message;
}
