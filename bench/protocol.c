#include "bench/protocol.h"

#include "client/extra_body.h"
#include "common/json_writer.h"

void protocol_add_flags(RequestShape *shape, CommandFlags *flags)
{
    *shape = (RequestShape){.logprob_start = -1};
    const CommandFlag table[] = {
        {"disable-ignore-eos", "Let the model end its output early.", .is_on = &shape->stops_at_eos},
        {"return-logprob", "Ask for the output's logprobs.", .is_on = &shape->returns_logprobs},
        {"logprob-start-len", "With /generate, score the prompt from this token on.", .integer = &shape->logprob_start,
         .lowest = -1},
        {"lora-name", "An adapter to ask for, or several with commas, which the requests take in turn.",
         .string = &shape->adapters},
        {"extra-request-body", "A JSON object of more parameters for each request.", .string = &shape->extra_body},
    };
    command_flags_add(flags, table, COUNT_OF(table));
}

bool protocol_check(const RequestShape *shape, Error *error)
{
    return extra_body_check(shape->extra_body, error);
}

const char *protocol_route(const RequestShape *shape)
{
    static const char *const routes[] = {
        [API_GENERATE] = "/generate", [API_COMPLETIONS] = "/v1/completions", [API_CHAT] = "/v1/chat/completions"};
    return routes[shape->api];
}

static void write_sampling(const RequestShape *shape, const char *length_key, const Prompt *prompt, JsonWriter *writer)
{
    json_write_integer(writer, length_key, prompt->output_tokens);
    json_write_real(writer, "temperature", 0);
    if (!shape->stops_at_eos)
        json_write_bool(writer, "ignore_eos", true);
}

static void write_generate(const RequestShape *shape, const Prompt *prompt, JsonWriter *writer)
{
    json_write_text(writer, "text", prompt->text);
    json_begin_object(writer, "sampling_params");
    write_sampling(shape, "max_new_tokens", prompt, writer);
    json_end_object(writer);
    json_write_bool(writer, "return_logprob", shape->returns_logprobs);
    json_write_integer(writer, "logprob_start_len", shape->logprob_start);
}

static void write_openai(const RequestShape *shape, const Prompt *prompt, JsonWriter *writer)
{
    json_write_string(writer, "model", shape->model);
    if (shape->api == API_CHAT) {
        json_begin_array(writer, "messages");
        json_begin_object(writer, NULL);
        json_write_string(writer, "role", "user");
        json_write_text(writer, "content", prompt->text);
        json_end_object(writer);
        json_end_array(writer);
    } else {
        json_write_text(writer, "prompt", prompt->text);
    }
    write_sampling(shape, "max_tokens", prompt, writer);
    if (shape->returns_logprobs)
        json_write_verbatim(writer, "logprobs", text_of(shape->api == API_CHAT ? "true" : "1"));
    if (shape->is_streamed)
        json_write_verbatim(writer, "stream_options", TEXT("{\"include_usage\":true}"));
}

static Text pick_adapter(const char *names, size_t number)
{
    size_t count = 1;
    for (const char *comma = strchr(names, ','); comma; comma = strchr(comma + 1, ','))
        count++;
    for (size_t skipped = 0; skipped < number % count; skipped++)
        names += strcspn(names, ",") + 1;
    return (Text){names, strcspn(names, ",")};
}

void protocol_write_body(const RequestShape *shape, const Prompt *prompt, size_t number, TextBuffer *body)
{
    JsonWriter writer = {.out = body};
    json_begin_object(&writer, NULL);
    (shape->api == API_GENERATE ? write_generate : write_openai)(shape, prompt, &writer);
    json_write_bool(&writer, "stream", shape->is_streamed);
    if (shape->adapters)
        json_write_text(&writer, "lora_path", pick_adapter(shape->adapters, number));
    json_end_object(&writer);
    if (shape->extra_body)
        extra_body_merge(shape->extra_body, shape->extra_is_for_sampling ? "sampling_params" : NULL, body);
}

