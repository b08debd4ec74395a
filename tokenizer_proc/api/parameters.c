#include "tokenizer_proc/api/parameters.h"

#include <float.h>
#include <math.h>

#include "common/arithmetic.h"
#include "common/limits.h"
#include "tokenizer_proc/api/fields.h"
#include "tokenizer_proc/limits.h"

/* Within these, a logit stays a finite float through bias, penalty and temperature. */
#define GREEDY_TEMPERATURE 1e-6
#define TEMPERATURE_MAX 1e30
#define REPETITION_PENALTY_MIN 1e-6f
#define BIAS_MAX 1e24

const ParameterStyle native_style = {.max_tokens = "max_new_tokens",
                                     .min_tokens = "min_new_tokens",
                                     .seed = "sampling_seed",
                                     .stop = "stop",
                                     .default_max_tokens = 128,
                                     .null_lifts_limit = true};

typedef enum {
    FROM, /* the lowest value is allowed */
    ABOVE,
} LowerBound;

static bool read_real(const Json *fields, const char *key, LowerBound bound, double lowest, double highest,
                      float *value, Error *error)
{
    double number = NAN;
    if (!json_field_real(fields, key, &number, error))
        return false;
    if (number < lowest || number > highest || (bound == ABOVE && number == lowest))
        return error_set(error, ERROR_BAD_REQUEST, "%s must be in %c%g, %g], got %g.", key, bound == ABOVE ? '(' : '[',
                         lowest, highest, number);
    if (!isnan(number))
        *value = (float)number;
    return true;
}

float parameters_bound_temperature(float temperature)
{
    return temperature < GREEDY_TEMPERATURE ? 0 : fminf(temperature, (float)TEMPERATURE_MAX);
}

static bool read_distribution(const Call *call, const Json *fields, Pb__Sampling *sampling, Error *error)
{
    int64_t top_k = sampling->top_k;
    if (!read_real(fields, "temperature", FROM, 0, TEMPERATURE_MAX, &sampling->temperature, error) ||
        !fields_read_integer(json_get(fields, "top_k"), "top_k", -1, INT64_MAX, &top_k, error) ||
        !read_real(fields, "top_p", ABOVE, 0, 1, &sampling->top_p, error) ||
        !read_real(fields, "min_p", FROM, 0, 1, &sampling->min_p, error) ||
        !read_real(fields, "frequency_penalty", FROM, -2, 2, &sampling->frequency_penalty, error) ||
        !read_real(fields, "presence_penalty", FROM, -2, 2, &sampling->presence_penalty, error) ||
        !read_real(fields, "repetition_penalty", ABOVE, 0, 2, &sampling->repetition_penalty, error))
        return false;
    sampling->temperature = parameters_bound_temperature(sampling->temperature);
    sampling->top_k = top_k > 0 && top_k < call->model->config.vocabulary_size ? (int32_t)top_k : 0;
    sampling->top_p = fmaxf(sampling->top_p, FLT_MIN);
    sampling->repetition_penalty = fmaxf(sampling->repetition_penalty, REPETITION_PENALTY_MIN);
    return true;
}

static bool read_lengths(const Json *fields, const ParameterStyle *style, Parameters *parameters, Error *error)
{
    const Json *limit = json_get(fields, style->max_tokens);
    int64_t max_tokens = parameters->max_new_tokens;
    if (!fields_read_integer(limit, style->max_tokens, 0, INT64_MAX, &max_tokens, error) ||
        !json_field_int32(fields, style->min_tokens, 0, INT32_MAX, &parameters->sampling.min_new_tokens, error))
        return false;
    if (!limit && style->null_lifts_limit && json_has(fields, style->max_tokens))
        max_tokens = INT32_MAX;
    parameters->max_new_tokens = (int32_t)MIN(max_tokens, INT32_MAX);
    parameters->limit_field = limit ? style->max_tokens : NULL;
    if (parameters->sampling.min_new_tokens > parameters->max_new_tokens)
        return error_set(error, ERROR_BAD_REQUEST, "%s (%d) must not be more than %s (%d).", style->min_tokens,
                         parameters->sampling.min_new_tokens, style->max_tokens, parameters->max_new_tokens);
    return true;
}

static bool read_seed(const Json *fields, const char *key, Parameters *parameters, Error *error)
{
    const Json *field = json_get(fields, key);
    int64_t seed = 0;
    if (!field)
        return true;
    if (!fields_read_integer(field, key, INT64_MIN, INT64_MAX, &seed, error))
        return false;
    parameters->has_seed = true;
    parameters->seed = seed == INT64_MAX ? json_unsigned(field) : (uint64_t)seed;
    return true;
}

