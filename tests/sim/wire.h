/* Packed messages on their way, which arrive in order. Empty when zeroed. */
#pragma once

#include "common/memory.h"
#include "proto/message.h"

typedef struct {
    int64_t due_ns;
    uint8_t *bytes;
    size_t length;
} Packet;

typedef struct {
    ARRAY(Packet) packets;
    size_t delivered;
} Wire;

void wire_post(Wire *wire, const ProtobufCMessage *message, int64_t due_ns);
/* Of the next message, or NO_DEADLINE. */
int64_t wire_due_ns(const Wire *wire);
void *wire_take(Wire *wire, const ProtobufCMessageDescriptor *type, Arena *arena);
/* Loses what is on it. */
void wire_cut(Wire *wire);
