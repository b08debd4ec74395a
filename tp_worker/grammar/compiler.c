#include "tp_worker/grammar/compiler.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "common/arithmetic.h"
#include "common/clock.h"
#include "common/memory.h"
#include "common/vocabulary.h"
#include "tp_worker/grammar/regex.h"
#include "tp_worker/grammar/schema.h"
#include "tp_worker/grammar/structural_tag.h"

enum {
    THREADS_MAX = 8, /* enough that a few endless compilations do not hold up the others */
    /* XGrammar's parsers recurse, in the worst case once for each byte of the source. Untouched stack is free. */
    STACK_BYTES = 1024 * GRAMMAR_SOURCE_BYTES_MAX,
    IDLE_GRAMMARS_MAX = 512,
    IDLE_BYTES_MAX = 256 << 20,
};

typedef enum {
    STAGE_QUEUED,
    STAGE_RUNNING,
    STAGE_ENDED,
} Stage;

struct Compilation {
    GrammarKind kind;
    TextBuffer source;
    int32_t holders;
    _Atomic Stage stage;
    Compiled result;
    size_t bytes;
};

struct Compiler {
    GrammarConfig config;
    int timer;

    pthread_mutex_t lock;
    ARRAY(Compilation *) compilations; /* the least recently asked for first */
    int32_t threads;
    bool destroyed;

    /* Made by the first compilation. */
    pthread_mutex_t loading_lock;
    Vocabulary *vocabulary;
    XCompiler *engine;
};

const char *grammar_kind_name(GrammarKind kind)
{
    static const char *const names[] = {"JSON schema", "regular expression", "EBNF grammar", "structural tag"};
    return names[kind];
}

Compiler *compiler_create(const GrammarConfig *config, Error *error)
{
    int timer = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
    if (timer < 0) {
        error_write(error, ERROR_SYSTEM, "Cannot create a timer for grammars: %s.", strerror(errno));
        return NULL;
    }
    Compiler *compiler = NEW(Compiler);
    *compiler = (Compiler){*config, timer, PTHREAD_MUTEX_INITIALIZER, .loading_lock = PTHREAD_MUTEX_INITIALIZER};
    compiler->config.tokenizer_folder = string_copy(config->tokenizer_folder);
    return compiler;
}

static void free_compilation(Compilation *compilation)
{
    xgrammar_destroy(compilation->result.grammar);
    free(compilation->result.hidden_tokens);
    text_buffer_release(&compilation->source);
    free(compilation);
}

/* Unlocks the compiler, and frees it if its owner and its threads have all left. */
static void leave(Compiler *compiler)
{
    bool is_last = compiler->destroyed && compiler->threads == 0;
    pthread_mutex_unlock(&compiler->lock);
    if (!is_last)
        return;
    for (size_t i = 0; i < compiler->compilations.count; i++)
        free_compilation(compiler->compilations.items[i]);
    free(compiler->compilations.items);
    xcompiler_destroy(compiler->engine);
    if (compiler->vocabulary)
        vocabulary_destroy(compiler->vocabulary);
    close(compiler->timer);
    free((char *)compiler->config.tokenizer_folder);
    free(compiler);
}

void compiler_destroy(Compiler *compiler)
{
    pthread_mutex_lock(&compiler->lock);
    compiler->destroyed = true;
    leave(compiler);
}

int compiler_descriptor(const Compiler *compiler)
{
    return compiler->timer;
}

void compiler_signal_at(Compiler *compiler, int64_t time_ns)
{
    struct itimerspec when = {.it_value = {time_ns / NS_PER_SECOND, time_ns % NS_PER_SECOND}};
    CHECK(timerfd_settime(compiler->timer, TFD_TIMER_ABSTIME, &when, NULL) == 0);
}

static bool load_engine(Compiler *compiler, Error *error)
{
    const GrammarConfig *config = &compiler->config;
    pthread_mutex_lock(&compiler->loading_lock);
    if (!compiler->vocabulary)
        compiler->vocabulary = vocabulary_load(config->tokenizer_folder, error);
    if (compiler->vocabulary && !compiler->engine) {
        Text *tokens = NEW_ARRAY(Text, config->vocabulary_size);
        for (int32_t id = 0; id < config->vocabulary_size; id++)
            tokens[id] = vocabulary_bytes(compiler->vocabulary, id);
        compiler->engine = xcompiler_create(tokens, config->vocabulary_size, MAX(config->thread_count, 1), error);
        free(tokens);
    }
    bool loaded = compiler->engine != NULL;
    pthread_mutex_unlock(&compiler->loading_lock);
    return loaded || error_prefix(error, "Structured output needs the model's tokenizer");
}

