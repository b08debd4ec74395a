/* A request's images or audio, as far as scheduling goes.
 *
 * In Request.tokens, the positions that an item takes hold negative numbers made from its digest. So the prefix cache
 * tells two images apart, and still shares the text before them. Workers are sent the prompt's own tokens. */
#pragma once

#include "common/arena.h"
#include "common/error.h"
#include "proto/front.pb-c.h"
#include "proto/worker.pb-c.h"

/* Empty when zeroed. */
typedef struct {
    Pb__Media **items;
    size_t count;
    int32_t token; /* that the prompt has at all their positions */
    /* The prompt begins with so many positions that a worker fills in, and that need no rows. */
    int32_t attended_tokens;
} RequestMedia;

bool media_check(const Pb__Submit *submit, Error *error);
/* Copies them to `arena`, and writes their keys over `tokens`, a copy of the prompt. */
RequestMedia media_take(const Pb__Submit *submit, int32_t *tokens, Arena *arena);

static inline int32_t media_plain_token(const RequestMedia *media, int32_t token)
{
    return token < 0 ? media->token : token;
}

/* It leaves out the data of the items that lie within the `cached_tokens`. */
void media_describe(const RequestMedia *media, int32_t cached_tokens, Pb__Admission *admission, Arena *arena);
