#include "launch/hub/cache.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/file.h"
#include "common/log.h"
#include "launch/hub/download.h"

enum {
    ANNOUNCED_BYTES_MIN = 1 << 20,
};

HubCache hub_cache_open(const char *root, const char *model, Arena *arena)
{
    const char *slash = strchr(model, '/');
    const char *name = slash ? arena_format(arena, "%.*s--%s", (int)(slash - model), model, slash + 1) : model;
    return (HubCache){
        .model = model,
        .folder = arena_format(arena, "%s/models--%s", root, name),
        .locks = arena_format(arena, "%s/.locks/models--%s", root, name),
        .arena = arena,
    };
}

const char *hub_cache_snapshot(const HubCache *cache, const char *commit)
{
    return arena_format(cache->arena, "%s/snapshots/%s", cache->folder, commit);
}

static bool fail(const char *action, const char *path, Error *error)
{
    return error_set(error, ERROR_SYSTEM, "Cannot %s %s: %s.", action, path, strerror(errno));
}

static bool make_parents(char *path, Error *error)
{
    bool ok = true;
    for (char *slash = path; ok && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        ok = mkdir(path, 0777) == 0 || errno == EEXIST || fail("create", path, error);
        *slash = '/';
    }
    return ok;
}

static char *reference_path(const HubCache *cache, const char *revision)
{
    return arena_format(cache->arena, "%s/refs/%s", cache->folder, revision);
}

const char *hub_cache_commit(const HubCache *cache, const char *revision)
{
    if (hub_is_hash(text_of(revision), SHA1_DIGITS))
        return revision;
    TextBuffer contents = {0};
    Error absent;
    file_read_text(reference_path(cache, revision), &contents, &absent);
    Text commit = text_buffer_view(&contents);
    commit = arena_text(cache->arena, text_slice(commit, 0, strcspn(commit.bytes, " \r\n")));
    text_buffer_release(&contents);
    return hub_is_hash(commit, SHA1_DIGITS) ? commit.bytes : NULL;
}

bool hub_cache_remember(const HubCache *cache, const char *revision, const char *commit, Error *error)
{
    const char *known = hub_cache_commit(cache, revision);
    char *path = reference_path(cache, revision);
    return (known && strcmp(known, commit) == 0) ||
           (make_parents(path, error) && file_replace(path, text_of(commit), error));
}

/* Returns the descriptor that holds the lock, or -1. */
static int take_lock(char *path, const HubFile *file, Error *error)
{
    while (make_parents(path, error)) {
        int descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
        bool is_locked = descriptor >= 0 && flock(descriptor, LOCK_EX | LOCK_NB) == 0;
        if (!is_locked && descriptor >= 0 && errno == EWOULDBLOCK) {
            log_info("Waiting for another process that is downloading %s.", file->path);
            is_locked = flock(descriptor, LOCK_EX) == 0;
        }
        struct stat status;
        bool ok = (is_locked && fstat(descriptor, &status) == 0) || fail("lock", path, error);
        if (ok && status.st_nlink) /* Python removes the file as it lets go, and a lock on that one binds nobody */
            return descriptor;
        if (descriptor >= 0)
            close(descriptor);
        if (!ok)
            break;
    }
    return -1;
}

static bool has_size(const char *path, int64_t size_bytes)
{
    struct stat status;
    return stat(path, &status) == 0 && status.st_size == size_bytes;
}

static bool link_blob(const HubCache *cache, const HubFile *file, const char *blob, char *pointer, Error *error)
{
    const char *target = arena_format(cache->arena, "../../blobs/%s", file->hash);
    for (const char *slash = file->path; (slash = strchr(slash + 1, '/'));)
        target = arena_format(cache->arena, "../%s", target);
    if (!make_parents(pointer, error))
        return false;
    unlink(pointer);
    /* Where the file system has no links, the snapshot holds the file itself. */
    return symlink(target, pointer) == 0 || rename(blob, pointer) == 0 || fail("create", pointer, error);
}

static bool fetch_blob(const HubCache *cache, HubClient *client, const char *commit, const HubFile *file, char *blob,
                       Error *error)
{
    if (has_size(blob, file->size_bytes))
        return true;
    log_write(file->size_bytes >= ANNOUNCED_BYTES_MIN ? LOG_LEVEL_INFO : LOG_LEVEL_DEBUG,
              "Downloading %s of %s (%.1f MB).", file->path, cache->model, (double)file->size_bytes / 1e6);
    const char *route = arena_format(cache->arena, "/%s/resolve/%s/%s", cache->model, commit,
                                     hub_escape(file->path, "/", cache->arena));
    return make_parents(blob, error) && hub_download(client, route, file, blob, error);
}

bool hub_cache_fetch(const HubCache *cache, HubClient *client, const char *commit, const HubFile *file, Error *error)
{
    char *pointer = arena_format(cache->arena, "%s/%s", hub_cache_snapshot(cache, commit), file->path);
    if (has_size(pointer, file->size_bytes))
        return true;
    if (!file->hash)
        return error_set(
            error, ERROR_BAD_REQUEST,
            "The hub gives no checksum for %s. If the model is gated, set HF_TOKEN to a token that may read it.",
            file->path);
    int lock = take_lock(arena_format(cache->arena, "%s/%s.lock", cache->locks, file->hash), file, error);
    if (lock < 0)
        return false;
    char *blob = arena_format(cache->arena, "%s/blobs/%s", cache->folder, file->hash);
    bool ok = has_size(pointer, file->size_bytes) ||
              (fetch_blob(cache, client, commit, file, blob, error) && link_blob(cache, file, blob, pointer, error));
    close(lock);
    return ok || error_prefix(error, "%s", file->path);
}
