#include "launch/hub/listing.h"

enum {
    PAGES_MAX = 1000,
};

static bool fetch_commit(HubListing *listing, HubClient *client, const char *route, Arena *arena, Error *error)
{
    Json *answer;
    if (!hub_client_get_json(client, route, &answer, NULL, error))
        return false;
    Text commit = arena_text(arena, json_text(json_get(answer, "sha")));
    json_release(answer);
    listing->commit = commit.bytes;
    return hub_is_hash(commit, SHA1_DIGITS) || error_set(error, ERROR_SYSTEM, "The hub names no valid commit.");
}

static bool read_entry(HubListing *listing, const Json *entry, Arena *arena, Error *error)
{
    if (!text_is(json_text(json_get(entry, "type")), "file"))
        return true;
    Text path = json_text(json_get(entry, "path"));
    if (!hub_is_safe_path(path))
        return error_set(error, ERROR_SYSTEM, "The hub lists a file with the unsafe name \"%s\".", path.bytes);
    const Json *large = json_get(entry, "lfs"), *stored = large ? large : entry;
    Text hash = json_text(json_get(stored, "oid"));
    HubFile file = {
        .path = arena_text(arena, path).bytes,
        .hash = hub_is_hash(hash, large ? SHA256_DIGITS : SHA1_DIGITS) ? arena_text(arena, hash).bytes : NULL,
        .size_bytes = json_integer(json_get(stored, "size")),
    };
    array_push(&listing->files, file);
    return true;
}

static bool fetch_page(HubListing *listing, HubClient *client, const char *route, TextBuffer *next_query, Arena *arena,
                       Error *error)
{
    Json *page;
    bool ok = hub_client_get_json(client, route, &page, next_query, error) &&
              (json_kind(page) == JSON_ARRAY || error_set(error, ERROR_SYSTEM, "The hub gives no list of files."));
    for (size_t i = 0; ok && i < json_count(page); i++)
        ok = read_entry(listing, json_at(page, i), arena, error);
    json_release(page);
    return ok;
}

bool hub_listing_fetch(HubListing *listing, HubClient *client, const char *model, const char *revision, Arena *arena,
                       Error *error)
{
    const char *route = arena_format(arena, "/api/models/%s/revision/%s", model, hub_escape(revision, "", arena));
    bool ok = fetch_commit(listing, client, route, arena, error);
    TextBuffer query = {0};
    text_buffer_append_string(&query, "recursive=true");
    for (int page = 0; ok && query.length; page++) {
        route = arena_format(arena, "/api/models/%s/tree/%s?%s", model, listing->commit, query.bytes);
        ok = page < PAGES_MAX ? fetch_page(listing, client, route, &query, arena, error)
                              : error_set(error, ERROR_SYSTEM, "The hub's list of files does not end.");
    }
    text_buffer_release(&query);
    return ok;
}

const HubFile *hub_listing_find(const HubListing *listing, const char *path)
{
    for (size_t i = 0; i < listing->files.count; i++)
        if (strcmp(listing->files.items[i].path, path) == 0)
            return &listing->files.items[i];
    return NULL;
}
