/* Protobuf messages over ZeroMQ, between servers that come and go. Where a Link has a fixed set of peers, a switchboard
 * has any number of lines, which it either answers or dials.
 *
 * A line is one TCP connection and is never made again, so its messages arrive whole, once and in order until it ends.
 * A line that is cut or never connects looks quiet; the protocols above have heartbeats. A switchboard belongs to one
 * thread, and nothing here blocks. */
#pragma once

#include <protobuf-c/protobuf-c.h>

#include "common/arena.h"
#include "common/error.h"

typedef struct Switchboard Switchboard;

/* With a secret, lines are encrypted, and only holders of the same secret get through. An empty host is every
 * interface, and port 0 is any free one. */
Switchboard *switchboard_listen(const char *host, int32_t port, const char *secret, Error *error);
Switchboard *switchboard_for_dialling(const char *secret, Error *error);
void switchboard_close(Switchboard *board);
int32_t switchboard_port(const Switchboard *board);

/* The caller numbers the line, and never uses a number twice. A host that is not valid gives a line that has ended. */
void switchboard_dial(Switchboard *board, uint64_t line, const char *host, int32_t port);
void switchboard_hang_up(Switchboard *board, uint64_t line);

/* Bytes that travel behind a message. */
typedef struct {
    void *bytes;
    size_t length;
    /* Called on any thread when they are no longer needed, sent or not. With NULL they are copied. */
    void (*release)(void *bytes, void *context);
    void *context;
} Cargo;

/* Returns false once the line has ended. `cargo` may be NULL. */
bool switchboard_send(Switchboard *board, uint64_t line, const ProtobufCMessage *message, const Cargo *cargo);

/* Returns NULL when nothing has come. The message and its cargo last until the next call. Anything that is not a `type`
 * is dropped. `cargo` may be NULL. */
void *switchboard_receive(Switchboard *board, const ProtobufCMessageDescriptor *type, uint64_t *line, Text *cargo);

/* The descriptor signals edges, so wait on it only if there is no input after the last send. */
int switchboard_descriptor(const Switchboard *board);
bool switchboard_has_input(const Switchboard *board);
