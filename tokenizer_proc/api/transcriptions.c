/* /v1/audio/transcriptions and /v1/audio/translations. A recording is cut into windows, and each is a prompt of its
 * own. Without a language, a first round asks which one the first window is in; the second finds its keys in the cache.
 */
#include <math.h>
#include <strings.h>

#include "common/arithmetic.h"
#include "common/utf8.h"
#include "tokenizer_proc/api/endpoints.h"
#include "tokenizer_proc/api/parameters.h"
#include "tokenizer_proc/api/prompt_media.h"
#include "tokenizer_proc/api/prompts.h"
#include "tokenizer_proc/text/characters.h"

enum {
    STEERING_TOKENS_MAX = 4, /* the start, the language, the task, and that there are no timestamps */
};

typedef enum {
    FORMAT_JSON,
    FORMAT_TEXT,
    FORMAT_VERBOSE,
} Format;

typedef struct {
    Pb__Media *sound;
    double start_seconds;
    double end_seconds;
} Window;

typedef struct {
    Format format;
    bool is_streamed;
    bool translates;
    float temperature;
    TokenList context;
    const Language *language; /* NULL until it is known, and for a model of English alone */
    ARRAY(Window) windows;
    size_t streamed_windows;
    bool has_streamed_text;
} State;

static void release(Call *call)
{
    State *state = call->state;
    free(state->windows.items);
}

/* Prompts */

static bool lacks_language(const Call *call)
{
    const State *state = call->state;
    return !state->language && call->model->speech.languages.count > 0;
}

static Prompt *begin_round(Call *call, size_t window_count)
{
    call->request.prompts = ARENA_ARRAY(&call->arena, Prompt, window_count);
    call->request.prompt_count = window_count;
    for (size_t i = 0; i < window_count; i++)
        call->request.prompts[i] = prompt_default();
    return call->request.prompts;
}

static void ask_for_language(Call *call)
{
    const State *state = call->state;
    const SpeechTokens *speech = &call->model->speech;
    Prompt *prompt = begin_round(call, 1);
    prompt->tokens = (TokenList){(int32_t[]){speech->start}, 1};
    prompt_media_begin_with(call, prompt, state->windows.items[0].sound);
    prompt->parameters.max_new_tokens = 1;
    prompt->parameters.sampling.temperature = 0;
    prompt->scoring.outputs = true;
    prompt->scoring.chosen_tokens = ARENA_ARRAY(&call->arena, int32_t, speech->languages.count);
    for (size_t i = 0; i < speech->languages.count; i++)
        prompt->scoring.chosen_tokens[prompt->scoring.n_chosen_tokens++] = speech->languages.items[i].token;
}

/* The context may take half of the positions. */
static TokenList steering_tokens(Call *call)
{
    const State *state = call->state;
    const SpeechTokens *speech = &call->model->speech;
    int32_t room = (call->model->config.context_tokens - call->model->config.encoder.audio.span_tokens) / 2 - 1;
    size_t kept = MIN(state->context.count, (size_t)room);
    TokenList tokens = {ARENA_ARRAY(&call->arena, int32_t, 1 + kept + STEERING_TOKENS_MAX), 0};
    if (kept > 0)
        tokens.items[tokens.count++] = speech->previous;
    for (size_t i = state->context.count - kept; i < state->context.count; i++)
        tokens.items[tokens.count++] = state->context.items[i];
    tokens.items[tokens.count++] = speech->start;
    if (state->language) {
        tokens.items[tokens.count++] = state->language->token;
        tokens.items[tokens.count++] = state->translates ? speech->translate : speech->transcribe;
    }
    tokens.items[tokens.count++] = speech->no_timestamps;
    return tokens;
}

static Pb__Sampling sampling_of(Call *call)
{
    const State *state = call->state;
    const SpeechTokens *speech = &call->model->speech;
    Pb__Sampling sampling = PB__SAMPLING__INIT;
    sampling.temperature = parameters_bound_temperature(state->temperature);
    sampling.bias_tokens = speech->banned.items;
    sampling.bias_values = ARENA_ARRAY(&call->arena, float, speech->banned.count);
    sampling.n_bias_tokens = sampling.n_bias_values = speech->banned.count;
    for (size_t i = 0; i < speech->banned.count; i++)
        sampling.bias_values[i] = -INFINITY;
    sampling.early_bans = speech->banned_at_first.items;
    sampling.n_early_bans = speech->banned_at_first.count;
    sampling.min_new_tokens = sampling.n_early_bans > 0;
    return sampling;
}

static void ask_for_text(Call *call)
{
    const State *state = call->state;
    TokenList steering = steering_tokens(call);
    Pb__Sampling sampling = sampling_of(call);
    Prompt *prompts = begin_round(call, state->windows.count);
    call->request.is_streamed = state->is_streamed;
    for (size_t i = 0; i < state->windows.count; i++) {
        prompts[i].tokens = steering;
        prompts[i].parameters.sampling = sampling;
        prompt_media_begin_with(call, &prompts[i], state->windows.items[i].sound);
    }
}

