#include "tokenizer_proc/media/source.h"

#include <curl/curl.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/memory.h"
#include "tokenizer_proc/text/base64.h"

static bool has_scheme(Text reference, const char *scheme)
{
    return reference.length >= strlen(scheme) && strncasecmp(reference.bytes, scheme, strlen(scheme)) == 0;
}

static bool read_inline(Text digits, TextBuffer *bytes, Error *error)
{
    return base64_decode(digits, bytes) || error_set(error, ERROR_BAD_REQUEST, "Its data is not valid base64.");
}

static bool read_data_url(Text url, TextBuffer *bytes, Error *error)
{
    size_t comma = text_find(url, TEXT(","), 0);
    if (comma == TEXT_NOT_FOUND || !text_ends_with(text_slice(url, 0, comma), TEXT(";base64")))
        return error_set(error, ERROR_BAD_REQUEST, "A data URL must begin as \"data:image/png;base64,\" does.");
    return read_inline(text_slice(url, comma + 1, url.length), bytes, error);
}

/* After links have been followed. A path that may leave the folder and return would tell which others exist. */
static bool resolve_within(const char *folder, const char *path, char *resolved)
{
    char root[PATH_MAX];
    if (strstr(path, "/../") || !realpath(folder, root) || !realpath(path, resolved))
        return false;
    size_t length = strcmp(root, "/") == 0 ? 0 : strlen(root);
    return strncmp(root, resolved, length) == 0 && resolved[length] == '/';
}

static bool read_open_file(int file, TextBuffer *bytes, Error *error)
{
    struct stat status;
    if (file < 0 || fstat(file, &status) != 0)
        return error_set(error, ERROR_BAD_REQUEST, "Cannot open the file: %s.", strerror(errno));
    if (!S_ISREG(status.st_mode) || status.st_size > SOURCE_BYTES_MAX)
        return error_set(error, ERROR_BAD_REQUEST, "It must be a plain file of at most %d MiB.",
                         SOURCE_BYTES_MAX >> 20);
    return read(file, text_buffer_extend(bytes, status.st_size), status.st_size) == status.st_size ||
           error_set(error, ERROR_BAD_REQUEST, "Cannot read all of the file.");
}

/* One message serves a file that is missing and one that is out of bounds, so clients learn nothing of the rest. */
static bool read_local(const char *path, const char *folder, TextBuffer *bytes, Error *error)
{
    char resolved[PATH_MAX];
    if (!folder)
        return error_set(error, ERROR_BAD_REQUEST,
                         "It is neither base64 nor a URL, and the server reads no local files without "
                         "--allowed-local-media-path.");
    if (!resolve_within(folder, path, resolved))
        return error_set(error, ERROR_BAD_REQUEST, "There is no file \"%.200s\" within --allowed-local-media-path.",
                         path);
    int file = open(resolved, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOFOLLOW);
    bool ok = read_open_file(file, bytes, error);
    if (file >= 0)
        close(file);
    return ok;
}

static bool read_file_url(const char *url, const char *folder, TextBuffer *bytes, Error *error)
{
    char *path = curl_easy_unescape(NULL, url + strlen("file://"), 0, NULL);
    CHECK(path);
    bool ok = read_local(path, folder, bytes, error);
    curl_free(path);
    return ok;
}

bool source_read(Text reference, const Options *options, Downloads *downloads, TextBuffer *bytes, Error *error)
{
    if (has_scheme(reference, "data:"))
        return read_data_url(reference, bytes, error);
    /* Base64 can begin with a slash, as every JPEG's does, but it has no dots or colons. */
    if (!memchr(reference.bytes, '.', reference.length) && !memchr(reference.bytes, ':', reference.length))
        return read_inline(reference, bytes, error);
    if (memchr(reference.bytes, '\0', reference.length))
        return error_set(error, ERROR_BAD_REQUEST, "A URL or a path must not hold a NUL.");
    char *name = string_format("%.*s", TEXT_ARGUMENTS(reference));
    const char *folder = options->allowed_local_media_path;
    bool ok = has_scheme(reference, "file://") ? read_file_url(name, folder, bytes, error)
              : strstr(name, "://") ? fetch_url(name, options->allowed_media_domains, downloads, bytes, error)
                                    : read_local(name, folder, bytes, error);
    free(name);
    return ok;
}

bool source_check_flags(const Options *options, Error *error)
{
    struct stat status;
    const char *folder = options->allowed_local_media_path;
    if (folder && (stat(folder, &status) != 0 || !S_ISDIR(status.st_mode)))
        return error_set(error, ERROR_BAD_REQUEST, "--allowed-local-media-path \"%s\" is not a folder.", folder);
    return !options->allowed_media_domains || curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK ||
           error_set(error, ERROR_SYSTEM, "Cannot set libcurl up, which --allowed-media-domains needs.");
}
