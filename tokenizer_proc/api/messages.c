/* Anthropic's /v1/messages and /v1/messages/count_tokens. */
#include "tokenizer_proc/api/chat.h"
#include "tokenizer_proc/api/endpoints.h"
#include "tokenizer_proc/api/messages_input.h"
#include "tokenizer_proc/api/openai.h"

static const ParameterStyle style = {.max_tokens = "max_tokens",
                                     .min_tokens = "min_tokens",
                                     .seed = "seed",
                                     .stop = "stop_sequences",
                                     .default_max_tokens = INT32_MAX,
                                     .takes_model_defaults = true};

typedef struct {
    Text model_name;
    Chat chat;
    bool has_begun;
} State;

static bool read_messages(Call *call, const Json *body, Error *error)
{
    State *state = call->state;
    if (!json_get(body, "max_tokens"))
        return error_set(error, ERROR_BAD_REQUEST, "max_tokens must be given.");
    Json *turn;
    bool ok = messages_translate(body, &turn, error) && openai_read_basics(call, body, &state->model_name, error) &&
              chat_read_single(call, &state->chat, turn, body, &style, error);
    json_release(turn);
    if (ok && !call->request.id.length)
        call->request.id = request_random_id(&call->arena, "msg_", 32);
    return ok;
}

/* Written anew, because the model's own spelling may hold what only a lenient parser takes, such as NaN. */
static void write_input(JsonWriter *writer, Text arguments)
{
    Json *input;
    Error error;
    if (json_parse(arguments, &input, &error))
        json_write_value(writer, "input", input);
    else
        json_write_text(writer, "input", arguments);
    json_release(input);
}

/* A stream opens each block empty. */
static void write_block(JsonWriter *writer, const char *key, Call *call, const Block *block, bool is_whole)
{
    Text text = is_whole ? text_buffer_view(&block->text) : TEXT("");
    json_begin_object(writer, key);
    if (block->part == REPLY_CONTENT) {
        json_write_string(writer, "type", "text");
        json_write_text(writer, "text", text);
    } else if (block->part == REPLY_REASONING) {
        json_write_string(writer, "type", "thinking");
        json_write_text(writer, "thinking", text);
        json_write_string(writer, "signature", "");
    } else {
        json_write_string(writer, "type", "tool_use");
        json_write_string(writer, "id", arena_format(&call->arena, "toolu_%s", block->id.bytes));
        json_write_text(writer, "name", block->tool_name);
        write_input(writer, is_whole ? text : TEXT("{}"));
    }
    json_end_object(writer);
}

static const char *stop_reason(const Choice *choice, const ChatReply *reply)
{
    if (choice->finish == FINISH_LENGTH || choice->finish == FINISH_ABORT)
        return "max_tokens"; /* the API's one word for a reply that was cut short */
    if (reply->tool_call_count)
        return "tool_use";
    return choice->finish == FINISH_STOP_TEXT ? "stop_sequence" : "end_turn";
}

static void write_stop(JsonWriter *writer, const Choice *choice, const char *reason)
{
    json_write_string(writer, "stop_reason", reason);
    if (reason && choice->finish == FINISH_STOP_TEXT)
        json_write_text(writer, "stop_sequence", choice->matched_stop);
    else
        json_write_null(writer, "stop_sequence");
}

/* Anthropic's input_tokens leaves out those read from the cache. */
static void write_usage(JsonWriter *writer, const Call *call, const Choice *choice, bool counts_output)
{
    Usage usage = usage_of_choice(choice);
    int64_t cached_tokens = call->model->options->enable_cache_report ? usage.cached_tokens : 0;
    json_begin_object(writer, "usage");
    json_write_integer(writer, "input_tokens", usage.prompt_tokens - cached_tokens);
    json_write_integer(writer, "output_tokens", counts_output ? usage.completion_tokens : 0);
    if (cached_tokens)
        json_write_integer(writer, "cache_read_input_tokens", cached_tokens);
    json_end_object(writer);
}

