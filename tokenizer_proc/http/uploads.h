/* Bounds the time and the memory of requests that are still arriving. evhttp bounds neither: its time limit starts
 * again with every byte, and its size limit is for each connection alone. */
#pragma once

#include <event2/bufferevent.h>

#include "tokenizer_proc/http/http.h"

typedef struct Uploads Uploads;

/* `handler` is borrowed. */
Uploads *uploads_create(struct event_base *loop, const HttpHandler *handler);
/* After the connections have been closed. */
void uploads_destroy(Uploads *uploads);

/* For a connection that awaits a request. Until uploads_finish, its close callback is taken, and it may be answered and
 * closed from the loop. */
void uploads_await(Uploads *uploads, struct bufferevent *socket);
void uploads_finish(Uploads *uploads, struct bufferevent *socket);
