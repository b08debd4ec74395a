#include "tp_worker/upkeep/same_model.h"

#include "common/memory.h"
#include "tp_worker/digest.h"

#define MEMBER(field, keys)                                                      \
    {                                                                            \
        offsetof(ModelConfig, field), sizeof(((ModelConfig *)NULL)->field), keys \
    }

/* Configurations are compared byte for byte, so that a new member cannot be forgotten here. */
static void keep_what_counts(ModelConfig *config)
{
    memset(config->eos_tokens, 0, sizeof config->eos_tokens);
    config->eos_token_count = 0;
    config->sampling = (SamplingDefaults){0};
#if __has_builtin(__builtin_clear_padding)
    __builtin_clear_padding(config);
#endif
}

static const char *name_setting_at(size_t offset)
{
    static const struct {
        size_t offset;
        size_t bytes;
        const char *keys;
    } members[] = {
        MEMBER(architecture, "architectures"),
        MEMBER(vocabulary_size, "vocab_size"),
        MEMBER(context_tokens, "max_position_embeddings"),
        MEMBER(layer_count, "num_hidden_layers"),
        MEMBER(query_heads, "num_attention_heads"),
        MEMBER(kv_heads, "num_key_value_heads"),
        MEMBER(norm_epsilon, "rms_norm_eps"),
        MEMBER(ties_embeddings, "tie_word_embeddings"),
        MEMBER(rope, "RoPE's parameters"),
        MEMBER(experts, "the settings of its experts"),
    };
    for (size_t i = 0; i < COUNT_OF(members); i++)
        if (offset >= members[i].offset && offset < members[i].offset + members[i].bytes)
            return members[i].keys;
    return "the settings of its layers";
}

bool same_model_check(const ModelConfig *served, const char *folder, const Options *options, Error *error)
{
    ModelConfig ours, theirs;
    Options in_served_dtype = *options;
    in_served_dtype.dtype = dtype_name(served->dtype);
    memcpy(&ours, served, sizeof ours);
    memset(&theirs, 0, sizeof theirs);
    if (!model_config_load(&theirs, folder, &in_served_dtype, error))
        return false;
    keep_what_counts(&ours);
    keep_what_counts(&theirs);
    for (size_t offset = 0; offset < sizeof ours; offset++)
        if (((const char *)&ours)[offset] != ((const char *)&theirs)[offset])
            return error_set(error, ERROR_BAD_REQUEST,
                             "%s/config.json differs from the served model's in %s. Only weights can change without a "
                             "restart.",
                             folder, name_setting_at(offset));
    return true;
}

static uint64_t add_bytes(uint64_t digest, const void *bytes, size_t count)
{
    for (size_t i = 0; i < count; i++)
        digest = digest_add(digest, ((const uint8_t *)bytes)[i]);
    return digest;
}

uint64_t same_model_digest(const ModelConfig *config)
{
    ModelConfig plain;
    memcpy(&plain, config, sizeof plain);
    plain.architecture = plain.model_type = NULL; /* their addresses differ between processes */
    keep_what_counts(&plain);
    return add_bytes(add_bytes(0, config->architecture, strlen(config->architecture)), &plain, sizeof plain);
}
