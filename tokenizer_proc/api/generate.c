/* SGLang's own /generate. */
#include "common/limits.h"
#include "tokenizer_proc/api/endpoints.h"
#include "tokenizer_proc/api/fields.h"
#include "tokenizer_proc/api/parameters.h"
#include "tokenizer_proc/api/prompt_media.h"
#include "tokenizer_proc/api/prompts.h"
#include "tokenizer_proc/api/reply_parts.h"

/* Logprobs come as three lists each for the input and the output. */
typedef enum {
    LIST_TOKEN,
    LIST_TOP,
    LIST_CHOSEN,
    LIST_COUNT,
} ListKind;

/* What has been reported of one choice. Each buffer holds the items of a JSON array: every event of a cumulative stream
 * repeats them, and they are formatted only once. */
typedef struct {
    bool has_begun;
    size_t tokens;
    size_t text_bytes;
    TextBuffer ids;
    TextBuffer inputs[LIST_COUNT];
    TextBuffer outputs[LIST_COUNT];
} Report;

typedef struct {
    bool is_batch;
    bool names_tokens;
    bool returns_prompt;
    int64_t *logprob_starts; /* for each prompt; -1 if it is not scored */
    Report *reports;         /* for each choice */
} State;

static bool read_sampling(Call *call, const Json *body, size_t index, Error *error)
{
    Prompt *prompts = call->request.prompts;
    if (index > 0 && json_kind(json_get(body, "sampling_params")) != JSON_ARRAY) {
        prompts[index].parameters = prompts[0].parameters;
        return true;
    }
    const Json *fields;
    return fields_pick(call, body, "sampling_params", index, &fields, error) &&
           (!fields || fields_require_kind(fields, "sampling_params", JSON_OBJECT, error)) &&
           parameters_read(call, fields, &native_style, &prompts[index].parameters, error);
}

static bool read_chosen_tokens(Call *call, const Json *body, size_t index, Pb__Scoring *scoring, Error *error)
{
    static const char key[] = "token_ids_logprob";
    const Json *ids = json_get(body, key);
    bool is_for_each = json_count(ids) > 0 && !json_is_number(json_at(ids, 0));
    TokenList chosen = {0};
    bool ok = (!is_for_each || fields_pick(call, body, key, index, &ids, error)) &&
              fields_read_tokens(call, ids, key, CHOSEN_LOGPROBS_MAX, &chosen, error);
    scoring->chosen_tokens = chosen.items;
    scoring->n_chosen_tokens = chosen.count;
    return ok;
}

static bool pick_integer(const Call *call, const Json *body, const char *key, size_t index, int64_t lowest,
                         int64_t highest, int64_t *integer, Error *error)
{
    const Json *value;
    return fields_pick(call, body, key, index, &value, error) &&
           fields_read_integer(value, key, lowest, highest, integer, error);
}

static bool read_scoring(Call *call, const Json *body, size_t index, Error *error)
{
    State *state = call->state;
    Prompt *prompt = &call->request.prompts[index];
    Pb__Scoring *scoring = &prompt->scoring;
    const Json *hidden_states, *return_logprob;
    bool is_scored = false;
    state->logprob_starts[index] = -1;
    if (!fields_pick(call, body, "return_hidden_states", index, &hidden_states, error) ||
        !parameters_read_hidden_states(call, hidden_states, PB__SCORING__HIDDEN_STATES__ALL, scoring, error) ||
        !fields_pick(call, body, "return_logprob", index, &return_logprob, error) ||
        !fields_read_bool(return_logprob, "return_logprob", &is_scored, error))
        return false;
    if (!is_scored)
        return true;

    int64_t top_count = 0, *start = &state->logprob_starts[index];
    if (!pick_integer(call, body, "top_logprobs_num", index, 0, TOP_LOGPROBS_MAX, &top_count, error) ||
        !pick_integer(call, body, "logprob_start_len", index, -1, (int64_t)prompt->tokens.count, start, error))
        return false;
    scoring->outputs = true;
    scoring->top_count = (int32_t)top_count;
    /* SGLang lists the token at the start, but without a logprob. */
    scoring->has_prompt_start = *start >= 0;
    scoring->prompt_start = (int32_t)*start + 1;
    return read_chosen_tokens(call, body, index, scoring, error);
}

static bool read_generate(Call *call, const Json *body, Error *error)
{
    State *state = call->state;
    Request *request = &call->request;
    if (!json_field_bool(body, "stream", &request->is_streamed, error) || !fields_refuse_unsupported(body, error) ||
        !json_field_bool(body, "return_text_in_logprobs", &state->names_tokens, error) ||
        !json_field_bool(body, "return_prompt_token_ids", &state->returns_prompt, error))
        return false;
    state->names_tokens &= call->model->tokenizer != NULL;

    const char *key = json_get(body, "input_ids") ? "input_ids" : "text";
    if (!json_get(body, key))
        return error_set(error, ERROR_BAD_REQUEST, "Either text or input_ids must be given.");
    if (!prompts_read(call, json_get(body, key), key, error) || !prompt_media_read_fields(call, body, error) ||
        !fields_read_routing(call, body, error))
        return false;
    state->logprob_starts = ARENA_ARRAY(&call->arena, int64_t, request->prompt_count);
    for (size_t i = 0; i < request->prompt_count; i++)
        if (!read_sampling(call, body, i, error) || !read_scoring(call, body, i, error))
            return false;
    state->is_batch = prompts_are_batch(json_get(body, key)) || request->prompts[0].parameters.choice_count > 1;
    return true;
}

