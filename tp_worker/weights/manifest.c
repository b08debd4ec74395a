#include "tp_worker/weights/manifest.h"

#include "tp_worker/dealer.h"
#include "tp_worker/digest.h"

char *name_alias_apply(NameAlias alias, const char *name)
{
    const char *part = strstr(name, alias.part);
    return part ? string_format("%.*s%s%s", (int)(part - name), name, alias.stored, part + strlen(alias.part)) : NULL;
}

void manifest_release(Manifest *manifest)
{
    arena_release(&manifest->arena);
    free(manifest->weights.items);
    free(manifest->slices.items);
    free(manifest->aliases.items);
    free(manifest->unused_prefixes.items);
}

static size_t lay_out(const Manifest *manifest, void *block)
{
    Dealer dealer = {block, 0};
    for (size_t i = 0; i < manifest->weights.count; i++)
        deal_tensor(&dealer, manifest->weights.items[i].tensor);
    return dealer.used_bytes;
}

size_t manifest_bytes(const Manifest *manifest)
{
    return lay_out(manifest, NULL);
}

void manifest_bind(const Manifest *manifest, void *block)
{
    lay_out(manifest, block);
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
