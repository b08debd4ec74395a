/* Every kind of pre-tokenizer reduces to a few steps, each of which hands its pieces straight to the next. */
#include "tokenizer_proc/text/pre_tokenizer.h"

#include "common/arena.h"
#include "common/memory.h"
#include "common/tokenizer_file.h"
#include "common/utf8.h"
#include "tokenizer_proc/text/recent_characters.h"

#define GPT2_WORDS "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
#define PUNCTUATION "[\\p{P}!-/:-@\\[-`{-~]"
#define WORD_CHARACTERS "\\p{L}\\p{M}\\p{Nd}\\p{Nl}\\p{Pc}\\x{200c}\\x{200d}"

enum {
    STEPS_MAX = 32,
    CHARACTER_BYTES_MAX = 4,
};

typedef enum {
    STEP_SPLIT,
    STEP_MARK_SPACES, /* writes `mark` for each space, and before the piece as `prefix` says */
    STEP_SPELL_BYTES,
} StepKind;

/* What becomes of a match. */
typedef enum {
    MATCH_ISOLATED,
    MATCH_REMOVED,
    MATCH_CONTIGUOUS,
    MATCH_MERGED_WITH_PREVIOUS,
    MATCH_MERGED_WITH_NEXT,
} Behavior;

typedef enum {
    PREFIX_NEVER,
    PREFIX_FIRST,
    PREFIX_ALWAYS,
} Prefix;

typedef struct {
    StepKind kind;
    Pattern *pattern;
    Behavior behavior;
    bool is_inverted;
    Text mark;
    Prefix prefix;
} Step;

struct PreTokenizer {
    ARRAY(Step) steps;
    uint16_t byte_characters[256];
    Arena arena;
};

static bool add_split(PreTokenizer *pre_tokenizer, Pattern *pattern, Behavior behavior, bool is_inverted)
{
    Step step = {.kind = STEP_SPLIT, .pattern = pattern, .behavior = behavior, .is_inverted = is_inverted};
    array_push(&pre_tokenizer->steps, step);
    return pattern != NULL;
}

static bool add_regex_split(PreTokenizer *pre_tokenizer, const char *regex, Behavior behavior, Error *error)
{
    return add_split(pre_tokenizer, pattern_from_regex(text_of(regex), error), behavior, false);
}

static bool read_choice(const Json *part, const char *key, const char *const *names, int *choice, Error *error)
{
    if (!json_get(part, key))
        return true;
    Text name = json_text(json_get(part, key));
    for (*choice = 0; names[*choice]; ++*choice)
        if (text_is(name, names[*choice]))
            return true;
    return error_set(error, ERROR_UNSUPPORTED, "The pre-tokenizer's %s \"%s\" is not supported.", key, name.bytes);
}

static bool read_behavior(const Json *part, int *behavior, Error *error)
{
    static const char *const names[] = {"Isolated",           "Removed",        "Contiguous",
                                        "MergedWithPrevious", "MergedWithNext", NULL};
    *behavior = MATCH_ISOLATED;
    return read_choice(part, "behavior", names, behavior, error);
}

static bool is_unless_false(const Json *part, const char *key)
{
    return !json_get(part, key) || json_is_true(json_get(part, key));
}

static bool read_byte_level(PreTokenizer *pre_tokenizer, const Json *part, Error *error)
{
    if (json_is_true(json_get(part, "add_prefix_space")))
        array_push(&pre_tokenizer->steps, (Step){.kind = STEP_MARK_SPACES, .mark = TEXT(" "), .prefix = PREFIX_ALWAYS});
    if (is_unless_false(part, "use_regex") && !add_regex_split(pre_tokenizer, GPT2_WORDS, MATCH_ISOLATED, error))
        return false;
    array_push(&pre_tokenizer->steps, (Step){.kind = STEP_SPELL_BYTES});
    return true;
}

static bool read_metaspace(PreTokenizer *pre_tokenizer, const Json *part, Error *error)
{
    static const char *const schemes[] = {"never", "first", "always", NULL};
    int prefix = is_unless_false(part, "add_prefix_space") ? PREFIX_ALWAYS : PREFIX_NEVER;
    if (!read_choice(part, "prepend_scheme", schemes, &prefix, error))
        return false;
    Text mark = arena_text(&pre_tokenizer->arena, json_text(json_get(part, "replacement")));
    if (utf8_count(mark) != 1)
        return error_set(error, ERROR_BAD_REQUEST, "The replacement of \"Metaspace\" must be one character.");
    array_push(&pre_tokenizer->steps, (Step){.kind = STEP_MARK_SPACES, .mark = mark, .prefix = (Prefix)prefix});
    return !is_unless_false(part, "split") ||
           add_split(pre_tokenizer, pattern_from_literal(mark, error), MATCH_MERGED_WITH_NEXT, false);
}