static bool read_endings(Call *call, const Json *fields, const char *stop_key, Parameters *parameters, Error *error)
{
    return fields_read_texts(call, json_get(fields, stop_key), stop_key, &parameters->stop_strings, error) &&
           fields_read_texts(call, json_get(fields, "stop_regex"), "stop_regex", &parameters->stop_regexes, error) &&
           fields_read_tokens(call, json_get(fields, "stop_token_ids"), "stop_token_ids", STOP_TOKENS_MAX,
                              &parameters->stop_tokens, error) &&
           json_field_bool(fields, "ignore_eos", &parameters->ignore_eos, error) &&
           json_field_bool(fields, "no_stop_trim", &parameters->no_stop_trim, error) &&
           json_field_bool(fields, "skip_special_tokens", &parameters->skip_special_tokens, error);
}

/* Plain decimal only, so that no two keys name one token. -1 for anything else. */
static long parse_token_key(const char *key)
{
    size_t digits = strspn(key, "0123456789");
    return digits == 0 || key[digits] || (key[0] == '0' && digits > 1) ? -1 : strtol(key, NULL, 10);
}

static bool read_biases(Call *call, const Json *biases, Pb__Sampling *sampling, Error *error)
{
    if (!biases)
        return true;
    if (!fields_require_kind(biases, "logit_bias", JSON_OBJECT, error))
        return false;
    if (json_count(biases) > LOGIT_BIASES_MAX)
        return error_set(error, ERROR_BAD_REQUEST, "logit_bias has %zu entries; the limit is %d.", json_count(biases),
                         LOGIT_BIASES_MAX);
    sampling->bias_tokens = ARENA_ARRAY(&call->arena, int32_t, json_count(biases));
    sampling->bias_values = ARENA_ARRAY(&call->arena, float, json_count(biases));
    size_t count = 0;
    for (JsonMember member = {0}; json_next_member(biases, &member); count++) {
        long token = parse_token_key(member.key);
        if (token < 0 || token >= call->model->config.vocabulary_size)
            return error_set(error, ERROR_BAD_REQUEST,
                             "logit_bias has the key \"%.64s\", which is not a token id from 0 to %d.", member.key,
                             call->model->config.vocabulary_size - 1);
        double bias = json_number(member.value);
        /* Python's clients ban a token with float("-inf"). */
        if (!json_is_number(member.value) || !(fabs(bias) <= BIAS_MAX || bias == -INFINITY))
            return error_set(error, ERROR_BAD_REQUEST, "logit_bias for token %ld must be a number in [%g, %g].", token,
                             -BIAS_MAX, BIAS_MAX);
        sampling->bias_tokens[count] = (int32_t)token;
        sampling->bias_values[count] = (float)fmax(bias, -BIAS_MAX);
    }
    sampling->n_bias_tokens = sampling->n_bias_values = count;
    return true;
}

bool parameters_set_grammar(Call *call, Parameters *parameters, const char *key, Pb__Grammar__Kind kind, Text source,
                            Error *error)
{
    const char *backend = call->model->options->grammar_backend;
    if (backend && strcmp(backend, "none") == 0)
        return error_set(error, ERROR_UNSUPPORTED,
                         "%s needs a grammar, and the server runs with --grammar-backend none.", key);
    if (!served_model_require_tokenizer(call->model, key, error))
        return false;
    if (parameters->sampling.grammar)
        return error_set(error, ERROR_BAD_REQUEST,
                         "%s is a second constraint on the output. Use only one of json_schema, regex, ebnf, "
                         "structural_tag, response_format and a tool_choice that forces a call.",
                         key);
    if (source.length > GRAMMAR_BYTES_MAX)
        return error_set(error, ERROR_BAD_REQUEST, "%s has %zu bytes; the limit is %d.", key, source.length,
                         GRAMMAR_BYTES_MAX);
    Pb__Grammar *grammar = ARENA_NEW(&call->arena, Pb__Grammar);
    pb__grammar__init(grammar);
    grammar->kind = kind;
    grammar->source = (ProtobufCBinaryData){source.length, arena_copy(&call->arena, source.bytes, source.length)};
    parameters->sampling.grammar = grammar;
    return true;
}

/* `source` is a string or, where the grammar is written in JSON, that JSON itself. */
static bool read_grammar(Call *call, const Json *source, const char *key, Pb__Grammar__Kind kind,
                         Parameters *parameters, Error *error)
{
    bool is_json = kind == PB__GRAMMAR__KIND__JSON_SCHEMA || kind == PB__GRAMMAR__KIND__STRUCTURAL_TAG;
    if (!is_json || json_kind(source) != JSON_OBJECT)
        return fields_require_kind(source, key, JSON_STRING, error) &&
               parameters_set_grammar(call, parameters, key, kind, json_text(source), error);
    TextBuffer text = {0};
    json_write_value(&(JsonWriter){.out = &text}, NULL, source);
    bool ok = parameters_set_grammar(call, parameters, key, kind, text_buffer_view(&text), error);
    text_buffer_release(&text);
    return ok;
}

