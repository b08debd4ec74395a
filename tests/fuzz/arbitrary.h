/* Protobuf messages made from a fuzzer's bytes. Decoding is protobuf-c's work, so these start from what it would
 * deliver: every required field is there, and any value may be in it. Zeros give the plainest message. */
#pragma once

#include <protobuf-c/protobuf-c.h>

#include "common/arena.h"

/* All take their bytes off `input`, and read zeros once it is empty. */
uint8_t arbitrary_byte(Text *input);
void *arbitrary_message(Text *input, const ProtobufCMessageDescriptor *type, Arena *arena);
/* A copy of a sound message, mostly as it is and sometimes with a field or two changed. That gets an exchange further
 * than arbitrary messages would. */
void *arbitrary_variant(Text *input, const ProtobufCMessage *message, Arena *arena);
