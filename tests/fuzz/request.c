/* A request's whole way through the API but for HTTP and the engine, whose part is played here. The models are in the
 * folders that models.py writes. They allow no host and no folder for media, so no input opens a file or a socket. */
#include "common/arithmetic.h"
#include "common/log.h"
#include "tests/fuzz/arbitrary.h"
#include "tests/fuzz/fuzz.h"
#include "tokenizer_proc/api/adapters.h"
#include "tokenizer_proc/api/endpoints.h"
#include "tokenizer_proc/api/fields.h"

enum {
    FIRST_BYTE_TOKEN = 3,
    ANSWERED_CHOICES_MAX = 4,
    PIECE_TOKENS = 5,
};

/* What the engine sends. */
typedef struct {
    Text text;    /* a token for each byte */
    Text changes; /* to its messages, as arbitrary.h reads them */
} Script;

static const struct {
    const char *path;
    const Endpoint *endpoint;
} routes[] = {
    {"/generate", &generate_endpoint},
    {"/v1/completions", &completions_endpoint},
    {"/v1/chat/completions", &chat_completions_endpoint},
    {"/v1/responses", &responses_endpoint},
    {"/v1/messages", &messages_endpoint},
    {"/v1/messages/count_tokens", &count_tokens_endpoint},
    {"/v1/score", &score_endpoint},
    {"/tokenize", &tokenize_endpoint},
    {"/detokenize", &detokenize_endpoint},
    {"/parse_function_call", &parse_function_call_endpoint},
    {"/separate_reasoning", &separate_reasoning_endpoint},
    {"/v1/embeddings", &embeddings_endpoint},
    {"/encode", &encode_endpoint},
    {"/classify", &encode_endpoint},
    {"/v1/rerank", &rerank_endpoint},
    {"/v1/audio/transcriptions", &transcriptions_endpoint},
    {"/v1/audio/translations", &transcriptions_endpoint},
    {"/abort_request", &abort_endpoint},
    {"/start_profile", &start_profile_endpoint},
    {"/pause_generation", &pause_endpoint},
    {"/update_weights_from_disk", &update_weights_endpoint},
    {"/update_weight_version", &weight_version_endpoint},
    {"/release_memory_occupation", &release_memory_endpoint},
    {"/load_lora_adapter", &load_adapter_endpoint},
};

static struct Model {
    const char *folder;
    char *flags[5];
    Options options;
    ServedModel served;
} models[] = {
    {"text", .flags = {"--tool-call-parser=qwen", "--reasoning-parser=qwen3", "--enable-priority-scheduling",
                       "--enable-lora", "--enable-memory-saver"}},
    {"text", .flags = {"--disaggregation-mode=prefill", "--allow-auto-truncate"}},
    {"vision", .flags = {"--max-image-pixels=4096"}},
    {.folder = "speech"},
    {"embedder", .flags = {"--allow-auto-truncate"}},
    {.folder = "reranker"},
};

static const ServedModel *load_once(struct Model *model)
{
    if (model->served.options)
        return &model->served;
    int count = 0;
    while (count < (int)COUNT_OF(model->flags) && model->flags[count])
        count++;
    Topology topology = {.model_folder = model->folder, .tokenizer_folder = model->folder, .instance_count = 2};
    Error error;
    bool ok = options_parse(&model->options, count, model->flags, &error) &&
              served_model_load(&model->served, &model->options, &topology, &error);
    if (!ok)
        log_error("%s", error.message);
    CHECK(ok);
    model->options.served_model_name = "m";
    model->served.request_tokens_max = model->served.config.context_tokens;
    return &model->served;
}

/* Zeros, for all that is asked for and has not been given. */
static Pb__Scores make_scores(const Choice *choice, size_t new_tokens, Arena *arena)
{
    const Pb__Scoring *scoring = &choice->prompt->scoring;
    size_t first = choice_position_count(choice), end = first + (scoring->outputs ? new_tokens : 0);
    if (!choice->tokens.count && scoring->has_prompt_start)
        first = MIN(first, (size_t)scoring->prompt_start);
    Pb__Scores scores = PB__SCORES__INIT;
    scores.first_position = (int32_t)first;
    scores.n_logprobs = end - first;
    scores.n_top_tokens = scores.n_top_logprobs = scores.n_logprobs * (size_t)scoring->top_count;
    scores.n_chosen_logprobs = scores.n_logprobs * scoring->n_chosen_tokens;
    scores.logprobs = ARENA_ARRAY(arena, float, scores.n_logprobs);
    scores.top_tokens = ARENA_ARRAY(arena, int32_t, scores.n_top_tokens);
    scores.top_logprobs = ARENA_ARRAY(arena, float, scores.n_top_logprobs);
    scores.chosen_logprobs = ARENA_ARRAY(arena, float, scores.n_chosen_logprobs);
    return scores;
}

static bool generate_piece(Call *call, Choice *choice, Script *script)
{
    Text text = script->text;
    size_t done = choice->tokens.count, total = MIN(text.length, (size_t)choice->prompt->parameters.max_new_tokens);
    int32_t tokens[PIECE_TOKENS];
    Pb__Output output = PB__OUTPUT__INIT;
    output.tokens = tokens;
    for (; output.n_tokens < PIECE_TOKENS && done + output.n_tokens < total; output.n_tokens++)
        tokens[output.n_tokens] = FIRST_BYTE_TOKEN + (unsigned char)text.bytes[done + output.n_tokens];
    Pb__Scores scores = make_scores(choice, output.n_tokens, &call->arena);
    Pb__Finish finish = PB__FINISH__INIT;
    finish.reason = PB__FINISH__REASON__LENGTH;
    output.scores = &scores;
    output.finish = done + output.n_tokens >= total ? &finish : NULL;
    return choice_take_output(choice, arbitrary_variant(&script->changes, &output.base, &call->arena), &call->error);
}

