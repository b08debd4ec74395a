#include "common/rope_config.h"

#include <math.h>

#include "common/arithmetic.h"
#include "common/memory.h"

static const char *const KIND_NAMES[] = {
    [ROPE_DEFAULT] = "default", [ROPE_LINEAR] = "linear", [ROPE_DYNAMIC] = "dynamic",
    [ROPE_LLAMA3] = "llama3",   [ROPE_YARN] = "yarn",     [ROPE_LONGROPE] = "longrope",
};

static const char ORIGINAL_KEY[] = "original_max_position_embeddings";

/* A `*value` of 0 means that there is no default, so the key is required. */
static bool read_positive(const Json *object, const char *key, double *value, Error *error)
{
    if (!json_field_real(object, key, value, error))
        return false;
    if (*value > 0)
        return true;
    if (!json_get(object, key))
        return error_set(error, ERROR_BAD_REQUEST, "The RoPE scaling needs %s.", key);
    return error_set(error, ERROR_BAD_REQUEST, "%s must be above 0, got %g.", key, *value);
}

static bool read_kind(RopeConfig *rope, const Json *scaling, Error *error)
{
    Text name = TEXT("default");
    if (!json_field_text(scaling, "type", &name, error) || !json_field_text(scaling, "rope_type", &name, error))
        return false;
    for (size_t kind = 0; kind < COUNT_OF(KIND_NAMES); kind++) {
        if (text_is(name, KIND_NAMES[kind])) {
            rope->kind = (RopeKind)kind;
            return true;
        }
    }
    return error_set(error, ERROR_UNSUPPORTED,
                     "The RoPE type \"%.*s\" is not supported. These are: default, linear, dynamic, llama3, yarn and "
                     "longrope.",
                     TEXT_ARGUMENTS(name));
}

static bool refuse_other_layouts(const Json *model, const Json *scaling, Error *error)
{
    if (scaling && json_kind(scaling) != JSON_OBJECT)
        return error_set(error, ERROR_BAD_REQUEST, "rope_scaling and rope_parameters must be objects, got %s.",
                         json_kind_name(scaling));
    for (JsonMember member = {0}; json_next_member(scaling, &member);)
        if (json_kind(member.value) == JSON_OBJECT)
            return error_set(error, ERROR_UNSUPPORTED, "RoPE parameters for each layer type (%s) are not supported.",
                             member.key);
    double rotated = 1;
    if (!json_field_real(model, "partial_rotary_factor", &rotated, error) ||
        !json_field_real(scaling, "partial_rotary_factor", &rotated, error))
        return false;
    if (rotated != 1)
        return error_set(error, ERROR_UNSUPPORTED, "A partial_rotary_factor of %g is not supported.", rotated);
    return true;
}

static bool read_llama3(RopeConfig *rope, const Json *scaling, Error *error)
{
    if (!read_positive(scaling, "low_freq_factor", &rope->low_frequency_factor, error) ||
        !read_positive(scaling, "high_freq_factor", &rope->high_frequency_factor, error))
        return false;
    if (rope->high_frequency_factor < rope->low_frequency_factor)
        return error_set(error, ERROR_BAD_REQUEST, "high_freq_factor (%g) must not be below low_freq_factor (%g).",
                         rope->high_frequency_factor, rope->low_frequency_factor);
    return true;
}

static double yarn_amplitude(double factor, double weight)
{
    return factor <= 1 ? 1 : 0.1 * weight * log(factor) + 1;
}

static bool read_yarn(RopeConfig *rope, const Json *scaling, Error *error)
{
    double weight = 0, shared_weight = 0;
    rope->beta_fast = 32;
    rope->beta_slow = 1;
    rope->truncates = true;
    if (!read_positive(scaling, "beta_fast", &rope->beta_fast, error) ||
        !read_positive(scaling, "beta_slow", &rope->beta_slow, error) ||
        !json_field_bool(scaling, "truncate", &rope->truncates, error) ||
        !json_field_real(scaling, "mscale", &weight, error) ||
        !json_field_real(scaling, "mscale_all_dim", &shared_weight, error))
        return false;
    rope->all_dimensions_amplitude = yarn_amplitude(rope->factor, shared_weight);
    rope->amplitude = weight != 0 && shared_weight != 0
                          ? yarn_amplitude(rope->factor, weight) / rope->all_dimensions_amplitude
                          : yarn_amplitude(rope->factor, 1);
    return read_positive(scaling, "attention_factor", &rope->amplitude, error);
}

static bool read_factors(const Json *scaling, const char *key, size_t count, float *factors, Error *error)
{
    const Json *list = json_get(scaling, key);
    bool valid = json_kind(list) == JSON_ARRAY && json_count(list) == count;
    for (size_t i = 0; valid && i < count; i++) {
        factors[i] = (float)json_number(json_at(list, i));
        valid = factors[i] > 0 && isfinite(factors[i]);
    }
    return valid || error_set(error, ERROR_BAD_REQUEST, "%s must be a list of %zu numbers above 0.", key, count);
}

static bool read_longrope(RopeConfig *rope, const Json *scaling, int32_t head_width, Error *error)
{
    if (rope->factor > 1)
        rope->amplitude = sqrt(1 + log(rope->factor) / log(rope->original_tokens));
    return read_factors(scaling, "short_factor", (size_t)head_width / 2, rope->short_factors, error) &&
           read_factors(scaling, "long_factor", (size_t)head_width / 2, rope->long_factors, error) &&
           read_positive(scaling, "attention_factor", &rope->amplitude, error);
}

