/* What the routes that change a running server share. Their state is a Change. */
#pragma once

#include "tokenizer_proc/api/call.h"

/* Leaves `*string` as it was if the field is missing and not required. */
bool change_read_string(Call *call, const Json *body, const char *key, bool is_required, const char **string,
                        Error *error);

/* Hands the change to the steward. The receiver's context is the call, which it must resume. */
void change_request(Call *call, ControlReceiver *receiver);

/* SGLang's reply: an object that begins with `success`, under status 200 or 400. */
JsonWriter change_begin_reply(Call *call, const char *refusal);
void change_end_reply(Call *call, JsonWriter *writer, const char *refusal);