static bool begin_next_round(Call *call)
{
    State *state = call->state;
    const Choice *choice = generation_choice(call->generation, 0);
    Score score;
    if (!lacks_language(call) || !choice_score_at(choice, choice->prompt->tokens.count, &score))
        return false;
    size_t best = 0;
    for (size_t i = 1; i < score.chosen.count; i++)
        best = score.chosen.logprobs[i] > score.chosen.logprobs[best] ? i : best;
    state->language = &call->model->speech.languages.items[best];
    ask_for_text(call);
    return true;
}

/* The form */

static bool read_language(Call *call, Text code, Error *error)
{
    State *state = call->state;
    const SpeechTokens *speech = &call->model->speech;
    for (const Language *known = speech->languages.items;
         known && known < speech->languages.items + speech->languages.count; known++)
        if (code.length == strlen(known->code) && strncasecmp(code.bytes, known->code, code.length) == 0)
            state->language = known;
    if (speech->languages.count == 0 && state->translates)
        return error_set(error, ERROR_BAD_REQUEST, "This model knows only English, and so cannot translate.");
    return !code.length || state->language || (speech->languages.count == 0 && text_is(code, "en")) ||
           error_set(error, ERROR_BAD_REQUEST,
                     "The language \"%.*s\" is not one of this model's. Give a code such as en.", TEXT_ARGUMENTS(code));
}

static bool read_format(State *state, const Form *form, Error *error)
{
    Text name = form_value(form, "response_format"), stream = form_value(form, "stream");
    state->format = text_is(name, "text") ? FORMAT_TEXT : text_is(name, "verbose_json") ? FORMAT_VERBOSE : FORMAT_JSON;
    if (name.length && state->format == FORMAT_JSON && !text_is(name, "json"))
        return error_set(error, ERROR_UNSUPPORTED, "response_format must be json, text or verbose_json, not \"%.*s\".",
                         TEXT_ARGUMENTS(name));
    if (form_value(form, "timestamp_granularities[]").length)
        return error_set(error, ERROR_UNSUPPORTED,
                         "timestamp_granularities is set, but Sluice times only whole windows.");
    state->is_streamed = text_is(stream, "true") || text_is(stream, "True") || text_is(stream, "1");
    return state->is_streamed || !stream.length || text_is(stream, "false") || text_is(stream, "False") ||
           text_is(stream, "0") ||
           error_set(error, ERROR_BAD_REQUEST, "stream must be true or false, not \"%.*s\".", TEXT_ARGUMENTS(stream));
}

static bool read_temperature(Call *call, Text given, Error *error)
{
    State *state = call->state;
    char *end;
    Text number = arena_text(&call->arena, given);
    state->temperature = strtof(number.bytes, &end);
    return (end == number.bytes + number.length && state->temperature >= 0 && isfinite(state->temperature)) ||
           error_set(error, ERROR_BAD_REQUEST, "temperature must be a number from 0 up, not \"%.*s\".",
                     TEXT_ARGUMENTS(given));
}

static Text trimmed(Text text)
{
    text = text_slice(text, white_space_end(text, 0), text.length);
    return text_slice(text, 0, white_space_start(text, text.length));
}

static bool read_context(Call *call, Text text, Error *error)
{
    State *state = call->state;
    if (!utf8_is_valid(text))
        return error_set(error, ERROR_BAD_REQUEST, "prompt is not valid UTF-8.");
    text = trimmed(text);
    if (text.length && call->model->speech.previous == TOKEN_NONE)
        return error_set(error, ERROR_UNSUPPORTED,
                         "prompt is set, but the model's generation_config.json has no prev_sot_token_id.");
    return !text.length || prompts_tokenize(call, text_of(arena_format(&call->arena, " %.*s", TEXT_ARGUMENTS(text))),
                                            false, &state->context, error);
}

static bool read_windows(Call *call, Text file, Error *error)
{
    State *state = call->state;
    if (!file.length)
        return error_set(error, ERROR_BAD_REQUEST, "The form's file is missing or empty.");
    Samples samples = {0};
    bool ok = audio_decode(file, AUDIO_SAMPLES_MAX, &samples, error) || error_prefix(error, "file");
    for (size_t start = 0, end; ok && start < samples.count; start = end) {
        end = audio_window_end(&samples, start, prompt_media_window_samples(call->model));
        array_push(&state->windows, (Window){prompt_media_hear(call, samples.items + start, end - start),
                                             (double)start / AUDIO_RATE, (double)end / AUDIO_RATE});
    }
    free(samples.items);
    return ok;
}