static bool read_grammars(Call *call, const Json *fields, Parameters *parameters, Error *error)
{
    static const char *const keys[] = {[PB__GRAMMAR__KIND__JSON_SCHEMA] = "json_schema",
                                       [PB__GRAMMAR__KIND__REGEX] = "regex",
                                       [PB__GRAMMAR__KIND__EBNF] = "ebnf",
                                       [PB__GRAMMAR__KIND__STRUCTURAL_TAG] = "structural_tag"};
    for (size_t kind = 0; kind < COUNT_OF(keys); kind++) {
        const Json *source = json_get(fields, keys[kind]);
        bool is_unset = !source || (json_kind(source) == JSON_STRING && json_text(source).length == 0);
        if (!is_unset && !read_grammar(call, source, keys[kind], kind, parameters, error))
            return false;
    }
    return true;
}

bool parameters_read_response_format(Call *call, const Json *format, Parameters *parameters, Error *error)
{
    static const char key[] = "response_format";
    Text type = json_text(json_get(format, "type"));
    if (!format || text_is(type, "text"))
        return true;
    if (text_is(type, "json_object"))
        return parameters_set_grammar(call, parameters, key, PB__GRAMMAR__KIND__JSON_SCHEMA,
                                      TEXT("{\"type\":\"object\"}"), error);
    if (text_is(type, "structural_tag"))
        return read_grammar(call, format, key, PB__GRAMMAR__KIND__STRUCTURAL_TAG, parameters, error);
    if (!text_is(type, "json_schema"))
        return error_set(error, ERROR_BAD_REQUEST,
                         "response_format must be an object whose type is text, json_object, json_schema or "
                         "structural_tag.");
    /* Chat nests the schema. The Responses and Anthropic APIs do not. */
    const Json *nested = json_get(format, "json_schema");
    const Json *schema = json_get(nested ? nested : format, "schema");
    return fields_require_kind(schema, "The schema of response_format", JSON_OBJECT, error) &&
           read_grammar(call, schema, key, PB__GRAMMAR__KIND__JSON_SCHEMA, parameters, error);
}

static bool read_layer(Call *call, const Json *fields, const ParameterStyle *style, Parameters *parameters,
                       Error *error)
{
    return read_distribution(call, fields, &parameters->sampling, error) &&
           read_lengths(fields, style, parameters, error) && read_seed(fields, style->seed, parameters, error) &&
           read_endings(call, fields, style->stop, parameters, error) &&
           read_biases(call, json_get(fields, "logit_bias"), &parameters->sampling, error) &&
           read_grammars(call, fields, parameters, error) &&
           json_field_int32(fields, "n", 1, CHOICES_MAX, &parameters->choice_count, error) &&
           json_field_int32(fields, "stream_interval", 1, INT32_MAX, &parameters->stream_interval, error);
}

static void take_model_defaults(const SamplingDefaults *defaults, Pb__Sampling *sampling)
{
    sampling->temperature = (float)defaults->temperature;
    sampling->top_k = defaults->top_k;
    sampling->top_p = (float)defaults->top_p;
    sampling->min_p = (float)defaults->min_p;
    sampling->repetition_penalty = (float)defaults->repetition_penalty;
}

bool parameters_read(Call *call, const Json *fields, const ParameterStyle *style, Parameters *parameters, Error *error)
{
    const ServedModel *model = call->model;
    *parameters = prompt_default().parameters;
    parameters->max_new_tokens = style->default_max_tokens;
    parameters->stream_interval = MAX(model->options->stream_interval, 1);
    if (style->takes_model_defaults && strcmp(model->options->sampling_defaults, "model") == 0)
        take_model_defaults(&model->config.sampling, &parameters->sampling);
    return (!model->preferred_sampling ||
            read_layer(call, model->preferred_sampling, &native_style, parameters, error)) &&
           read_layer(call, fields, style, parameters, error);
}

bool parameters_read_hidden_states(const Call *call, const Json *value, Pb__Scoring__HiddenStates when_true,
                                   Pb__Scoring *scoring, Error *error)
{
    if (!fields_is_set(value))
        return true;
    if (!json_is_true(value) && !text_is(json_text(value), "last"))
        return error_set(error, ERROR_BAD_REQUEST, "return_hidden_states must be true, false or \"last\".");
    if (!call->model->options->enable_return_hidden_states)
        return error_set(error, ERROR_UNSUPPORTED,
                         "return_hidden_states needs a server started with --enable-return-hidden-states.");
    scoring->hidden_states = json_is_true(value) ? when_true : PB__SCORING__HIDDEN_STATES__LAST;
    return true;
}

bool parameters_check_preferred(const ServedModel *model, Error *error)
{
    Call call = {.model = model};
    Parameters parameters;
    bool ok = parameters_read(&call, NULL, &native_style, &parameters, error);
    arena_release(&call.arena);
    return ok || error_prefix(error, "--preferred-sampling-params");
}
