/* One model's part of the Hugging Face cache:
 *
 *     models--OWNER--NAME/refs/REVISION          the commit that a branch or tag last named
 *     models--OWNER--NAME/blobs/HASH             a file's contents
 *     models--OWNER--NAME/snapshots/COMMIT/PATH  a link to a blob
 *     .locks/models--OWNER--NAME/HASH.lock       held while the blob is written */
#pragma once

#include "launch/hub/listing.h"

typedef struct {
    const char *model;
    const char *folder;
    const char *locks;
    Arena *arena; /* holds these strings and those that the functions return */
} HubCache;

HubCache hub_cache_open(const char *root, const char *model, Arena *arena);

const char *hub_cache_snapshot(const HubCache *cache, const char *commit);

/* The commit that `revision` names, or NULL if that is not known. */
const char *hub_cache_commit(const HubCache *cache, const char *revision);
bool hub_cache_remember(const HubCache *cache, const char *revision, const char *commit, Error *error);

/* Puts the file in the commit's snapshot, downloading it unless the cache has it. */
bool hub_cache_fetch(const HubCache *cache, HubClient *client, const char *commit, const HubFile *file, Error *error);
