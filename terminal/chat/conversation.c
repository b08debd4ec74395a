#include "terminal/chat/conversation.h"

#include <math.h>

#include "client/extra_body.h"
#include "common/json_writer.h"

Conversation conversation_make(void)
{
    return (Conversation){.sampling = {.temperature = NAN,
                                       .top_p = NAN,
                                       .min_p = NAN,
                                       .frequency_penalty = NAN,
                                       .presence_penalty = NAN,
                                       .repetition_penalty = NAN,
                                       .seed = -1}};
}

void conversation_release(Conversation *conversation)
{
    conversation_truncate(conversation, 0);
    free(conversation->turns.items);
    text_buffer_release(&conversation->system);
}

void sampling_add_flags(Sampling *sampling, CommandFlags *flags)
{
    const CommandFlag table[] = {
        {"temperature", "0 is greedy.", .real = &sampling->temperature, .highest = 100},
        {"top-p", "Draw from the likeliest tokens that have this much probability.", .real = &sampling->top_p,
         .highest = 1},
        {"top-k", "Draw from this many of the likeliest tokens; -1 means all.", .integer = &sampling->top_k,
         .lowest = -1},
        {"min-p", "Leave out tokens below this share of the top one's probability.", .real = &sampling->min_p,
         .highest = 1},
        {"frequency-penalty", "Penalize a token each time that it appears.", .real = &sampling->frequency_penalty,
         .lowest = -2, .highest = 2},
        {"presence-penalty", "Penalize a token once it has appeared.", .real = &sampling->presence_penalty,
         .lowest = -2, .highest = 2},
        {"repetition-penalty", "The same, as a factor; 1 is none.", .real = &sampling->repetition_penalty,
         .highest = 2},
        {"max-tokens", "The longest reply; 0 means the rest of the context.", .integer = &sampling->max_tokens},
        {"seed", "Makes replies repeatable; -1 does not.", .integer = &sampling->seed, .lowest = -1},
    };
    command_flags_add(flags, table, COUNT_OF(table));
}

static void write_real_if_set(JsonWriter *writer, const char *key, double value)
{
    if (!isnan(value))
        json_write_real(writer, key, value);
}

static void write_sampling(JsonWriter *writer, const Sampling *sampling)
{
    write_real_if_set(writer, "temperature", sampling->temperature);
    write_real_if_set(writer, "top_p", sampling->top_p);
    write_real_if_set(writer, "min_p", sampling->min_p);
    write_real_if_set(writer, "frequency_penalty", sampling->frequency_penalty);
    write_real_if_set(writer, "presence_penalty", sampling->presence_penalty);
    write_real_if_set(writer, "repetition_penalty", sampling->repetition_penalty);
    if (sampling->top_k)
        json_write_integer(writer, "top_k", sampling->top_k);
    if (sampling->max_tokens)
        json_write_integer(writer, "max_tokens", sampling->max_tokens);
    if (sampling->seed >= 0)
        json_write_integer(writer, "seed", sampling->seed);
}

static void write_message(JsonWriter *writer, const char *role, Text content)
{
    json_begin_object(writer, NULL);
    json_write_string(writer, "role", role);
    json_write_text(writer, "content", content);
    json_end_object(writer);
}

void conversation_write_request(const Conversation *conversation, size_t turn_count, const char *model, Text question,
                                TextBuffer *body)
{
    JsonWriter writer = {.out = body};
    json_begin_object(&writer, NULL);
    json_write_string(&writer, "model", model);
    json_begin_array(&writer, "messages");
    if (conversation->system.length)
        write_message(&writer, "system", text_buffer_view(&conversation->system));
    for (size_t i = 0; i < turn_count; i++) {
        write_message(&writer, "user", text_buffer_view(&conversation->turns.items[i].question));
        write_message(&writer, "assistant", text_buffer_view(&conversation->turns.items[i].answer));
    }
    write_message(&writer, "user", question);
    json_end_array(&writer);
    write_sampling(&writer, &conversation->sampling);
    json_write_bool(&writer, "stream", true);
    json_end_object(&writer);
    if (conversation->extra_body)
        extra_body_merge(conversation->extra_body, NULL, body);
}

void conversation_add(Conversation *conversation, Turn turn)
{
    array_push(&conversation->turns, turn);
}

void conversation_truncate(Conversation *conversation, size_t turn_count)
{
    while (conversation->turns.count > turn_count)
        turn_release(&conversation->turns.items[--conversation->turns.count]);
}

void turn_release(Turn *turn)
{
    text_buffer_release(&turn->question);
    text_buffer_release(&turn->answer);
}
