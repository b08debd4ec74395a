/* Messages over the socket pair between a supervisor and one of its processes. Unlike a command line or an
 * environment, it shows no secret to `ps`. Every call blocks. */
#pragma once

#include <protobuf-c/protobuf-c.h>

#include "common/arena.h"
#include "common/error.h"

bool channel_send(int channel, const ProtobufCMessage *message, Error *error);

/* Returns false if neither a message nor the other side's end has come by the deadline. */
bool channel_wait(int channel, int64_t deadline_ns);
/* Returns a message of `type` that lives in `arena`, or NULL. */
void *channel_receive(int channel, const ProtobufCMessageDescriptor *type, Arena *arena, Error *error);

/* For bytes that came another way. */
void *channel_unpack(Text bytes, const ProtobufCMessageDescriptor *type, Arena *arena, Error *error);
