/* What a server says when it refuses a request. */
#pragma once

#include "common/json.h"

/* The message in an error's body, wherever SGLang's, OpenAI's or Anthropic's API puts it; failing that, `otherwise`. */
static inline Text refusal_message(const Json *body, Text otherwise)
{
    const Json *error = json_get(body, "error");
    Text message = json_text(json_get(json_kind(error) == JSON_OBJECT ? error : body, "message"));
    return message.length ? message : otherwise;
}