static JsonWriter continue_list(TextBuffer *items)
{
    return (JsonWriter){.out = items, .needs_comma = items->length > 0};
}

static void write_list(JsonWriter *writer, const char *key, const TextBuffer *items)
{
    json_begin_array(writer, key);
    text_buffer_append(writer->out, text_buffer_view(items));
    json_end_array(writer);
}

static void write_triple(JsonWriter *writer, const Call *call, const float *logprob, int32_t token)
{
    const State *state = call->state;
    json_begin_array(writer, NULL);
    if (logprob)
        json_write_float(writer, NULL, *logprob);
    else
        json_write_null(writer, NULL);
    json_write_integer(writer, NULL, token);
    if (state->names_tokens)
        json_write_text(writer, NULL, tokenizer_token_bytes(call->model->tokenizer, token));
    else
        json_write_null(writer, NULL);
    json_end_array(writer);
}

static void add_triples(TextBuffer *list, const Call *call, const ScoredTokens *scored)
{
    JsonWriter writer = continue_list(list);
    if (!scored) {
        json_write_null(&writer, NULL);
        return;
    }
    json_begin_array(&writer, NULL);
    for (size_t i = 0; i < scored->count; i++)
        write_triple(&writer, call, &scored->logprobs[i], scored->tokens[i]);
    json_end_array(&writer);
}

static void add_positions(TextBuffer lists[LIST_COUNT], const Call *call, const Choice *choice, size_t start,
                          size_t end)
{
    const Pb__Scoring *scoring = &choice->prompt->scoring;
    JsonWriter tokens = continue_list(&lists[LIST_TOKEN]);
    for (size_t position = start; position < end; position++) {
        Score score;
        bool is_scored = choice_score_at(choice, position, &score);
        write_triple(&tokens, call, is_scored ? &score.logprob : NULL, choice_token_at(choice, position));
        if (scoring->top_count)
            add_triples(&lists[LIST_TOP], call, is_scored ? &score.top : NULL);
        if (scoring->n_chosen_tokens)
            add_triples(&lists[LIST_CHOSEN], call, is_scored ? &score.chosen : NULL);
    }
}

static void update_report(Report *report, const Call *call, const Choice *choice)
{
    const State *state = call->state;
    size_t prompt_tokens = choice->prompt->tokens.count;
    int64_t start = state->logprob_starts[choice->prompt - call->request.prompts];
    /* SGLang's router would put the prefill server's list in front of the decode server's, which is whole. */
    if (!report->has_begun && start >= 0 && !choice->prompt->is_router_copy)
        add_positions(report->inputs, call, choice, start, prompt_tokens);
    if (choice->prompt->scoring.outputs)
        add_positions(report->outputs, call, choice, prompt_tokens + report->tokens, choice_position_count(choice));
    JsonWriter ids = continue_list(&report->ids);
    for (; report->tokens < choice->tokens.count; report->tokens++)
        json_write_integer(&ids, NULL, choice->tokens.items[report->tokens]);
    report->has_begun = true;
}

static void clear_lists(Report *report)
{
    text_buffer_release(&report->ids);
    for (int kind = 0; kind < LIST_COUNT; kind++) {
        text_buffer_release(&report->inputs[kind]);
        text_buffer_release(&report->outputs[kind]);
    }
}

static void write_logprobs(JsonWriter *writer, const Choice *choice, const Report *report)
{
    write_list(writer, "input_token_logprobs", &report->inputs[LIST_TOKEN]);
    write_list(writer, "output_token_logprobs", &report->outputs[LIST_TOKEN]);
    json_write_integer(writer, "output_token_logprobs_length", (int64_t)choice->tokens.count);
    if (choice->prompt->scoring.top_count) {
        write_list(writer, "input_top_logprobs", &report->inputs[LIST_TOP]);
        write_list(writer, "output_top_logprobs", &report->outputs[LIST_TOP]);
    }
    if (choice->prompt->scoring.n_chosen_tokens) {
        write_list(writer, "input_token_ids_logprobs", &report->inputs[LIST_CHOSEN]);
        write_list(writer, "output_token_ids_logprobs", &report->outputs[LIST_CHOSEN]);
    }
}

/* One item for each forward pass, as in SGLang: first an array of the prompt's rows, then a row for each later token.
 */
static void write_all_hidden_states(JsonWriter *writer, const Choice *choice)
{
    size_t position = 0;
    json_begin_array(writer, "hidden_states");
    json_begin_array(writer, NULL);
    for (; position < choice->prompt->tokens.count; position++)
        reply_write_hidden_state(writer, NULL, choice, choice_hidden_state_at(choice, position));
    json_end_array(writer);
    for (; position + 1 < choice_position_count(choice); position++)
        reply_write_hidden_state(writer, NULL, choice, choice_hidden_state_at(choice, position));
    json_end_array(writer);
}

