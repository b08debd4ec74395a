/* Which endpoint serves which path, and who may call it. */
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <strings.h>

#include "tokenizer_proc/api/console.h"
#include "tokenizer_proc/api/endpoints.h"
#include "tokenizer_proc/api/missing_routes.h"
#include "tokenizer_proc/limits.h"

typedef enum {
    NEEDS_NO_KEY = 1 << 0,
    IS_ADMIN = 1 << 1,       /* takes only the admin key, if there is one */
    OUTLASTS_DRAIN = 1 << 2, /* answers while the server drains */
    IS_PREFIX = 1 << 3,
} RouteTraits;

typedef struct {
    const char *path;
    int methods;
    const Endpoint *endpoint;
    int traits;
} Route;

static const Route routes[] = {
    {"/generate", HTTP_POST | HTTP_PUT, &generate_endpoint, 0},
    {"/v1/completions", HTTP_POST, &completions_endpoint, 0},
    {"/v1/chat/completions", HTTP_POST, &chat_completions_endpoint, 0},
    {"/v1/responses", HTTP_POST, &responses_endpoint, 0},
    {RESPONSE_PATH_PREFIX, HTTP_GET | HTTP_DELETE, &stored_response_endpoint, IS_PREFIX | OUTLASTS_DRAIN},
    {"/v1/messages", HTTP_POST, &messages_endpoint, 0},
    {"/v1/messages/count_tokens", HTTP_POST, &count_tokens_endpoint, 0},
    {"/v1/score", HTTP_POST, &score_endpoint, 0},
    {"/v1/embeddings", HTTP_POST, &embeddings_endpoint, 0},
    {"/encode", HTTP_POST | HTTP_PUT, &encode_endpoint, 0},
    {"/classify", HTTP_POST | HTTP_PUT, &encode_endpoint, 0},
    {"/v1/rerank", HTTP_POST | HTTP_PUT, &rerank_endpoint, 0},
    {"/v1/audio/transcriptions", HTTP_POST, &transcriptions_endpoint, 0},
    {"/v1/audio/translations", HTTP_POST, &transcriptions_endpoint, 0},
    {"/tokenize", HTTP_POST, &tokenize_endpoint, 0},
    {"/v1/tokenize", HTTP_POST, &tokenize_endpoint, 0},
    {"/detokenize", HTTP_POST, &detokenize_endpoint, 0},
    {"/v1/detokenize", HTTP_POST, &detokenize_endpoint, 0},
    {"/parse_function_call", HTTP_POST, &parse_function_call_endpoint, 0},
    {"/separate_reasoning", HTTP_POST, &separate_reasoning_endpoint, 0},

    {"/health", HTTP_GET, &health_endpoint, NEEDS_NO_KEY},
    {"/health_generate", HTTP_GET, &health_generate_endpoint, NEEDS_NO_KEY},
    {"/ping", HTTP_GET | HTTP_POST, &health_endpoint, 0},
    {"/metrics", HTTP_GET, &metrics_endpoint, NEEDS_NO_KEY | OUTLASTS_DRAIN},
    {"/metrics/", HTTP_GET, &metrics_endpoint, NEEDS_NO_KEY | OUTLASTS_DRAIN},
    {"/", HTTP_GET, &root_endpoint, 0},
    {"/v1/models", HTTP_GET, &models_endpoint, 0},
    {MODEL_PATH_PREFIX, HTTP_GET, &model_endpoint, IS_PREFIX},
    {"/model_info", HTTP_GET, &model_info_endpoint, OUTLASTS_DRAIN},
    {"/get_model_info", HTTP_GET, &model_info_endpoint, OUTLASTS_DRAIN},
    {"/server_info", HTTP_GET, &server_info_endpoint, OUTLASTS_DRAIN},
    {"/get_server_info", HTTP_GET, &server_info_endpoint, OUTLASTS_DRAIN},
    {"/get_load", HTTP_GET, &load_endpoint, OUTLASTS_DRAIN},
    {"/v1/loads", HTTP_GET, &loads_endpoint, OUTLASTS_DRAIN},
    {"/status", HTTP_GET, &status_endpoint, OUTLASTS_DRAIN},

    {"/abort_request", HTTP_POST, &abort_endpoint, IS_ADMIN | OUTLASTS_DRAIN},
    {"/flush_cache", HTTP_GET | HTTP_POST, &flush_cache_endpoint, IS_ADMIN},
    {"/start_profile", HTTP_GET | HTTP_POST, &start_profile_endpoint, IS_ADMIN},
    {"/stop_profile", HTTP_GET | HTTP_POST, &stop_profile_endpoint, IS_ADMIN | OUTLASTS_DRAIN},
    {"/pause_generation", HTTP_POST, &pause_endpoint, IS_ADMIN},
    {"/continue_generation", HTTP_POST, &continue_endpoint, IS_ADMIN | OUTLASTS_DRAIN},
    {"/update_weights_from_disk", HTTP_POST, &update_weights_endpoint, IS_ADMIN},
    {"/update_weight_version", HTTP_POST, &weight_version_endpoint, IS_ADMIN},
    {"/release_memory_occupation", HTTP_GET | HTTP_POST, &release_memory_endpoint, IS_ADMIN},
    {"/resume_memory_occupation", HTTP_GET | HTTP_POST, &resume_memory_endpoint, IS_ADMIN | OUTLASTS_DRAIN},
    {"/load_lora_adapter", HTTP_POST, &load_adapter_endpoint, IS_ADMIN},
    {"/unload_lora_adapter", HTTP_POST, &unload_adapter_endpoint, IS_ADMIN},
};

