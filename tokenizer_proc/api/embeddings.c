/* One vector for each input: OpenAI's /v1/embeddings, and SGLang's /encode and /classify. */
#include "tokenizer_proc/api/endpoints.h"
#include "tokenizer_proc/api/openai.h"
#include "tokenizer_proc/api/pooled.h"
#include "tokenizer_proc/api/prompts.h"
#include "tokenizer_proc/text/base64.h"

typedef struct {
    Text model_name;
    bool is_batch;
    bool is_base64;
    int32_t dimensions;
    float *values; /* room for one vector */
} State;

static bool tokenize_input(Call *call, Text text, Prompt *prompt, Error *error)
{
    TokenList tokens;
    if (!pooled_tokenize(call, text, &tokens, error))
        return false;
    pooled_frame(call, tokens, NULL, prompt);
    return true;
}

static bool read_inputs(Call *call, const Json *body, const char *key, bool classifies, Error *error)
{
    State *state = call->state;
    const Json *inputs = json_get(body, key);
    int32_t width = state->dimensions = pooled_width(call->model);
    state->is_batch = prompts_are_batch(inputs);
    state->values = ARENA_ARRAY(&call->arena, float, width);
    return pooled_require_model(call, classifies, error) && openai_read_basics(call, body, &state->model_name, error) &&
           json_field_int32(body, "dimensions", classifies ? width : 1, width, &state->dimensions, error) &&
           prompts_read_with(call, inputs, key, tokenize_input, error) && pooled_finish_prompts(call, body, error);
}

static void write_vector(JsonWriter *writer, const State *state, const Choice *choice)
{
    if (!pooled_values(choice, state->dimensions, state->values)) {
        json_write_null(writer, "embedding");
    } else if (state->is_base64) {
        TextBuffer digits = {0};
        base64_encode((Text){(const char *)state->values, state->dimensions * sizeof(float)}, &digits);
        json_write_text(writer, "embedding", text_buffer_view(&digits));
        text_buffer_release(&digits);
    } else {
        json_begin_array(writer, "embedding");
        for (int32_t i = 0; i < state->dimensions; i++)
            json_write_float(writer, NULL, state->values[i]);
        json_end_array(writer);
    }
}

/* OpenAI's */

static bool read_embeddings(Call *call, const Json *body, Error *error)
{
    State *state = call->state;
    Text format = TEXT("float");
    if (!json_field_text(body, "encoding_format", &format, error))
        return false;
    state->is_base64 = text_is(format, "base64");
    if (!state->is_base64 && !text_is(format, "float"))
        return error_set(error, ERROR_BAD_REQUEST, "encoding_format must be \"float\" or \"base64\", not \"%.*s\".",
                         TEXT_ARGUMENTS(format));
    return read_inputs(call, body, "input", false, error);
}

static void write_embeddings(Call *call, JsonWriter *writer)
{
    const State *state = call->state;
    json_begin_object(writer, NULL);
    json_write_string(writer, "object", "list");
    json_begin_array(writer, "data");
    for (size_t i = 0; i < generation_choice_count(call->generation); i++) {
        json_begin_object(writer, NULL);
        json_write_string(writer, "object", "embedding");
        json_write_integer(writer, "index", (int64_t)i);
        write_vector(writer, state, generation_choice(call->generation, i));
        json_end_object(writer);
    }
    json_end_array(writer);
    json_write_text(writer, "model", state->model_name);
    usage_write(writer, call, usage_of_call(call));
    json_end_object(writer);
}

const Endpoint embeddings_endpoint = {
    .dialect = DIALECT_OPENAI, .state_bytes = sizeof(State), .read = read_embeddings, .write_reply = write_embeddings};

/* SGLang's */

static bool read_encode(Call *call, const Json *body, Error *error)
{
    bool classifies = text_is(call->path, "/classify") || call->model->config.encoder.pooling.label_count > 0;
    return read_inputs(call, body, json_get(body, "input_ids") ? "input_ids" : "text", classifies, error);
}

static void write_encoded(Call *call, JsonWriter *writer)
{
    const State *state = call->state;
    if (state->is_batch)
        json_begin_array(writer, NULL);
    for (size_t i = 0; i < generation_choice_count(call->generation); i++) {
        const Choice *choice = generation_choice(call->generation, i);
        json_begin_object(writer, NULL);
        write_vector(writer, state, choice);
        pooled_write_meta_info(writer, choice);
        json_end_object(writer);
    }
    if (state->is_batch)
        json_end_array(writer);
}

const Endpoint encode_endpoint = {
    .dialect = DIALECT_NATIVE, .state_bytes = sizeof(State), .read = read_encode, .write_reply = write_encoded};
