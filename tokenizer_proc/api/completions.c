/* OpenAI's /v1/completions. */
#include <math.h>

#include "common/limits.h"
#include "common/utf8.h"
#include "tokenizer_proc/api/endpoints.h"
#include "tokenizer_proc/api/fields.h"
#include "tokenizer_proc/api/openai.h"
#include "tokenizer_proc/api/parameters.h"
#include "tokenizer_proc/api/prompts.h"

static const ParameterStyle style = {
    .max_tokens = "max_tokens", .min_tokens = "min_tokens", .seed = "seed", .stop = "stop", .default_max_tokens = 16};

/* How much of a choice has been reported. */
typedef struct {
    bool has_begun;
    size_t position;
    size_t text_bytes;
    int64_t characters; /* in the tokens before `position` */
} Cursor;

typedef struct {
    OpenAiEnvelope envelope;
    Text *echoes;    /* for each prompt, or NULL */
    Cursor *cursors; /* for each choice of a stream */
} State;

static void keep_echoes(Call *call, const Json *prompts)
{
    State *state = call->state;
    state->echoes = ARENA_ARRAY(&call->arena, Text, call->request.prompt_count);
    TextBuffer text = {0};
    for (size_t i = 0; i < call->request.prompt_count; i++) {
        const Json *given = prompts_are_batch(prompts) ? json_at(prompts, i) : prompts;
        TokenList tokens = call->request.prompts[i].tokens;
        text_buffer_truncate(&text, 0);
        if (json_kind(given) == JSON_STRING)
            text_buffer_append(&text, json_text(given));
        else
            tokenizer_decode(call->model->tokenizer, tokens.items, tokens.count,
                             call->request.prompts[i].parameters.skip_special_tokens, &text);
        state->echoes[i] = arena_text(&call->arena, text_buffer_view(&text));
    }
    text_buffer_release(&text);
}

static bool read_scoring(const Call *call, const Json *body, bool echoes, Pb__Scoring *scoring, Error *error)
{
    scoring->outputs = json_get(body, "logprobs") != NULL;
    scoring->has_prompt_start = scoring->outputs && echoes;
    scoring->prompt_start = 1;
    return json_field_int32(body, "logprobs", 0, TOP_LOGPROBS_MAX, &scoring->top_count, error) &&
           parameters_read_hidden_states(call, json_get(body, "return_hidden_states"), PB__SCORING__HIDDEN_STATES__LAST,
                                         scoring, error);
}

static bool check_best_of(const Json *body, const Parameters *parameters, Error *error)
{
    int32_t best_of = 1;
    if (!json_field_int32(body, "best_of", 1, INT32_MAX, &best_of, error))
        return false;
    return best_of <= parameters->choice_count ||
           error_set(error, ERROR_UNSUPPORTED, "best_of is above n, but Sluice does not rank choices.");
}

static bool read_completion(Call *call, const Json *body, Error *error)
{
    State *state = call->state;
    const Json *prompts = json_get(body, "prompt");
    Parameters parameters;
    Pb__Scoring scoring = PB__SCORING__INIT;
    bool echoes = false;
    state->envelope.object = "text_completion";
    if (!served_model_require_tokenizer(call->model, "This route", error) ||
        !openai_read_envelope(call, body, &state->envelope, error) ||
        !parameters_read(call, body, &style, &parameters, error) ||
        !parameters_read_response_format(call, json_get(body, "response_format"), &parameters, error) ||
        !check_best_of(body, &parameters, error) || !json_field_bool(body, "echo", &echoes, error) ||
        !read_scoring(call, body, echoes, &scoring, error) || !prompts_read(call, prompts, "prompt", error))
        return false;
    for (size_t i = 0; i < call->request.prompt_count; i++) {
        call->request.prompts[i].parameters = parameters;
        call->request.prompts[i].scoring = scoring;
    }
    if (echoes)
        keep_echoes(call, prompts);
    return fields_read_routing(call, body, error);
}

static Text token_text(const Choice *choice, int32_t token)
{
    return tokenizer_token_bytes(choice->model->tokenizer, token);
}

/* Tokens are keys here, and all parts of characters would print as U+FFFD. They are spelt out, as OpenAI does. */
static void write_token_key(JsonWriter *writer, Text token)
{
    if (utf8_is_valid(token)) {
        json_write_key(writer, token);
        return;
    }
    TextBuffer spelling = {0};
    text_buffer_append_string(&spelling, "bytes:");
    for (size_t i = 0; i < token.length; i++)
        text_buffer_format(&spelling, "\\x%02x", (uint8_t)token.bytes[i]);
    json_write_key(writer, text_buffer_view(&spelling));
    text_buffer_release(&spelling);
}

