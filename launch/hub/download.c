#include "launch/hub/download.h"

#include <errno.h>
#include <fcntl.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <strings.h>
#include <unistd.h>

#include "common/arithmetic.h"
#include "common/log.h"
#include "common/progress.h"

enum {
    FRUITLESS_ATTEMPTS_MAX = 4,
    FIRST_RETRY_US = 250000,
    READ_BYTES = 1 << 16,
};

typedef struct {
    const HubFile *file;
    char *path; /* of the unfinished file */
    int descriptor;
    int64_t length;
    EVP_MD_CTX *digest;
    Progress progress;
} Download;

static bool fail(const Download *download, Error *error)
{
    return error_set(error, ERROR_SYSTEM, "Cannot write %s: %s.", download->path, strerror(errno));
}

static void start_digest(Download *download)
{
    bool is_git_object = strlen(download->file->hash) == SHA1_DIGITS;
    CHECK(EVP_DigestInit_ex(download->digest, is_git_object ? EVP_sha1() : EVP_sha256(), NULL));
    if (is_git_object) {
        char header[32];
        int length = snprintf(header, sizeof header, "blob %lld", (long long)download->file->size_bytes);
        CHECK(EVP_DigestUpdate(download->digest, header, (size_t)length + 1));
    }
    download->length = 0;
}

static void digest_bytes(Download *download, Text bytes)
{
    CHECK(EVP_DigestUpdate(download->digest, bytes.bytes, bytes.length));
    download->length += (int64_t)bytes.length;
}

static bool has_right_hash(Download *download)
{
    unsigned char hash[EVP_MAX_MD_SIZE];
    unsigned length;
    CHECK(EVP_DigestFinal_ex(download->digest, hash, &length));
    char digits[2 * EVP_MAX_MD_SIZE + 1] = "";
    for (size_t i = 0; i < length; i++)
        snprintf(digits + 2 * i, 3, "%02x", hash[i]);
    return strcasecmp(digits, download->file->hash) == 0;
}

static bool start_again(Download *download, Error *error)
{
    start_digest(download);
    return ftruncate(download->descriptor, 0) == 0 || fail(download, error);
}

static bool resume(Download *download, Error *error)
{
    download->descriptor = open(download->path, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (download->descriptor < 0)
        return fail(download, error);
    start_digest(download);
    char block[READ_BYTES];
    ssize_t count;
    while ((count = read(download->descriptor, block, sizeof block)) > 0)
        digest_bytes(download, (Text){block, (size_t)count});
    return count == 0 || start_again(download, error);
}

static bool take_bytes(void *target, int64_t offset, Text bytes, Error *error)
{
    Download *download = target;
    if (offset != download->length && !start_again(download, error))
        return false;
    if (download->length + (int64_t)bytes.length > download->file->size_bytes)
        return error_set(error, ERROR_SYSTEM, "The hub sends more than the %lld bytes that it lists.",
                         (long long)download->file->size_bytes);
    for (size_t at = 0; at < bytes.length;) {
        ssize_t count = write(download->descriptor, bytes.bytes + at, bytes.length - at);
        if (count < 0)
            return fail(download, error);
        at += (size_t)count;
    }
    digest_bytes(download, bytes);
    progress_update(&download->progress, download->length);
    return true;
}

static bool attempt(Download *download, HubClient *client, const char *route, Error *error)
{
    const HubFile *file = download->file;
    progress_start(&download->progress, file->path, PROGRESS_BYTES, download->length, file->size_bytes);
    bool ok = hub_client_get_file(client, route, download->length, take_bytes, download, error);
    progress_finish(&download->progress);
    return ok && (download->length == file->size_bytes ||
                  error_set(error, ERROR_UNAVAILABLE, "The hub sent %lld of %lld bytes.", (long long)download->length,
                            (long long)file->size_bytes));
}

/* Goes on for as long as attempts get further than those before them. */
static bool fetch_rest(Download *download, HubClient *client, const char *route, Error *error)
{
    int64_t furthest = download->length;
    for (int fruitless = 0; download->length < download->file->size_bytes;) {
        if (attempt(download, client, route, error))
            return true;
        fruitless = download->length > furthest ? 0 : fruitless + 1;
        furthest = MAX(furthest, download->length);
        if (error->kind != ERROR_UNAVAILABLE || fruitless == FRUITLESS_ATTEMPTS_MAX)
            return false;
        log_warning("%s: %s Trying again.", download->file->path, error->message);
        usleep(FIRST_RETRY_US << fruitless);
    }
    return true;
}

static bool fetch_checked(Download *download, HubClient *client, const char *route, Error *error)
{
    bool is_resumed = download->length > 0;
    if (!fetch_rest(download, client, route, error))
        return false;
    if (has_right_hash(download))
        return true;
    if (!is_resumed) {
        unlink(download->path);
        return error_set(error, ERROR_SYSTEM, "The download does not have the checksum that the hub lists.");
    }
    log_warning("%s: The part from an earlier download was damaged. Starting again.", download->file->path);
    return start_again(download, error) && fetch_checked(download, client, route, error);
}

bool hub_download(HubClient *client, const char *route, const HubFile *file, const char *destination, Error *error)
{
    Download download = {.file = file, .path = string_format("%s.incomplete", destination), .digest = EVP_MD_CTX_new()};
    CHECK(download.digest);
    bool ok = resume(&download, error) && fetch_checked(&download, client, route, error) &&
              ((fsync(download.descriptor) == 0 && rename(download.path, destination) == 0) || fail(&download, error));
    if (download.descriptor >= 0)
        close(download.descriptor);
    EVP_MD_CTX_free(download.digest);
    free(download.path);
    return ok;
}
