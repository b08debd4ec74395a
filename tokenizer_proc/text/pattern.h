/* The patterns of a tokenizer.json. They are written for Oniguruma and run on PCRE2, so they are translated where the
 * two differ, and refused where they cannot be. */
#pragma once

#include "common/error.h"
#include "common/json.h"

typedef struct Pattern Pattern;
typedef struct pcre2_real_match_data_8 PatternScratch;

typedef struct {
    size_t start;
    size_t end;
} Span;

Pattern *pattern_from_regex(Text regex, Error *error);
Pattern *pattern_from_literal(Text literal, Error *error);
/* From {"String": ...} or {"Regex": ...}. */
Pattern *pattern_from_json(const Json *description, Error *error);
void pattern_destroy(Pattern *pattern);

/* One serves any number of patterns and searches on one thread. */
PatternScratch *pattern_scratch_create(void);
void pattern_scratch_destroy(PatternScratch *scratch);

/* A walk over the matches in valid UTF-8: set the first three members and leave the rest zero. */
typedef struct {
    const Pattern *pattern;
    PatternScratch *scratch;
    Text text;
    Span match;
    bool has_started;
    int failure;
} PatternSearch;

/* Sets search->match, or returns false. Then call pattern_search_finish, which tells the end from a failure. */
bool pattern_search_next(PatternSearch *search);
bool pattern_search_finish(const PatternSearch *search, Error *error);
