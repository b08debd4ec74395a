/* An HTTP/1.1 server on libevent's evhttp, which notices a client that leaves at any moment and reports one that reads
 * slowly. Every reply allows any origin. All of it belongs to the event loop's thread. */
#pragma once

#include <event2/event.h>

#include "common/arena.h"
#include "common/error.h"
#include "common/text.h"

#define HTTP_RETRY_SECONDS "1" /* the Retry-After of every 503 */

typedef struct HttpServer HttpServer;

/* One request and its reply. It is the handler's until http_reply, http_stream_end or the watcher's `left`. */
typedef struct HttpExchange HttpExchange;

typedef enum {
    HTTP_GET = 1 << 0, /* and HEAD */
    HTTP_POST = 1 << 1,
    HTTP_PUT = 1 << 2,
    HTTP_DELETE = 1 << 3,
    HTTP_OTHER = 1 << 4,
} HttpMethod;

typedef struct {
    void (*request)(void *context, HttpExchange *exchange); /* preflight requests never get here */
    void (*idle)(void *context);                            /* the last open exchange has ended */
    void *context;
    /* The JSON that answers a request which could not be read. `status` is 400, 408, 413 or 503. */
    void (*write_refusal)(TextBuffer *body, int status, const Error *error);
    /* Large requests are refused while those arriving and those that the handler holds take more than this. */
    size_t body_bytes_max;
    size_t (*held_body_bytes)(void *context);
} HttpHandler;

/* Takes over `listener`, a socket that already listens. */
HttpServer *http_server_create(struct event_base *loop, int listener, HttpHandler handler, Error *error);
/* The clients of open exchanges count as having left. */
void http_server_destroy(HttpServer *server);

/* An exchange is open until the last byte of its reply has been handed to the kernel. */
size_t http_server_open_exchanges(const HttpServer *server);

/* Fails if the exchange's connection is beyond the limit. Such a connection closes after its one reply. */
bool http_check_connection(const HttpExchange *exchange, Error *error);

HttpMethod http_method(const HttpExchange *exchange);
/* The path and the query have their percent-encoding undone. A missing header or parameter is NULL. */
Text http_path(const HttpExchange *exchange, Arena *arena);
const char *http_query(const HttpExchange *exchange, const char *name, Arena *arena);
const char *http_header(const HttpExchange *exchange, const char *name);

/* Moves the body out in the pieces in which it arrived, so that another thread can join them. */
struct evbuffer *http_take_body(HttpExchange *exchange);

typedef struct {
    void (*left)(void *context);      /* the client is gone, and so is the exchange */
    void (*caught_up)(void *context); /* a congested stream can take more */
    void *context;
} HttpWatcher;

/* Needed by a handler that returns before it has replied. */
void http_watch(HttpExchange *exchange, HttpWatcher watcher);

void http_set_header(HttpExchange *exchange, const char *name, const char *value);
/* Takes the bytes of `body` and leaves it empty. */
void http_reply(HttpExchange *exchange, int status, const char *content_type, TextBuffer *body);

/* Server-sent events, never empty. The first write sends the headers, with status 200. */
void http_stream_write(HttpExchange *exchange, Text events);
bool http_stream_has_begun(const HttpExchange *exchange);
/* Whether so much is unsent that the writer should hold back until `caught_up`. */
bool http_stream_is_congested(HttpExchange *exchange);
void http_stream_end(HttpExchange *exchange);
