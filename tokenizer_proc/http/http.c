#include "tokenizer_proc/http/http.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/http.h>
#include <event2/keyvalq_struct.h>
#include <event2/listener.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/arithmetic.h"
#include "common/log.h"
#include "common/memory.h"
#include "tokenizer_proc/http/error_pages.h"
#include "tokenizer_proc/http/uploads.h"
#include "tokenizer_proc/limits.h"

enum {
    CONGESTED_BYTES = 64 << 10,
    WRITE_BYTES_MAX = 256 << 10,
    PIPELINED_BYTES_MAX = 64 << 10,
    STATUS_NO_CONTENT = 204,
};

/* Longer than routers and load balancers keep a pooled connection, so they never reuse one as it closes. */
static const struct timeval idle_timeout = {.tv_sec = 75};
static const struct timeval surplus_timeout = {.tv_sec = 2};
static const struct timeval accept_pause = {.tv_usec = 100000};

struct HttpServer {
    struct evhttp *http;
    struct evbuffer *outgoing; /* empty between calls */
    HttpHandler handler;
    Uploads *uploads;
    size_t open_exchanges;
    int listener;
    /* evhttp does not count its connections, but the kernel gives each the lowest free descriptor. */
    int descriptor_limit;
};

struct HttpExchange {
    HttpServer *server;
    struct evhttp_request *request;
    struct evhttp_connection *connection;
    struct bufferevent *socket;
    HttpWatcher watcher;
    bool is_streaming;
    bool is_chunked; /* not under HTTP/1.0 */
    bool is_congested;
    bool is_answered;
};

static void close_exchange(HttpExchange *exchange)
{
    HttpServer *server = exchange->server;
    free(exchange);
    if (--server->open_exchanges == 0)
        server->handler.idle(server->handler.context);
}

static void on_connection_closed(struct evhttp_connection *connection, void *context)
{
    (void)connection;
    HttpExchange *exchange = context;
    if (!exchange->is_answered) {
        /* A failing connection disowns its unanswered request; one that the server frees takes it along. */
        if (!evhttp_request_get_connection(exchange->request))
            evhttp_request_free(exchange->request);
        exchange->watcher.left(exchange->watcher.context);
    }
    close_exchange(exchange);
}

static void on_reply_sent(struct evhttp_request *request, void *context)
{
    (void)request;
    HttpExchange *exchange = context;
    uploads_await(exchange->server->uploads, exchange->socket);
    bufferevent_setwatermark(exchange->socket, EV_READ, 0, 0);
    bufferevent_set_timeouts(exchange->socket, &idle_timeout, &idle_timeout);
    error_pages_replace(exchange->socket, &exchange->server->handler);
    close_exchange(exchange);
}

/* evhttp stops reading once it has a request, and would miss a client that leaves before the reply begins. Reading goes
 * on here, without a time limit and without evhttp's read callback, which ends the process if a pipelined request
 * reaches it now. */
static void listen_for_departure(HttpExchange *exchange)
{
    bufferevent_data_cb on_written;
    bufferevent_event_cb on_event;
    void *context;
    bufferevent_getcb(exchange->socket, NULL, &on_written, &on_event, &context);
    bufferevent_setcb(exchange->socket, NULL, on_written, on_event, context);
    bufferevent_setwatermark(exchange->socket, EV_READ, 0, PIPELINED_BYTES_MAX);
    bufferevent_set_timeouts(exchange->socket, NULL, &idle_timeout);
    bufferevent_enable(exchange->socket, EV_READ);
    evhttp_connection_set_closecb(exchange->connection, on_connection_closed, exchange);
}

static void answer_preflight(HttpExchange *exchange)
{
    const char *headers = http_header(exchange, "Access-Control-Request-Headers");
    http_set_header(exchange, "Access-Control-Allow-Methods", "GET, POST, PUT, DELETE, OPTIONS");
    http_set_header(exchange, "Access-Control-Allow-Headers", headers ? headers : "*");
    http_set_header(exchange, "Access-Control-Max-Age", "600");
    http_reply(exchange, STATUS_NO_CONTENT, "text/plain", &(TextBuffer){0});
}

