/* How a GPU cuts the experts' two matrix products into tiles. */
#pragma once

#include <stdint.h>

/* A tile is some tokens of one expert times some of its weight rows. */
typedef struct {
    int32_t tokens;      /* 8, 16, 32, 64 or 128 */
    int32_t weight_rows; /* 128, or 256 with 64 tokens or more */
    int32_t stages;      /* of copies in flight; 0 picks the kernel that needs no Hopper, which has 64 x 128 only */
} ExpertTiles;
