#include "scheduler_proc/remote/prompt_scores.h"

#include "common/arithmetic.h"
#include "proto/message.h"

bool prompt_scores_are_owed(const Request *request, Pb__Scoring *scoring)
{
    if (!request->scoring || !request->scoring->has_prompt_start ||
        request->scoring->hidden_states == PB__SCORING__HIDDEN_STATES__ALL)
        return false;
    *scoring = *request->scoring;
    scoring->outputs = false;
    scoring->hidden_states = PB__SCORING__HIDDEN_STATES__NONE;
    scoring->prompt_start = MAX(scoring->prompt_start, request->scores_end);
    return scoring->prompt_start < request->prompt_tokens && request_known_tokens(request) == request->prompt_tokens;
}

static bool come_next(const Request *request, const Pb__Scores *scores)
{
    Pb__Scoring asked;
    size_t count = scores->n_logprobs;
    if (!prompt_scores_are_owed(request, &asked) || scores->first_position != asked.prompt_start || !count ||
        count > (size_t)(request->prompt_tokens - asked.prompt_start) ||
        scores->n_top_tokens != count * asked.top_count || scores->n_top_logprobs != scores->n_top_tokens ||
        scores->n_chosen_logprobs != count * asked.n_chosen_tokens)
        return false;
    for (size_t i = 0; i < scores->n_top_tokens; i++)
        if (scores->top_tokens[i] < 0 || scores->top_tokens[i] >= request->shard->scheduler->vocabulary_size)
            return false;
    return true;
}

bool prompt_scores_take(Request *request, const Pb__Scores *scores)
{
    if (!come_next(request, scores))
        return false;
    Outbox *outbox = &request->shard->scheduler->outbox;
    outbox_add_output(outbox, request)->scores = message_copy(&outbox->arena, &scores->base);
    request->scores_end = scores->first_position + (int32_t)scores->n_logprobs;
    return true;
}
