/* The routes of SGLang's that Sluice lacks. */
#pragma once

#include "tokenizer_proc/http/http.h"

/* Answers with why `path`, which is not one of Sluice's routes, cannot be served. */
void missing_route_refuse(HttpExchange *exchange, Text path);
