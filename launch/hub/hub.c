/* Decides which of a model's files are needed, and whether they come from the hub or the cache. */
#include "launch/hub/hub.h"

#include <fnmatch.h>
#include <glob.h>
#include <sys/stat.h>

#include "common/file.h"
#include "common/log.h"
#include "launch/hub/cache.h"

#define WEIGHT_INDEX "model.safetensors.index.json"
#define SINGLE_WEIGHT_FILE "model.safetensors"
#define ANY_WEIGHT_FILE "*.safetensors"

typedef struct {
    const HubRequest *request;
    const char *revision;
    HubSettings settings;
    HubCache cache;
    HubClient *client;
    HubListing listing;
    const char *snapshot;
    Arena arena;
} Resolver;

typedef bool FileAction(Resolver *resolver, const char *path, Error *error);

static const char *snapshot_path(Resolver *resolver, const char *path)
{
    return arena_format(&resolver->arena, "%s/%s", resolver->snapshot, path);
}

/* Acts on each file that the index in the snapshot names. */
static bool for_each_shard(Resolver *resolver, FileAction *act, Error *error)
{
    Json *index;
    bool ok = json_parse_file(snapshot_path(resolver, WEIGHT_INDEX), &index, error);
    Text previous = TEXT("");
    for (JsonMember tensor = {0}; ok && json_next_member(json_get(index, "weight_map"), &tensor);) {
        Text shard = json_text(tensor.value);
        if (!hub_is_safe_path(shard))
            ok = error_set(error, ERROR_BAD_REQUEST, WEIGHT_INDEX " names the unsafe file \"%s\".", shard.bytes);
        else if (!text_equal(shard, previous))
            ok = act(resolver, shard.bytes, error);
        previous = shard;
    }
    json_release(index);
    return ok;
}

static bool fetch_file(Resolver *resolver, const char *path, Error *error)
{
    const HubFile *file = hub_listing_find(&resolver->listing, path);
    return file ? hub_cache_fetch(&resolver->cache, resolver->client, resolver->listing.commit, file, error)
                : error_set(error, ERROR_NOT_FOUND, WEIGHT_INDEX " names %s, which the hub does not have.", path);
}

static bool fetch_matching(Resolver *resolver, const char *pattern, size_t *count, Error *error)
{
    for (size_t i = 0; i < resolver->listing.files.count; i++) {
        const char *path = resolver->listing.files.items[i].path;
        if (fnmatch(pattern, path, FNM_PATHNAME) != 0)
            continue;
        if (!fetch_file(resolver, path, error))
            return false;
        ++*count;
    }
    return true;
}

static bool fetch_descriptions(Resolver *resolver, Error *error)
{
    /* config.json is last, so a snapshot that has it has the others. */
    static const char *const patterns[] = {
        "tokenizer_config.json",
        "special_tokens_map.json",
        "chat_template.jinja",
        "chat_template.json",
        "additional_chat_templates/*.jinja",
        "generation_config.json",
        "processor_config.json",
        "preprocessor_config.json",
        "modules.json",
        "*_Pooling/config.json",
        "sentence_bert_config.json",
        "config_sentence_transformers.json",
        "tokenizer.json",
        "config.json",
    };
    size_t count = 0;
    for (size_t i = 0; i < COUNT_OF(patterns); i++)
        if (!fetch_matching(resolver, patterns[i], &count, error))
            return false;
    return count || error_set(error, ERROR_NOT_FOUND, "It has neither config.json nor tokenizer.json.");
}

static bool fetch_weights(Resolver *resolver, Error *error)
{
    if (hub_listing_find(&resolver->listing, WEIGHT_INDEX))
        return fetch_file(resolver, WEIGHT_INDEX, error) && for_each_shard(resolver, fetch_file, error);
    size_t count = 0;
    const char *pattern =
        hub_listing_find(&resolver->listing, SINGLE_WEIGHT_FILE) ? SINGLE_WEIGHT_FILE : ANY_WEIGHT_FILE;
    return fetch_matching(resolver, pattern, &count, error) &&
           (count || error_set(error, ERROR_UNSUPPORTED, "It has no weights in the safetensors format."));
}

