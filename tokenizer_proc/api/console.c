#include "tokenizer_proc/api/console.h"

#include "common/memory.h"

#define FOLDER "/console/"
#define PAGE "index.html"

enum {
    STATUS_OK = 200,
};

typedef struct {
    const char *name;
    const char *contents;
} ConsoleFile;

static const ConsoleFile files[] = {
#include "tokenizer_proc/console_files.inc"
};

/* Under Trusted Types with no policy, a script cannot turn a string into markup even by mistake. */
static const char security_policy[] =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

static const char *content_type(Text name)
{
    return text_ends_with(name, TEXT(".js"))    ? "text/javascript; charset=utf-8"
           : text_ends_with(name, TEXT(".css")) ? "text/css; charset=utf-8"
           : text_ends_with(name, TEXT(".svg")) ? "image/svg+xml"
                                                : "text/html; charset=utf-8";
}

static bool send_file(HttpExchange *exchange, Text name)
{
    const ConsoleFile *file = files;
    while (file < files + COUNT_OF(files) && !text_is(name, file->name))
        file++;
    if (file == files + COUNT_OF(files))
        return false;
    http_set_header(exchange, "Content-Security-Policy", security_policy);
    http_set_header(exchange, "X-Content-Type-Options", "nosniff");
    http_set_header(exchange, "Referrer-Policy", "no-referrer");
    http_set_header(exchange, "Cache-Control", "no-cache");
    TextBuffer body = {0};
    text_buffer_append_string(&body, file->contents);
    http_reply(exchange, STATUS_OK, content_type(name), &body);
    return true;
}

/* Browsers put HTML first. So does Java's HttpURLConnection, unasked, but it goes on with GIF. */
static bool is_from_browser(const HttpExchange *exchange)
{
    const char *header = http_header(exchange, "Accept");
    Text accepted = text_of(header ? header : "");
    return text_is(accepted, "text/html") || (text_starts_with(accepted, TEXT("text/html,")) &&
                                              !text_starts_with(accepted, TEXT("text/html, image/gif")));
}

bool console_answer(HttpExchange *exchange, Text path)
{
    if (http_method(exchange) != HTTP_GET)
        return false;
    if (text_is(path, "/")) {
        http_set_header(exchange, "Vary", "Accept");
        return is_from_browser(exchange) && send_file(exchange, TEXT(PAGE));
    }
    /* The page's links are relative, so that it works under a proxy's prefix, and they lead nowhere from the folder. */
    return text_starts_with(path, TEXT(FOLDER)) && !text_is(path, FOLDER PAGE) &&
           send_file(exchange, text_slice(path, strlen(FOLDER), path.length));
}
