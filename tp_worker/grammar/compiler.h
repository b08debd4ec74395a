/* Compiles grammars on threads of its own, and keeps the most recently used. All calls come from one thread. */
#pragma once

#include "tp_worker/grammar/xgrammar.h"

typedef struct {
    XGrammar *grammar; /* NULL if it failed */
    Error error;
    /* Control tokens that the grammar would take for plain text, but that a reader would never see. */
    int32_t *hidden_tokens;
    size_t hidden_token_count;
} Compiled;

typedef struct Compiler Compiler;
typedef struct Compilation Compilation;

Compiler *compiler_create(const GrammarConfig *config, Error *error);
/* A compilation that is running goes on, and its thread frees what is left. */
void compiler_destroy(Compiler *compiler);

/* Becomes readable when a compilation ends, or at the time that was last asked for (0 is never). Asking forgets the
 * earlier reasons, so look at the compilations afterwards. */
int compiler_descriptor(const Compiler *compiler);
void compiler_signal_at(Compiler *compiler, int64_t time_ns);

/* Returns a reference to a new or a cached compilation. One that nobody holds by its turn is dropped. */
Compilation *compiler_start(Compiler *compiler, GrammarKind kind, Text source);
void compiler_release(Compiler *compiler, Compilation *compilation);

/* NULL until it has ended. */
const Compiled *compilation_result(const Compilation *compilation);

/* "JSON schema", and so on. */
const char *grammar_kind_name(GrammarKind kind);
