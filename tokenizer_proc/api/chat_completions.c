/* OpenAI's /v1/chat/completions. */
#include "common/limits.h"
#include "tokenizer_proc/api/chat.h"
#include "tokenizer_proc/api/endpoints.h"
#include "tokenizer_proc/api/openai.h"

/* How much of a choice has been streamed, besides its blocks. */
typedef struct {
    bool has_begun;
    size_t scored_tokens;
} Cursor;

typedef struct {
    OpenAiEnvelope envelope;
    Chat chat;
    bool streams_reasoning;
    Cursor *cursors;
} State;

static bool read_scoring(const Call *call, const Json *body, Pb__Scoring *scoring, Error *error)
{
    bool is_scored = false;
    bool ok = json_field_bool(body, "logprobs", &is_scored, error) &&
              (!is_scored || json_field_int32(body, "top_logprobs", 0, TOP_LOGPROBS_MAX, &scoring->top_count, error)) &&
              parameters_read_hidden_states(call, json_get(body, "return_hidden_states"),
                                            PB__SCORING__HIDDEN_STATES__LAST, scoring, error);
    scoring->outputs = is_scored;
    return ok;
}

static bool read_chat_completion(Call *call, const Json *body, Error *error)
{
    State *state = call->state;
    ParameterStyle style = {
        .max_tokens = json_get(body, "max_completion_tokens") ? "max_completion_tokens" : "max_tokens",
        .min_tokens = "min_tokens",
        .seed = "seed",
        .stop = "stop",
        .default_max_tokens = INT32_MAX,
        .takes_model_defaults = true,
    };
    state->streams_reasoning = true;
    if (!openai_read_envelope(call, body, &state->envelope, error) ||
        !json_field_bool(body, "stream_reasoning", &state->streams_reasoning, error) ||
        !chat_read(call, &state->chat, body, body, &style, error))
        return false;
    state->envelope.object = call->request.is_streamed ? "chat.completion.chunk" : "chat.completion";
    state->cursors = ARENA_ARRAY(&call->arena, Cursor, state->chat.reply_count);
    return read_scoring(call, body, &call->request.prompts[0].scoring, error);
}

static void write_scored_token(JsonWriter *writer, const Choice *choice, int32_t token, float logprob)
{
    Text bytes = tokenizer_token_bytes(choice->model->tokenizer, token);
    json_write_text(writer, "token", bytes);
    json_begin_array(writer, "bytes");
    for (size_t i = 0; i < bytes.length; i++)
        json_write_integer(writer, NULL, (uint8_t)bytes.bytes[i]);
    json_end_array(writer);
    json_write_float(writer, "logprob", logprob);
}

static void write_position(JsonWriter *writer, const Choice *choice, size_t position)
{
    Score score;
    if (!choice_score_at(choice, position, &score))
        return;
    json_begin_object(writer, NULL);
    write_scored_token(writer, choice, choice_token_at(choice, position), score.logprob);
    json_begin_array(writer, "top_logprobs");
    for (size_t i = 0; i < score.top.count; i++) {
        json_begin_object(writer, NULL);
        write_scored_token(writer, choice, score.top.tokens[i], score.top.logprobs[i]);
        json_end_object(writer);
    }
    json_end_array(writer);
    json_end_object(writer);
}

/* Those of the tokens that no earlier chunk has covered. */
static void write_logprobs(JsonWriter *writer, const Choice *choice, Cursor *cursor)
{
    if (!choice->prompt->scoring.outputs || (cursor->has_begun && cursor->scored_tokens == choice->tokens.count)) {
        json_write_null(writer, "logprobs");
        return;
    }
    json_begin_object(writer, "logprobs");
    json_begin_array(writer, "content");
    for (; cursor->scored_tokens < choice->tokens.count; cursor->scored_tokens++)
        write_position(writer, choice, choice->prompt->tokens.count + cursor->scored_tokens);
    json_end_array(writer);
    json_end_object(writer);
}

static void write_tool_call(JsonWriter *writer, Call *call, const Block *block)
{
    json_begin_object(writer, NULL);
    json_write_string(writer, "id", arena_format(&call->arena, "call_%s", block->id.bytes));
    json_write_integer(writer, "index", block->tool_index);
    json_write_string(writer, "type", "function");
    json_begin_object(writer, "function");
    json_write_text(writer, "name", block->tool_name);
    json_write_text(writer, "arguments", text_buffer_view(&block->text));
    json_end_object(writer);
    json_end_object(writer);
}

static const char *finish_reason(const Choice *choice, const ChatReply *reply)
{
    const char *name = choice_finish_name(choice);
    return reply->tool_call_count && strcmp(name, "stop") == 0 ? "tool_calls" : name;
}

