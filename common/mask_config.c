#include "common/mask_config.h"

#include "common/memory.h"
#include "common/speculation.h"

static MaskRule rule_named(const char *wanted)
{
#define NAME_OF_RULE(constant, name, function, looks_ahead) [constant] = (name),
    static const char *const NAMES[] = {MASK_RULES(NAME_OF_RULE)};
    for (size_t rule = 0; wanted && rule < COUNT_OF(NAMES); rule++)
        if (NAMES[rule] && strcmp(wanted, NAMES[rule]) == 0)
            return (MaskRule)rule;
    return MASK_CAUSAL;
}

static const char *find_conflict(MaskRule rule, const Options *options, bool has_indexer)
{
    if (has_indexer)
        return "a model with sparse attention";
    if (speculation_of(options).kind != SPECULATION_NONE)
        return "--speculative-algorithm";
    if (mask_looks_ahead(rule) && options->enable_two_batch_overlap)
        return "--enable-two-batch-overlap, which cuts prompts in two";
    if (mask_looks_ahead(rule) && options_is_disaggregated(options))
        return "--disaggregation-mode, which computes a prompt's last token apart";
    return NULL;
}

bool mask_config_read(MaskConfig *mask, const Options *options, int32_t vocabulary_size, bool has_indexer, Error *error)
{
    *mask = (MaskConfig){.rule = rule_named(options->attention_mask)};
    if (mask->rule == MASK_CAUSAL)
        return true;
    mask->marker_token = options->attention_mask_token;
    if (mask->marker_token < 0 || mask->marker_token >= vocabulary_size)
        return error_set(error, ERROR_BAD_REQUEST,
                         "--attention-mask %s needs --attention-mask-token, the id of its marker, from 0 to %d.",
                         options->attention_mask, vocabulary_size - 1);
    const char *conflict = find_conflict(mask->rule, options, has_indexer);
    return !conflict || error_set(error, ERROR_UNSUPPORTED, "--attention-mask %s does not work with %s.",
                                  options->attention_mask, conflict);
}
