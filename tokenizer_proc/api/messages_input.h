/* The body of Anthropic's /v1/messages, translated into a chat turn (see chat.h). */
#pragma once

#include "common/json.h"

/* Release `*turn` whether or not this succeeds. */
bool messages_translate(const Json *body, Json **turn, Error *error);
