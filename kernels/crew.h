/* For code that both backends compile, and that several threads may share: a crew is a warp on a GPU, and one thread on
 * the CPU. All of a crew's members make each call. */
#pragma once

#include "kernels/sampling.h"

#ifdef __CUDA_ARCH__
#define CREW_SIZE 32
#define CREW_MEMBER ((int32_t)threadIdx.x % CREW_SIZE)
#else
#define CREW_SIZE 1
#define CREW_MEMBER 0
#endif

/* After this, each sees what the others have written. */
SAMPLING_FUNCTION void crew_meet(void)
{
#ifdef __CUDA_ARCH__
    __syncwarp();
#endif
}

/* The index that goes with the highest of the members' scores; the lowest wins a tie. A member with none gives -1. */
SAMPLING_FUNCTION int32_t crew_best(int32_t index, float score)
{
#ifdef __CUDA_ARCH__
    for (int32_t distance = CREW_SIZE / 2; distance > 0; distance /= 2) {
        int32_t other = __shfl_xor_sync(~0U, index, distance);
        float other_score = __shfl_xor_sync(~0U, score, distance);
        if (other >= 0 && (index < 0 || other_score > score || (other_score == score && other < index))) {
            index = other;
            score = other_score;
        }
    }
    return __shfl_sync(~0U, index, 0);
#else
    (void)score;
    return index;
#endif
}
