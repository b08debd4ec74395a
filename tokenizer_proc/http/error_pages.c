#include "tokenizer_proc/http/error_pages.h"

#include <event2/buffer.h>
#include <event2/http.h>
#include <sys/socket.h>

#include "tokenizer_proc/limits.h"

enum {
    PAGE_BYTES_MAX = 1024,
};

static void explain(int status, Error *error)
{
    if (status == HTTP_ENTITYTOOLARGE)
        error_write(error, ERROR_BAD_REQUEST, "The body is larger than the limit of %d MiB, or its chunks are broken.",
                    BODY_BYTES_MAX >> 20);
    else
        error_write(error, ERROR_BAD_REQUEST,
                    "The request is not HTTP/1.1 that Sluice understands, or its headers are larger than the limit of "
                    "%d KiB.",
                    HEADER_BYTES_MAX >> 10);
}

static const char *status_name(int status)
{
    switch (status) {
    case HTTP_BADREQUEST:
        return "Bad Request";
    case HTTP_ENTITYTOOLARGE:
        return "Content Too Large";
    case HTTP_SERVUNAVAIL:
        return "Service Unavailable";
    default:
        return "Request Timeout";
    }
}

static void write_page(TextBuffer *page, const HttpHandler *handler, int status, const Error *error)
{
    TextBuffer body = {0};
    handler->write_refusal(&body, status, error);
    text_buffer_format(page,
                       "HTTP/1.1 %d %s\r\nContent-Type: application/json\r\nContent-Length: %zu\r\n"
                       "Access-Control-Allow-Origin: *\r\n%sConnection: close\r\n\r\n%s",
                       status, status_name(status), body.length,
                       status == HTTP_SERVUNAVAIL ? "Retry-After: " HTTP_RETRY_SECONDS "\r\n" : "", body.bytes);
    text_buffer_release(&body);
}

static void on_output(struct evbuffer *output, const struct evbuffer_cb_info *change, void *context)
{
    const HttpHandler *handler = context;
    char bytes[PAGE_BYTES_MAX];
    size_t length = evbuffer_get_length(output);
    if (change->n_added == 0 || length > sizeof bytes)
        return;
    /* Only the socket's own writing may otherwise touch the front of this buffer. */
    evbuffer_unfreeze(output, true);
    CHECK(evbuffer_copyout(output, bytes, length) == (ev_ssize_t)length);
    Text page = {bytes, length};
    if (text_starts_with(page, TEXT("HTTP/")) && text_ends_with(page, TEXT("</HTML>\n"))) {
        int status = text_find(page, TEXT(" 413 "), 0) == strlen("HTTP/1.1") ? HTTP_ENTITYTOOLARGE : HTTP_BADREQUEST;
        Error error;
        TextBuffer replacement = {0};
        explain(status, &error);
        write_page(&replacement, handler, status, &error);
        evbuffer_drain(output, length);
        CHECK(evbuffer_add(output, replacement.bytes, replacement.length) == 0);
        text_buffer_release(&replacement);
    }
    evbuffer_freeze(output, true);
}

void error_pages_replace(struct bufferevent *socket, HttpHandler *handler)
{
    CHECK(evbuffer_add_cb(bufferevent_get_output(socket), on_output, handler));
}

void error_pages_stop_replacing(struct bufferevent *socket, HttpHandler *handler)
{
    evbuffer_remove_cb(bufferevent_get_output(socket), on_output, handler);
}

void error_pages_send_last(struct bufferevent *socket, const HttpHandler *handler, int status, const Error *error)
{
    TextBuffer page = {0};
    write_page(&page, handler, status, error);
    if (evbuffer_get_length(bufferevent_get_output(socket)) == 0)
        send(bufferevent_getfd(socket), page.bytes, page.length, MSG_DONTWAIT | MSG_NOSIGNAL);
    text_buffer_release(&page);
}
