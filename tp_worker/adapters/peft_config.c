#include "tp_worker/adapters/peft_config.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <math.h>
#include <pcre2.h>
#include <strings.h>

#include "common/arithmetic.h"
#include "common/fingerprint.h"
#include "common/memory.h"

enum {
    PEFT_DEFAULT = 8, /* of both r and lora_alpha */
};

static bool is_on(const Json *value)
{
    return json_is_true(value) || json_count(value) > 0 ||
           (json_text(value).length > 0 && !text_is(json_text(value), "none"));
}

static bool refuse_variants(const Json *document, Error *error)
{
    static const struct {
        const char *key;
        const char *feature;
    } variants[] = {
        {"use_dora", "DoRA"},
        {"use_qalora", "QA-LoRA"},
        {"use_bdlora", "block-diagonal LoRA"},
        {"alora_invocation_tokens", "activated LoRA"},
        {"kasa_config", "KaSA"},
        {"arrow_config", "Arrow routing"},
        {"bias", "adapters that train the model's biases"},
        {"lora_bias", "adapters with biases of their own"},
        {"trainable_token_indices", "adapters that train tokens"},
        {"layer_replication", "replicated layers"},
        {"target_parameters", "adapters of parameters, such as experts'"},
    };
    for (size_t i = 0; i < COUNT_OF(variants); i++)
        if (is_on(json_get(document, variants[i].key)))
            return error_set(error, ERROR_UNSUPPORTED, "%s is set, but Sluice does not support %s.", variants[i].key,
                             variants[i].feature);
    Text type = json_text(json_get(document, "peft_type"));
    return !type.length || strcasecmp(type.bytes, "LORA") == 0 ||
           error_set(error, ERROR_UNSUPPORTED, "peft_type is %s, and Sluice supports only LORA.", type.bytes);
}

/* With the others, such as PiSSA and OLoRA, PEFT changes the base weights as it loads the adapter. */
static bool refuse_initializations(const Json *document, Error *error)
{
    static const char *const harmless[] = {"", "gaussian", "eva", "orthogonal", "mica"};
    Text method = json_text(json_get(document, "init_lora_weights"));
    for (size_t i = 0; i < COUNT_OF(harmless); i++)
        if (text_is(method, harmless[i]))
            return true;
    return error_set(error, ERROR_UNSUPPORTED,
                     "init_lora_weights is %s, which may change the base weights. Have PEFT convert the adapter to "
                     "plain LoRA as it saves it.",
                     method.bytes);
}

static bool read_numbers(PeftConfig *config, Error *error)
{
    const Json *document = config->document, *ranks = json_get(document, "rank_pattern");
    if (!json_field_int32(document, "r", 1, LORA_RANK_MAX, &config->rank, error) ||
        !json_field_real(document, "lora_alpha", &config->alpha, error) ||
        !json_field_bool(document, "use_rslora", &config->is_rank_stabilized, error))
        return false;
    config->largest_rank = config->rank;
    for (JsonMember member = {0}; json_next_member(ranks, &member);) {
        int32_t rank = config->rank;
        if (!json_field_int32(ranks, member.key, 1, LORA_RANK_MAX, &rank, error))
            return error_prefix(error, "rank_pattern");
        config->largest_rank = MAX(config->largest_rank, rank);
    }
    return true;
}

bool peft_config_read(PeftConfig *config, const char *folder, Error *error)
{
    *config = (PeftConfig){.rank = PEFT_DEFAULT, .alpha = PEFT_DEFAULT};
    char *path = string_format("%s/" ADAPTER_CONFIG_FILE, folder);
    bool ok = json_parse_file(path, &config->document, error) &&
              ((refuse_variants(config->document, error) && refuse_initializations(config->document, error) &&
                read_numbers(config, error)) ||
               error_prefix(error, "%s", path));
    free(path);
    return ok;
}

void peft_config_release(PeftConfig *config)
{
    json_release(config->document);
}

/* A key is a regular expression for the module's name, or for its end after a dot. */
static bool match_key(const char *key, const char *module, bool *matches, Error *error)
{
    int problem;
    PCRE2_SIZE offset;
    char *source = string_format("(.*\\.)?(%s)$", key);
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)source, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED, &problem, &offset, NULL);
    free(source);
    if (!code)
        return error_set(error, ERROR_BAD_REQUEST, "The key \"%s\" is not a regular expression.", key);
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    CHECK(match);
    int result = pcre2_match(code, (PCRE2_SPTR)module, PCRE2_ZERO_TERMINATED, 0, 0, match, NULL);
    pcre2_match_data_free(match);
    pcre2_code_free(code);
    *matches = result >= 0;
    return result >= PCRE2_ERROR_NOMATCH ||
           error_set(error, ERROR_BAD_REQUEST, "The key \"%s\" takes too long to match.", key);
}

/* The first key that matches counts. With none, `*value` is left as it was. */
static bool look_up(const PeftConfig *config, const char *field, const char *module, double *value, Error *error)
{
    const Json *pattern = json_get(config->document, field);
    bool matches = false;
    for (JsonMember member = {0}; !matches && json_next_member(pattern, &member);)
        if (!match_key(member.key, module, &matches, error) ||
            (matches && !json_field_real(pattern, member.key, value, error)))
            return error_prefix(error, "%s", field);
    return true;
}

bool peft_config_describe(const PeftConfig *config, const char *module, int32_t *rank, float *scale, Error *error)
{
    double own_rank = config->rank, alpha = config->alpha;
    if (!look_up(config, "rank_pattern", module, &own_rank, error) ||
        !look_up(config, "alpha_pattern", module, &alpha, error))
        return false;
    *rank = (int32_t)own_rank;
    *scale = (float)(alpha / (config->is_rank_stabilized ? sqrt(own_rank) : own_rank));
    return true;
}
