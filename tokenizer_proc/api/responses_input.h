/* The body of OpenAI's /v1/responses, translated into a chat turn (see chat.h). */
#pragma once

#include "tokenizer_proc/api/response_store.h"
#include "tokenizer_proc/api/transcript.h"

/* Leaves in `history` the conversation that a later request may continue, which excludes the instructions.
 * Release `*turn` whether or not this succeeds. */
bool responses_translate(const Json *body, ResponseStore *store, Transcript *history, Json **turn, Error *error);