/* A configuration that names its original length has already put the scaled one in max_position_embeddings. */
static bool read_reach(RopeConfig *rope, const Json *model, const Json *scaling, int32_t trained_tokens, Error *error)
{
    bool stretches_evenly = rope->kind == ROPE_LINEAR || rope->kind == ROPE_DYNAMIC;
    if (!stretches_evenly && (!json_field_int32(scaling, ORIGINAL_KEY, 2, INT32_MAX, &rope->original_tokens, error) ||
                              !json_field_int32(model, ORIGINAL_KEY, 2, INT32_MAX, &rope->original_tokens, error)))
        return false;
    bool implies_factor = rope->kind == ROPE_YARN || rope->kind == ROPE_LONGROPE;
    rope->factor = implies_factor ? (double)trained_tokens / rope->original_tokens : 0;
    if (!read_positive(scaling, "factor", &rope->factor, error))
        return false;
    if (rope->kind == ROPE_LLAMA3)
        return true;
    rope->longest_tokens = (int32_t)fmin(fmax(rope->original_tokens * rope->factor, trained_tokens), INT32_MAX);
    if (!json_get(scaling, ORIGINAL_KEY) && !json_get(model, ORIGINAL_KEY))
        rope->default_tokens = rope->longest_tokens;
    return true;
}

bool rope_config_read(RopeConfig *rope, RopeSource source, int32_t head_width, int32_t trained_tokens, Error *error)
{
    *rope = (RopeConfig){.theta = rope->theta > 0 ? rope->theta : 10000,
                         .factor = 1,
                         .amplitude = 1,
                         .all_dimensions_amplitude = 1,
                         .original_tokens = trained_tokens,
                         .default_tokens = trained_tokens,
                         .longest_tokens = trained_tokens};
    /* An override in the old layout may be laid over a file in the new one, whose theta then still holds. */
    const Json *model = source.model, *scaling = source.scaling, *parameters = source.parameters;
    if (!scaling || (json_kind(scaling) == JSON_OBJECT && json_count(scaling) == 0))
        scaling = parameters;
    if (!refuse_other_layouts(model, scaling, error) || !read_kind(rope, scaling, error) ||
        !read_positive(model, source.theta_key, &rope->theta, error) ||
        !read_positive(parameters, "rope_theta", &rope->theta, error) ||
        !read_positive(scaling, "rope_theta", &rope->theta, error))
        return false;
    if (rope->kind != ROPE_DEFAULT && !read_reach(rope, model, scaling, trained_tokens, error))
        return false;
    switch (rope->kind) {
    case ROPE_LLAMA3:
        return read_llama3(rope, scaling, error);
    case ROPE_YARN:
        return read_yarn(rope, scaling, error);
    case ROPE_LONGROPE:
        return read_longrope(rope, scaling, head_width, error);
    default:
        return true;
    }
}

static double clamp_to_unit(double value)
{
    return fmin(fmax(value, 0), 1);
}

/* Slow pairs are stretched by the factor, fast ones are kept, and those between are blended. */
static double blend(const RopeConfig *rope, double frequency, double stretched_share)
{
    return frequency * (1 - stretched_share + stretched_share / rope->factor);
}

static double llama3_stretched_share(const RopeConfig *rope, double frequency)
{
    double turns = rope->original_tokens * frequency / (2 * M_PI);
    return clamp_to_unit((rope->high_frequency_factor - turns) /
                         (rope->high_frequency_factor - rope->low_frequency_factor));
}

/* The pair that makes this many turns over the original length. */
static double pair_with_turns(const RopeConfig *rope, int32_t head_width, double turns)
{
    return head_width * log(rope->original_tokens / (2 * M_PI * turns)) / (2 * log(rope->theta));
}

static double yarn_stretched_share(const RopeConfig *rope, int32_t head_width, int32_t pair)
{
    double first = pair_with_turns(rope, head_width, rope->beta_fast);
    double last = pair_with_turns(rope, head_width, rope->beta_slow);
    first = fmax(rope->truncates ? floor(first) : first, 0);
    last = fmin(rope->truncates ? ceil(last) : last, head_width - 1);
    return clamp_to_unit((pair - first) / (last == first ? 0.001 : last - first));
}

static double dynamic_theta(const RopeConfig *rope, int32_t head_width, int32_t context_tokens)
{
    double stretch = (double)MAX(context_tokens, rope->original_tokens) / rope->original_tokens;
    return rope->theta * pow(rope->factor * (stretch - 1) + 1, head_width / (head_width - 2.0));
}

void rope_frequencies(const RopeConfig *rope, int32_t head_width, int32_t context_tokens, float *frequencies)
{
    double theta = rope->kind == ROPE_DYNAMIC ? dynamic_theta(rope, head_width, context_tokens) : rope->theta;
    const float *factors = context_tokens > rope->original_tokens ? rope->long_factors : rope->short_factors;
    for (int32_t pair = 0; pair < head_width / 2; pair++) {
        double frequency = pow(theta, -2.0 * pair / head_width);
        if (rope->kind == ROPE_LINEAR)
            frequency /= rope->factor;
        else if (rope->kind == ROPE_LLAMA3)
            frequency = blend(rope, frequency, llama3_stretched_share(rope, frequency));
        else if (rope->kind == ROPE_YARN)
            frequency = blend(rope, frequency, yarn_stretched_share(rope, head_width, pair));
        else if (rope->kind == ROPE_LONGROPE)
            frequency /= factors[pair];
        frequencies[pair] = (float)frequency;
    }
}
