/* Builds chat messages from the items of the Responses API or the blocks of Anthropic's. Both list text, reasoning and
 * tool calls side by side, where a chat template wants them gathered in one message. Empty when zeroed. */
#pragma once

#include "common/json_writer.h"

typedef struct {
    TextBuffer messages; /* the items of a JSON array; complete after transcript_end_message */

    /* The open message */
    const char *role;
    Text tool_call_id;
    TextBuffer parts;
    TextBuffer reasoning;
    TextBuffer tool_calls;
} Transcript;

void transcript_release(Transcript *transcript);

/* Each of these adds to the open message if that has the same role, and otherwise begins one. `role` is static. */
void transcript_add_text(Transcript *transcript, const char *role, Text text);
void transcript_add_image(Transcript *transcript, const char *role, const Json *part); /* in either API's form */
void transcript_add_reasoning(Transcript *transcript, Text text);
void transcript_add_tool_call(Transcript *transcript, Text id, Text name, Text arguments);

/* `content` is a string, or an array of parts with a `text` or an image. Any other kind of part is refused. */
bool transcript_add_content(Transcript *transcript, const char *role, const Json *content, const char *key,
                            Error *error);
bool transcript_add_tool_result(Transcript *transcript, Text call_id, const Json *content, const char *key,
                                Error *error);

void transcript_end_message(Transcript *transcript);

/* Writes the messages as items of the array that `writer` has open. */
void transcript_write(Transcript *transcript, JsonWriter *writer);

/* Writes one item of chat's `tools`, from a definition that has its schema under `schema_key`. */
void transcript_write_tool(JsonWriter *writer, const Json *definition, const char *schema_key);
