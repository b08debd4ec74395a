#include "client/extra_body.h"

#include "common/json_writer.h"

bool extra_body_check(const char *extra, Error *error)
{
    if (!extra)
        return true;
    Json *object;
    bool ok = json_parse(text_of(extra), &object, error) &&
              (json_kind(object) == JSON_OBJECT || error_set(error, ERROR_BAD_REQUEST, "It must be a JSON object."));
    json_release(object);
    return ok || error_prefix(error, "--extra-request-body");
}

void extra_body_merge(const char *extra, const char *member, TextBuffer *body)
{
    Json *document, *overrides;
    Error error;
    CHECK(json_parse(text_buffer_view(body), &document, &error));
    CHECK(json_parse(text_of(extra), &overrides, &error));
    json_merge(member ? (Json *)json_get(document, member) : document, overrides);
    text_buffer_truncate(body, 0);
    json_write_value(&(JsonWriter){.out = body}, NULL, document);
    json_release(overrides);
    json_release(document);
}
