/* What the hub says that one revision of a model holds. Every path and hash here is safe to use as a file's name. */
#pragma once

#include "common/memory.h"
#include "launch/hub/client.h"

typedef struct {
    const char *path;
    const char *hash; /* SHA-256 of a large file, or Git's SHA-1 of a small one; NULL if the hub withholds it */
    int64_t size_bytes;
} HubFile;

typedef struct {
    const char *commit;
    ARRAY(HubFile) files; /* the caller frees the items */
} HubListing;

/* The strings live in `arena`. */
bool hub_listing_fetch(HubListing *listing, HubClient *client, const char *model, const char *revision, Arena *arena,
                       Error *error);

const HubFile *hub_listing_find(const HubListing *listing, const char *path);
