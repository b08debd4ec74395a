/* Structured output. Grammars compile on threads of their own, are cached by their source, and go by the ids that the
 * caller gives them. A matcher follows one request through one grammar. All calls come from one thread. */
#pragma once

#include <stdint.h>

#include "common/error.h"
#include "common/text.h"

/* The values are those of Grammar.Kind in request.proto. */
typedef enum {
    GRAMMAR_JSON_SCHEMA,
    GRAMMAR_REGEX,
    GRAMMAR_EBNF,
    GRAMMAR_STRUCTURAL_TAG,
} GrammarKind;

enum {
    GRAMMAR_SOURCE_BYTES_MAX = 1 << 20,
    GRAMMAR_STARTS_AT_ONCE = -1,
};

typedef struct {
    GrammarKind kind;
    Text source;
    int32_t start_after_token;  /* anything goes until this token has been accepted; or GRAMMAR_STARTS_AT_ONCE */
    const int32_t *stop_tokens; /* allowed exactly where the text may end */
    size_t stop_token_count;
} GrammarSpec;

typedef struct {
    const char *tokenizer_folder; /* first read when a grammar is compiled */
    int32_t vocabulary_size;      /* the model's: a mask has ceil(vocabulary_size / 32) words */
    int32_t thread_count;         /* for one compilation, and for filling masks */
    double time_limit_seconds;    /* from grammars_prepare to its outcome */
    bool compact_json;            /* no free whitespace between the parts of a JSON value */
} GrammarConfig;

typedef struct {
    uint64_t id;
    bool ok;
    Error error; /* for the user */
} GrammarOutcome;

typedef struct Grammars Grammars;
typedef struct Matcher Matcher;

/* Cheap: it reads nothing and starts no thread. */
Grammars *grammars_create(const GrammarConfig *config, Error *error);
/* Does not wait for compilations. */
void grammars_destroy(Grammars *grammars);

/* Copies the spec. Exactly one outcome follows, even if the id is released first. */
void grammars_prepare(Grammars *grammars, uint64_t id, const GrammarSpec *spec);
/* Readable whenever there may be an outcome. Poll it, but do not read it. */
int grammars_descriptor(const Grammars *grammars);
/* Never blocks. Call it until it returns false. An id whose outcome is not ok needs no release. */
bool grammars_next_outcome(Grammars *grammars, GrammarOutcome *outcome);
/* Matchers already made live on. An unknown id is ignored. */
void grammars_release(Grammars *grammars, uint64_t id);

/* The id's outcome must have been ok. */
Matcher *matcher_create(Grammars *grammars, uint64_t id);
void matcher_destroy(Matcher *matcher);

/* False if the mask did not allow the token. A finished matcher allows and ignores everything. */
bool matcher_accept(Matcher *matcher, int32_t token);
/* Whether a stop token has been accepted, or the text is complete and nothing could lengthen it. */
bool matcher_is_finished(Matcher *matcher);

/* Writes each matcher's mask for its next token, in parallel. A set bit allows its token. No matcher comes twice. */
void grammars_fill_masks(Grammars *grammars, Matcher *const *matchers, uint32_t *const *masks, int32_t count);