/* XGrammar lets these into a string with a length bound, where JSON forbids them. No JSON text needs one. */
static bool holds_raw_control(Text token)
{
    for (size_t i = 0; i < token.length; i++)
        if ((uint8_t)token.bytes[i] < ' ' && token.bytes[i] != '\n' && token.bytes[i] != '\r')
            return true;
    return false;
}

/* A structural tag leaves the text around its tags free. Other grammars get the control tokens that they spell out. */
static void find_hidden_tokens(const Compiler *compiler, Compilation *compilation)
{
    ARRAY(int32_t) hidden = {0};
    Text source = text_buffer_view(&compilation->source);
    for (int32_t id = 0; compilation->kind != GRAMMAR_STRUCTURAL_TAG && id < compiler->config.vocabulary_size; id++) {
        Text token = vocabulary_bytes(compiler->vocabulary, id);
        if ((vocabulary_is_special(compiler->vocabulary, id) && text_find(source, token, 0) == TEXT_NOT_FOUND) ||
            (compilation->kind == GRAMMAR_JSON_SCHEMA && holds_raw_control(token)))
            array_push(&hidden, id);
    }
    compilation->result.hidden_tokens = hidden.items;
    compilation->result.hidden_token_count = hidden.count;
}

static bool normalize(GrammarKind kind, Text source, TextBuffer *normal, Error *error)
{
    if (text_find(source, TEXT("\0"), 0) != TEXT_NOT_FOUND) /* XGrammar would stop reading there */
        return error_set(error, ERROR_BAD_REQUEST, "It holds a NUL character. Write that as \\u0000.");
    switch (kind) {
    case GRAMMAR_JSON_SCHEMA:
        return schema_normalize(source, normal, error);
    case GRAMMAR_REGEX:
        return regex_normalize(source, false, normal, error);
    case GRAMMAR_STRUCTURAL_TAG:
        return structural_tag_normalize(source, normal, error);
    default:
        text_buffer_append(normal, source);
        return true;
    }
}

/* No JSON text is empty, so XGrammar has then found no way to write a value. */
static bool admits_text(const Compiler *compiler, GrammarKind kind, const XGrammar *grammar)
{
    size_t words = compiler->config.vocabulary_size / 32 + 1;
    uint32_t *mask = NEW_ARRAY(uint32_t, words), allowed = 0;
    XMatcher *matcher = xmatcher_create(grammar);
    xmatcher_fill_mask(matcher, mask);
    for (size_t i = 0; i < words; i++)
        allowed |= mask[i];
    bool is_empty_json = kind == GRAMMAR_JSON_SCHEMA && xmatcher_is_complete(matcher);
    xmatcher_destroy(matcher);
    free(mask);
    return allowed && !is_empty_json;
}

static XGrammar *compile_source(const Compiler *compiler, GrammarKind kind, Text source, Error *error)
{
    TextBuffer normal = {0};
    XGrammar *grammar = NULL;
    if (normalize(kind, source, &normal, error))
        grammar =
            xgrammar_compile(compiler->engine, kind, text_buffer_view(&normal), compiler->config.compact_json, error);
    text_buffer_release(&normal);
    if (!grammar || admits_text(compiler, kind, grammar))
        return grammar;
    xgrammar_destroy(grammar);
    error_write(error, ERROR_BAD_REQUEST, "No text that can be generated matches it.");
    return NULL;
}

static void compile(Compiler *compiler, Compilation *compilation)
{
    Compiled *result = &compilation->result;
    if (!load_engine(compiler, &result->error))
        return;
    result->grammar =
        compile_source(compiler, compilation->kind, text_buffer_view(&compilation->source), &result->error);
    if (!result->grammar) {
        error_write_prefix(&result->error, "Cannot use the %s", grammar_kind_name(compilation->kind));
        return;
    }
    find_hidden_tokens(compiler, compilation);
    compilation->bytes = compilation->source.length + xgrammar_bytes(result->grammar);
}

