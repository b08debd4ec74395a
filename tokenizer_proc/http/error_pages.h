/* evhttp itself answers a request that it cannot read, with an HTML page, and before libevent 2.2 it has no hook for
 * that. Such a page is replaced here as it enters the socket's buffer. */
#pragma once

#include <event2/bufferevent.h>

#include "tokenizer_proc/http/http.h"

/* For the time between exchanges, when only evhttp writes. `handler` must outlast the socket. */
void error_pages_replace(struct bufferevent *socket, HttpHandler *handler);
void error_pages_stop_replacing(struct bufferevent *socket, HttpHandler *handler);

/* For a connection that is about to be closed in the middle of a request. It does not wait for the client. */
void error_pages_send_last(struct bufferevent *socket, const HttpHandler *handler, int status, const Error *error);
