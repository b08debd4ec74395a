/* /v1/rerank: a cross-encoder's score for each document beside the query, best first. */
#include <math.h>

#include "common/arithmetic.h"
#include "tokenizer_proc/api/endpoints.h"
#include "tokenizer_proc/api/fields.h"
#include "tokenizer_proc/api/openai.h"
#include "tokenizer_proc/api/pooled.h"
#include "tokenizer_proc/api/prompts.h"
#include "tokenizer_proc/limits.h"

typedef struct {
    TextList documents;
    int32_t top_count;
    bool returns_documents;
} State;

typedef struct {
    float score; /* -infinity for a document that was aborted */
    size_t index;
} Ranked;

static bool check_model(const Call *call, const Json *body, Error *error)
{
    if (!pooled_require_model(call, true, error))
        return false;
    if (pooled_width(call->model) != 1)
        return error_set(error, ERROR_BAD_REQUEST,
                         "Reranking needs a model with one label, and this one has %d. /classify gives their scores.",
                         pooled_width(call->model));
    return !fields_is_set(json_get(body, "instruct")) ||
           error_set(error, ERROR_UNSUPPORTED, "instruct is set, but a cross-encoder takes no instructions.");
}

static bool read_pairs(Call *call, Text query_text, TextList documents, Error *error)
{
    TokenList query, document;
    if (documents.count == 0)
        return error_set(error, ERROR_BAD_REQUEST, "documents must hold at least one string.");
    if (!pooled_tokenize(call, query_text, &query, error) || !prompts_add(call, documents.count, "documents", error))
        return false;
    if (documents.count * query.count > SUBMITTED_BYTES_MAX / sizeof(int32_t))
        return error_set(error, ERROR_BAD_REQUEST,
                         "The query, once for each of %zu documents, is too large. Send fewer.", documents.count);
    for (size_t i = 0; i < documents.count; i++) {
        if (!pooled_tokenize(call, documents.items[i], &document, error))
            return error_prefix(error, "Document %zu", i);
        pooled_frame(call, query, &document, &call->request.prompts[i]);
        if (!prompts_check_length(call, i, error))
            return false;
    }
    return true;
}

static bool read_rerank(Call *call, const Json *body, Error *error)
{
    State *state = call->state;
    const Json *query = json_get(body, "query");
    Text model_name;
    *state = (State){.top_count = INT32_MAX, .returns_documents = true};
    return check_model(call, body, error) && openai_read_basics(call, body, &model_name, error) &&
           fields_require_kind(query, "query", JSON_STRING, error) &&
           fields_read_texts(call, json_get(body, "documents"), "documents", &state->documents, error) &&
           json_field_int32(body, "top_n", 1, INT32_MAX, &state->top_count, error) &&
           json_field_bool(body, "return_documents", &state->returns_documents, error) &&
           read_pairs(call, json_text(query), state->documents, error) && pooled_finish_prompts(call, body, error);
}

static int compare_best_first(const void *left, const void *right)
{
    const Ranked *a = left, *b = right;
    return a->score != b->score ? (a->score > b->score ? -1 : 1) : (a->index > b->index) - (a->index < b->index);
}

static void write_ranking(Call *call, JsonWriter *writer)
{
    const State *state = call->state;
    size_t count = state->documents.count;
    Ranked *ranking = NEW_ARRAY(Ranked, count);
    for (size_t i = 0; i < count; i++) {
        ranking[i].index = i;
        if (!pooled_values(generation_choice(call->generation, i), 1, &ranking[i].score) || isnan(ranking[i].score))
            ranking[i].score = -INFINITY;
    }
    qsort(ranking, count, sizeof *ranking, compare_best_first);
    json_begin_array(writer, NULL);
    for (const Ranked *ranked = ranking; ranked < ranking + MIN(count, (size_t)state->top_count); ranked++) {
        json_begin_object(writer, NULL);
        json_write_float(writer, "score", ranked->score);
        if (state->returns_documents)
            json_write_text(writer, "document", state->documents.items[ranked->index]);
        json_write_integer(writer, "index", (int64_t)ranked->index);
        pooled_write_meta_info(writer, generation_choice(call->generation, ranked->index));
        json_end_object(writer);
    }
    json_end_array(writer);
    free(ranking);
}

const Endpoint rerank_endpoint = {
    .dialect = DIALECT_OPENAI, .state_bytes = sizeof(State), .read = read_rerank, .write_reply = write_ranking};
