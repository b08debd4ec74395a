/* libcurl is driven from epoll, so that a wake-up costs the same with ten streams as with ten thousand. */
#include "client/client.h"

#include <curl/curl.h>
#include <errno.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/queue.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/arithmetic.h"
#include "common/clock.h"
#include "common/memory.h"

enum {
    EVENTS_MAX = 256,
    CONNECT_TIMEOUT_SECONDS = 30,
    SPARE_DESCRIPTORS = 32,
    CONNECTIONS_MAX = 16384, /* well within one address's supply of ports */
    REFUSAL_BYTES_MAX = 1 << 16,
    QUOTED_BYTES_MAX = 500, /* of a refusal, in a failure's message */
};

typedef struct Transfer {
    CURL *curl;
    const ClientEvents *events;
    void *request;
    TextBuffer refusal;
    char reason[CURL_ERROR_SIZE];
    LIST_ENTRY(Transfer) neighbours;
} Transfer;

struct Client {
    char *base_url;
    struct curl_slist *headers;
    long silence_limit_seconds;
    size_t capacity;
    CURLM *multi;
    int poller;
    int64_t timer_ns; /* when libcurl next wants to run */
    LIST_HEAD(, Transfer) transfers;
};

char *client_base_url(const char *url, const char *host, int32_t port, Error *error)
{
    if (!url)
        return string_format(strchr(host, ':') && host[0] != '[' ? "http://[%s]:%d" : "http://%s:%d", host, port);
    Text base = text_of(url);
    if (!text_starts_with(base, TEXT("http://")) && !text_starts_with(base, TEXT("https://"))) {
        error_write(error, ERROR_BAD_REQUEST, "--base-url must start with http:// or https://, got \"%s\".", url);
        return NULL;
    }
    base.length -= text_ends_with(base, TEXT("/"));
    base.length -= text_ends_with(base, TEXT("/v1")) ? strlen("/v1") : 0; /* as OpenAI's clients write it */
    return string_format("%.*s", TEXT_ARGUMENTS(base));
}

static int watch_socket(CURL *curl, curl_socket_t socket, int what, void *context, void *socket_context)
{
    (void)curl, (void)socket_context;
    const Client *client = context;
    struct epoll_event event = {.events = (what & CURL_POLL_IN ? EPOLLIN : 0U) | (what & CURL_POLL_OUT ? EPOLLOUT : 0U),
                                .data.fd = socket};
    if (what == CURL_POLL_REMOVE)
        epoll_ctl(client->poller, EPOLL_CTL_DEL, socket, NULL);
    else if (epoll_ctl(client->poller, EPOLL_CTL_MOD, socket, &event) != 0)
        CHECK(epoll_ctl(client->poller, EPOLL_CTL_ADD, socket, &event) == 0);
    return 0;
}

static int set_timer(CURLM *multi, long timeout_ms, void *context)
{
    (void)multi;
    ((Client *)context)->timer_ns = timeout_ms < 0 ? INT64_MAX : clock_now_ns() + timeout_ms * NS_PER_MS;
    return 0;
}

static size_t raise_descriptor_limit(void)
{
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    struct rlimit raised = {limit.rlim_max, limit.rlim_max};
    rlim_t descriptors = setrlimit(RLIMIT_NOFILE, &raised) == 0 ? raised.rlim_cur : limit.rlim_cur;
    return descriptors > SPARE_DESCRIPTORS ? MIN(descriptors - SPARE_DESCRIPTORS, CONNECTIONS_MAX) : 1;
}

Client *client_create(const char *base_url, const char *api_key, int32_t silence_limit_seconds)
{
    Client *client = NEW(Client);
    *client = (Client){
        .base_url = string_copy(base_url),
        .silence_limit_seconds = silence_limit_seconds,
        .capacity = raise_descriptor_limit(),
        .poller = epoll_create1(EPOLL_CLOEXEC),
        .timer_ns = INT64_MAX,
    };
    CHECK(curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK);
    client->multi = curl_multi_init();
    CHECK(client->multi && client->poller >= 0);
    signal(SIGPIPE, SIG_IGN); /* libcurl would otherwise mask it around every read */
    client->headers = curl_slist_append(curl_slist_append(NULL, "Content-Type: application/json"), "Expect:");
    if (api_key) {
        char *header = string_format("Authorization: Bearer %.*s", (int)strcspn(api_key, "\r\n"), api_key);
        client->headers = curl_slist_append(client->headers, header);
        free(header);
    }
    curl_multi_setopt(client->multi, CURLMOPT_SOCKETFUNCTION, watch_socket);
    curl_multi_setopt(client->multi, CURLMOPT_SOCKETDATA, client);
    curl_multi_setopt(client->multi, CURLMOPT_TIMERFUNCTION, set_timer);
    curl_multi_setopt(client->multi, CURLMOPT_TIMERDATA, client);
    return client;
}

void client_destroy(Client *client)
{
    if (!client)
        return;
    curl_multi_cleanup(client->multi);
    curl_slist_free_all(client->headers);
    curl_global_cleanup();
    close(client->poller);
    free(client->base_url);
    free(client);
}

size_t client_capacity(const Client *client)
{
    return client->capacity;
}