static void write_finish_reason(JsonWriter *writer, const Choice *choice)
{
    if (!choice->finish) {
        json_write_null(writer, "finish_reason");
        return;
    }
    json_begin_object(writer, "finish_reason");
    json_write_string(writer, "type", choice_finish_name(choice));
    if (choice->finish == FINISH_LENGTH) {
        json_write_integer(writer, "length", (int64_t)choice->tokens.count);
    } else if (choice->finish == FINISH_ABORT) {
        json_write_string(writer, "message", "Aborted");
        json_write_null(writer, "status_code");
        json_write_null(writer, "err_type");
    } else {
        reply_write_matched_stop(writer, "matched", choice);
    }
    json_end_object(writer);
}

static void write_speculation(JsonWriter *writer, const Choice *choice)
{
    json_write_integer(writer, "spec_verify_ct", choice->rounds);
    json_write_real(writer, "spec_accept_length", (double)choice->tokens.count / choice->rounds);
    json_write_real(writer, "spec_accept_rate",
                    choice->guessed_tokens ? (double)choice->accepted_guesses / choice->guessed_tokens : 0);
}

static void write_meta_info(JsonWriter *writer, const Call *call, const Choice *choice, const Report *report)
{
    const Pb__Scoring *scoring = &choice->prompt->scoring;
    json_begin_object(writer, "meta_info");
    json_write_text(writer, "id", choice->id);
    write_finish_reason(writer, choice);
    json_write_integer(writer, "prompt_tokens", (int64_t)choice->prompt->tokens.count);
    json_write_integer(writer, "completion_tokens", (int64_t)choice->tokens.count);
    json_write_integer(writer, "cached_tokens", choice->cached_tokens);
    json_write_integer(writer, "reasoning_tokens", 0); /* this route parses no reasoning */
    json_write_integer(writer, "num_retractions", choice->preemptions);
    if (choice->rounds > 0)
        write_speculation(writer, choice);
    json_write_string(writer, "weight_version", generation_weight_version(call->generation));
    if (call->model->replica_count > 1)
        json_write_integer(writer, "dp_rank", choice->replica);
    else
        json_write_null(writer, "dp_rank");
    if (scoring->outputs)
        write_logprobs(writer, choice, report);
    if (choice->finish && scoring->hidden_states == PB__SCORING__HIDDEN_STATES__ALL)
        write_all_hidden_states(writer, choice);
    if (choice->finish && scoring->hidden_states == PB__SCORING__HIDDEN_STATES__LAST)
        reply_write_hidden_state(writer, "hidden_states", choice, choice_last_hidden_state(choice));
    if (choice->finish)
        json_write_real(writer, "e2e_latency", choice->seconds);
    json_end_object(writer);
}

static void write_members(JsonWriter *writer, const Call *call, const Choice *choice, Report *report)
{
    const State *state = call->state;
    Text text = choice_text(choice);
    update_report(report, call, choice);
    if (call->model->tokenizer)
        json_write_text(writer, "text", text_slice(text, report->text_bytes, text.length));
    write_list(writer, "output_ids", &report->ids);
    if (state->returns_prompt && choice->finish)
        reply_write_tokens(writer, "prompt_token_ids", choice->prompt->tokens.items, choice->prompt->tokens.count);
    write_meta_info(writer, call, choice, report);
    if (choice->finish || call->model->options->incremental_streaming_output) {
        report->text_bytes = text.length;
        clear_lists(report);
    }
}

static void write_generate_reply(Call *call, JsonWriter *writer)
{
    const State *state = call->state;
    if (state->is_batch)
        json_begin_array(writer, NULL);
    for (size_t i = 0; i < generation_choice_count(call->generation); i++) {
        json_begin_object(writer, NULL);
        write_members(writer, call, generation_choice(call->generation, i), &(Report){0});
        json_end_object(writer);
    }
    if (state->is_batch)
        json_end_array(writer);
}

static void write_generate_news(Call *call, const Choice *choice)
{
    State *state = call->state;
    if (!state->reports)
        state->reports = ARENA_ARRAY(&call->arena, Report, generation_choice_count(call->generation));
    JsonWriter writer = call_begin_event(call, NULL);
    write_members(&writer, call, choice, &state->reports[choice->index]);
    if (state->is_batch)
        json_write_integer(&writer, "index", (int64_t)choice->index);
    call_end_event(&writer);
}

static void release_generate(Call *call)
{
    State *state = call->state;
    for (size_t i = 0; state->reports && i < generation_choice_count(call->generation); i++)
        clear_lists(&state->reports[i]);
}

const Endpoint generate_endpoint = {
    .dialect = DIALECT_NATIVE,
    .state_bytes = sizeof(State),
    .read = read_generate,
    .write_reply = write_generate_reply,
    .write_news = write_generate_news,
    .write_stream_end = call_write_done,
    .release = release_generate,
};
