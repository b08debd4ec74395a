#include "terminal/batch/result.h"

#include "common/json_writer.h"
#include "common/memory.h"

#define ID_PREFIX "batch_req_"

void batch_result_write(const BatchResult *result, TextBuffer *line)
{
    JsonWriter writer = {.out = line};
    char *id = string_format(ID_PREFIX "%s", result->id);
    json_begin_object(&writer, NULL);
    json_write_string(&writer, "id", id);
    json_write_value(&writer, "custom_id", result->custom_id);
    if (result->status) {
        const Json *request_id = json_get(result->body, "id");
        json_begin_object(&writer, "response");
        json_write_integer(&writer, "status_code", result->status);
        json_write_text(&writer, "request_id",
                        json_kind(request_id) == JSON_STRING ? json_text(request_id) : text_of(id));
        json_write_value(&writer, "body", result->body);
        json_end_object(&writer);
    } else {
        json_write_null(&writer, "response");
    }
    if (result->error_code) {
        json_begin_object(&writer, "error");
        json_write_string(&writer, "code", result->error_code);
        json_write_text(&writer, "message", result->error_message);
        json_write_integer(&writer, "line", result->line_number);
        json_end_object(&writer);
    } else {
        json_write_null(&writer, "error");
    }
    json_end_object(&writer);
    text_buffer_append_byte(line, '\n');
    free(id);
}

ResultKind batch_result_read(const Json *line, Text *id, Text *custom_id)
{
    Text prefixed = json_text(json_get(line, "id"));
    if (!text_starts_with(prefixed, TEXT(ID_PREFIX)))
        return RESULT_FOREIGN;
    *id = text_slice(prefixed, strlen(ID_PREFIX), prefixed.length);
    *custom_id = json_text(json_get(line, "custom_id"));
    const Json *error = json_get(line, "error");
    if (error)
        return json_kind(json_get(error, "line")) == JSON_INTEGER ? RESULT_FAILURE : RESULT_FOREIGN;
    return json_get(line, "response") ? RESULT_SUCCESS : RESULT_FOREIGN;
}

bool batch_result_is_fragment(Text text)
{
    const Text opening = TEXT("{\"id\":\"" ID_PREFIX);
    while (text.length && !text.bytes[text.length - 1]) /* blocks that a power cut kept from the disk read as zeros */
        text.length--;
    return text_starts_with(text, opening) || text_starts_with(opening, text);
}
