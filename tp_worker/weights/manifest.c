#include "tp_worker/weights/manifest.h"

#include "common/arithmetic.h"
#include "tp_worker/digest.h"

void manifest_release(Manifest *manifest)
{
    arena_release(&manifest->arena);
    free(manifest->weights.items);
    free(manifest->slices.items);
    free(manifest->aliases.items);
    free(manifest->unused_prefixes.items);
}

static size_t aligned_bytes(const Weight *weight)
{
    return ROUND_UP(tensor_bytes(weight->tensor), TENSOR_ALIGNMENT);
}

size_t manifest_bytes(const Manifest *manifest)
{
    size_t bytes = 0;
    for (size_t i = 0; i < manifest->weights.count; i++)
        bytes += aligned_bytes(&manifest->weights.items[i]);
    return bytes;
}

void manifest_bind(const Manifest *manifest, void *block)
{
    char *next = block;
    for (size_t i = 0; i < manifest->weights.count; i++) {
        manifest->weights.items[i].tensor->data = next;
        next += aligned_bytes(&manifest->weights.items[i]);
    }
}

uint64_t manifest_digest(const Manifest *manifest)
{
    uint64_t digest =
        digest_add(digest_add(0, manifest->quantization.format.code), manifest->quantization.format.group_columns);
    for (size_t i = 0; i < manifest->slices.count; i++) {
        const WeightSlice *slice = &manifest->slices.items[i];
        if (slice->is_ranks_own)
            continue;
        for (const char *letter = slice->name; *letter; letter++)
            digest = digest_add(digest, *letter);
        digest = digest_add(digest_add(digest, slice->stored_rows), slice->stored_columns);
    }
    for (size_t i = 0; i < manifest->weights.count; i++) {
        const Weight *weight = &manifest->weights.items[i];
        for (int32_t column = 0; weight->constant && column < weight->tensor->columns; column++)
            digest = digest_add_float(digest, weight->constant[column]);
    }
    return digest;
}
