/* Reading conversations in ShareGPT's form: a JSON array of them, or one on each line. */
#pragma once

#include "common/arena.h"
#include "common/error.h"
#include "common/memory.h"

/* A conversation's first two turns. */
typedef struct {
    Text question;
    Text answer;
} Exchange;

typedef ARRAY(Exchange) Exchanges;

/* The texts live in `arena`. Conversations with fewer than two turns are left out. */
bool sharegpt_read(const char *path, Exchanges *exchanges, Arena *arena, Error *error);
