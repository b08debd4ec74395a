#include "tokenizer_proc/generation/request_log.h"

#include "common/arithmetic.h"

enum {
    LEVEL_PARAMETERS = 1,
    LEVEL_TEXT_START = 2,
    START_TOKENS = 128,
    LINE_TOKENS = 2048,
};

static bool is_logged(const Choice *choice)
{
    return choice->model->options->log_requests && !choice->request->is_probe;
}

static void write_excerpt(JsonWriter *writer, const ServedModel *model, const int32_t *tokens, size_t count)
{
    int32_t level = model->options->log_requests_level;
    if (level < LEVEL_TEXT_START || !model->tokenizer)
        return;
    size_t shown = MIN(count, level == LEVEL_TEXT_START ? (size_t)START_TOKENS : LINE_TOKENS);
    TextBuffer text = {0};
    tokenizer_decode(model->tokenizer, tokens, shown, false, &text);
    text_buffer_append_string(&text, shown < count ? "..." : "");
    json_write_text(writer, "text", text_buffer_view(&text));
    text_buffer_release(&text);
}

static void write_parameters(JsonWriter *writer, const Parameters *parameters)
{
    const Pb__Sampling *sampling = &parameters->sampling;
    json_write_integer(writer, "max_new_tokens", parameters->max_new_tokens);
    json_write_float(writer, "temperature", sampling->temperature);
    json_write_integer(writer, "top_k", sampling->top_k ? sampling->top_k : -1);
    json_write_float(writer, "top_p", sampling->top_p);
    json_write_float(writer, "min_p", sampling->min_p);
    json_write_float(writer, "frequency_penalty", sampling->frequency_penalty);
    json_write_float(writer, "presence_penalty", sampling->presence_penalty);
    json_write_float(writer, "repetition_penalty", sampling->repetition_penalty);
}

static void begin_line(JsonWriter *writer, const Choice *choice)
{
    json_begin_object(writer, NULL);
    json_write_text(writer, "rid", choice->id);
    json_write_integer(writer, "prompt_tokens", (int64_t)choice->prompt->tokens.count);
}

static void end_line(JsonWriter *writer, const char *label)
{
    json_end_object(writer);
    log_info("%s: %s", label, writer->out->bytes);
    text_buffer_release(writer->out);
}

void request_log_start(const Choice *choice)
{
    if (!is_logged(choice))
        return;
    JsonWriter writer = {.out = &(TextBuffer){0}};
    begin_line(&writer, choice);
    if (choice->model->options->log_requests_level >= LEVEL_PARAMETERS)
        write_parameters(&writer, &choice->prompt->parameters);
    write_excerpt(&writer, choice->model, choice->prompt->tokens.items, choice->prompt->tokens.count);
    end_line(&writer, "Receive");
}

void request_log_finish(const Choice *choice)
{
    if (!is_logged(choice))
        return;
    JsonWriter writer = {.out = &(TextBuffer){0}};
    begin_line(&writer, choice);
    json_write_integer(&writer, "cached_tokens", choice->cached_tokens);
    json_write_integer(&writer, "completion_tokens", (int64_t)choice->tokens.count);
    json_write_string(&writer, "finish_reason", choice_finish_name(choice));
    json_write_float(&writer, "e2e_latency", (float)choice->seconds);
    write_excerpt(&writer, choice->model, choice->tokens.items, choice->tokens.count);
    end_line(&writer, "Finish");
}
