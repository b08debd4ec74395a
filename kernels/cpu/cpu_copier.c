#include "kernels/cpu/cpu_copier.h"

#include <string.h>

#include "common/memory.h"

static void destroy(Copier *copier)
{
    free(copier);
}

static bool copy_pages(Copier *copier, const PageCopy *copy, Error *error)
{
    (void)copier, (void)error;
    for (size_t i = 0; i < copy->page_count; i++) {
        size_t to_page = copy->to_pages ? (size_t)copy->to_pages[i] : i;
        size_t from_page = copy->from_pages ? (size_t)copy->from_pages[i] : i;
        for (const Strip *strip = copy->strips; strip < copy->strips + copy->strip_count; strip++)
            memcpy(strip->to + to_page * strip->to_stride, strip->from + from_page * strip->from_stride, strip->bytes);
    }
    return true;
}

Copier *cpu_copier_open(Backend *backend, Error *error)
{
    (void)backend, (void)error;
    Copier *copier = NEW(Copier);
    *copier = (Copier){.destroy = destroy, .copy = copy_pages};
    return copier;
}