static const Route *find_route(Text path)
{
    for (size_t i = 0; i < COUNT_OF(routes); i++) {
        Text pattern = text_of(routes[i].path);
        if (routes[i].traits & IS_PREFIX ? text_starts_with(path, pattern) : text_equal(path, pattern))
            return &routes[i];
    }
    return NULL;
}

/* Digests have one length, so the time taken tells nothing of the key, not even how long it is. */
static bool is_key(const char *offered, const char *key)
{
    if (!offered)
        return false;
    unsigned char offered_digest[SHA256_DIGEST_LENGTH], key_digest[SHA256_DIGEST_LENGTH];
    CHECK(SHA256((const unsigned char *)offered, strlen(offered), offered_digest));
    CHECK(SHA256((const unsigned char *)key, strlen(key), key_digest));
    return CRYPTO_memcmp(offered_digest, key_digest, sizeof key_digest) == 0;
}

static const char *bearer_token(const HttpExchange *exchange)
{
    static const char scheme[] = "Bearer ";
    const char *header = http_header(exchange, "Authorization");
    return header && strncasecmp(header, scheme, strlen(scheme)) == 0 ? header + strlen(scheme) : NULL;
}

static bool is_authorized(const Options *options, int traits, const HttpExchange *exchange)
{
    bool has_admin_key = options->admin_api_key && *options->admin_api_key;
    const char *key = traits & IS_ADMIN && has_admin_key ? options->admin_api_key : options->api_key;
    return !key || !*key || traits & NEEDS_NO_KEY || is_key(bearer_token(exchange), key) ||
           is_key(http_header(exchange, "x-api-key"), key);
}

static void refuse_method(const Route *route, HttpExchange *exchange)
{
    static const char *const names[] = {"GET", "POST", "PUT", "DELETE"};
    TextBuffer allowed = {0};
    for (size_t bit = 0; bit < COUNT_OF(names); bit++)
        if (route->methods >> bit & 1)
            text_buffer_format(&allowed, "%s%s", allowed.length ? ", " : "", names[bit]);
    failure_reply_wrong_method(exchange, route->endpoint->dialect, allowed.bytes);
    text_buffer_release(&allowed);
}

static bool can_serve(const Service *service, const Route *route, const HttpExchange *exchange, Error *error)
{
    if (service->state == SERVICE_STARTING)
        return error_set(error, ERROR_UNAVAILABLE, "The server is starting.");
    if (service->state == SERVICE_DRAINING && !(route->traits & OUTLASTS_DRAIN))
        return error_set(error, ERROR_UNAVAILABLE, "The server is shutting down.");
    /* An overloaded server must still be open to its probes and its operator. */
    if (route->traits & (NEEDS_NO_KEY | OUTLASTS_DRAIN))
        return true;
    if (service->call_count >= OPEN_REQUESTS_MAX)
        return error_set(error, ERROR_UNAVAILABLE, "The request queue is full: %d requests are open.",
                         OPEN_REQUESTS_MAX);
    return http_check_connection(exchange, error);
}

static void dispatch(Service *service, HttpExchange *exchange, Text path)
{
    const Route *route = find_route(path);
    Dialect dialect = route ? route->endpoint->dialect : DIALECT_NATIVE;
    Error error;
    if (!is_authorized(service->options, route ? route->traits : 0, exchange))
        failure_reply_unauthorized(exchange, dialect);
    else if (!route)
        missing_route_refuse(exchange, path);
    else if (!can_serve(service, route, exchange, &error))
        failure_reply(exchange, dialect, &error);
    else if (!(route->methods & http_method(exchange)))
        refuse_method(route, exchange);
    else
        call_start(service, route->endpoint, exchange);
}

void service_handle(Service *service, HttpExchange *exchange)
{
    Arena arena = {0};
    Text path = http_path(exchange, &arena);
    if (!console_answer(exchange, path))
        dispatch(service, exchange, path);
    arena_release(&arena);
}
