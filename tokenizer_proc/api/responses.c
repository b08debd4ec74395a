/* OpenAI's /v1/responses. Each block of the reply is one item of its output. */
#include <stdio.h>

#include "tokenizer_proc/api/chat.h"
#include "tokenizer_proc/api/endpoints.h"
#include "tokenizer_proc/api/openai.h"
#include "tokenizer_proc/api/responses_input.h"

static const ParameterStyle style = {.max_tokens = "max_output_tokens",
                                     .min_tokens = "min_tokens",
                                     .seed = "seed",
                                     .stop = "stop",
                                     .default_max_tokens = INT32_MAX,
                                     .takes_model_defaults = true};

static const struct {
    const char *id_prefix;
    const char *item_type;
    const char *part_type; /* NULL for an item that has no parts */
    const char *grew_event;
    const char *done_event;
    const char *done_key;
} kinds[] = {
    [REPLY_REASONING] = {"rs", "reasoning", "reasoning_text", "response.reasoning_text.delta",
                         "response.reasoning_text.done", "text"},
    [REPLY_CONTENT] = {"msg", "message", "output_text", "response.output_text.delta", "response.output_text.done",
                       "text"},
    [REPLY_TOOL_CALL] = {"fc", "function_call", NULL, "response.function_call_arguments.delta",
                         "response.function_call_arguments.done", "arguments"},
};

typedef struct {
    Text id;
    Text model_name;
    Chat chat;
    bool is_stored;
    Transcript history;
    TextBuffer echoed_members; /* the request's settings, which every response object repeats */
    int64_t event_count;
} State;

static void keep_echoed_members(State *state, const Json *body)
{
    static const struct {
        const char *key;
        const char *fallback;
    } echoed[] = {
        {"instructions", "null"},
        {"max_output_tokens", "null"},
        {"metadata", "{}"},
        {"parallel_tool_calls", "true"},
        {"previous_response_id", "null"},
        {"reasoning", "{\"effort\":null,\"summary\":null}"},
        {"store", "true"},
        {"temperature", "null"},
        {"text", "{\"format\":{\"type\":\"text\"}}"},
        {"tool_choice", "\"auto\""},
        {"tools", "[]"},
        {"top_p", "null"},
        {"user", "null"},
    };
    JsonWriter writer = {.out = &state->echoed_members};
    for (size_t i = 0; i < COUNT_OF(echoed); i++) {
        const Json *value = json_get(body, echoed[i].key);
        if (value)
            json_write_value(&writer, echoed[i].key, value);
        else
            json_write_verbatim(&writer, echoed[i].key, text_of(echoed[i].fallback));
    }
    json_write_string(&writer, "truncation", "disabled");
}

static bool read_response(Call *call, const Json *body, Error *error)
{
    State *state = call->state;
    state->id = request_random_id(&call->arena, "resp_", 32);
    state->is_stored = true;
    keep_echoed_members(state, body);
    Json *turn = NULL;
    bool ok = openai_read_basics(call, body, &state->model_name, error) &&
              json_field_bool(body, "store", &state->is_stored, error) &&
              responses_translate(body, call->service->responses, &state->history, &turn, error) &&
              chat_read_single(call, &state->chat, turn, body, &style, error);
    json_release(turn);
    if (!call->request.id.length)
        call->request.id = state->id;
    return ok;
}

typedef struct {
    char text[32];
} BlockId;

static BlockId block_id(const char *prefix, const Block *block)
{
    BlockId id;
    snprintf(id.text, sizeof id.text, "%s_%s", prefix, block->id.bytes);
    return id;
}

static void write_part(JsonWriter *writer, const char *key, const Block *block, Text text)
{
    json_begin_object(writer, key);
    json_write_string(writer, "type", kinds[block->part].part_type);
    json_write_text(writer, "text", text);
    if (block->part == REPLY_CONTENT)
        json_write_verbatim(writer, "annotations", TEXT("[]"));
    json_end_object(writer);
}

static void write_item(JsonWriter *writer, const char *key, const Block *block, bool is_done)
{
    Text text = is_done ? text_buffer_view(&block->text) : TEXT("");
    json_begin_object(writer, key);
    json_write_string(writer, "id", block_id(kinds[block->part].id_prefix, block).text);
    json_write_string(writer, "type", kinds[block->part].item_type);
    json_write_string(writer, "status", is_done ? "completed" : "in_progress");
    if (block->part == REPLY_TOOL_CALL) {
        json_write_string(writer, "call_id", block_id("call", block).text);
        json_write_text(writer, "name", block->tool_name);
        json_write_text(writer, "arguments", text);
    } else {
        if (block->part == REPLY_CONTENT)
            json_write_string(writer, "role", "assistant");
        else
            json_write_verbatim(writer, "summary", TEXT("[]"));
        json_begin_array(writer, "content");
        if (is_done)
            write_part(writer, NULL, block, text);
        json_end_array(writer);
    }
    json_end_object(writer);
}

