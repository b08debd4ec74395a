/* Checking a request's messages, and putting them in the shape that one template can read. */
#pragma once

#include "common/json_writer.h"
#include "tokenizer_proc/template/jinja/jinja.h"

/* Templates disagree on these, and most drop or garble what comes in another shape without complaint. */
typedef struct {
    Text source;            /* a role beyond OpenAI's must be named here */
    bool content_as_parts;  /* [{"type": "text", "text": ...}] and not a string */
    bool null_beside_calls; /* a message that only calls tools has null for content, and not "" */
    bool arguments_as_text; /* a tool call's arguments are JSON in a string, and not an object */
    bool short_ids;         /* a tool call's id has nine characters, as Mistral's templates insist */
    bool reads_thinking;    /* as gpt-oss's does, in place of reasoning_content */
    bool takes_images; /* up to the model: a message with one keeps its parts apart, and each image becomes a mark */
} MessageStyle;

/* Finds the style by rendering sample conversations. `source` is borrowed. */
MessageStyle message_style_probe(const Jinja *jinja, Text source);

/* Writes the member "messages". `ending` is added to the text of the last one. */
bool messages_write(JsonWriter *writer, const Json *messages, const MessageStyle *style, Text ending, Error *error);