static void write_top_logprobs(JsonWriter *writer, const Choice *choice, size_t position)
{
    Score score;
    if (!choice_score_at(choice, position, &score)) {
        json_write_null(writer, NULL);
        return;
    }
    json_begin_object(writer, NULL);
    for (size_t i = 0; i < score.top.count; i++) {
        write_token_key(writer, token_text(choice, score.top.tokens[i]));
        json_write_float(writer, NULL, score.top.logprobs[i]);
    }
    json_end_object(writer);
}

static int64_t characters_begun(Text token)
{
    int64_t count = 0;
    for (size_t i = 0; i < token.length; i++)
        count += ((uint8_t)token.bytes[i] & 0xc0) != 0x80;
    return count;
}

static void write_logprobs(JsonWriter *writer, const Choice *choice, Cursor *cursor)
{
    size_t start = cursor->position, end = choice_position_count(choice);
    json_begin_object(writer, "logprobs");
    json_begin_array(writer, "tokens");
    for (size_t position = start; position < end; position++)
        json_write_text(writer, NULL, token_text(choice, choice_token_at(choice, position)));
    json_end_array(writer);

    json_begin_array(writer, "text_offset");
    for (size_t position = start; position < end; position++) {
        json_write_integer(writer, NULL, cursor->characters);
        cursor->characters += characters_begun(token_text(choice, choice_token_at(choice, position)));
    }
    json_end_array(writer);

    json_begin_array(writer, "token_logprobs");
    for (size_t position = start; position < end; position++) {
        Score score;
        json_write_float(writer, NULL, choice_score_at(choice, position, &score) ? score.logprob : NAN);
    }
    json_end_array(writer);

    json_begin_array(writer, "top_logprobs");
    for (size_t position = start; position < end; position++)
        write_top_logprobs(writer, choice, position);
    json_end_array(writer);
    json_end_object(writer);
    cursor->position = end;
}

static void write_echoed_text(JsonWriter *writer, Text echo, Text text)
{
    TextBuffer joined = {0};
    text_buffer_append(&joined, echo);
    text_buffer_append(&joined, text);
    json_write_text(writer, "text", text_buffer_view(&joined));
    text_buffer_release(&joined);
}

static void write_choice(JsonWriter *writer, const Call *call, const Choice *choice, Cursor *cursor)
{
    const State *state = call->state;
    Text text = choice_text(choice);
    if (!cursor->has_begun && state->echoes)
        write_echoed_text(writer, state->echoes[choice->prompt - call->request.prompts], text);
    else
        json_write_text(writer, "text", text_slice(text, cursor->text_bytes, text.length));
    if (!cursor->has_begun)
        cursor->position = state->echoes ? 0 : choice->prompt->tokens.count;
    cursor->has_begun = true;
    cursor->text_bytes = text.length;

    if (choice->prompt->scoring.outputs)
        write_logprobs(writer, choice, cursor);
    else
        json_write_null(writer, "logprobs");
    openai_write_ending(writer, &state->envelope, choice, choice_finish_name(choice));
}

static void write_completion(Call *call, JsonWriter *writer)
{
    const State *state = call->state;
    openai_begin_reply(writer, call, &state->envelope);
    for (size_t i = 0; i < generation_choice_count(call->generation); i++) {
        json_begin_object(writer, NULL);
        json_write_integer(writer, "index", (int64_t)i);
        write_choice(writer, call, generation_choice(call->generation, i), &(Cursor){0});
        json_end_object(writer);
    }
    openai_end_reply(writer, call, usage_of_call(call));
}

static void write_completion_news(Call *call, const Choice *choice)
{
    State *state = call->state;
    if (!state->cursors)
        state->cursors = ARENA_ARRAY(&call->arena, Cursor, generation_choice_count(call->generation));
    JsonWriter writer = openai_begin_chunk(call, &state->envelope, choice);
    write_choice(&writer, call, choice, &state->cursors[choice->index]);
    openai_end_chunk(&writer, call, &state->envelope, usage_of_choice(choice));
}

static void end_completion_stream(Call *call)
{
    const State *state = call->state;
    openai_end_stream(call, &state->envelope, usage_of_call(call));
}

const Endpoint completions_endpoint = {
    .dialect = DIALECT_OPENAI,
    .state_bytes = sizeof(State),
    .read = read_completion,
    .write_reply = write_completion,
    .write_news = write_completion_news,
    .write_stream_end = end_completion_stream,
};
