/* One plain, blocking TCP connection: the yardstick for a transport. A function that returns a socket returns -1 on
 * failure. */
#pragma once

#include "common/peer_address.h"

/* Port 0 takes any free one, and is replaced by it. */
int tcp_stream_listen(PeerAddress *address, Error *error);
/* Closes the listener. */
int tcp_stream_accept(int listener, Error *error);
int tcp_stream_connect(const PeerAddress *address, Error *error);

bool tcp_stream_send(int connection, const void *bytes, size_t length, Error *error);
bool tcp_stream_receive(int connection, void *bytes, size_t length, Error *error);

/* Send and receive this many bytes through one buffer that stays in the processor's cache. */
bool tcp_stream_pour(int connection, size_t length, Error *error);
bool tcp_stream_drain(int connection, size_t length, Error *error);
