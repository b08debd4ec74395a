/* What the user is told once the server is ready. */
#pragma once

#include "common/options.h"

/* Logs the line that SGLang's scripts wait for, and prints a `curl` command that suits the model. */
void welcome_print(const Options *options, const char *tokenizer_folder, int32_t port);
