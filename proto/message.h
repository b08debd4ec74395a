/* Protobuf messages whose memory is an arena's. */
#pragma once

#include <protobuf-c/protobuf-c.h>

#include "common/arena.h"

/* Returns NULL if the bytes are not a message of that type. The result does not refer to them. */
void *message_unpack(Arena *arena, const ProtobufCMessageDescriptor *type, const void *bytes, size_t length);
/* A deep copy. */
void *message_copy(Arena *arena, const ProtobufCMessage *message) __attribute__((returns_nonnull));