static void write_detail(JsonWriter *writer, const char *object, const char *key, int64_t count)
{
    json_begin_object(writer, object);
    json_write_integer(writer, key, count);
    json_end_object(writer);
}

/* Under OpenAI's names, and under those of chat, which SGLang sends here. */
static void write_usage(JsonWriter *writer, const Call *call, Usage usage)
{
    json_begin_object(writer, "usage");
    json_write_integer(writer, "input_tokens", usage.prompt_tokens);
    write_detail(writer, "input_tokens_details", "cached_tokens",
                 call->model->options->enable_cache_report ? usage.cached_tokens : 0);
    json_write_integer(writer, "output_tokens", usage.completion_tokens);
    write_detail(writer, "output_tokens_details", "reasoning_tokens", usage.reasoning_tokens);
    usage_write_members(writer, call, usage);
    json_end_object(writer);
}

static const char *final_status(const Choice *choice)
{
    if (choice->finish == FINISH_ABORT)
        return "cancelled";
    return choice->finish == FINISH_LENGTH ? "incomplete" : "completed";
}

/* With no `reply`, the response as a stream opens it. */
static void write_response(JsonWriter *writer, const char *key, const Call *call, const ChatReply *reply)
{
    const State *state = call->state;
    const Choice *choice = generation_choice(call->generation, 0);
    json_begin_object(writer, key);
    json_write_text(writer, "id", state->id);
    json_write_string(writer, "object", "response");
    json_write_integer(writer, "created_at", call->received_unix_seconds);
    json_write_text(writer, "model", state->model_name);
    json_write_string(writer, "status", reply ? final_status(choice) : "in_progress");
    json_write_null(writer, "error");
    json_write_verbatim(writer, "incomplete_details",
                        reply && choice->finish == FINISH_LENGTH ? TEXT("{\"reason\":\"max_output_tokens\"}")
                                                                 : TEXT("null"));
    json_begin_array(writer, "output");
    for (size_t i = 0; reply && i < reply->blocks.count; i++)
        write_item(writer, NULL, &reply->blocks.items[i], true);
    json_end_array(writer);
    if (reply)
        write_usage(writer, call, chat_usage(call, &state->chat));
    else
        json_write_null(writer, "usage");
    json_write_verbatim(writer, NULL, text_buffer_view(&state->echoed_members));
    json_end_object(writer);
}

static void add_to_history(Transcript *history, const ChatReply *reply)
{
    for (size_t i = 0; i < reply->blocks.count; i++) {
        const Block *block = &reply->blocks.items[i];
        Text text = text_buffer_view(&block->text);
        if (block->part == REPLY_TOOL_CALL)
            transcript_add_tool_call(history, text_of(block_id("call", block).text), block->tool_name, text);
        else if (block->part == REPLY_REASONING)
            transcript_add_reasoning(history, text);
        else
            transcript_add_text(history, "assistant", text);
    }
    if (reply->blocks.count == 0)
        transcript_add_text(history, "assistant", TEXT(""));
    transcript_end_message(history);
}

/* Writes the finished response where `writer` expects a value, and stores it. */
static void write_final_response(Call *call, JsonWriter *writer)
{
    State *state = call->state;
    const ChatReply *reply = chat_reply_of(&state->chat, generation_choice(call->generation, 0));
    size_t start = writer->out->length;
    write_response(writer, NULL, call, reply);
    if (!state->is_stored)
        return;
    add_to_history(&state->history, reply);
    response_store_put(call->service->responses, state->id,
                       text_slice(text_buffer_view(writer->out), start, writer->out->length),
                       text_buffer_view(&state->history.messages));
}

static JsonWriter begin_event(Call *call, const char *type)
{
    State *state = call->state;
    JsonWriter writer = call_begin_event(call, type);
    json_write_string(&writer, "type", type);
    json_write_integer(&writer, "sequence_number", state->event_count++);
    return writer;
}