/* With no `reply`, the message as a stream opens it. */
static void write_message(JsonWriter *writer, const char *key, Call *call, const Choice *choice, const ChatReply *reply)
{
    const State *state = call->state;
    json_begin_object(writer, key);
    json_write_text(writer, "id", choice->id);
    json_write_string(writer, "type", "message");
    json_write_string(writer, "role", "assistant");
    json_write_text(writer, "model", state->model_name);
    json_begin_array(writer, "content");
    for (size_t i = 0; reply && i < reply->blocks.count; i++)
        write_block(writer, NULL, call, &reply->blocks.items[i], true);
    json_end_array(writer);
    write_stop(writer, choice, reply ? stop_reason(choice, reply) : NULL);
    write_usage(writer, call, choice, reply != NULL);
    json_end_object(writer);
}

static void write_messages_reply(Call *call, JsonWriter *writer)
{
    State *state = call->state;
    const Choice *choice = generation_choice(call->generation, 0);
    write_message(writer, NULL, call, choice, chat_reply_of(&state->chat, choice));
}

static JsonWriter begin_event(Call *call, const char *type)
{
    JsonWriter writer = call_begin_event(call, type);
    json_write_string(&writer, "type", type);
    return writer;
}

static void write_step(Call *call, const BlockStep *step)
{
    static const char *const events[] = {[BLOCK_OPENED] = "content_block_start",
                                         [BLOCK_GREW] = "content_block_delta",
                                         [BLOCK_CLOSED] = "content_block_stop"};
    static const struct {
        const char *type;
        const char *key;
    } deltas[] = {[REPLY_REASONING] = {"thinking_delta", "thinking"},
                  [REPLY_CONTENT] = {"text_delta", "text"},
                  [REPLY_TOOL_CALL] = {"input_json_delta", "partial_json"}};

    JsonWriter writer = begin_event(call, events[step->change]);
    json_write_integer(&writer, "index", (int64_t)step->index);
    if (step->change == BLOCK_OPENED)
        write_block(&writer, "content_block", call, step->block, false);
    if (step->change == BLOCK_GREW) {
        json_begin_object(&writer, "delta");
        json_write_string(&writer, "type", deltas[step->block->part].type);
        json_write_text(&writer, deltas[step->block->part].key, step->text);
        json_end_object(&writer);
    }
    call_end_event(&writer);
}

static void write_messages_news(Call *call, const Choice *choice)
{
    State *state = call->state;
    if (!state->has_begun) {
        state->has_begun = true;
        JsonWriter writer = begin_event(call, "message_start");
        write_message(&writer, "message", call, choice, NULL);
        call_end_event(&writer);
    }
    ChatReply *reply = chat_reply_of(&state->chat, choice);
    for (BlockStep step; chat_reply_step(reply, &step);)
        write_step(call, &step);
}

static void end_messages_stream(Call *call)
{
    State *state = call->state;
    const Choice *choice = generation_choice(call->generation, 0);
    JsonWriter writer = begin_event(call, "message_delta");
    json_begin_object(&writer, "delta");
    write_stop(&writer, choice, stop_reason(choice, chat_reply_of(&state->chat, choice)));
    json_end_object(&writer);
    write_usage(&writer, call, choice, true);
    call_end_event(&writer);

    writer = begin_event(call, "message_stop");
    call_end_event(&writer);
}

static void release_messages(Call *call)
{
    State *state = call->state;
    chat_release(&state->chat);
}

const Endpoint messages_endpoint = {
    .dialect = DIALECT_ANTHROPIC,
    .state_bytes = sizeof(State),
    .read = read_messages,
    .write_reply = write_messages_reply,
    .write_news = write_messages_news,
    .write_stream_end = end_messages_stream,
    .release = release_messages,
};

static bool count_tokens(Call *call, const Json *body, Error *error)
{
    Json *turn;
    TokenList tokens;
    bool ok = messages_translate(body, &turn, error) && chat_tokenize(call, turn, body, &tokens, error);
    json_release(turn);
    if (ok)
        text_buffer_format(&call->out, "{\"input_tokens\":%zu}", tokens.count);
    return ok;
}

const Endpoint count_tokens_endpoint = {.dialect = DIALECT_ANTHROPIC, .read = count_tokens};
