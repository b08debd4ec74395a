/* What a link's and a switchboard's ZeroMQ sockets have in common. Failures leave their cause in errno. */
#pragma once

#include <stdbool.h>
#include <zmq.h>

/* Its queues have no limit, because ZeroMQ's answer to a full one is to drop or to block. The protocols above bound
 * them, by the steps in flight and the requests accepted. NULL if it cannot be opened, or `context` is NULL. */
void *socket_open(void *context, int type, int linger_ms, int reconnect_ms);

bool socket_set_option(void *socket, int option, int value);
int socket_descriptor(void *socket);
bool socket_has_input(void *socket);

/* Neither waits, and neither is stopped by a signal. `frame` stays the caller's to close. */
bool socket_send_frame(void *socket, zmq_msg_t *frame, bool has_more);
bool socket_read_frame(void *socket, zmq_msg_t *frame);