static bool is_surplus(const HttpExchange *exchange)
{
    return bufferevent_getfd(exchange->socket) >= exchange->server->descriptor_limit;
}

bool http_check_connection(const HttpExchange *exchange, Error *error)
{
    return !is_surplus(exchange) ||
           error_set(error, ERROR_UNAVAILABLE, "The server has too many connections; the limit is %d.",
                     exchange->server->descriptor_limit);
}

static void on_request(struct evhttp_request *request, void *context)
{
    HttpServer *server = context;
    HttpExchange *exchange = NEW(HttpExchange);
    exchange->server = server;
    exchange->request = request;
    exchange->connection = evhttp_request_get_connection(request);
    exchange->socket = evhttp_connection_get_bufferevent(exchange->connection);
    server->open_exchanges++;
    uploads_finish(server->uploads, exchange->socket);

    setsockopt(bufferevent_getfd(exchange->socket), IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    bufferevent_set_max_single_write(exchange->socket, WRITE_BYTES_MAX);
    listen_for_departure(exchange);
    error_pages_stop_replacing(exchange->socket, &server->handler);
    evhttp_request_set_on_complete_cb(request, on_reply_sent, exchange);
    http_set_header(exchange, "Access-Control-Allow-Origin", "*");
    if (is_surplus(exchange))
        http_set_header(exchange, "Connection", "close");

    if (evhttp_request_get_command(request) == EVHTTP_REQ_OPTIONS)
        answer_preflight(exchange);
    else
        server->handler.request(server->handler.context, exchange);
}

static bool is_full(const HttpServer *server)
{
    int next = fcntl(server->listener, F_DUPFD_CLOEXEC, 0);
    if (next >= 0)
        close(next);
    return next < 0 || next > server->descriptor_limit;
}

/* evhttp applies its time limit right after this. A silent client must not keep the room for refusing others. */
static struct bufferevent *on_accepted(struct event_base *loop, void *context)
{
    HttpServer *server = context;
    evhttp_set_timeout_tv(server->http, is_full(server) ? &surplus_timeout : &idle_timeout);
    struct bufferevent *socket = bufferevent_socket_new(loop, -1, BEV_OPT_CLOSE_ON_FREE);
    CHECK(socket);
    error_pages_replace(socket, &server->handler);
    uploads_await(server->uploads, socket);
    return socket;
}

/* A quarter of the open files is left for refusing clients, and for the links to the schedulers. */
static int choose_descriptor_limit(void)
{
    struct rlimit files;
    CHECK(getrlimit(RLIMIT_NOFILE, &files) == 0);
    return (int)MIN(files.rlim_cur / 4 * 3, (rlim_t)CONNECTIONS_MAX);
}

static void resume_accepting(evutil_socket_t descriptor, short events, void *listener)
{
    (void)descriptor, (void)events;
    evconnlistener_enable(listener);
}

/* Out of descriptors, the listener stays readable and the loop would spin. New clients wait in the backlog instead. */
static void on_accept_failed(struct evconnlistener *listener, void *http)
{
    (void)http;
    log_warning("Cannot accept a connection: %s.", strerror(errno));
    evconnlistener_disable(listener);
    event_base_once(evconnlistener_get_base(listener), -1, EV_TIMEOUT, resume_accepting, listener, &accept_pause);
}

HttpServer *http_server_create(struct event_base *loop, int listener, HttpHandler handler, Error *error)
{
    HttpServer *server = NEW(HttpServer);
    *server = (HttpServer){.http = evhttp_new(loop),
                           .outgoing = evbuffer_new(),
                           .handler = handler,
                           .listener = listener,
                           .descriptor_limit = choose_descriptor_limit()};
    CHECK(server->http && server->outgoing);
    server->uploads = uploads_create(loop, &server->handler);
    evhttp_set_allowed_methods(server->http, EVHTTP_REQ_GET | EVHTTP_REQ_HEAD | EVHTTP_REQ_POST | EVHTTP_REQ_PUT |
                                                 EVHTTP_REQ_DELETE | EVHTTP_REQ_PATCH | EVHTTP_REQ_OPTIONS);
    evhttp_set_max_headers_size(server->http, HEADER_BYTES_MAX);
    evhttp_set_max_body_size(server->http, BODY_BYTES_MAX);
    /* Otherwise a client that is still sending an oversized body sees a reset, not the 413. */
    evhttp_set_flags(server->http, EVHTTP_SERVER_LINGERING_CLOSE);
    evhttp_set_bevcb(server->http, on_accepted, server);
    evhttp_set_gencb(server->http, on_request, server);

    struct evhttp_bound_socket *bound = NULL;
    if (evutil_make_socket_nonblocking(listener) == 0)
        bound = evhttp_accept_socket_with_handle(server->http, listener);
    if (!bound) {
        error_write(error, ERROR_SYSTEM, "Cannot serve HTTP on the listening socket: %s.", strerror(errno));
        http_server_destroy(server);
        return NULL;
    }
    evconnlistener_set_error_cb(evhttp_bound_socket_get_listener(bound), on_accept_failed);
    return server;
}

void http_server_destroy(HttpServer *server)
{
    if (!server)
        return;
    evhttp_free(server->http);
    uploads_destroy(server->uploads);
    evbuffer_free(server->outgoing);
    free(server);
}

size_t http_server_open_exchanges(const HttpServer *server)
{
    return server->open_exchanges;
}

HttpMethod http_method(const HttpExchange *exchange)
{
    switch (evhttp_request_get_command(exchange->request)) {
    case EVHTTP_REQ_GET:
    case EVHTTP_REQ_HEAD:
        return HTTP_GET;
    case EVHTTP_REQ_POST:
        return HTTP_POST;
    case EVHTTP_REQ_PUT:
        return HTTP_PUT;
    case EVHTTP_REQ_DELETE:
        return HTTP_DELETE;
    default:
        return HTTP_OTHER;
    }
}

Text http_path(const HttpExchange *exchange, Arena *arena)
{
    const char *encoded = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(exchange->request));
    size_t length;
    char *decoded = evhttp_uridecode(encoded ? encoded : "", false, &length);
    CHECK(decoded);
    Text path = arena_text(arena, (Text){decoded, length});
    free(decoded);
    return path;
}