static bool read_step(void *target, const Json *part, Error *error)
{
    PreTokenizer *pre_tokenizer = target;
    int behavior;
    if (!read_behavior(part, &behavior, error))
        return false;
    if (tokenizer_part_is(part, "Split"))
        return add_split(pre_tokenizer, pattern_from_json(json_get(part, "pattern"), error), (Behavior)behavior,
                         json_is_true(json_get(part, "invert")));
    if (tokenizer_part_is(part, "ByteLevel"))
        return read_byte_level(pre_tokenizer, part, error);
    if (tokenizer_part_is(part, "Metaspace"))
        return read_metaspace(pre_tokenizer, part, error);
    if (tokenizer_part_is(part, "Digits"))
        return add_regex_split(pre_tokenizer, json_is_true(json_get(part, "individual_digits")) ? "\\p{N}" : "\\p{N}+",
                               MATCH_ISOLATED, error);
    if (tokenizer_part_is(part, "Punctuation"))
        return add_regex_split(pre_tokenizer, PUNCTUATION, (Behavior)behavior, error);
    if (tokenizer_part_is(part, "WhitespaceSplit"))
        return add_regex_split(pre_tokenizer, "\\s+", MATCH_REMOVED, error);
    if (tokenizer_part_is(part, "BertPreTokenizer"))
        return add_regex_split(pre_tokenizer, "\\s+", MATCH_REMOVED, error) &&
               add_regex_split(pre_tokenizer, PUNCTUATION, MATCH_ISOLATED, error);
    if (tokenizer_part_is(part, "Whitespace"))
        return add_split(pre_tokenizer,
                         pattern_from_regex(TEXT("[" WORD_CHARACTERS "]+|[^" WORD_CHARACTERS "\\s]+"), error),
                         MATCH_REMOVED, true);
    return tokenizer_part_refuse("pre-tokenizer", part, error);
}

PreTokenizer *pre_tokenizer_create(const Json *description, Error *error)
{
    PreTokenizer *pre_tokenizer = NEW(PreTokenizer);
    for (int byte = 0; byte < 256; byte++)
        pre_tokenizer->byte_characters[byte] = (uint16_t)byte_alphabet_character((uint8_t)byte);
    if (tokenizer_part_walk(description, "pretokenizers", read_step, pre_tokenizer, error)) {
        if (pre_tokenizer->steps.count <= STEPS_MAX)
            return pre_tokenizer;
        error_write(error, ERROR_UNSUPPORTED, "The pre-tokenizer has more than %d steps.", STEPS_MAX);
    }
    pre_tokenizer_destroy(pre_tokenizer);
    return NULL;
}

void pre_tokenizer_destroy(PreTokenizer *pre_tokenizer)
{
    if (!pre_tokenizer)
        return;
    for (size_t i = 0; i < pre_tokenizer->steps.count; i++)
        pattern_destroy(pre_tokenizer->steps.items[i].pattern);
    free(pre_tokenizer->steps.items);
    arena_release(&pre_tokenizer->arena);
    free(pre_tokenizer);
}

typedef struct {
    const PreTokenizer *pre_tokenizer;
    PatternScratch *scratch;
    WordSink sink;
    Error *error;
    TextBuffer buffers[STEPS_MAX];
} Run;

static bool run_step(Run *run, size_t index, Text piece, bool is_first);

/* A split sees a piece as matches and the gaps between them, and holds one back in case the next joins it. */
typedef struct {
    Run *run;
    size_t index;
    Text piece;
    bool is_first;
    Span held;
    bool was_match;
} Split;

static bool release_held(const Split *split)
{
    return run_step(split->run, split->index + 1, text_slice(split->piece, split->held.start, split->held.end),
                    split->is_first && split->held.start == 0);
}