static Compilation *take_out(Compiler *compiler, size_t index)
{
    Compilation **items = compiler->compilations.items, *compilation = items[index];
    memmove(items + index, items + index + 1, (--compiler->compilations.count - index) * sizeof *items);
    return compilation;
}

/* Of the compilations that nobody holds, keeps those that are running and the newest that succeeded. */
static void trim(Compiler *compiler)
{
    size_t idle_grammars = 0, idle_bytes = 0;
    for (size_t i = compiler->compilations.count; i-- > 0;) {
        const Compilation *compilation = compiler->compilations.items[i];
        if (compilation->holders > 0 || compilation->stage == STAGE_RUNNING)
            continue;
        if (compilation->result.grammar && idle_grammars < IDLE_GRAMMARS_MAX &&
            idle_bytes + compilation->bytes <= IDLE_BYTES_MAX) {
            idle_grammars++;
            idle_bytes += compilation->bytes;
        } else {
            free_compilation(take_out(compiler, i));
        }
    }
}

static Compilation *next_queued(const Compiler *compiler)
{
    for (size_t i = 0; i < compiler->compilations.count && !compiler->destroyed; i++)
        if (compiler->compilations.items[i]->stage == STAGE_QUEUED)
            return compiler->compilations.items[i];
    return NULL;
}

static void end_compilation(Compiler *compiler, Compilation *compilation)
{
    compilation->stage = STAGE_ENDED;
    compiler_signal_at(compiler, clock_now_ns());
}

static void *run_thread(void *argument)
{
    Compiler *compiler = argument;
    pthread_mutex_lock(&compiler->lock);
    for (Compilation *compilation; (compilation = next_queued(compiler));) {
        compilation->stage = STAGE_RUNNING;
        pthread_mutex_unlock(&compiler->lock);
        compile(compiler, compilation);
        pthread_mutex_lock(&compiler->lock);
        end_compilation(compiler, compilation);
        trim(compiler);
    }
    compiler->threads--;
    leave(compiler);
    return NULL;
}

static void add_thread(Compiler *compiler, Compilation *compilation)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_t thread;
    int failure = pthread_create(&thread, &attributes, run_thread, compiler);
    pthread_attr_destroy(&attributes);
    compiler->threads += !failure;
    if (compiler->threads == 0) {
        error_write(&compilation->result.error, ERROR_UNAVAILABLE, "Cannot start a thread to compile the %s: %s.",
                    grammar_kind_name(compilation->kind), strerror(failure));
        end_compilation(compiler, compilation);
    }
}

static Compilation *take_out_equal(Compiler *compiler, GrammarKind kind, Text source)
{
    for (size_t i = compiler->compilations.count; i-- > 0;) {
        const Compilation *compilation = compiler->compilations.items[i];
        if (compilation->kind == kind && text_equal(text_buffer_view(&compilation->source), source))
            return take_out(compiler, i);
    }
    return NULL;
}

static Compilation *add_compilation(Compiler *compiler, GrammarKind kind, Text source)
{
    Compilation *compilation = NEW(Compilation);
    compilation->kind = kind;
    if (source.length > GRAMMAR_SOURCE_BYTES_MAX) {
        error_write(&compilation->result.error, ERROR_BAD_REQUEST, "The %s has %zu bytes, and the limit is %d.",
                    grammar_kind_name(kind), source.length, GRAMMAR_SOURCE_BYTES_MAX);
        end_compilation(compiler, compilation);
    } else if (compiler->threads < THREADS_MAX) {
        add_thread(compiler, compilation);
    }
    text_buffer_append(&compilation->source, source);
    return compilation;
}

Compilation *compiler_start(Compiler *compiler, GrammarKind kind, Text source)
{
    pthread_mutex_lock(&compiler->lock);
    Compilation *compilation = take_out_equal(compiler, kind, source);
    if (!compilation)
        compilation = add_compilation(compiler, kind, source);
    compilation->holders++;
    array_push(&compiler->compilations, compilation);
    pthread_mutex_unlock(&compiler->lock);
    return compilation;
}

void compiler_release(Compiler *compiler, Compilation *compilation)
{
    pthread_mutex_lock(&compiler->lock);
    if (--compilation->holders == 0)
        trim(compiler);
    pthread_mutex_unlock(&compiler->lock);
}

const Compiled *compilation_result(const Compilation *compilation)
{
    return compilation->stage == STAGE_ENDED ? &compilation->result : NULL;
}