const char *http_query(const HttpExchange *exchange, const char *name, Arena *arena)
{
    const char *query = evhttp_uri_get_query(evhttp_request_get_evhttp_uri(exchange->request));
    struct evkeyvalq parameters;
    if (!query || evhttp_parse_query_str(query, &parameters) != 0)
        return NULL;
    const char *value = evhttp_find_header(&parameters, name);
    if (value)
        value = arena_text(arena, text_of(value)).bytes;
    evhttp_clear_headers(&parameters);
    return value;
}

const char *http_header(const HttpExchange *exchange, const char *name)
{
    return evhttp_find_header(evhttp_request_get_input_headers(exchange->request), name);
}

struct evbuffer *http_take_body(HttpExchange *exchange)
{
    struct evbuffer *body = evbuffer_new();
    CHECK(body && evbuffer_add_buffer(body, evhttp_request_get_input_buffer(exchange->request)) == 0);
    return body;
}

void http_watch(HttpExchange *exchange, HttpWatcher watcher)
{
    exchange->watcher = watcher;
}

void http_set_header(HttpExchange *exchange, const char *name, const char *value)
{
    /* evhttp leaves out a value that would start another header. */
    evhttp_add_header(evhttp_request_get_output_headers(exchange->request), name, value);
}

static void free_sent_bytes(const void *bytes, size_t length, void *context)
{
    (void)length, (void)context;
    free((void *)bytes);
}

