#include "tests/sim/wire.h"

#include "scheduler_proc/deadline.h"

void wire_post(Wire *wire, const ProtobufCMessage *message, int64_t due_ns)
{
    uint8_t *bytes = memory_allocate(protobuf_c_message_get_packed_size(message), 1);
    size_t length = protobuf_c_message_pack(message, bytes);
    array_push(&wire->packets, (Packet){due_ns, bytes, length});
}

int64_t wire_due_ns(const Wire *wire)
{
    return wire->delivered < wire->packets.count ? wire->packets.items[wire->delivered].due_ns : NO_DEADLINE;
}

void *wire_take(Wire *wire, const ProtobufCMessageDescriptor *type, Arena *arena)
{
    Packet packet = wire->packets.items[wire->delivered++];
    void *message = message_unpack(arena, type, packet.bytes, packet.length);
    free(packet.bytes);
    return message;
}

void wire_cut(Wire *wire)
{
    for (size_t i = wire->delivered; i < wire->packets.count; i++)
        free(wire->packets.items[i].bytes);
    free(wire->packets.items);
    *wire = (Wire){0};
}
