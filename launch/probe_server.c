#include "launch/probe_server.h"

#include <event2/buffer.h>
#include <event2/event.h>
#include <event2/http.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/memory.h"
#include "common/text.h"
#include "tokenizer_proc/http/http.h"

enum {
    REQUEST_BYTES_MAX = 1 << 20,
    IDLE_SECONDS = 10,
};

struct ProbeServer {
    struct event_base *base;
    struct evhttp *http;
    struct event *stop_event;
    int stop_descriptor;
    pthread_t thread;
    atomic_bool is_healthy;
};

static void refuse(struct evhttp_request *request, int status, const char *message)
{
    evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type", "application/json");
    evbuffer_add_printf(evhttp_request_get_output_buffer(request), "{\"error\":{\"message\":\"%s\",\"code\":%d}}",
                        message, status);
    evhttp_send_reply(request, status, NULL, NULL);
}

static void answer(struct evhttp_request *request, void *argument)
{
    ProbeServer *server = argument;
    const char *given = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    Text path = text_of(given ? given : "");
    /* A connection that stayed open would be cut when the tokenizer process takes over. */
    evhttp_add_header(evhttp_request_get_output_headers(request), "Connection", "close");
    if (!atomic_load(&server->is_healthy)) {
        evhttp_add_header(evhttp_request_get_output_headers(request), "Retry-After", HTTP_RETRY_SECONDS);
        refuse(request, HTTP_SERVUNAVAIL, "The server is starting or stopping.");
    } else if (text_is(path, "/health") || text_is(path, "/health_generate") || text_is(path, "/ping")) {
        evhttp_send_reply(request, HTTP_OK, NULL, NULL);
    } else {
        refuse(request, HTTP_NOTFOUND, "This node answers only /health. The API is on node 0.");
    }
}

static void leave_loop(evutil_socket_t descriptor, short events, void *base)
{
    (void)descriptor;
    (void)events;
    event_base_loopbreak(base);
}

static void *run_loop(void *base)
{
    event_base_dispatch(base);
    return NULL;
}

static bool set_up(ProbeServer *server, int listener)
{
    server->stop_descriptor = eventfd(0, EFD_CLOEXEC);
    if (server->stop_descriptor < 0 || !(server->base = event_base_new()) || !(server->http = evhttp_new(server->base)))
        return false;
    evhttp_set_gencb(server->http, answer, server);
    evhttp_set_timeout(server->http, IDLE_SECONDS);
    evhttp_set_max_headers_size(server->http, REQUEST_BYTES_MAX);
    evhttp_set_max_body_size(server->http, REQUEST_BYTES_MAX);
    server->stop_event = event_new(server->base, server->stop_descriptor, EV_READ, leave_loop, server->base);
    return server->stop_event && event_add(server->stop_event, NULL) == 0 &&
           evhttp_accept_socket(server->http, fcntl(listener, F_DUPFD_CLOEXEC, 0)) == 0;
}

/* The thread takes no signals: the supervisor reads them from a descriptor. */
static bool start_thread(ProbeServer *server)
{
    sigset_t all;
    sigfillset(&all);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setsigmask_np(&attributes, &all);
    bool started = pthread_create(&server->thread, &attributes, run_loop, server->base) == 0;
    pthread_attr_destroy(&attributes);
    return started;
}

static void release(ProbeServer *server)
{
    if (server->stop_event)
        event_free(server->stop_event);
    if (server->http)
        evhttp_free(server->http);
    if (server->base)
        event_base_free(server->base);
    if (server->stop_descriptor >= 0)
        close(server->stop_descriptor);
    free(server);
}

ProbeServer *probe_server_start(int listener, Error *error)
{
    ProbeServer *server = NEW(ProbeServer);
    if (set_up(server, listener) && start_thread(server))
        return server;
    error_write(error, ERROR_SYSTEM, "Cannot answer health probes: out of descriptors or threads.");
    release(server);
    return NULL;
}

void probe_server_set_healthy(ProbeServer *server, bool healthy)
{
    if (server)
        atomic_store(&server->is_healthy, healthy);
}

void probe_server_stop(ProbeServer *server)
{
    if (!server)
        return;
    eventfd_write(server->stop_descriptor, 1);
    pthread_join(server->thread, NULL);
    release(server);
}
