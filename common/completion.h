/* Answers the shells' completion scripts. They run the line so far, with `--list-completions=WORD` in place of the word
 * being typed. Whichever parser that reaches prints what the word may become, and the command does nothing else. Each
 * line is a word, a tab and its meaning. With no lines, the shell offers files. */
#pragma once

#include "common/text.h"

typedef struct {
    Text flag;  /* the name of the flag just before, whose value this may be; else empty */
    Text lead;  /* "--flag=", if the word begins so */
    Text typed; /* the rest of the word */
} Completion;

/* Whether the last argument asks for completions. */
bool completion_read(int count, char *const *arguments, Completion *completion);

/* Each prints its word if that goes on from what is typed. Flags are offered only after a dash. */
void completion_offer(const Completion *completion, Text word, const char *meaning);
void completion_offer_flag(const Completion *completion, Text name, const char *meaning);
