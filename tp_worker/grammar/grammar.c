/* The grammars that the caller has named, and their outcomes. */
#include "tp_worker/grammar/grammar.h"

#include "common/arithmetic.h"
#include "common/clock.h"
#include "common/memory.h"
#include "tp_worker/grammar/matcher.h"

enum {
    MASKS_WORTH_THREADS = 4,
};

typedef struct {
    uint64_t id;
    GrammarSpec spec; /* without its source; owns its stop tokens */
    Compilation *compilation;
    int64_t deadline_ns;
    bool reported;
    bool released;
} Entry;

struct Grammars {
    GrammarConfig config;
    Compiler *compiler;
    ARRAY(Entry) entries; /* in the order of their deadlines */
};

Grammars *grammars_create(const GrammarConfig *config, Error *error)
{
    Compiler *compiler = compiler_create(config, error);
    if (!compiler)
        return NULL;
    Grammars *grammars = NEW(Grammars);
    *grammars = (Grammars){*config, .compiler = compiler};
    return grammars;
}

static void remove_entry(Grammars *grammars, Entry *entry)
{
    compiler_release(grammars->compiler, entry->compilation);
    free((int32_t *)entry->spec.stop_tokens);
    const Entry *last = grammars->entries.items + --grammars->entries.count;
    memmove(entry, entry + 1, (last - entry) * sizeof *entry);
}

void grammars_destroy(Grammars *grammars)
{
    for (size_t i = 0; i < grammars->entries.count; i++)
        free((int32_t *)grammars->entries.items[i].spec.stop_tokens);
    compiler_destroy(grammars->compiler);
    free(grammars->entries.items);
    free(grammars);
}

void grammars_prepare(Grammars *grammars, uint64_t id, const GrammarSpec *spec)
{
    int64_t now_ns = clock_now_ns();
    Entry entry = {
        .id = id,
        .spec = *spec,
        .compilation = compiler_start(grammars->compiler, spec->kind, spec->source),
        .deadline_ns = now_ns + (int64_t)(grammars->config.time_limit_seconds * NS_PER_SECOND),
    };
    entry.spec.source = (Text){0};
    entry.spec.stop_tokens = memory_copy(spec->stop_tokens, spec->stop_token_count * sizeof *spec->stop_tokens);
    array_push(&grammars->entries, entry);
    compiler_signal_at(grammars->compiler, now_ns); /* it may have been in the cache */
}

int grammars_descriptor(const Grammars *grammars)
{
    return compiler_descriptor(grammars->compiler);
}

static int64_t first_deadline_ns(const Grammars *grammars)
{
    for (size_t i = 0; i < grammars->entries.count; i++)
        if (!grammars->entries.items[i].reported)
            return grammars->entries.items[i].deadline_ns;
    return 0;
}

static void report(Grammars *grammars, Entry *entry, const Compiled *result, GrammarOutcome *outcome)
{
    *outcome = (GrammarOutcome){.id = entry->id, .ok = result && result->grammar};
    if (result)
        outcome->error = result->error;
    else
        error_write(&outcome->error, ERROR_BAD_REQUEST, "The %s did not compile within %g seconds.",
                    grammar_kind_name(entry->spec.kind), grammars->config.time_limit_seconds);
    entry->reported = true;
    if (!outcome->ok || entry->released)
        remove_entry(grammars, entry);
}

bool grammars_next_outcome(Grammars *grammars, GrammarOutcome *outcome)
{
    compiler_signal_at(grammars->compiler, first_deadline_ns(grammars));
    int64_t now_ns = clock_now_ns();
    for (size_t i = 0; i < grammars->entries.count; i++) {
        Entry *entry = &grammars->entries.items[i];
        const Compiled *result = compilation_result(entry->compilation);
        if (!entry->reported && (result || now_ns >= entry->deadline_ns)) {
            report(grammars, entry, result, outcome);
            return true;
        }
    }
    return false;
}

static Entry *find_entry(const Grammars *grammars, uint64_t id)
{
    for (size_t i = 0; i < grammars->entries.count; i++)
        if (grammars->entries.items[i].id == id && !grammars->entries.items[i].released)
            return &grammars->entries.items[i];
    return NULL;
}

void grammars_release(Grammars *grammars, uint64_t id)
{
    Entry *entry = find_entry(grammars, id);
    if (entry && entry->reported)
        remove_entry(grammars, entry);
    else if (entry)
        entry->released = true;
}

Matcher *matcher_create(Grammars *grammars, uint64_t id)
{
    const Entry *entry = find_entry(grammars, id);
    CHECK(entry && entry->reported);
    return matcher_start(compilation_result(entry->compilation), &entry->spec, grammars->config.vocabulary_size);
}

void grammars_fill_masks(Grammars *grammars, Matcher *const *matchers, uint32_t *const *masks, int32_t count)
{
#pragma omp parallel for if (count >= MASKS_WORTH_THREADS) num_threads(MAX(grammars->config.thread_count, 1)) \
    schedule(dynamic)
    for (int32_t i = 0; i < count; i++)
        matcher_fill_mask(matchers[i], masks[i]);
}

void grammars_fill_guess_masks(Grammars *grammars, const GuessMasks *trees, int32_t count)
{
#pragma omp parallel for if (count > 1) num_threads(MAX(grammars->config.thread_count, 1)) schedule(dynamic)
    for (int32_t i = 0; i < count; i++)
        matcher_fill_guess_masks(&trees[i]);
}
