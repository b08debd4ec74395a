#include "terminal/batch/request.h"

#include <strings.h>

#include "common/json_writer.h"
#include "common/memory.h"

/* A file of requests can reach no admin route, and no other host. */
static const char *const routes[] = {"/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses",
                                     "/v1/messages",         "/v1/rerank",      "/v1/score",      "/generate"};

static bool refuse_member(const Json *line, const char *key, const char *wanted, Error *error)
{
    if (!json_has(line, key))
        return error_set(error, ERROR_BAD_REQUEST, "%s is missing.", key);
    return error_set(error, ERROR_BAD_REQUEST, "%s must be %s, not %s.", key, wanted,
                     json_kind_name(json_get(line, key)));
}

static bool read_route(BatchRequest *request, Error *error)
{
    const Json *url = json_get(request->document, "url");
    if (json_kind(url) != JSON_STRING)
        return refuse_member(request->document, "url", "a string", error);
    for (size_t i = 0; i < COUNT_OF(routes); i++)
        if (text_is(json_text(url), routes[i]))
            request->route = routes[i];
    if (request->route)
        return true;
    TextBuffer names = {0};
    for (size_t i = 0; i < COUNT_OF(routes); i++)
        text_buffer_format(&names, "%s, ", routes[i]);
    error_write(error, ERROR_BAD_REQUEST, "url must be one of %snot \"%.200s\".", names.bytes, json_text(url).bytes);
    text_buffer_release(&names);
    return false;
}

bool batch_request_parse(BatchRequest *request, Text line, Error *error)
{
    *request = (BatchRequest){0};
    if (!json_parse(line, &request->document, error))
        return false;
    const Json *document = request->document;
    if (json_kind(document) != JSON_OBJECT)
        return error_set(error, ERROR_BAD_REQUEST, "A line must be a JSON object, not %s.", json_kind_name(document));
    if (json_kind(json_get(document, "custom_id")) != JSON_STRING)
        return refuse_member(document, "custom_id", "a string", error);
    request->custom_id = json_get(document, "custom_id");

    Text method = TEXT("POST");
    if (!json_field_text(document, "method", &method, error) || !read_route(request, error))
        return false;
    if (strcasecmp(method.bytes, "POST") != 0)
        return error_set(error, ERROR_BAD_REQUEST, "method must be POST, not \"%.200s\".", method.bytes);
    request->body = json_get(document, "body");
    return json_kind(request->body) == JSON_OBJECT || refuse_member(document, "body", "an object", error);
}

void batch_request_release(BatchRequest *request)
{
    json_release(request->document);
    *request = (BatchRequest){0};
}

void batch_request_write_body(const BatchRequest *request, const char *model, TextBuffer *out)
{
    JsonWriter writer = {.out = out, .keeps_non_finite = true};
    json_begin_object(&writer, NULL);
    if (json_get(request->body, "model"))
        json_write_value(&writer, "model", json_get(request->body, "model"));
    else if (model)
        json_write_string(&writer, "model", model);
    for (JsonMember member = {0}; json_next_member(request->body, &member);) {
        Text key = text_of(member.key);
        if (!text_is(key, "model") && !text_is(key, "stream") && !text_is(key, "stream_options"))
            json_write_value(&writer, member.key, member.value);
    }
    json_end_object(&writer);
}
