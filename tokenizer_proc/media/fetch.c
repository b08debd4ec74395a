#include "tokenizer_proc/media/fetch.h"

#include <curl/curl.h>
#include <strings.h>

#include "common/clock.h"
#include "tokenizer_proc/media/source.h"

enum {
    REDIRECTS_MAX = 4,
    STATUS_OK = 200,
};

static bool is_listed(const char *host, const char *hosts)
{
    for (const char *at = hosts; at && *(at += strspn(at, ", ")); at += strcspn(at, ", "))
        if (strcspn(at, ", ") == strlen(host) && strncasecmp(at, host, strlen(host)) == 0)
            return true;
    return false;
}

/* libcurl is given the parsed URL, so the host that is checked is the one that it calls. */
static bool aim(CURLU *target, const char *url, const char *hosts, Error *error)
{
    char *scheme = NULL, *host = NULL;
    bool ok = curl_url_set(target, CURLUPART_URL, url, 0) == CURLUE_OK &&
              curl_url_get(target, CURLUPART_SCHEME, &scheme, 0) == CURLUE_OK &&
              curl_url_get(target, CURLUPART_HOST, &host, 0) == CURLUE_OK &&
              (strcmp(scheme, "http") == 0 || strcmp(scheme, "https") == 0);
    if (!ok)
        error_write(error, ERROR_BAD_REQUEST, "\"%.200s\" is not a valid http or https URL.", url);
    else if (!is_listed(host, hosts))
        ok = error_set(error, ERROR_BAD_REQUEST,
                       "The host \"%.200s\" is not among the server's --allowed-media-domains.", host);
    curl_free(scheme);
    curl_free(host);
    return ok;
}

static size_t take_bytes(char *piece, size_t size, size_t count, void *context)
{
    TextBuffer *bytes = context;
    if (bytes->length + size * count > SOURCE_BYTES_MAX)
        return 0;
    text_buffer_append(bytes, (Text){piece, size * count});
    return size * count;
}

/* libcurl asks at least once a second. */
static int should_stop(void *context, curl_off_t total, curl_off_t received, curl_off_t to_send, curl_off_t sent)
{
    (void)total, (void)received, (void)to_send, (void)sent;
    const Downloads *downloads = context;
    return atomic_load(downloads->is_unwanted);
}

static CURLcode perform_in_time(CURL *client, Downloads *downloads)
{
    int64_t start_ns = clock_now_ns(), left_ms = (FETCH_SECONDS_MAX * NS_PER_SECOND - downloads->spent_ns) / NS_PER_MS;
    if (left_ms <= 0)
        return CURLE_OPERATION_TIMEDOUT;
    curl_easy_setopt(client, CURLOPT_TIMEOUT_MS, (long)left_ms);
    CURLcode result = curl_easy_perform(client);
    downloads->spent_ns += clock_now_ns() - start_ns;
    return result;
}

/* `*next` is the URL of a redirect, and otherwise NULL. */
static bool get(CURL *client, CURLU *target, Downloads *downloads, const char **next, Error *error)
{
    long status = 0;
    curl_easy_setopt(client, CURLOPT_CURLU, target);
    CURLcode result = perform_in_time(client, downloads);
    if (result == CURLE_OPERATION_TIMEDOUT)
        return error_set(error, ERROR_BAD_REQUEST, "The request's downloads took more than %d s in all.",
                         FETCH_SECONDS_MAX);
    if (result == CURLE_WRITE_ERROR)
        return error_set(error, ERROR_BAD_REQUEST, "The download is larger than %d MiB.", SOURCE_BYTES_MAX >> 20);
    if (result != CURLE_OK)
        return error_set(error, ERROR_BAD_REQUEST, "The download failed: %s.", curl_easy_strerror(result));
    curl_easy_getinfo(client, CURLINFO_RESPONSE_CODE, &status);
    curl_easy_getinfo(client, CURLINFO_REDIRECT_URL, next);
    return *next || status == STATUS_OK ||
           error_set(error, ERROR_BAD_REQUEST, "The download failed with status %ld.", status);
}

bool fetch_url(const char *url, const char *hosts, Downloads *downloads, TextBuffer *bytes, Error *error)
{
    CURLU *target = curl_url();
    CHECK(target);
    bool ok = aim(target, url, hosts, error);
    CURL *client = ok ? curl_easy_init() : NULL;
    if (ok) {
        CHECK(client);
        curl_easy_setopt(client, CURLOPT_NOSIGNAL, 1L);
        curl_easy_setopt(client, CURLOPT_NOPROGRESS, 0L);
        curl_easy_setopt(client, CURLOPT_XFERINFOFUNCTION, should_stop);
        curl_easy_setopt(client, CURLOPT_XFERINFODATA, downloads);
        curl_easy_setopt(client, CURLOPT_USERAGENT, "sluice/" SLUICE_VERSION);
        curl_easy_setopt(client, CURLOPT_WRITEFUNCTION, take_bytes);
        curl_easy_setopt(client, CURLOPT_WRITEDATA, bytes);
    }
    size_t start = bytes->length;
    for (int redirects = 0; ok && (ok = get(client, target, downloads, &url, error)) && url; redirects++) {
        text_buffer_truncate(bytes, start);
        ok = redirects < REDIRECTS_MAX
                 ? aim(target, url, hosts, error)
                 : error_set(error, ERROR_BAD_REQUEST, "The download has more than %d redirects.", REDIRECTS_MAX);
    }
    curl_easy_cleanup(client);
    curl_url_cleanup(target);
    return ok;
}
