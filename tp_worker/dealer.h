/* Deals out one block of memory. With no block, it only adds up the sizes. */
#pragma once

#include "common/arithmetic.h"
#include "kernels/tensor.h"

typedef struct {
    char *block;
    size_t used_bytes;
} Dealer;

static inline void *deal(Dealer *dealer, size_t count, size_t size)
{
    void *part = dealer->block ? dealer->block + dealer->used_bytes : NULL;
    dealer->used_bytes += ROUND_UP(count * size, TENSOR_ALIGNMENT);
    return part;
}

/* With no block, it does not write to the tensor, which other threads may be reading. */
static inline void deal_tensor(Dealer *dealer, Tensor *tensor)
{
    void *part = deal(dealer, 1, tensor_bytes(tensor));
    if (part)
        tensor->data = part;
}
