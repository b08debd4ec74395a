/* Serves the console: the files of console/, which the build puts into the program. They are the same on every server
 * and say nothing of this one, so they need no key, and are served while it starts and stops too. */
#pragma once

#include "tokenizer_proc/http/http.h"

/* Returns false, without replying, if the request is not a browser's for / and not for a file under /console/. */
bool console_answer(HttpExchange *exchange, Text path);
