/* Hugging Face's environment variables, and the names that are safe to put in paths and addresses. */
#pragma once

#include "common/arena.h"
#include "common/error.h"

typedef struct {
    const char *endpoint; /* with no final slash */
    const char *token;    /* or NULL */
    const char *cache;
    bool is_offline;
} HubSettings;

/* The strings live in `arena`. `download_dir` replaces the cache unless it is NULL. */
bool hub_settings_read(HubSettings *settings, const char *download_dir, Arena *arena, Error *error);

bool hub_is_model_name(const char *name);
/* Whether the path stays below the folder that it is joined to. */
bool hub_is_safe_path(Text path);
bool hub_is_hash(Text text, size_t digits);

enum {
    SHA1_DIGITS = 40,
    SHA256_DIGITS = 64,
};