static void fail(Reply *reply, const char *what, const Json *detail)
{
    if (reply->failure)
        return;
    TextBuffer message = {0};
    text_buffer_append_string(&message, what);
    if (detail)
        json_write_value(&(JsonWriter){.out = &message}, NULL, detail);
    reply->failure = message.bytes;
}

static void read_counts(Reply *reply, const Json *counts, const Json *cached)
{
    if (!json_get(counts, "completion_tokens"))
        return;
    reply->has_counts = true;
    reply->input_tokens = (int32_t)json_integer(json_get(counts, "prompt_tokens"));
    reply->output_tokens = (int32_t)json_integer(json_get(counts, "completion_tokens"));
    reply->cached_tokens = (int32_t)json_integer(json_get(cached, "cached_tokens"));
}

static void read_finish(Reply *reply, const Json *reason, const Json *kind)
{
    reply->is_complete |= reason != NULL;
    if (text_is(json_text(kind), "abort") || text_is(json_text(kind), "error"))
        fail(reply, "The server gave up: ", reason);
}

static void read_openai(Reply *reply, const Json *message)
{
    static const char *const text_keys[] = {"text", "content", "reasoning_content", "reasoning"};
    const Json *choice = json_at(json_get(message, "choices"), 0), *usage = json_get(message, "usage");
    const Json *delta = json_get(choice, "delta") ? json_get(choice, "delta") : choice;
    bool has_text = false;
    for (size_t i = 0; i < COUNT_OF(text_keys); i++)
        has_text |= json_text(json_get(delta, text_keys[i])).length > 0;
    reply->streamed_tokens += has_text;
    read_counts(reply, usage, json_get(usage, "prompt_tokens_details"));
    read_finish(reply, json_get(choice, "finish_reason"), json_get(choice, "finish_reason"));
}

static void read_message(Reply *reply, Text text)
{
    Json *message;
    Error error;
    if (!json_parse(text, &message, &error)) {
        fail(reply, error.message, NULL);
    } else if (json_get(message, "error")) {
        fail(reply, "The server sent an error: ", json_get(message, "error"));
    } else if (reply->shape->api == API_GENERATE) {
        const Json *facts = json_get(message, "meta_info"), *reason = json_get(facts, "finish_reason");
        read_counts(reply, facts, facts);
        read_finish(reply, reason, json_get(reason, "type"));
        reply->streamed_tokens = reply->output_tokens;
    } else {
        read_openai(reply, message);
    }
    json_release(message);
}

/* A quote inside a JSON string is escaped, so generated text cannot pass for a key. */
static const char *value_after(Text event, Text key)
{
    size_t at = text_find(event, key, 0);
    return at == TEXT_NOT_FOUND ? NULL : event.bytes + at + key.length + strspn(event.bytes + at + key.length, " ");
}

/* Each event of /generate repeats all output so far. Parsing them all would make the client the slow side. */
static bool skim_unfinished(Reply *reply, Text event)
{
    const char *reason = value_after(event, TEXT("\"finish_reason\":"));
    const char *count = value_after(event, TEXT("\"completion_tokens\":"));
    if (!reason || *reason != 'n' || !count)
        return false;
    reply->streamed_tokens = (int32_t)strtol(count, NULL, 10);
    return true;
}

static void read_event(void *context, Text event)
{
    Reply *reply = context;
    if (reply->shape->api != API_GENERATE || !skim_unfinished(reply, event))
        read_message(reply, event);
}

void reply_receive(Reply *reply, Text bytes)
{
    reply->stream.take = read_event;
    reply->stream.context = reply;
    if (reply->shape->is_streamed)
        event_stream_receive(&reply->stream, bytes);
    else
        text_buffer_append(&reply->body, bytes);
}

void reply_finish(Reply *reply, const char *transport_failure)
{
    if (transport_failure)
        fail(reply, transport_failure, NULL);
    else if (!reply->shape->is_streamed)
        read_message(reply, text_buffer_view(&reply->body));
    event_stream_finish(&reply->stream, !transport_failure);
    if (!reply->is_complete)
        fail(reply, "The reply ended without a finish reason.", NULL);
    text_buffer_release(&reply->body);
}
