#include "common/encoder_flags.h"

#include "common/memory.h"
#include "common/speculation.h"

typedef enum {
    EMBEDS = 1 << 0, /* a decoder that pools */
    ENCODES = 1 << 1,
    SEES = 1 << 2,
    HEARS = 1 << 3,
} Kinds;

static int kind_of(const EncoderConfig *encoder)
{
    if (encoder->tower_kind)
        return encoder_reads_images(encoder) ? SEES : HEARS;
    return encoder_is_bidirectional(encoder) ? ENCODES : encoder->pooling.pooling ? EMBEDS : 0;
}

bool encoder_flags_check(const ModelConfig *config, const Options *options, Error *error)
{
    const struct {
        bool is_set;
        int refused_by;
        const char *what;
    } flags[] = {
        {options->is_embedding, SEES | HEARS, "--is-embedding"},
        {options->tp_size > 1, ENCODES | HEARS, "--tp (--dp serves it on several devices)"},
        {options->enable_two_batch_overlap, ENCODES | SEES | HEARS, "--enable-two-batch-overlap"},
        {speculation_of(options).kind != SPECULATION_NONE, EMBEDS | ENCODES | SEES | HEARS, "--speculative-algorithm"},
        {options_is_disaggregated(options), EMBEDS | ENCODES | SEES | HEARS, "--disaggregation-mode"},
        {options->enable_lora, ENCODES | SEES | HEARS, "--enable-lora"},
        {config->quantization.format.code || config->quantization.quantizes_head, ENCODES | HEARS, "quantized weights"},
        {dtype_is_fp8(config->quantization.kv_dtype), ENCODES | HEARS, "an 8-bit --kv-cache-dtype"},
        {config->mask.rule != MASK_CAUSAL, ENCODES | SEES | HEARS, "--attention-mask"},
        {config->window.tokens > 0, ENCODES | HEARS, "a sliding window"},
        {options->skip_tokenizer_init, HEARS, "--skip-tokenizer-init"},
        {options->enable_return_hidden_states, HEARS, "--enable-return-hidden-states"},
    };
    int kind = kind_of(&config->encoder);
    for (size_t i = 0; i < COUNT_OF(flags); i++)
        if (flags[i].is_set && flags[i].refused_by & kind)
            return error_set(error, ERROR_UNSUPPORTED, "%s%s cannot be served with %s.", config->architecture,
                             kind == EMBEDS ? " as an embedder" : "", flags[i].what);
    return !options->enable_multimodal || config->encoder.tower_kind ||
           error_set(error, ERROR_UNSUPPORTED, "--enable-multimodal is set, but %s is served with text alone.",
                     config->architecture);
}
