/* Named values on which two processes must agree, so that a refusal can say what differs. */
#pragma once

#include "common/memory.h"
#include "common/options.h"
#include "proto/launch.pb-c.h"

/* Everything in it lives in `arena`. */
typedef struct {
    Arena *arena;
    Pb__Fact **items;
    size_t count;
    size_t capacity;
} FactList;

void fact_list_add(FactList *list, const char *name, const char *value);
/* The flags that `write` writes, or with `keys` (which ends with NULL) only those of them. */
bool fact_list_add_flags(FactList *list, const Options *options, void (*write)(const Options *, JsonWriter *),
                         const char *const *keys, Error *error);
/* Every member of config.json. */
bool fact_list_add_configuration(FactList *list, const char *folder, Error *error);

typedef struct {
    const char *name; /* NULL if nothing differs */
    const char *ours;
    const char *theirs;
} FactDifference;

FactDifference fact_list_compare(const FactList *ours, const FactList *theirs);