void http_reply(HttpExchange *exchange, int status, const char *content_type, TextBuffer *body)
{
    struct evbuffer *outgoing = exchange->server->outgoing;
    if (body->length && evhttp_request_get_command(exchange->request) != EVHTTP_REQ_HEAD) {
        CHECK(evbuffer_add_reference(outgoing, body->bytes, body->length, free_sent_bytes, NULL) == 0);
        *body = (TextBuffer){0};
    }
    text_buffer_release(body);
    http_set_header(exchange, "Content-Type", content_type);
    if (status == HTTP_SERVUNAVAIL)
        http_set_header(exchange, "Retry-After", HTTP_RETRY_SECONDS);
    exchange->is_answered = true;
    evhttp_send_reply(exchange->request, status, NULL, outgoing);
}

static void on_stream_drained(struct evhttp_connection *connection, void *context)
{
    (void)connection;
    HttpExchange *exchange = context;
    if (exchange->is_congested) {
        exchange->is_congested = false;
        exchange->watcher.caught_up(exchange->watcher.context);
    }
}

static void begin_stream(HttpExchange *exchange)
{
    http_set_header(exchange, "Content-Type", "text/event-stream; charset=utf-8");
    http_set_header(exchange, "Cache-Control", "no-cache");
    http_set_header(exchange, "X-Accel-Buffering", "no");
    evhttp_send_reply_start(exchange->request, HTTP_OK, NULL);
    exchange->is_streaming = true;
    exchange->is_chunked =
        evhttp_find_header(evhttp_request_get_output_headers(exchange->request), "Transfer-Encoding") != NULL;
}

/* libevent would first have epoll watch the socket, and afterwards stop it: three system calls for each event in place
 * of one. What the socket does not take now goes its way, and so does the discovery of an error. */
static void send_chunk_at_once(HttpExchange *exchange, Text chunk)
{
    char size[24];
    struct iovec pieces[] = {{size, (size_t)snprintf(size, sizeof size, "%zx\r\n", chunk.length)},
                             {(char *)chunk.bytes, chunk.length},
                             {"\r\n", 2}};
    ssize_t result = sendmsg(bufferevent_getfd(exchange->socket),
                             &(struct msghdr){.msg_iov = pieces, .msg_iovlen = COUNT_OF(pieces)}, MSG_NOSIGNAL);
    size_t sent = result > 0 ? (size_t)result : 0;
    for (size_t i = 0; i < COUNT_OF(pieces); i++) {
        size_t skipped = MIN(sent, pieces[i].iov_len);
        sent -= skipped;
        if (skipped < pieces[i].iov_len)
            CHECK(bufferevent_write(exchange->socket, (char *)pieces[i].iov_base + skipped,
                                    pieces[i].iov_len - skipped) == 0);
    }
}

static size_t unsent_bytes(const HttpExchange *exchange)
{
    return evbuffer_get_length(bufferevent_get_output(exchange->socket));
}

void http_stream_write(HttpExchange *exchange, Text events)
{
    if (exchange->is_chunked && unsent_bytes(exchange) == 0) {
        send_chunk_at_once(exchange, events);
        return;
    }
    if (!exchange->is_streaming)
        begin_stream(exchange);
    struct evbuffer *outgoing = exchange->server->outgoing;
    CHECK(evbuffer_add(outgoing, events.bytes, events.length) == 0);
    evhttp_send_reply_chunk_with_cb(exchange->request, outgoing, on_stream_drained, exchange);
}

bool http_stream_has_begun(const HttpExchange *exchange)
{
    return exchange->is_streaming;
}

bool http_stream_is_congested(HttpExchange *exchange)
{
    if (unsent_bytes(exchange) > CONGESTED_BYTES)
        exchange->is_congested = true;
    return exchange->is_congested;
}

void http_stream_end(HttpExchange *exchange)
{
    exchange->is_answered = true;
    evhttp_send_reply_end(exchange->request);
}