static void write_message(JsonWriter *writer, Call *call, const ChatReply *reply)
{
    TextBuffer content = {0}, reasoning = {0};
    chat_reply_join(reply, REPLY_CONTENT, &content);
    chat_reply_join(reply, REPLY_REASONING, &reasoning);
    json_begin_object(writer, "message");
    json_write_string(writer, "role", "assistant");
    json_write_text(writer, "content", text_buffer_view(&content));
    if (reasoning.length)
        json_write_text(writer, "reasoning_content", text_buffer_view(&reasoning));
    else
        json_write_null(writer, "reasoning_content");
    text_buffer_release(&content);
    text_buffer_release(&reasoning);

    if (reply->tool_call_count) {
        json_begin_array(writer, "tool_calls");
        for (size_t i = 0; i < reply->blocks.count; i++)
            if (reply->blocks.items[i].part == REPLY_TOOL_CALL)
                write_tool_call(writer, call, &reply->blocks.items[i]);
        json_end_array(writer);
    } else {
        json_write_null(writer, "tool_calls");
    }
    json_end_object(writer);
}

static void write_chat_completion(Call *call, JsonWriter *writer)
{
    State *state = call->state;
    openai_begin_reply(writer, call, &state->envelope);
    for (size_t i = 0; i < generation_choice_count(call->generation); i++) {
        const Choice *choice = generation_choice(call->generation, i);
        const ChatReply *reply = chat_reply_of(&state->chat, choice);
        json_begin_object(writer, NULL);
        json_write_integer(writer, "index", (int64_t)i);
        write_message(writer, call, reply);
        write_logprobs(writer, choice, &state->cursors[i]);
        openai_write_ending(writer, &state->envelope, choice, finish_reason(choice, reply));
        json_end_object(writer);
    }
    openai_end_reply(writer, call, chat_usage(call, &state->chat));
}

/* Every delta has reasoning_content: SGLang's clients read it without asking whether it is there. */
static JsonWriter begin_delta(Call *call, const Choice *choice, Text reasoning)
{
    const State *state = call->state;
    JsonWriter writer = openai_begin_chunk(call, &state->envelope, choice);
    json_begin_object(&writer, "delta");
    if (reasoning.length)
        json_write_text(&writer, "reasoning_content", reasoning);
    else
        json_write_null(&writer, "reasoning_content");
    return writer;
}

static void end_delta(JsonWriter *writer, Call *call, const Choice *choice, const char *reason)
{
    State *state = call->state;
    Cursor *cursor = &state->cursors[choice->index];
    Usage usage = usage_of_choice(choice);
    usage.reasoning_tokens = state->chat.replies[choice->index].reasoning_tokens;
    json_end_object(writer);
    if (cursor->has_begun)
        write_logprobs(writer, choice, cursor);
    else
        json_write_null(writer, "logprobs");
    cursor->has_begun = true;
    openai_write_ending(writer, &state->envelope, choice, reason);
    openai_end_chunk(writer, call, &state->envelope, usage);
}

static void write_step(Call *call, const Choice *choice, const BlockStep *step)
{
    const State *state = call->state;
    ReplyPart part = step->block->part;
    bool comes_whole = part == REPLY_TOOL_CALL || (part == REPLY_REASONING && !state->streams_reasoning);
    if (step->change != (comes_whole ? BLOCK_CLOSED : BLOCK_GREW))
        return;
    Text text = comes_whole ? text_buffer_view(&step->block->text) : step->text;
    JsonWriter writer = begin_delta(call, choice, part == REPLY_REASONING ? text : TEXT(""));
    if (part == REPLY_CONTENT)
        json_write_text(&writer, "content", text);
    if (part == REPLY_TOOL_CALL) {
        json_begin_array(&writer, "tool_calls");
        write_tool_call(&writer, call, step->block);
        json_end_array(&writer);
    }
    end_delta(&writer, call, choice, NULL);
}

static void write_chat_news(Call *call, const Choice *choice)
{
    State *state = call->state;
    ChatReply *reply = chat_reply_of(&state->chat, choice);
    if (!state->cursors[choice->index].has_begun) {
        JsonWriter writer = begin_delta(call, choice, TEXT(""));
        json_write_string(&writer, "role", "assistant");
        json_write_string(&writer, "content", "");
        end_delta(&writer, call, choice, NULL);
    }
    for (BlockStep step; chat_reply_step(reply, &step);)
        write_step(call, choice, &step);
    if (choice->finish) {
        JsonWriter writer = begin_delta(call, choice, TEXT(""));
        end_delta(&writer, call, choice, finish_reason(choice, reply));
    }
}

static void end_chat_stream(Call *call)
{
    const State *state = call->state;
    openai_end_stream(call, &state->envelope, chat_usage(call, &state->chat));
}

static void release_chat_completion(Call *call)
{
    State *state = call->state;
    chat_release(&state->chat);
}

const Endpoint chat_completions_endpoint = {
    .dialect = DIALECT_OPENAI,
    .state_bytes = sizeof(State),
    .read = read_chat_completion,
    .write_reply = write_chat_completion,
    .write_news = write_chat_news,
    .write_stream_end = end_chat_stream,
    .release = release_chat_completion,
};
