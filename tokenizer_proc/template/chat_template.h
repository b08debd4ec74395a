/* A model's chat template: from OpenAI-style messages to the prompt that Transformers' apply_chat_template gives.
 * A loaded template never changes, so any number of threads may render with it at once. */
#pragma once

#include "common/error.h"
#include "common/json.h"
#include "common/text.h"

typedef struct ChatTemplate ChatTemplate;

typedef struct {
    const char *folder;         /* the tokenizer's */
    const char *file;           /* --chat-template, which wins over the folder's; or NULL */
    const char *name;           /* --hf-chat-template-name; NULL picks "tool_use" with tools, else "default" */
    const char *default_kwargs; /* --default-chat-template-kwargs; or NULL */
} ChatTemplateSource;

/* A folder with no template, or with one that cannot be compiled, still loads, because completions need none:
 * chat_template_check and chat_template_render then say what is wrong. A broken `file` or `name` fails here. */
ChatTemplate *chat_template_load(const ChatTemplateSource *source, Error *error);
void chat_template_destroy(ChatTemplate *chat_template);

/* Whether there is a template to render with. */
bool chat_template_check(const ChatTemplate *chat_template, Error *error);

/* The Jinja source that serves requests with tools, from which the parsers are detected. Empty if there is none. */
Text chat_template_text(const ChatTemplate *chat_template);

typedef struct {
    /* Checked here. A content is a string, null or an array of text parts; a past tool call's arguments are an object
     * or a string that holds one. */
    const Json *messages;
    const Json *tools;     /* an array, or NULL */
    const Json *kwargs;    /* chat_template_kwargs: an object, or NULL */
    Text reasoning_effort; /* when not empty, also the default of `thinking` and `enable_thinking` */
    bool takes_images;     /* a content may then have image_url parts too */
    bool add_generation_prompt;
    bool continue_final_message; /* the prompt ends with the last message's text; wins over add_generation_prompt */
} Conversation;

/* Appends the prompt, which must be tokenized without adding special tokens. Every failure is ERROR_BAD_REQUEST, a
 * template's raise_exception included. */
bool chat_template_render(const ChatTemplate *chat_template, const Conversation *conversation, TextBuffer *prompt,
                          Error *error);
