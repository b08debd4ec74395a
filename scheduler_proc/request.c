#include "scheduler_proc/request.h"

#include "common/arithmetic.h"
#include "proto/message.h"

/* It begins every salt, and has one length, so no client's salt can pass for another adapter's or epoch's. */
typedef struct {
    uint64_t epoch;
    uint64_t adapter_id;
} SaltHeader;

static Text make_salt(Arena *arena, const Pb__Submit *submit)
{
    SaltHeader *header = arena_allocate(arena, 1, sizeof *header + submit->cache_salt.len);
    header->adapter_id = submit->adapter_id;
    if (submit->cache_salt.len)
        memcpy(header + 1, submit->cache_salt.data, submit->cache_salt.len);
    return (Text){(const char *)header, sizeof *header + submit->cache_salt.len};
}

void request_set_epoch(Request *request, uint64_t epoch)
{
    ((SaltHeader *)request->salt.bytes)->epoch = epoch;
    request->estimate_expiry_ns = 0;
}

Text request_client_salt(const Request *request)
{
    return text_slice(request->salt, sizeof(SaltHeader), request->salt.length);
}

/* A stop token outside the vocabulary is never drawn, so it is dropped, and the workers can index by the rest. */
static Pb__Sampling *copy_sampling(Arena *arena, Pb__Sampling sampling, int32_t vocabulary_size)
{
    sampling.grammar = NULL;
    Pb__Sampling *copy = message_copy(arena, &sampling.base);
    copy->n_stop_tokens = 0;
    for (size_t i = 0; i < sampling.n_stop_tokens; i++)
        if (sampling.stop_tokens[i] >= 0 && sampling.stop_tokens[i] < vocabulary_size)
            copy->stop_tokens[copy->n_stop_tokens++] = sampling.stop_tokens[i];
    return copy;
}

/* It then waits as a preempted request does. */
static void resume(Request *request, const Pb__Resume *progress)
{
    for (size_t i = 0; i < progress->n_output; i++)
        array_push(&request->tokens, progress->output[i]);
    request->has_run = request->has_reported = true;
    request->preemptions = request->reported_preemptions = progress->preemptions;
    request->scores_end = progress->scores_end;
    request->hidden_states_end = progress->hidden_states_end;
}

Request *request_create(const Pb__Submit *submit, int32_t vocabulary_size)
{
    Request *request = NEW(Request);
    request->id = submit->id;
    request->prompt_tokens = (int32_t)submit->n_prompt;
    request->max_new_tokens = submit->max_new_tokens;
    request->tokens.items = memory_copy(submit->prompt, submit->n_prompt * sizeof *submit->prompt);
    request->tokens.count = request->tokens.capacity = submit->n_prompt;
    request->salt = make_salt(&request->arena, submit);
    request->sampling = copy_sampling(&request->arena, *submit->sampling, vocabulary_size);
    request->scoring = submit->scoring ? message_copy(&request->arena, &submit->scoring->base) : NULL;
    request->media = media_take(submit, request->tokens.items, &request->arena);
    request->has_grammar = submit->sampling->grammar != NULL;
    PeerAddress server;
    if (submit->prefill_host &&
        peer_address_make(text_of(submit->prefill_host), submit->prefill_port, &server, &(Error){0}))
        request->prefill_server = arena_copy(&request->arena, &server, sizeof server);
    if (submit->resume)
        resume(request, submit->resume);
    return request;
}

void request_destroy(Request *request)
{
    free(request->tokens.items);
    free(request->table.pages.items);
    arena_release(&request->arena);
    free(request);
}

/* The first prompt position whose score is still owed, or the prompt's length. */
static int32_t first_owed_score(const Request *request)
{
    if (!request->scoring || !request->scoring->has_prompt_start)
        return request->prompt_tokens;
    return MIN(MAX(request->scoring->prompt_start, request->scores_end), request->prompt_tokens);
}

static bool owes_prompt_hidden_states(const Request *request)
{
    return request->scoring && request->scoring->hidden_states == PB__SCORING__HIDDEN_STATES__ALL &&
           request->hidden_states_end < request->prompt_tokens;
}

Prefix request_reusable_prefix(const Request *request)
{
    int32_t limit = request_known_tokens(request) - 1;
    int32_t first_score = first_owed_score(request);
    if (first_score < request->prompt_tokens)
        limit = first_score - 1;
    if (owes_prompt_hidden_states(request))
        limit = MIN(limit, request->hidden_states_end);
    return request_prefix(request, limit);
}

Pb__Scoring *request_remaining_scoring(const Request *request, Arena *arena)
{
    if (!request->scoring)
        return NULL;
    Pb__Scoring *scoring = arena_copy(arena, request->scoring, sizeof *scoring);
    scoring->prompt_start = first_owed_score(request);
    scoring->has_prompt_start = scoring->prompt_start < request->prompt_tokens;
    if (scoring->hidden_states == PB__SCORING__HIDDEN_STATES__ALL && !owes_prompt_hidden_states(request))
        scoring->hidden_states = PB__SCORING__HIDDEN_STATES__LAST;
    return scoring;
}

bool request_stops_at(const Request *request, int32_t token)
{
    for (size_t i = 0; i < request->sampling->n_stop_tokens; i++)
        if (request->sampling->stop_tokens[i] == token)
            return true;
    return false;
}
