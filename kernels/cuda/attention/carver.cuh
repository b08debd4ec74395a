/* Hands out the workspace in order. With no memory behind it, it only measures. */
#pragma once

#include "kernels/cuda/context.cuh"

struct Carver {
    uintptr_t next;

    template <typename Item>
    void carve(Item *&array, size_t count)
    {
        array = reinterpret_cast<Item *>(next);
        next += ROUND_UP(count * sizeof(Item), TENSOR_ALIGNMENT);
    }
};