static bool take_span(Split *split, const Step *step, Span span, bool is_match)
{
    is_match ^= step->is_inverted;
    bool joins = (step->behavior == MATCH_CONTIGUOUS && is_match == split->was_match) ||
                 (step->behavior == MATCH_MERGED_WITH_PREVIOUS && is_match && !split->was_match) ||
                 (step->behavior == MATCH_MERGED_WITH_NEXT && !is_match && split->was_match);
    split->was_match = is_match;
    if (!joins) {
        if (!release_held(split))
            return false;
        split->held.start = step->behavior == MATCH_REMOVED && is_match ? span.end : span.start;
    }
    split->held.end = span.end;
    return true;
}

static bool run_split(Run *run, size_t index, Text piece, bool is_first)
{
    const Step *step = &run->pre_tokenizer->steps.items[index];
    Split split = {.run = run, .index = index, .piece = piece, .is_first = is_first};
    Text subject = recent_characters_disguise(piece, &run->buffers[index]);
    PatternSearch search = {.pattern = step->pattern, .scratch = run->scratch, .text = subject};
    while (pattern_search_next(&search)) {
        Span gap = {split.held.end, search.match.start};
        if ((gap.start < gap.end && !take_span(&split, step, gap, false)) ||
            !take_span(&split, step, search.match, true))
            return false;
    }
    Span rest = {split.held.end, piece.length};
    return pattern_search_finish(&search, run->error) &&
           (rest.start == rest.end || take_span(&split, step, rest, false)) && release_held(&split);
}

/* The buffer's length is how much room it has. */
static char *make_room(TextBuffer *room, size_t bytes)
{
    if (room->length < bytes)
        text_buffer_extend(room, bytes - room->length);
    CHECK(room->bytes);
    return room->bytes;
}

static Text mark_spaces(const Step *step, Text piece, bool is_first, TextBuffer *room)
{
    char mark[CHARACTER_BYTES_MAX] = {0};
    memcpy(mark, step->mark.bytes, step->mark.length);
    char *out = make_room(room, (piece.length + 1) * sizeof mark);
    bool wants_prefix = step->prefix == PREFIX_ALWAYS || (step->prefix == PREFIX_FIRST && is_first);
    if (wants_prefix && piece.bytes[0] != ' ' && !text_starts_with(piece, step->mark))
        out = mempcpy(out, mark, step->mark.length);
    for (size_t i = 0; i < piece.length; i++) {
        bool is_space = piece.bytes[i] == ' ';
        memcpy(out, mark, sizeof mark); /* always, because a branch here is mispredicted at every word */
        *out = is_space ? mark[0] : piece.bytes[i];
        out += is_space ? step->mark.length : 1;
    }
    return (Text){room->bytes, (size_t)(out - room->bytes)};
}

static Text spell_bytes(const uint16_t *byte_characters, Text piece, TextBuffer *room)
{
    char *out = make_room(room, 2 * piece.length);
    for (size_t i = 0; i < piece.length; i++) {
        uint16_t character = byte_characters[(uint8_t)piece.bytes[i]];
        if (character >= 0x80) {
            *out++ = (char)(0xc0 | character >> 6);
            character = 0x80 | (character & 0x3f);
        }
        *out++ = (char)character;
    }
    return (Text){room->bytes, (size_t)(out - room->bytes)};
}

static bool run_step(Run *run, size_t index, Text piece, bool is_first)
{
    if (!piece.length)
        return true;
    for (; index < run->pre_tokenizer->steps.count; index++) {
        const Step *step = &run->pre_tokenizer->steps.items[index];
        TextBuffer *buffer = &run->buffers[index];
        switch (step->kind) {
        case STEP_SPLIT:
            return run_split(run, index, piece, is_first);
        case STEP_MARK_SPACES:
            piece = mark_spaces(step, piece, is_first, buffer);
            break;
        case STEP_SPELL_BYTES:
            piece = spell_bytes(run->pre_tokenizer->byte_characters, piece, buffer);
            break;
        }
    }
    run->sink.take(run->sink.target, piece);
    return true;
}

bool pre_tokenizer_run(const PreTokenizer *pre_tokenizer, PatternScratch *scratch, Text text, bool is_first,
                       WordSink sink, Error *error)
{
    Run run = {.pre_tokenizer = pre_tokenizer, .scratch = scratch, .sink = sink, .error = error};
    bool ok = run_step(&run, 0, text, is_first);
    for (size_t i = 0; i < pre_tokenizer->steps.count; i++)
        text_buffer_release(&run.buffers[i]);
    return ok;
}
