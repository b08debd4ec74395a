#include "tokenizer_proc/generation/request.h"

#include <sys/random.h>

#include "common/arithmetic.h"
#include "common/limits.h"
#include "tokenizer_proc/limits.h"

Prompt prompt_default(void)
{
    return (Prompt){.parameters = {.sampling = PB__SAMPLING__INIT,
                                   .choice_count = 1,
                                   .max_new_tokens = INT32_MAX,
                                   .skip_special_tokens = true,
                                   .stream_interval = 1},
                    .scoring = PB__SCORING__INIT,
                    .replica = -1};
}

void prompt_ask_for_vector(Prompt *prompt)
{
    prompt->parameters.max_new_tokens = 0;
    prompt->scoring.hidden_states = PB__SCORING__HIDDEN_STATES__POOLED;
}

Text request_random_id(Arena *arena, const char *prefix, int digits)
{
    unsigned long long bits[2];
    CHECK(getrandom(bits, sizeof bits, 0) == sizeof bits);
    return text_of(
        arena_format(arena, "%s%.*s", prefix, digits, arena_format(arena, "%016llx%016llx", bits[0], bits[1])));
}

Request request_probe(const ServedModel *model, Arena *arena)
{
    Request request = {.prompts = ARENA_ARRAY(arena, Prompt, model->replica_count),
                       .prompt_count = model->replica_count,
                       .id = TEXT("probe"),
                       .is_probe = true};
    for (int32_t i = 0; i < model->replica_count; i++) {
        Prompt *prompt = &request.prompts[i];
        *prompt = prompt_default();
        prompt->tokens = (TokenList){ARENA_NEW(arena, int32_t), 1};
        prompt->parameters.max_new_tokens = 1;
        prompt->parameters.sampling.temperature = 0;
        if (model->config.encoder.pooling.pooling)
            prompt_ask_for_vector(prompt);
        prompt->cache_salt = request.id;
        prompt->replica = i;
    }
    return request;
}

static size_t prompt_tokens_max(const ServedModel *model)
{
    return (size_t)model->request_tokens_max - !model->config.encoder.pooling.pooling; /* room for a new token */
}

/* Clients match on the wording of the messages about the context. */
bool request_check_length(const Prompt *prompt, const ServedModel *model, Error *error)
{
    size_t tokens = prompt->tokens.count;
    if (tokens <= prompt_tokens_max(model) || (model->options->allow_auto_truncate && prompt->media.count == 0))
        return true;
    if (tokens >= (size_t)model->config.context_tokens)
        return error_set(error, ERROR_BAD_REQUEST,
                         "The input (%zu tokens) is longer than the model's context length (%d tokens).", tokens,
                         model->config.context_tokens);
    return error_set(error, ERROR_BAD_REQUEST,
                     "The input (%zu tokens) is longer than this server's KV pool can hold (%d tokens).", tokens,
                     model->request_tokens_max);
}

static bool fit_lengths(Prompt *prompt, const ServedModel *model, Error *error)
{
    Parameters *parameters = &prompt->parameters;
    bool may_cut = model->options->allow_auto_truncate;
    if (prompt->tokens.count == 0)
        return error_set(error, ERROR_BAD_REQUEST, "The prompt is empty: it has no tokens.");
    if (!request_check_length(prompt, model, error))
        return false;
    prompt->tokens.count = MIN(prompt->tokens.count, prompt_tokens_max(model));

    int32_t room = model->request_tokens_max - (int32_t)prompt->tokens.count;
    if (parameters->max_new_tokens > room && parameters->limit_field && !may_cut)
        return error_set(error, ERROR_BAD_REQUEST,
                         "Requested token count exceeds the model's maximum context length of %d tokens%s. The input "
                         "has %zu tokens and %s is %d.",
                         model->request_tokens_max,
                         model->request_tokens_max < model->config.context_tokens ? ", as far as the KV pool holds it"
                                                                                  : "",
                         prompt->tokens.count, parameters->limit_field, parameters->max_new_tokens);
    parameters->max_new_tokens = MIN(parameters->max_new_tokens, room);
    parameters->sampling.min_new_tokens = MIN(parameters->sampling.min_new_tokens, parameters->max_new_tokens);
    return true;
}

/* A tokenizer may know added tokens for which the model has no embedding. */
static bool check_vocabulary(const Prompt *prompt, const ServedModel *model, Error *error)
{
    for (size_t i = 0; i < prompt->tokens.count; i++)
        if (prompt->tokens.items[i] >= model->config.vocabulary_size)
            return error_set(error, ERROR_BAD_REQUEST,
                             "The prompt holds token %d, which is outside the model's vocabulary of %d tokens.",
                             prompt->tokens.items[i], model->config.vocabulary_size);
    return true;
}

static bool complete_stop_tokens(Parameters *parameters, const ServedModel *model, Arena *arena, Error *error)
{
    if (parameters->ignore_eos)
        return true;
    size_t own = model->end_tokens.count, count = own + parameters->stop_tokens.count;
    if (count > STOP_TOKENS_MAX)
        return error_set(error, ERROR_BAD_REQUEST, "stop_token_ids has %zu ids; the limit for this model is %zu.",
                         parameters->stop_tokens.count, STOP_TOKENS_MAX - own);
    int32_t *tokens = ARENA_ARRAY(arena, int32_t, count);
    for (size_t i = 0; i < count; i++)
        tokens[i] = i < own ? model->end_tokens.items[i] : parameters->stop_tokens.items[i - own];
    parameters->sampling.stop_tokens = tokens;
    parameters->sampling.n_stop_tokens = count;
    return true;
}

