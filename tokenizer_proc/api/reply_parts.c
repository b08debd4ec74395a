#include "tokenizer_proc/api/reply_parts.h"

void reply_write_tokens(JsonWriter *writer, const char *key, const int32_t *tokens, size_t count)
{
    json_begin_array(writer, key);
    for (size_t i = 0; i < count; i++)
        json_write_integer(writer, NULL, tokens[i]);
    json_end_array(writer);
}

void reply_write_hidden_state(JsonWriter *writer, const char *key, const Choice *choice, const float *state)
{
    if (!state) {
        json_write_null(writer, key);
        return;
    }
    json_begin_array(writer, key);
    for (int32_t i = 0; i < choice->model->config.hidden_width; i++)
        json_write_float(writer, NULL, state[i]);
    json_end_array(writer);
}

void reply_write_matched_stop(JsonWriter *writer, const char *key, const Choice *choice)
{
    if (choice->finish == FINISH_STOP_TOKEN)
        json_write_integer(writer, key, choice->tokens.items[choice->tokens.count - 1]);
    else if (choice->finish == FINISH_STOP_TEXT)
        json_write_text(writer, key, choice->matched_stop);
    else
        json_write_null(writer, key);
}

Usage usage_of_choice(const Choice *choice)
{
    return (Usage){.prompt_tokens = (int64_t)choice->prompt->tokens.count,
                   .cached_tokens = choice->cached_tokens,
                   .completion_tokens = (int64_t)choice->tokens.count};
}

Usage usage_of_call(const Call *call)
{
    Usage total = {0};
    const Prompt *counted = NULL;
    for (size_t i = 0; i < generation_choice_count(call->generation); i++) {
        const Choice *choice = generation_choice(call->generation, i);
        Usage usage = usage_of_choice(choice);
        total.completion_tokens += usage.completion_tokens;
        if (choice->prompt != counted) {
            counted = choice->prompt;
            total.prompt_tokens += usage.prompt_tokens;
            total.cached_tokens += usage.cached_tokens;
        }
    }
    return total;
}

void usage_write_members(JsonWriter *writer, const Call *call, Usage usage)
{
    json_write_integer(writer, "prompt_tokens", usage.prompt_tokens);
    json_write_integer(writer, "completion_tokens", usage.completion_tokens);
    json_write_integer(writer, "total_tokens", usage.prompt_tokens + usage.completion_tokens);
    json_write_integer(writer, "reasoning_tokens", usage.reasoning_tokens);
    if (call->model->options->enable_cache_report && usage.cached_tokens > 0) {
        json_begin_object(writer, "prompt_tokens_details");
        json_write_integer(writer, "cached_tokens", usage.cached_tokens);
        json_end_object(writer);
    } else {
        json_write_null(writer, "prompt_tokens_details");
    }
}

void usage_write(JsonWriter *writer, const Call *call, Usage usage)
{
    json_begin_object(writer, "usage");
    usage_write_members(writer, call, usage);
    json_end_object(writer);
}
