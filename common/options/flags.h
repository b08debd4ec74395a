/* Every flag that `sluice serve` knows, and the settings that name them. Private to common/options/. */
#pragma once

#include "common/memory.h"
#include "common/options.h"

typedef enum {
    FLAG_SWITCH,
    FLAG_STRING,
    FLAG_JSON, /* a string that holds an object */
    FLAG_INT32,
    FLAG_INT64,
    FLAG_REAL,
    FLAG_LIST, /* one or more words, kept as a JSON array */
} FlagType;

typedef enum {
    FLAG_STORED,  /* sets a field of Options */
    FLAG_IGNORED, /* accepted with a notice */
    FLAG_SILENT,  /* accepted: Sluice always does this, or has no need to */
    FLAG_REFUSED, /* stops start-up, unless its value is one of its choices */
} FlagTreatment;

/* A "word list" is a string of words with single spaces between them, or NULL. */
typedef struct {
    const char *names; /* a word list: the name, then its aliases, without dashes */
    FlagType type;
    const char *choices; /* a word list */

    /* The rest is for stored flags. */
    size_t offset;       /* in Options */
    const char *initial; /* as a user would write it; NULL leaves the field zero */
    const char *hints;   /* a word list: SGLang's other choices, which give the default and a notice */
    double lowest;
    double highest;
    bool secret;
    bool shared; /* all nodes must agree */
    const char *help;
} Flag;

typedef struct {
    const char *title; /* for refused flags, the missing feature */
    FlagTreatment treatment;
    const Flag *flags; /* ends with a zeroed one */
} FlagGroup;

/* Each ends with a zeroed group. */
extern const FlagGroup stored_flag_groups[];
extern const FlagGroup sglang_flag_groups[];

/* for (FlagEntry entry = {0}; flags_next(&entry);) */
typedef struct {
    const FlagGroup *group;
    const Flag *flag;
} FlagEntry;

bool flags_next(FlagEntry *entry);

/* By name, alias or unambiguous prefix. An underscore stands for a dash. */
bool flags_find(Text name, FlagEntry *found, Error *error);

Text flag_name(const Flag *flag);

/* for (Text word = {0}; words_next(list, &word);) */
bool words_next(const char *list, Text *word);
/* The list's own spelling of `word`, ignoring case; empty if it is not there. */
Text words_find(const char *list, const char *word);
void words_join(TextBuffer *out, const char *list, const char *before, const char *after);

typedef struct {
    FlagEntry entry;
    const char *value; /* "true" or "false" for a switch */
    const char *place; /* "FILE, line N", or NULL for the command line */
} Setting;

typedef ARRAY(Setting) Settings;

/* Appends the settings of a YAML file. It is read only if `options` has no config_text yet. */
bool config_file_read(const char *path, Options *options, Settings *settings, Error *error);

/* Checks `value` and writes it to the stored flag's field. A string is borrowed. */
bool flag_store(const Flag *flag, const char *value, Options *options, Error *error);
/* The value of a list that has these words. */
const char *flag_join_list(const char *const *words, size_t count, Arena *arena);
/* Reads YAML's spellings of true and false. */
bool flag_read_switch(const char *value, bool *on);
