#include "proto/message.h"

#include "common/error.h"

static void *allocate_in_arena(void *arena, size_t bytes)
{
    return arena_allocate(arena, bytes, 1);
}

static void leave_in_arena(void *arena, void *memory)
{
    (void)arena;
    (void)memory;
}

void *message_unpack(Arena *arena, const ProtobufCMessageDescriptor *type, const void *bytes, size_t length)
{
    ProtobufCAllocator allocator = {allocate_in_arena, leave_in_arena, arena};
    return protobuf_c_message_unpack(type, &allocator, length, bytes);
}

void *message_copy(Arena *arena, const ProtobufCMessage *message)
{
    uint8_t *packed = arena_allocate(arena, protobuf_c_message_get_packed_size(message), 1);
    size_t length = protobuf_c_message_pack(message, packed);
    void *copy = message_unpack(arena, message->descriptor, packed, length);
    CHECK(copy);
    return copy;
}
