#include "tokenizer_proc/api/failure.h"

#include "common/json_writer.h"

typedef struct {
    int status;
    const char *sglang_type;
    const char *openai_type;
    const char *anthropic_type;
    const char *code; /* NULL sends the status */
} Class;

static const Class bad_request = {400, "BadRequestError", "invalid_request_error", "invalid_request_error", NULL};
static const Class unauthorized = {401, "AuthenticationError", "authentication_error", "authentication_error", NULL};
static const Class not_found = {404, "NotFoundError", "invalid_request_error", "not_found_error", NULL};
static const Class no_model = {404, "NotFoundError", "invalid_request_error", "not_found_error", "model_not_found"};
static const Class wrong_method = {405, "MethodNotAllowed", "invalid_request_error", "invalid_request_error", NULL};
static const Class too_slow = {408, "RequestTimeout", "invalid_request_error", "timeout_error", NULL};
static const Class too_large = {413, "RequestTooLarge", "invalid_request_error", "request_too_large", NULL};
static const Class internal = {500, "InternalServerError", "server_error", "api_error", NULL};
static const Class unavailable = {503, "ServiceUnavailable", "server_error", "overloaded_error", NULL};

static const Class *classify(Dialect dialect, const Error *error)
{
    switch (error->kind) {
    case ERROR_BAD_REQUEST:
    case ERROR_UNSUPPORTED:
        return &bad_request;
    case ERROR_NOT_FOUND:
        return dialect == DIALECT_OPENAI ? &no_model : &not_found; /* those routes look up nothing else */
    case ERROR_UNAVAILABLE:
        return &unavailable;
    default:
        return &internal;
    }
}

static void write_anthropic(JsonWriter *writer, const Class *class, const char *message)
{
    json_write_string(writer, "type", "error");
    json_begin_object(writer, "error");
    json_write_string(writer, "type", class->anthropic_type);
    json_write_string(writer, "message", message);
    json_end_object(writer);
}

static void write_members(JsonWriter *writer, const Class *class, const char *type, const char *message)
{
    json_write_string(writer, "message", message);
    json_write_string(writer, "type", type);
    json_write_null(writer, "param");
    if (class->code)
        json_write_string(writer, "code", class->code);
    else
        json_write_integer(writer, "code", class->status);
}

/* SGLang's clients read the flat members on some routes and the nested ones on others; OpenAI's read the nested. */
static void write_flat_and_nested(JsonWriter *writer, const Class *class, const char *message)
{
    json_write_string(writer, "object", "error");
    write_members(writer, class, class->sglang_type, message);
    if (class == &unauthorized) {
        json_write_string(writer, "error", "Unauthorized");
        return;
    }
    json_begin_object(writer, "error");
    write_members(writer, class, class->openai_type, message);
    json_write_bool(writer, "retryable", class == &unavailable);
    json_end_object(writer);
}

static void write_failure(TextBuffer *out, Dialect dialect, const Class *class, const char *message)
{
    JsonWriter writer = {.out = out};
    json_begin_object(&writer, NULL);
    if (dialect == DIALECT_ANTHROPIC)
        write_anthropic(&writer, class, message);
    else
        write_flat_and_nested(&writer, class, message);
    json_end_object(&writer);
}

static void reply(HttpExchange *exchange, Dialect dialect, const Class *class, const char *message)
{
    TextBuffer body = {0};
    write_failure(&body, dialect, class, message);
    http_reply(exchange, class->status, "application/json", &body);
}

void failure_reply(HttpExchange *exchange, Dialect dialect, const Error *error)
{
    reply(exchange, dialect, classify(dialect, error), error->message);
}

void failure_reply_unauthorized(HttpExchange *exchange, Dialect dialect)
{
    http_set_header(exchange, "WWW-Authenticate", "Bearer");
    reply(exchange, dialect, &unauthorized,
          "The API key is missing or wrong. Send it as \"Authorization: Bearer KEY\".");
}

void failure_reply_wrong_method(HttpExchange *exchange, Dialect dialect, const char *allowed_methods)
{
    Error error;
    error_write(&error, ERROR_BAD_REQUEST, "This route takes only %s.", allowed_methods);
    http_set_header(exchange, "Allow", allowed_methods);
    reply(exchange, dialect, &wrong_method, error.message);
}

void failure_write_unreadable(TextBuffer *body, int status, const Error *error)
{
    const Class *class = status == too_large.status  ? &too_large
                         : status == too_slow.status ? &too_slow
                                                     : classify(DIALECT_NATIVE, error);
    write_failure(body, DIALECT_NATIVE, class, error->message);
}

void failure_end_stream(HttpExchange *exchange, Dialect dialect, const Error *error)
{
    bool names_events = dialect == DIALECT_RESPONSES || dialect == DIALECT_ANTHROPIC;
    TextBuffer events = {0};
    text_buffer_append_string(&events, names_events ? "event: error\ndata: " : "data: ");
    write_failure(&events, dialect, classify(dialect, error), error->message);
    text_buffer_append_string(&events, names_events ? "\n\n" : "\n\ndata: [DONE]\n\n");
    http_stream_write(exchange, text_buffer_view(&events));
    http_stream_end(exchange);
    text_buffer_release(&events);
}
