#include "launch/hub/client.h"

#include <ctype.h>
#include <curl/curl.h>
#include <stdio.h>
#include <strings.h>

#include "common/memory.h"

enum {
    CONNECT_TIMEOUT_SECONDS = 10,
    LISTING_STALL_SECONDS = 10,
    FILE_STALL_SECONDS = 60,
    REDIRECTS_MAX = 10,
    RECEIVE_BUFFER_BYTES = 512 << 10,
    JSON_BYTES_MAX = 64 << 20,
};

struct HubClient {
    const HubSettings *settings;
    CURL *curl;
    struct curl_slist *headers;
};

typedef struct {
    CURL *curl;
    HubSink *sink;
    void *target;
    int64_t first_offset;
    int64_t received_bytes;
    long stall_seconds;
    TextBuffer *next_query;
    bool has_sink_failed;
    Error *error;
} Transfer;

static long status_of(CURL *curl)
{
    long status = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static size_t take_body(char *bytes, size_t size, size_t count, void *context)
{
    Transfer *transfer = context;
    long status = status_of(transfer->curl);
    Text text = {bytes, size * count};
    if (status != 200 && status != 206)
        return text.length;
    int64_t offset = (status == 206 ? transfer->first_offset : 0) + transfer->received_bytes;
    transfer->received_bytes += (int64_t)text.length;
    transfer->has_sink_failed = !transfer->sink(transfer->target, offset, text, transfer->error);
    return transfer->has_sink_failed ? 0 : text.length;
}

/* Of `Link: <address?query>; rel="next"` only the query is used, so a mirror's pages stay on the mirror. */
static size_t take_header(char *bytes, size_t size, size_t count, void *context)
{
    Transfer *transfer = context;
    Text line = {bytes, size * count};
    size_t relation = text_find(line, TEXT("rel=\"next\""), 0);
    if (transfer->next_query && relation != TEXT_NOT_FOUND && strncasecmp(bytes, "link:", 5) == 0) {
        const char *start = memrchr(bytes, '?', relation), *end = memrchr(bytes, '>', relation);
        if (start && end && start < end)
            text_buffer_append(transfer->next_query, (Text){start + 1, (size_t)(end - start - 1)});
    }
    return line.length;
}

HubClient *hub_client_create(const HubSettings *settings)
{
    HubClient *client = NEW(HubClient);
    client->settings = settings;
    CURL *curl = client->curl = curl_easy_init();
    CHECK(curl);
    if (settings->token) {
        char *header = string_format("Authorization: Bearer %s", settings->token);
        client->headers = curl_slist_append(NULL, header);
        free(header);
    }
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, client->headers);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "sluice/" SLUICE_VERSION);
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, (long)REDIRECTS_MAX);
#if CURL_AT_LEAST_VERSION(7, 85, 0)
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
#else
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS, (long)(CURLPROTO_HTTP | CURLPROTO_HTTPS));
#endif
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_TIMEOUT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)RECEIVE_BUFFER_BYTES);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take_body);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, take_header);
    const char *certificates = getenv("CURL_CA_BUNDLE") ? getenv("CURL_CA_BUNDLE") : getenv("SSL_CERT_FILE");
    if (certificates && *certificates)
        curl_easy_setopt(curl, CURLOPT_CAINFO, certificates);
    return client;
}

void hub_client_destroy(HubClient *client)
{
    if (!client)
        return;
    curl_easy_cleanup(client->curl);
    curl_slist_free_all(client->headers);
    free(client);
}

static bool check_status(const HubClient *client, Error *error)
{
    const char *hub = client->settings->endpoint;
    long status = status_of(client->curl);
    if (status == 200 || status == 206)
        return true;
    if (status == 401 || status == 403)
        return error_set(error, ERROR_BAD_REQUEST,
                         "%s refused access (HTTP %ld). The name may be wrong, or the model private or gated: %s.", hub,
                         status, client->settings->token ? "check that HF_TOKEN may read it" : "set HF_TOKEN");
    if (status == 404)
        return error_set(error, ERROR_NOT_FOUND, "%s has no such model, revision or file (HTTP 404).", hub);
    bool may_pass = status >= 500 || status == 408 || status == 429;
    return error_set(error, may_pass ? ERROR_UNAVAILABLE : ERROR_SYSTEM, "%s answered HTTP %ld.", hub, status);
}

static bool perform(HubClient *client, const char *route, Transfer *transfer)
{
    CURL *curl = transfer->curl = client->curl;
    char reason[CURL_ERROR_SIZE] = "", range[32];
    snprintf(range, sizeof range, "%lld-", (long long)transfer->first_offset);
    char *address = string_format("%s%s", client->settings->endpoint, route);
    curl_easy_setopt(curl, CURLOPT_URL, address);
    free(address);
    curl_easy_setopt(curl, CURLOPT_RANGE, transfer->first_offset ? range : NULL);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, transfer->stall_seconds);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, transfer);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, transfer);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, reason);
    CURLcode result = curl_easy_perform(curl);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, NULL);

    if (transfer->has_sink_failed)
        return false;
    if (result != CURLE_OK)
        return error_set(transfer->error, ERROR_UNAVAILABLE, "The connection to %s failed: %s.",
                         client->settings->endpoint, reason[0] ? reason : curl_easy_strerror(result));
    return check_status(client, transfer->error);
}

static bool collect(void *target, int64_t offset, Text bytes, Error *error)
{
    text_buffer_append(target, bytes);
    return offset < JSON_BYTES_MAX || error_set(error, ERROR_SYSTEM, "The hub's answer is too long.");
}

bool hub_client_get_json(HubClient *client, const char *route, Json **document, TextBuffer *next_query, Error *error)
{
    *document = NULL;
    if (next_query)
        text_buffer_truncate(next_query, 0);
    TextBuffer body = {0};
    Transfer transfer = {.sink = collect,
                         .target = &body,
                         .stall_seconds = LISTING_STALL_SECONDS,
                         .next_query = next_query,
                         .error = error};
    bool ok =
        perform(client, route, &transfer) && (json_parse(text_buffer_view(&body), document, error) ||
                                              error_prefix(error, "The answer of %s", client->settings->endpoint));
    text_buffer_release(&body);
    return ok;
}

bool hub_client_get_file(HubClient *client, const char *route, int64_t offset, HubSink *sink, void *target,
                         Error *error)
{
    Transfer transfer = {
        .sink = sink, .target = target, .first_offset = offset, .stall_seconds = FILE_STALL_SECONDS, .error = error};
    return perform(client, route, &transfer);
}

const char *hub_escape(const char *text, const char *kept, Arena *arena)
{
    char *escaped = ARENA_ARRAY(arena, char, 3 * strlen(text) + 1), *out = escaped;
    for (; *text; text++) {
        if (isalnum((unsigned char)*text) || strchr("-._~", *text) || strchr(kept, *text))
            *out++ = *text;
        else
            out += snprintf(out, 4, "%%%02X", (unsigned char)*text);
    }
    return escaped;
}