static void write_item_event(Call *call, const char *type, const BlockStep *step)
{
    JsonWriter writer = begin_event(call, type);
    json_write_integer(&writer, "output_index", (int64_t)step->index);
    write_item(&writer, "item", step->block, step->change == BLOCK_CLOSED);
    call_end_event(&writer);
}

static JsonWriter begin_inner_event(Call *call, const char *type, const BlockStep *step)
{
    JsonWriter writer = begin_event(call, type);
    json_write_string(&writer, "item_id", block_id(kinds[step->block->part].id_prefix, step->block).text);
    json_write_integer(&writer, "output_index", (int64_t)step->index);
    if (kinds[step->block->part].part_type)
        json_write_integer(&writer, "content_index", 0);
    return writer;
}

static void write_part_event(Call *call, const char *type, const BlockStep *step, Text text)
{
    if (!kinds[step->block->part].part_type)
        return;
    JsonWriter writer = begin_inner_event(call, type, step);
    write_part(&writer, "part", step->block, text);
    call_end_event(&writer);
}

static void write_text_event(Call *call, const char *type, const BlockStep *step, const char *key, Text text)
{
    JsonWriter writer = begin_inner_event(call, type, step);
    json_write_text(&writer, key, text);
    if (step->block->part == REPLY_CONTENT)
        json_write_verbatim(&writer, "logprobs", TEXT("[]"));
    if (step->block->part == REPLY_TOOL_CALL)
        json_write_text(&writer, "name", step->block->tool_name);
    call_end_event(&writer);
}

static void write_step(Call *call, const BlockStep *step)
{
    ReplyPart part = step->block->part;
    Text whole = text_buffer_view(&step->block->text);
    if (step->change == BLOCK_OPENED) {
        write_item_event(call, "response.output_item.added", step);
        write_part_event(call, "response.content_part.added", step, TEXT(""));
    } else if (step->change == BLOCK_GREW) {
        write_text_event(call, kinds[part].grew_event, step, "delta", step->text);
    } else {
        write_text_event(call, kinds[part].done_event, step, kinds[part].done_key, whole);
        write_part_event(call, "response.content_part.done", step, whole);
        write_item_event(call, "response.output_item.done", step);
    }
}

static void write_opening_event(Call *call, const char *type)
{
    JsonWriter writer = begin_event(call, type);
    write_response(&writer, "response", call, NULL);
    call_end_event(&writer);
}

static void write_response_news(Call *call, const Choice *choice)
{
    State *state = call->state;
    if (state->event_count == 0) {
        write_opening_event(call, "response.created");
        write_opening_event(call, "response.in_progress");
    }
    ChatReply *reply = chat_reply_of(&state->chat, choice);
    for (BlockStep step; chat_reply_step(reply, &step);)
        write_step(call, &step);
}

static void end_response_stream(Call *call)
{
    Finish finish = generation_choice(call->generation, 0)->finish;
    bool is_cut_short = finish == FINISH_LENGTH || finish == FINISH_ABORT;
    JsonWriter writer = begin_event(call, is_cut_short ? "response.incomplete" : "response.completed");
    json_write_key(&writer, TEXT("response"));
    write_final_response(call, &writer);
    call_end_event(&writer);
}

static void release_response(Call *call)
{
    State *state = call->state;
    chat_release(&state->chat);
    transcript_release(&state->history);
    text_buffer_release(&state->echoed_members);
}

const Endpoint responses_endpoint = {
    .dialect = DIALECT_RESPONSES,
    .state_bytes = sizeof(State),
    .read = read_response,
    .write_reply = write_final_response,
    .write_news = write_response_news,
    .write_stream_end = end_response_stream,
    .release = release_response,
};

static bool delete_response(Call *call, Text id, Error *error)
{
    JsonWriter writer = {.out = &call->out};
    json_begin_object(&writer, NULL);
    json_write_text(&writer, "id", id);
    json_write_string(&writer, "object", "response");
    json_write_bool(&writer, "deleted", true);
    json_end_object(&writer);
    return response_store_delete(call->service->responses, id, error);
}

static void serve_stored_response(Call *call)
{
    Text id = text_slice(call->path, strlen(RESPONSE_PATH_PREFIX), call->path.length);
    Error error;
    if (http_method(call->exchange) == HTTP_DELETE
            ? delete_response(call, id, &error)
            : response_store_get(call->service->responses, id, STORED_REPLY, &call->out, &error))
        call_reply_json(call);
    else
        call_fail(call, &error);
}

const Endpoint stored_response_endpoint = {.dialect = DIALECT_RESPONSES, .act = serve_stored_response};