static void check_events(Text events)
{
    for (size_t start = 0, end; start < events.length; start = end + 1) {
        end = start + strcspn(events.bytes + start, "\n");
        Text line = text_slice(events, start, end);
        if (text_starts_with(line, TEXT("data: {")))
            fuzz_check_json(text_slice(line, strlen("data: "), line.length));
        else
            CHECK(!line.length || text_is(line, "data: [DONE]") || text_starts_with(line, TEXT("event: ")));
    }
}

static bool generate_all(Call *call, Script *script)
{
    for (size_t i = 0; i < generation_choice_count(call->generation); i++) {
        Choice *choice = generation_choice(call->generation, i);
        while (!choice->finish) {
            if (i >= ANSWERED_CHOICES_MAX)
                choice_abort(choice);
            else if (!generate_piece(call, choice, script))
                return false;
            if (call->request.is_streamed && choice->has_news)
                call->endpoint->write_news(call, choice);
            choice->has_news = false;
        }
    }
    return true;
}

static bool prepare(Call *call)
{
    return request_finish(&call->request, call->model, &call->arena, &call->error) &&
           (call->generation = generation_create(&call->request, call->model, &call->arena, &call->error));
}

static void answer(Call *call, Script *script)
{
    const Endpoint *endpoint = call->endpoint;
    if (!generate_all(call, script))
        return;
    if (call->request.is_streamed) {
        endpoint->write_stream_end(call);
        check_events(text_buffer_view(&call->out));
    } else if (endpoint->begin_next_round && endpoint->begin_next_round(call)) {
        generation_destroy(call->generation);
        call->generation = NULL;
        if (prepare(call))
            answer(call, script);
    } else {
        endpoint->write_reply(call, &(JsonWriter){.out = &call->out});
        if (!call->reply_type)
            fuzz_check_json(text_buffer_view(&call->out));
    }
}

/* A form comes after its Content-Type, as a part of its own. */
static bool read_body(Call *call, Text text, Json **body)
{
    Error *error = &call->error;
    if (!call->endpoint->read_form)
        return fields_parse_body(text, body, error) && call->endpoint->read(call, *body, error);
    Form form;
    Text type = fuzz_take_part(&text);
    return form_parse(&form, type, text, error) && call->endpoint->read_form(call, &form, error);
}

/* An operator's request is only read. */
static void serve(Call *call, Text body_text, Script *script)
{
    Json *body = NULL;
    Error *error = &call->error;
    bool ok = read_body(call, body_text, &body) &&
              (!call->request.prompt_count || (adapters_read_choice(call, body, error) && prepare(call)));
    json_release(body);
    if (!ok)
        CHECK(error->kind == ERROR_BAD_REQUEST || error->kind == ERROR_UNSUPPORTED || error->kind == ERROR_NOT_FOUND);
    else if (call->generation)
        answer(call, script);
    else if (!call->endpoint->act)
        fuzz_check_json(text_buffer_view(&call->out));
}

static void route(const ServedModel *model, Text path, Text body, Script *script)
{
    for (size_t i = 0; i < COUNT_OF(routes); i++) {
        if (!text_is(path, routes[i].path))
            continue;
        Service service = {.options = model->options, .model = model, .responses = response_store_create()};
        Call call = {.service = &service, .model = model, .endpoint = routes[i].endpoint, .pinned_replica = -1};
        call.path = text_of(routes[i].path);
        call.state = arena_allocate(&call.arena, 1, call.endpoint->state_bytes);
        serve(&call, body, script);
        if (call.endpoint->release)
            call.endpoint->release(&call);
        if (call.generation)
            generation_destroy(call.generation);
        text_buffer_release(&call.out);
        arena_release(&call.arena);
        response_store_destroy(service.responses);
    }
}

/* Parts: the route, the body, and what the model generates. The server is a prefill server if the body may be for one.
 */
void fuzz_request(Text input)
{
    Text path = fuzz_take_part(&input), body = fuzz_take_part(&input);
    route(load_once(&models[text_find(body, TEXT("bootstrap_room"), 0) != TEXT_NOT_FOUND]), path, body,
          &(Script){.text = input});
}

/* Parts: the model's folder, the route, and the body, which may hold NUL. */
void fuzz_encoder_request(Text input)
{
    Text folder = fuzz_take_part(&input), path = fuzz_take_part(&input);
    for (size_t i = 0; i < COUNT_OF(models); i++)
        if (text_is(folder, models[i].folder))
            route(load_once(&models[i]), path, input, &(Script){.text = TEXT(" é\"")});
}

/* Parts: the route, the body, and the changes to what a scheduler reports. */
void fuzz_outputs(Text input)
{
    Text path = fuzz_take_part(&input), body = fuzz_take_part(&input);
    route(load_once(&models[0]), path, body, &(Script){TEXT("<think>a</think>é end"), input});
}
