#include "tokenizer_proc/http/error_pages.h"

#include <event2/buffer.h>
#include <event2/http.h>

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
        TextBuffer body = {0};
        explain(status, &error);
        handler->write_refusal(&body, status, &error);
        evbuffer_drain(output, length);
        CHECK(evbuffer_add_printf(output,
                                  "HTTP/1.1 %d %s\r\nContent-Type: application/json\r\nContent-Length: %zu\r\n"
                                  "Access-Control-Allow-Origin: *\r\nConnection: close\r\n\r\n%s",
                                  status, status == HTTP_BADREQUEST ? "Bad Request" : "Content Too Large", body.length,
                                  body.bytes) > 0);
        text_buffer_release(&body);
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
