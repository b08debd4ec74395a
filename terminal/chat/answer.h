/* Fetches one answer, and shows it as it comes: its text on standard output, and its reasoning on standard error. */
#pragma once

#include "client/client.h"

typedef enum {
    ANSWER_WHOLE,
    ANSWER_CUT_OFF, /* by the limit on its tokens */
    ANSWER_INTERRUPTED,
    ANSWER_FAILED, /* with an error */
} AnswerEnd;

/* Appends what came of the text to `text`, however it ends. An interrupt hangs up, which stops the generation. */
AnswerEnd answer_stream(Client *client, Text request, TextBuffer *text, Error *error);