static bool read_form(Call *call, const Form *form, Error *error)
{
    State *state = call->state;
    const ModelConfig *config = &call->model->config;
    if (config->encoder.tower_kind != TOWER_WHISPER)
        return error_set(error, ERROR_BAD_REQUEST, "%.*s needs a Whisper model, and this server runs %s.",
                         TEXT_ARGUMENTS(call->path), config->architecture);
    state->translates = text_ends_with(call->path, TEXT("/translations"));
    if (!read_format(state, form, error) || !read_language(call, form_value(form, "language"), error) ||
        !read_temperature(call, form_value(form, "temperature"), error) ||
        !read_context(call, form_value(form, "prompt"), error) || !read_windows(call, form_value(form, "file"), error))
        return false;
    if (state->format == FORMAT_TEXT)
        call->reply_type = "text/plain; charset=utf-8";
    (lacks_language(call) ? ask_for_language : ask_for_text)(call);
    return true;
}

/* The reply */

/* Timestamps follow all other tokens, and some tokenizers do not count them as special. */
static void append_words(const Call *call, size_t window, TextBuffer *text)
{
    const TokenIds *tokens = &generation_choice(call->generation, window)->tokens;
    TokenIds words = {0};
    for (size_t i = 0; i < tokens->count; i++)
        if (tokens->items[i] < call->model->speech.start)
            array_push(&words, tokens->items[i]);
    tokenizer_decode(call->model->tokenizer, words.items, words.count, true, text);
    free(words.items);
}

static void write_segments(const Call *call, JsonWriter *writer)
{
    const State *state = call->state;
    json_begin_array(writer, "segments");
    for (size_t i = 0; i < generation_choice_count(call->generation); i++) {
        TextBuffer text = {0};
        append_words(call, i, &text);
        json_begin_object(writer, NULL);
        json_write_integer(writer, "id", (int64_t)i);
        json_write_real(writer, "start", state->windows.items[i].start_seconds);
        json_write_real(writer, "end", state->windows.items[i].end_seconds);
        json_write_text(writer, "text", text_buffer_view(&text));
        json_end_object(writer);
        text_buffer_release(&text);
    }
    json_end_array(writer);
}

/* It lives in the call's arena. */
static Text whole_text(Call *call)
{
    TextBuffer buffer = {0};
    for (size_t i = 0; i < generation_choice_count(call->generation); i++)
        append_words(call, i, &buffer);
    Text text = arena_text(&call->arena, trimmed(text_buffer_view(&buffer)));
    text_buffer_release(&buffer);
    return text;
}

/* The members of the reply, or of a stream's last event. */
static void write_transcript(Call *call, JsonWriter *writer)
{
    const State *state = call->state;
    double seconds = state->windows.items[state->windows.count - 1].end_seconds;
    json_write_text(writer, "text", whole_text(call));
    if (state->format == FORMAT_VERBOSE) {
        json_write_string(writer, "task", state->translates ? "translate" : "transcribe");
        json_write_string(writer, "language", state->language ? state->language->code : "en");
        json_write_real(writer, "duration", seconds);
        write_segments(call, writer);
    }
    json_begin_object(writer, "usage");
    json_write_string(writer, "type", "duration");
    json_write_integer(writer, "seconds", (int64_t)ceil(seconds));
    json_end_object(writer);
}

static void write_reply(Call *call, JsonWriter *writer)
{
    const State *state = call->state;
    if (state->format == FORMAT_TEXT) {
        text_buffer_append(&call->out, whole_text(call));
        text_buffer_append_byte(&call->out, '\n');
        return;
    }
    json_begin_object(writer, NULL);
    write_transcript(call, writer);
    json_end_object(writer);
}

/* Windows are heard side by side, and each is sent once it and those before it are done. */
static void write_news(Call *call, const Choice *changed)
{
    (void)changed;
    State *state = call->state;
    while (state->streamed_windows < state->windows.count &&
           generation_choice(call->generation, state->streamed_windows)->finish) {
        TextBuffer buffer = {0};
        append_words(call, state->streamed_windows++, &buffer);
        Text text = text_buffer_view(&buffer);
        text = text_slice(text, state->has_streamed_text ? 0 : white_space_end(text, 0), text.length);
        state->has_streamed_text |= text.length > 0;
        JsonWriter writer = call_begin_event(call, NULL);
        json_write_string(&writer, "type", "transcript.text.delta");
        json_write_text(&writer, "delta", text);
        call_end_event(&writer);
        text_buffer_release(&buffer);
    }
}

static void write_stream_end(Call *call)
{
    JsonWriter writer = call_begin_event(call, NULL);
    json_write_string(&writer, "type", "transcript.text.done");
    write_transcript(call, &writer);
    call_end_event(&writer);
    call_write_done(call);
}

const Endpoint transcriptions_endpoint = {.dialect = DIALECT_OPENAI,
                                          .state_bytes = sizeof(State),
                                          .read_form = read_form,
                                          .begin_next_round = begin_next_round,
                                          .write_reply = write_reply,
                                          .write_news = write_news,
                                          .write_stream_end = write_stream_end,
                                          .release = release};
