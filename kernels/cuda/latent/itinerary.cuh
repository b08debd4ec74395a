/* A decode block's stretches and pages, in order. While pages stream in, a small read from global memory queues behind
 * them for microseconds, so the start of the list is copied to shared memory beforehand. */
#pragma once

#include "kernels/cuda/latent/plan.cuh"

struct Itinerary {
    static constexpr int STRETCHES = 8, PAGES = 256;
    Stretch stretches[STRETCHES];
    int pages[PAGES];
    int page_count;

    /* The whole block calls it. It has at least PAGES threads. */
    __device__ void copy(const Stretch *all, const int *page_table, int index)
    {
        int count = 0, table_index = -1;
        for (Stretch &copied : stretches) {
            const Stretch stretch = index > 0 ? all[index] : Stretch{};
            if (threadIdx.x == 0)
                copied = stretch;
            if (int(threadIdx.x) >= count)
                table_index = stretch.table_index + threadIdx.x - count;
            count += DIVIDE_UP(stretch.keys, PAGE_TOKENS);
            index = stretch.next;
        }
        count = min(count, PAGES);
        if (page_table && int(threadIdx.x) < count)
            pages[threadIdx.x] = page_table[table_index];
        if (threadIdx.x == 0)
            page_count = count;
    }

    /* The stretch after `visited` others, the last of which named `index` as its next. */
    __device__ const Stretch &stretch(const Stretch *all, int visited, int index) const
    {
        return visited < STRETCHES ? stretches[visited] : all[index];
    }

    __device__ int page(const int *page_table, int visited, int table_index) const
    {
        return visited < page_count ? pages[visited] : page_table[table_index];
    }
};