static size_t total_bytes(TextList list)
{
    size_t bytes = 0;
    for (size_t i = 0; i < list.count; i++)
        bytes += sizeof(Text) + list.items[i].length;
    return bytes;
}

/* What each of the prompt's sequences takes a copy of. */
static size_t submitted_bytes(const Prompt *prompt)
{
    const Parameters *parameters = &prompt->parameters;
    const Pb__Sampling *sampling = &parameters->sampling;
    size_t words = prompt->tokens.count + sampling->n_stop_tokens + 2 * sampling->n_bias_tokens;
    size_t media_bytes = 0;
    for (size_t i = 0; i < prompt->media.count; i++)
        media_bytes += prompt->media.items[i]->data.len;
    return words * sizeof(int32_t) + media_bytes + (sampling->grammar ? sampling->grammar->source.len : 0) +
           total_bytes(parameters->stop_strings) + total_bytes(parameters->stop_regexes);
}

/* The most that one of the prompt's sequences can report beyond one logprob for each token. */
static size_t reported_values(const Prompt *prompt, const ServedModel *model)
{
    const Pb__Scoring *scoring = &prompt->scoring;
    size_t outputs = prompt->parameters.max_new_tokens;
    size_t scored = (scoring->outputs ? outputs : 0) +
                    (scoring->has_prompt_start ? prompt->tokens.count - scoring->prompt_start : 0);
    size_t hidden_rows = scoring->hidden_states == PB__SCORING__HIDDEN_STATES__ALL ? prompt->tokens.count + outputs : 0;
    return scored * (scoring->top_count + scoring->n_chosen_tokens) + hidden_rows * model->config.hidden_width;
}

static bool check_totals(const Request *request, const ServedModel *model, Error *error)
{
    size_t sequences = 0, bytes = 0, values = 0, regexes = 0;
    for (size_t i = 0; i < request->prompt_count; i++) {
        const Prompt *prompt = &request->prompts[i];
        sequences += prompt->parameters.choice_count;
        bytes += prompt->parameters.choice_count * submitted_bytes(prompt);
        values += prompt->parameters.choice_count * reported_values(prompt, model);
        regexes += prompt->parameters.choice_count * prompt->parameters.stop_regexes.count;
    }
    if (sequences > SEQUENCES_MAX)
        return error_set(error, ERROR_BAD_REQUEST, "The prompts times n make %zu sequences; the limit is %d.",
                         sequences, SEQUENCES_MAX);
    if (bytes > SUBMITTED_BYTES_MAX)
        return error_set(
            error, ERROR_BAD_REQUEST,
            "The prompts, media, grammars and stops of all sequences come to %zu MiB; the limit is %d MiB. Split "
            "the batch or lower n.",
            bytes >> 20, SUBMITTED_BYTES_MAX >> 20);
    if (regexes > STOP_REGEXES_TOTAL_MAX)
        return error_set(error, ERROR_BAD_REQUEST,
                         "stop_regex has %zu entries over all sequences; the limit is %d. Split the batch or lower n.",
                         regexes, STOP_REGEXES_TOTAL_MAX);
    if (values > REPORTED_VALUES_MAX)
        return error_set(error, ERROR_BAD_REQUEST,
                         "The reply could hold %zu logprobs and hidden values; the limit is %d. Ask for fewer, or for "
                         "fewer tokens.",
                         values, REPORTED_VALUES_MAX);
    return true;
}

static bool finish_prompt(Prompt *prompt, const ServedModel *model, Arena *arena, Error *error)
{
    if (!fit_lengths(prompt, model, error) || !check_vocabulary(prompt, model, error))
        return false;
    Pb__Scoring *scoring = &prompt->scoring;
    scoring->has_prompt_start &= (size_t)scoring->prompt_start < prompt->tokens.count;
    scoring->top_count = MIN(scoring->top_count, model->config.vocabulary_size);
    return complete_stop_tokens(&prompt->parameters, model, arena, error);
}

static bool suits_model(const Prompt *prompt, const ModelConfig *config, Error *error)
{
    if (config->encoder.pooling.pooling && prompt->scoring.hidden_states != PB__SCORING__HIDDEN_STATES__POOLED)
        return error_set(error, ERROR_BAD_REQUEST, "This server runs %s to embed or classify, and does not generate.",
                         config->architecture);
    if (config->encoder.structure != STRUCTURE_WHISPER)
        return true;
    if (prompt->media.count == 0)
        return error_set(error, ERROR_BAD_REQUEST,
                         "%s needs a recording, at /v1/audio/transcriptions or in /generate's audio_data.",
                         config->architecture);
    return prompt->parameters.sampling.repetition_penalty == 1 ||
           error_set(error, ERROR_UNSUPPORTED, "repetition_penalty is not supported with audio.");
}

bool request_finish(Request *request, const ServedModel *model, Arena *arena, Error *error)
{
    for (size_t i = 0; i < request->prompt_count; i++)
        if ((!request->is_probe && !suits_model(&request->prompts[i], &model->config, error)) ||
            !finish_prompt(&request->prompts[i], model, arena, error))
            return request->prompt_count > 1 && error_prefix(error, "Prompt %zu", i);
    if (!request->id.length)
        request->id = request_random_id(arena, "", 32);
    return check_totals(request, model, error);
}
