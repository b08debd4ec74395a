/* A request's whole way through the API but for HTTP and the engine, whose part is played here. The model is the one in
 * the folder "model", with a token for each byte. It reads no media, so no input makes it open a file or a socket. */
#include "common/arithmetic.h"
#include "tests/fuzz/fuzz.h"
#include "tokenizer_proc/api/endpoints.h"
#include "tokenizer_proc/api/fields.h"

enum {
    FIRST_BYTE_TOKEN = 3,
    ANSWERED_CHOICES_MAX = 4,
    PIECE_TOKENS = 5,
};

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
};

static const ServedModel *load_model_once(void)
{
    static Options options;
    static ServedModel model;
    if (model.options)
        return &model;
    char *flags[] = {"--served-model-name=m", "--tool-call-parser=qwen", "--reasoning-parser=qwen3",
                     "--enable-priority-scheduling"};
    Topology topology = {.model_folder = "model", .tokenizer_folder = "model", .instance_count = 2};
    Error error;
    CHECK(options_parse(&options, COUNT_OF(flags), flags, &error));
    CHECK(served_model_load(&model, &options, &topology, &error));
    model.request_tokens_max = model.config.context_tokens;
    return &model;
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

static bool generate_piece(Call *call, Choice *choice, Text text)
{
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
    output.finish = done + output.n_tokens == total ? &finish : NULL;
    return choice_take_output(choice, &output, &call->error);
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

static void answer(Call *call, Text generated)
{
    for (size_t i = 0; i < generation_choice_count(call->generation); i++) {
        Choice *choice = generation_choice(call->generation, i);
        while (!choice->finish) {
            if (i >= ANSWERED_CHOICES_MAX)
                choice_abort(choice);
            else if (!generate_piece(call, choice, generated))
                return;
            if (call->request.is_streamed && choice->has_news)
                call->endpoint->write_news(call, choice);
            choice->has_news = false;
        }
    }
    if (call->request.is_streamed) {
        call->endpoint->write_stream_end(call);
        check_events(text_buffer_view(&call->out));
    } else {
        call->endpoint->write_reply(call, &(JsonWriter){.out = &call->out});
        fuzz_check_json(text_buffer_view(&call->out));
    }
}

static void serve(Call *call, Text body_text, Text generated)
{
    Json *body;
    Error *error = &call->error;
    bool ok = fields_parse_body(body_text, &body, error) && call->endpoint->read(call, body, error);
    if (ok && call->request.prompt_count)
        ok = request_finish(&call->request, call->model, &call->arena, error) &&
             (call->generation = generation_create(&call->request, call->model, &call->arena, error));
    json_release(body);
    if (!ok)
        CHECK(error->kind == ERROR_BAD_REQUEST || error->kind == ERROR_UNSUPPORTED || error->kind == ERROR_NOT_FOUND);
    else if (call->generation)
        answer(call, generated);
    else
        fuzz_check_json(text_buffer_view(&call->out));
}

/* Parts: the route, the body, and what the model generates. */
void fuzz_request(Text input)
{
    Text path = fuzz_take_part(&input), body = fuzz_take_part(&input);
    for (size_t i = 0; i < COUNT_OF(routes); i++) {
        if (!text_is(path, routes[i].path))
            continue;
        const ServedModel *model = load_model_once();
        Service service = {.options = model->options, .model = model, .responses = response_store_create()};
        Call call = {.service = &service, .model = model, .endpoint = routes[i].endpoint, .pinned_replica = -1};
        call.path = text_of(routes[i].path);
        call.state = arena_allocate(&call.arena, 1, call.endpoint->state_bytes);
        serve(&call, body, input);
        if (call.endpoint->release)
            call.endpoint->release(&call);
        if (call.generation)
            generation_destroy(call.generation);
        text_buffer_release(&call.out);
        arena_release(&call.arena);
        response_store_destroy(service.responses);
    }
}