static long status_of(const Transfer *transfer)
{
    long status = 0;
    curl_easy_getinfo(transfer->curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static size_t take_body(char *bytes, size_t size, size_t count, void *context)
{
    Transfer *transfer = context;
    Text text = {bytes, size * count};
    if (status_of(transfer) / 100 == 2)
        transfer->events->receive(transfer->request, text);
    else
        text_buffer_append(&transfer->refusal,
                           text_slice(text, 0, MIN(text.length, REFUSAL_BYTES_MAX - transfer->refusal.length)));
    return text.length;
}

void client_send(Client *client, const char *route, const Text *body, const ClientEvents *events, void *request)
{
    CURL *curl = curl_easy_init();
    CHECK(curl);
    Transfer *transfer = NEW(Transfer);
    *transfer = (Transfer){.curl = curl, .events = events, .request = request};
    LIST_INSERT_HEAD(&client->transfers, transfer, neighbours);
    char *address = string_format("%s%s", client->base_url, route);
    curl_easy_setopt(curl, CURLOPT_URL, address);
    free(address);
    if (body) {
        curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body->bytes);
        curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)body->length);
    }
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, client->headers);
    curl_easy_setopt(curl, CURLOPT_PROXY, ""); /* a benchmark would measure it too */
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_TCP_KEEPALIVE, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_TIMEOUT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, client->silence_limit_seconds ? 1L : 0L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, client->silence_limit_seconds);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, transfer);
    curl_easy_setopt(curl, CURLOPT_PRIVATE, transfer);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, transfer->reason);
    CHECK(curl_multi_add_handle(client->multi, curl) == CURLM_OK);
}

static void finish_transfer(Client *client, CURL *curl, CURLcode result)
{
    Transfer *transfer = NULL;
    curl_easy_getinfo(curl, CURLINFO_PRIVATE, &transfer);
    ClientOutcome outcome = {.status = result == CURLE_OK ? (int32_t)status_of(transfer) : 0,
                             .refusal = text_buffer_view(&transfer->refusal)};
    char *failure = NULL;
    if (result != CURLE_OK)
        failure = string_copy(transfer->reason[0] ? transfer->reason : curl_easy_strerror(result));
    else if (outcome.status / 100 != 2)
        failure = string_format("HTTP %d: %.*s", outcome.status, QUOTED_BYTES_MAX, outcome.refusal.bytes);
    outcome.failure = failure;
    LIST_REMOVE(transfer, neighbours);
    curl_multi_remove_handle(client->multi, curl);
    curl_easy_cleanup(curl);
    transfer->events->finish(transfer->request, &outcome);
    free(failure);
    text_buffer_release(&transfer->refusal);
    free(transfer);
}

void client_wait(Client *client, int64_t deadline_ns)
{
    int64_t wait_ns = MIN(deadline_ns, client->timer_ns) - clock_now_ns();
    wait_ns = MAX(0, MIN(wait_ns, NS_PER_SECOND));
    struct epoll_event events[EVENTS_MAX];
    int count = epoll_wait(client->poller, events, EVENTS_MAX, (int)DIVIDE_UP(wait_ns, NS_PER_MS)), running;
    CHECK(count >= 0 || errno == EINTR);
    for (int i = 0; i < count; i++) {
        int action = (events[i].events & (EPOLLIN | EPOLLHUP | EPOLLERR) ? CURL_CSELECT_IN : 0) |
                     (events[i].events & EPOLLOUT ? CURL_CSELECT_OUT : 0);
        curl_multi_socket_action(client->multi, events[i].data.fd, action, &running);
    }
    /* libcurl does not set a timer again that it thinks is still to come, so only it may clear this one. */
    if (clock_now_ns() >= client->timer_ns) {
        client->timer_ns = clock_now_ns() + NS_PER_MS;
        curl_multi_socket_action(client->multi, CURL_SOCKET_TIMEOUT, 0, &running);
    }
    for (const CURLMsg *message; (message = curl_multi_info_read(client->multi, &running));)
        finish_transfer(client, message->easy_handle, message->data.result);
}

void client_abandon(Client *client)
{
    while (!LIST_EMPTY(&client->transfers))
        finish_transfer(client, LIST_FIRST(&client->transfers)->curl, CURLE_ABORTED_BY_CALLBACK);
}

typedef struct {
    TextBuffer body;
    bool has_finished;
    bool has_succeeded;
    Error *error;
} Call;

static void receive_answer(void *request, Text bytes)
{
    text_buffer_append(&((Call *)request)->body, bytes);
}

static void finish_call(void *request, const ClientOutcome *outcome)
{
    Call *call = request;
    call->has_finished = true;
    call->has_succeeded =
        !outcome->failure ||
        error_set(call->error, outcome->status ? ERROR_BAD_REQUEST : ERROR_UNAVAILABLE, "%s", outcome->failure);
}

bool client_call(Client *client, const char *route, const Text *body, Json **answer, Error *error)
{
    static const ClientEvents events = {receive_answer, finish_call};
    Call call = {.error = error};
    client_send(client, route, body, &events, &call);
    while (!call.has_finished)
        client_wait(client, INT64_MAX);
    bool ok = call.has_succeeded && (!answer || json_parse(text_buffer_view(&call.body), answer, error));
    text_buffer_release(&call.body);
    return ok || error_prefix(error, "%s%s", client->base_url, route);
}

char *client_find_model(Client *client, Error *error)
{
    Json *models;
    if (!client_call(client, "/v1/models", NULL, &models, error))
        return NULL;
    Text name = json_text(json_get(json_at(json_get(models, "data"), 0), "id"));
    char *copy = name.length ? string_copy(name.bytes) : NULL;
    if (!copy)
        error_write(error, ERROR_NOT_FOUND, "The server lists no model. Name one with --model.");
    json_release(models);
    return copy;
}
