#include "proto/folding.h"

enum {
    NOT_FOLDED = -1,
};

static bool is_lone_token(const Pb__Output *output)
{
    return output->n_tokens == 1 && output->tokens[0] != NOT_FOLDED && !output->scores && !output->hidden_states &&
           !output->has_cached_tokens && !output->has_queued_seconds && !output->has_preemptions && !output->finish &&
           !output->has_guessed_tokens;
}

void outputs_fold(Pb__FromScheduler *message, Arena *arena)
{
    Pb__Output *const *outputs = message->outputs;
    size_t count = message->n_outputs;
    message->outputs = ARENA_ARRAY(arena, Pb__Output *, count);
    message->folded_ids = ARENA_ARRAY(arena, uint64_t, count);
    message->folded_tokens = ARENA_ARRAY(arena, int32_t, count);
    message->n_outputs = message->n_folded_ids = 0;
    message->n_folded_tokens = count;
    for (size_t i = 0; i < count; i++) {
        if (is_lone_token(outputs[i])) {
            message->folded_tokens[i] = outputs[i]->tokens[0];
            message->folded_ids[message->n_folded_ids++] = outputs[i]->id;
        } else {
            message->folded_tokens[i] = NOT_FOLDED;
            message->outputs[message->n_outputs++] = outputs[i];
        }
    }
}

bool outputs_unfold(Pb__FromScheduler *message, Arena *arena, Error *error)
{
    size_t count = message->n_folded_tokens, whole_count = 0;
    for (size_t i = 0; i < count; i++)
        whole_count += message->folded_tokens[i] == NOT_FOLDED;
    if (whole_count != message->n_outputs || count - whole_count != message->n_folded_ids)
        return error_set(error, ERROR_BAD_REQUEST, "A scheduler sent %zu outputs and %zu ids for %zu places.",
                         message->n_outputs, message->n_folded_ids, count);

    Pb__Output *const *whole = message->outputs;
    const uint64_t *id = message->folded_ids;
    Pb__Output *lone = ARENA_ARRAY(arena, Pb__Output, message->n_folded_ids);
    message->outputs = ARENA_ARRAY(arena, Pb__Output *, count);
    message->n_outputs = count;
    for (size_t i = 0; i < count; i++) {
        if (message->folded_tokens[i] == NOT_FOLDED) {
            message->outputs[i] = *whole++;
            continue;
        }
        pb__output__init(lone);
        lone->id = *id++;
        lone->tokens = &message->folded_tokens[i];
        lone->n_tokens = 1;
        message->outputs[i] = lone++;
    }
    message->n_folded_ids = message->n_folded_tokens = 0;
    return true;
}
