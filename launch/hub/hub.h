/* Turns what --model or --tokenizer-path names into a local folder, downloading from the Hugging Face hub if need be.
 *
 * The cache is the one that Hugging Face's own libraries use, with the same locks, and HF_HOME, HF_HUB_CACHE,
 * HF_ENDPOINT, HF_TOKEN and HF_HUB_OFFLINE mean what they mean there. An interrupted download resumes, so a signal may
 * simply end the process. */
#pragma once

#include "common/error.h"

typedef struct {
    const char *name;         /* a folder, which is returned as it is, or "owner/model" */
    const char *revision;     /* a branch, tag or commit; NULL means main */
    const char *download_dir; /* NULL means the standard cache */
    bool needs_weights;       /* false fetches only the configuration, the tokenizer and the chat templates */
} HubRequest;

/* Blocks until the files are there. If the hub cannot be reached, a whole cached copy is used, with a warning.
 * The caller frees the result. */
char *hub_resolve(const HubRequest *request, Error *error);
