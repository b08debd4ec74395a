/* Which keys a query attends to. Host and device code share these rules. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef enum {
    MASK_CAUSAL,
    MASK_BIDIRECTIONAL, /* every token that the sequence has in this step */
} MaskRule;
