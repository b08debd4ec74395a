#include "tokenizer_proc/api/openai.h"

#include "tokenizer_proc/api/fields.h"

bool openai_read_basics(Call *call, const Json *body, Text *model_name, Error *error)
{
    if (fields_is_set(json_get(body, "image_data")) || fields_is_set(json_get(body, "audio_data")))
        return error_set(error, ERROR_UNSUPPORTED,
                         "image_data or audio_data is set, but only /generate takes them. Chat takes image_url parts.");
    *model_name = text_of(call->model->options->served_model_name);
    return fields_refuse_unsupported(body, error) &&
           fields_read_name(call, json_get(body, "model"), "model", model_name, error) &&
           json_field_bool(body, "stream", &call->request.is_streamed, error);
}

bool openai_read_envelope(Call *call, const Json *body, OpenAiEnvelope *envelope, Error *error)
{
    const Json *options = json_get(body, "stream_options");
    envelope->ends_with_usage = call->model->options->stream_response_default_include_usage;
    return openai_read_basics(call, body, &envelope->model_name, error) &&
           (!options || fields_require_kind(options, "stream_options", JSON_OBJECT, error)) &&
           json_field_bool(options, "include_usage", &envelope->ends_with_usage, error) &&
           json_field_bool(options, "continuous_usage_stats", &envelope->repeats_usage, error) &&
           json_field_bool(body, "return_token_ids", &envelope->returns_token_ids, error);
}

static void begin_choices(JsonWriter *writer, const Call *call, const OpenAiEnvelope *envelope)
{
    const Request *request = &call->request;
    json_write_text(writer, "id", request->prompts[0].id.length ? request->prompts[0].id : request->id);
    json_write_string(writer, "object", envelope->object);
    json_write_integer(writer, "created", call->received_unix_seconds);
    json_write_text(writer, "model", envelope->model_name);
    json_begin_array(writer, "choices");
}

void openai_begin_reply(JsonWriter *writer, const Call *call, const OpenAiEnvelope *envelope)
{
    json_begin_object(writer, NULL);
    begin_choices(writer, call, envelope);
}

void openai_end_reply(JsonWriter *writer, const Call *call, Usage usage)
{
    json_end_array(writer);
    usage_write(writer, call, usage);
    json_begin_object(writer, "metadata");
    json_write_string(writer, "weight_version", generation_weight_version(call->generation));
    json_end_object(writer);
    json_end_object(writer);
}

JsonWriter openai_begin_chunk(Call *call, const OpenAiEnvelope *envelope, const Choice *choice)
{
    JsonWriter writer = call_begin_event(call, NULL);
    begin_choices(&writer, call, envelope);
    json_begin_object(&writer, NULL);
    json_write_integer(&writer, "index", (int64_t)choice->index);
    return writer;
}

void openai_end_chunk(JsonWriter *writer, const Call *call, const OpenAiEnvelope *envelope, Usage usage)
{
    json_end_object(writer);
    json_end_array(writer);
    if (envelope->repeats_usage)
        usage_write(writer, call, usage);
    else
        json_write_null(writer, "usage");
    call_end_event(writer);
}

void openai_end_stream(Call *call, const OpenAiEnvelope *envelope, Usage usage)
{
    if (envelope->ends_with_usage) {
        JsonWriter writer = call_begin_event(call, NULL);
        begin_choices(&writer, call, envelope);
        json_end_array(&writer);
        usage_write(&writer, call, usage);
        call_end_event(&writer);
    }
    call_write_done(call);
}

void openai_write_ending(JsonWriter *writer, const OpenAiEnvelope *envelope, const Choice *choice,
                         const char *finish_reason)
{
    json_write_string(writer, "finish_reason", finish_reason);
    if (!finish_reason) {
        json_write_null(writer, "matched_stop");
        return;
    }
    reply_write_matched_stop(writer, "matched_stop", choice);
    if (choice->prompt->scoring.hidden_states)
        reply_write_hidden_state(writer, "hidden_states", choice, choice_last_hidden_state(choice));
    if (envelope->returns_token_ids) {
        reply_write_tokens(writer, "prompt_token_ids", choice->prompt->tokens.items, choice->prompt->tokens.count);
        reply_write_tokens(writer, "token_ids", choice->tokens.items, choice->tokens.count);
    }
}
