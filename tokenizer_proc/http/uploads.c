#include "tokenizer_proc/http/uploads.h"

#include <event2/buffer.h>
#include <event2/http.h>
#include <sys/queue.h>
#include <uthash.h>

#include "common/arithmetic.h"
#include "common/clock.h"
#include "common/memory.h"
#include "tokenizer_proc/http/error_pages.h"
#include "tokenizer_proc/limits.h"

enum {
    STATUS_REQUEST_TIMEOUT = 408,
};

typedef struct Upload {
    Uploads *uploads;
    struct bufferevent *socket;
    struct event *timer;
    int64_t start_ns; /* 0 until the first byte */
    size_t bytes;
    TAILQ_ENTRY(Upload) among_large;
    UT_hash_handle hh;
} Upload;

struct Uploads {
    struct event_base *loop;
    const HttpHandler *handler;
    Upload *by_socket;
    TAILQ_HEAD(, Upload) large; /* oldest first */
    size_t large_bytes;
    struct event *on_shortage;
};

static bool is_large(const Upload *upload)
{
    return upload->bytes > SMALL_REQUEST_BYTES;
}

/* evhttp makes itself the context of the socket's callbacks. */
static struct evhttp_connection *connection_of(const Upload *upload)
{
    void *connection;
    bufferevent_getcb(upload->socket, NULL, NULL, NULL, &connection);
    return connection;
}

static bool is_short_of_memory(const Uploads *uploads)
{
    const HttpHandler *handler = uploads->handler;
    const Upload *oldest = TAILQ_FIRST(&uploads->large);
    size_t bytes = uploads->large_bytes + handler->held_body_bytes(handler->context);
    return oldest && bytes > handler->body_bytes_max && bytes > oldest->bytes;
}

static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *context)
{
    (void)input;
    Upload *upload = context;
    Uploads *uploads = upload->uploads;
    if (!change->n_added)
        return;
    if (!upload->start_ns) {
        upload->start_ns = clock_now_ns();
        evtimer_add(upload->timer, &(struct timeval){.tv_sec = UPLOAD_GRACE_SECONDS});
    }
    size_t counted = is_large(upload) ? upload->bytes : 0;
    /* evhttp drops what is past its own limit. */
    upload->bytes = MIN(upload->bytes + change->n_added, (size_t)HEADER_BYTES_MAX + BODY_BYTES_MAX);
    if (!is_large(upload))
        return;
    if (!counted)
        TAILQ_INSERT_TAIL(&uploads->large, upload, among_large);
    uploads->large_bytes += upload->bytes - counted;
    if (is_short_of_memory(uploads))
        event_active(uploads->on_shortage, 0, 0); /* no connection can be closed from within its own reading */
}

static void release(Upload *upload)
{
    Uploads *uploads = upload->uploads;
    if (is_large(upload)) {
        TAILQ_REMOVE(&uploads->large, upload, among_large);
        uploads->large_bytes -= upload->bytes;
    }
    HASH_DEL(uploads->by_socket, upload);
    evbuffer_remove_cb(bufferevent_get_input(upload->socket), on_input, upload);
    bufferevent_decref(upload->socket);
    event_free(upload->timer);
    free(upload);
}

static void on_closed(struct evhttp_connection *connection, void *upload)
{
    (void)connection;
    release(upload);
}

static void turn_away(Upload *upload, int status, const Error *error)
{
    struct evhttp_connection *connection = connection_of(upload);
    error_pages_send_last(upload->socket, upload->uploads->handler, status, error);
    evhttp_connection_set_closecb(connection, NULL, NULL);
    release(upload);
    evhttp_connection_free(connection);
}

/* The oldest goes, so that a client which trickles cannot keep the room from those which do not. */
static void on_shortage(evutil_socket_t descriptor, short events, void *context)
{
    (void)descriptor, (void)events;
    Uploads *uploads = context;
    Error error;
    error_write(&error, ERROR_UNAVAILABLE, "Large requests already take %zu MiB (--max-open-bodies-mib).",
                uploads->handler->body_bytes_max >> 20);
    if (is_short_of_memory(uploads)) {
        turn_away(TAILQ_FIRST(&uploads->large), HTTP_SERVUNAVAIL, &error);
        event_active(uploads->on_shortage, 0, 0);
    }
}

static void on_timer(evutil_socket_t descriptor, short events, void *context)
{
    (void)descriptor, (void)events;
    Upload *upload = context;
    evhttp_connection_set_closecb(connection_of(upload), on_closed, upload);
    if (!upload->start_ns)
        return;
    double seconds = clock_seconds_since(upload->start_ns);
    double left_seconds = UPLOAD_GRACE_SECONDS + (double)upload->bytes / UPLOAD_BYTES_PER_SECOND - seconds;
    if (left_seconds > 0) {
        evtimer_add(upload->timer, &(struct timeval){.tv_sec = (time_t)left_seconds + 1});
        return;
    }
    Error error;
    error_write(&error, ERROR_BAD_REQUEST,
                "The request came too slowly: %zu bytes in %.0f s. It has %d s, and 1 s more for every %d KiB.",
                upload->bytes, seconds, UPLOAD_GRACE_SECONDS, UPLOAD_BYTES_PER_SECOND >> 10);
    turn_away(upload, STATUS_REQUEST_TIMEOUT, &error);
}

void uploads_await(Uploads *uploads, struct bufferevent *socket)
{
    Upload *upload = NEW(Upload);
    *upload = (Upload){.uploads = uploads, .socket = socket, .timer = evtimer_new(uploads->loop, on_timer, upload)};
    CHECK(upload->timer && evbuffer_add_cb(bufferevent_get_input(socket), on_input, upload));
    bufferevent_incref(socket);
    HASH_ADD_PTR(uploads->by_socket, socket, upload);
    /* A socket that is being accepted has no connection yet. It has one later in this turn, before anything is read. */
    if (connection_of(upload))
        evhttp_connection_set_closecb(connection_of(upload), on_closed, upload);
    else
        event_active(upload->timer, EV_TIMEOUT, 0);
}

void uploads_finish(Uploads *uploads, struct bufferevent *socket)
{
    Upload *upload;
    HASH_FIND_PTR(uploads->by_socket, &socket, upload);
    CHECK(upload);
    release(upload);
}

Uploads *uploads_create(struct event_base *loop, const HttpHandler *handler)
{
    Uploads *uploads = NEW(Uploads);
    *uploads = (Uploads){.loop = loop, .handler = handler, .on_shortage = event_new(loop, -1, 0, on_shortage, uploads)};
    CHECK(uploads->on_shortage);
    TAILQ_INIT(&uploads->large);
    return uploads;
}

void uploads_destroy(Uploads *uploads)
{
    Upload *upload, *next;
    HASH_ITER(hh, uploads->by_socket, upload, next)
    release(upload);
    event_free(uploads->on_shortage);
    free(uploads);
}