static bool fetch_snapshot(Resolver *resolver, Error *error)
{
    resolver->client = hub_client_create(&resolver->settings);
    if (!hub_listing_fetch(&resolver->listing, resolver->client, resolver->request->name, resolver->revision,
                           &resolver->arena, error))
        return false;
    resolver->snapshot = hub_cache_snapshot(&resolver->cache, resolver->listing.commit);
    if (!fetch_descriptions(resolver, error) || (resolver->request->needs_weights && !fetch_weights(resolver, error)))
        return false;
    /* Only now, so that an interrupted update leaves the revision at the old, whole snapshot. */
    if (!hub_cache_remember(&resolver->cache, resolver->revision, resolver->listing.commit, error))
        log_warning("%s", error->message);
    return true;
}

static bool require_file(Resolver *resolver, const char *path, Error *error)
{
    return file_exists(snapshot_path(resolver, path)) ||
           error_set(error, ERROR_NOT_FOUND, "The copy in %s lacks %s.", resolver->snapshot, path);
}

static bool require_weights(Resolver *resolver, Error *error)
{
    if (file_exists(snapshot_path(resolver, WEIGHT_INDEX)))
        return for_each_shard(resolver, require_file, error);
    glob_t matches;
    bool has_any = glob(snapshot_path(resolver, ANY_WEIGHT_FILE), 0, NULL, &matches) == 0;
    globfree(&matches);
    return has_any || require_file(resolver, SINGLE_WEIGHT_FILE, error);
}

static bool find_snapshot(Resolver *resolver, Error *error)
{
    const char *commit = hub_cache_commit(&resolver->cache, resolver->revision);
    if (!commit)
        return error_set(error, ERROR_NOT_FOUND, "The cache %s has no copy of revision %s.", resolver->settings.cache,
                         resolver->revision);
    resolver->snapshot = hub_cache_snapshot(&resolver->cache, commit);
    if (resolver->request->needs_weights)
        return require_file(resolver, "config.json", error) && require_weights(resolver, error);
    return require_file(resolver, "tokenizer.json", error) || require_file(resolver, "config.json", error);
}

static bool resolve(Resolver *resolver, Error *error)
{
    if (!hub_is_safe_path(text_of(resolver->revision)))
        return error_set(error, ERROR_BAD_REQUEST, "\"%s\" is not a branch, tag or commit.", resolver->revision);
    if (!hub_settings_read(&resolver->settings, resolver->request->download_dir, &resolver->arena, error))
        return false;
    resolver->cache = hub_cache_open(resolver->settings.cache, resolver->request->name, &resolver->arena);
    if (resolver->settings.is_offline)
        return find_snapshot(resolver, error) || error_prefix(error, "HF_HUB_OFFLINE forbids downloading");
    if (fetch_snapshot(resolver, error))
        return true;
    Error not_cached;
    if (!find_snapshot(resolver, &not_cached))
        return false;
    log_warning("%s Using the cached copy of %s.", error->message, resolver->request->name);
    return true;
}

char *hub_resolve(const HubRequest *request, Error *error)
{
    struct stat status;
    bool exists = stat(request->name, &status) == 0;
    if (exists && S_ISDIR(status.st_mode))
        return string_copy(request->name);
    if (exists || !hub_is_model_name(request->name)) {
        error_write(error, ERROR_NOT_FOUND, "\"%s\" is %s a folder or a hub name such as owner/model.", request->name,
                    exists ? "a file, not" : "not");
        return NULL;
    }
    Resolver resolver = {.request = request, .revision = request->revision ? request->revision : "main"};
    char *folder = resolve(&resolver, error) ? string_copy(resolver.snapshot) : NULL;
    if (!folder)
        error_write_prefix(error, "\"%s\" is not a folder, and cannot be had from the hub", request->name);
    hub_client_destroy(resolver.client);
    free(resolver.listing.files.items);
    arena_release(&resolver.arena);
    return folder;
}
