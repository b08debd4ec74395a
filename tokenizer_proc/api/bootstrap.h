/* The fields that SGLang's router adds when it posts a request to a prefill and a decode server at once.
 *
 * The decode server's fetch carries the prompt itself, so the two copies need not meet. The prefill server checks its
 * copy and answers it with no tokens, and the router returns the decode server's answer. */
#pragma once

#include "tokenizer_proc/api/call.h"

/* For every prompt of the request. */
bool bootstrap_read(Call *call, const Json *body, Error *error);
