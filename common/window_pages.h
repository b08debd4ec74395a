/* The pages that sliding layers need. A window counts the query's own token. */
#pragma once

#include <stdint.h>

#include "common/arithmetic.h"

/* The first that a row at `position` reads. */
static inline int32_t window_first_page(int32_t window_tokens, int32_t page_tokens, int32_t position)
{
    return MAX(position + 1 - window_tokens, 0) / page_tokens;
}

/* The most that a decoding request holds, with two steps in flight. */
static inline int32_t window_span_pages(int32_t window_tokens, int32_t page_tokens)
{
    return DIVIDE_UP(window_tokens, page_tokens) + 1;
}
