/* The flags of `sluice serve`, for a shell's completion and for man. */
#pragma once

#include "common/completion.h"

/* Prints the flags, or the choices of one, that go on from what is typed. */
void options_complete(const Completion *completion);

/* Appends a subsection of a man page for each group of flags. */
void options_write_roff(TextBuffer *out);
