/* The two LoRA flags that are lists. */
#pragma once

#include "common/options.h"

typedef struct {
    const char *name;
    const char *folder;
    bool is_pinned;
} LoraPath;

typedef struct {
    LoraPath *items;
    size_t count;
} LoraPaths;

/* Checks both flags, and that LoRA suits the others. */
bool lora_options_check(const Options *options, Error *error);

/* For options that have been checked. The list lives in `arena`. */
LoraPaths lora_options_paths(const Options *options, Arena *arena);

/* The projections that adapters may change, as a set that the next function reads. */
uint32_t lora_options_targets(const Options *options);
/* `projection` is the last part of a module's name, such as q_proj. */
bool lora_targets_hold(uint32_t targets, Text projection);
