#include "tokenizer_proc/text/normalizer.h"

#include "common/arena.h"
#include "common/memory.h"
#include "common/tokenizer_file.h"
#include "tokenizer_proc/text/character_map.h"
#include "tokenizer_proc/text/character_rules.h"
#include "tokenizer_proc/text/characters.h"
#include "tokenizer_proc/text/normal_form.h"

typedef enum {
    STEP_NORMAL_FORM,
    STEP_CHARACTERS,
    STEP_MAP,
    STEP_PREPEND,
    STEP_REPLACE,
    STEP_STRIP,
} StepKind;

typedef struct {
    StepKind kind;
    NormalForm form;
    CharacterRule *rule;
    CharacterMap *map;
    Pattern *pattern;
    Text text; /* the prefix or the replacement */
    bool strips_left;
    bool strips_right;
} Step;

struct Normalizer {
    ARRAY(Step) steps;
    Arena arena;
};

static void add_rule_if(Normalizer *normalizer, bool is_wanted, CharacterRule *rule)
{
    if (is_wanted)
        array_push(&normalizer->steps, (Step){.kind = STEP_CHARACTERS, .rule = rule});
}

static bool read_bert_steps(Normalizer *normalizer, const Json *part, Error *error)
{
    bool cleans = true, spaces_ideographs = true, lowercases = true;
    if (!json_field_bool(part, "clean_text", &cleans, error) ||
        !json_field_bool(part, "handle_chinese_chars", &spaces_ideographs, error) ||
        !json_field_bool(part, "lowercase", &lowercases, error))
        return false;
    bool drops_accents = lowercases;
    if (!json_field_bool(part, "strip_accents", &drops_accents, error))
        return false;
    add_rule_if(normalizer, cleans, character_clean);
    add_rule_if(normalizer, spaces_ideographs, character_space_ideographs);
    if (drops_accents)
        array_push(&normalizer->steps, (Step){.kind = STEP_NORMAL_FORM});
    add_rule_if(normalizer, drops_accents, character_drop_accents);
    add_rule_if(normalizer, lowercases, character_lowercase);
    return true;
}

static bool read_map(Normalizer *normalizer, const Json *part, Error *error)
{
    CharacterMap *map = character_map_create(json_text(json_get(part, "precompiled_charsmap")), error);
    array_push(&normalizer->steps, (Step){.kind = STEP_MAP, .map = map});
    return map != NULL;
}

static bool read_step(void *target, const Json *part, Error *error)
{
    static const struct {
        const char *type;
        Step step;
    } known[] = {
        {"NFC", {.kind = STEP_NORMAL_FORM, .form = {.composes = true}}},
        {"NFD", {.kind = STEP_NORMAL_FORM}},
        {"NFKC", {.kind = STEP_NORMAL_FORM, .form = {.composes = true, .is_compatible = true}}},
        {"NFKD", {.kind = STEP_NORMAL_FORM, .form = {.is_compatible = true}}},
        {"Lowercase", {.kind = STEP_CHARACTERS, .rule = character_lowercase}},
        {"StripAccents", {.kind = STEP_CHARACTERS, .rule = character_drop_marks}},
        {"Prepend", {.kind = STEP_PREPEND}},
        {"Replace", {.kind = STEP_REPLACE}},
        {"Strip", {.kind = STEP_STRIP}},
    };
    Normalizer *normalizer = target;
    if (tokenizer_part_is(part, "BertNormalizer"))
        return read_bert_steps(normalizer, part, error);
    if (tokenizer_part_is(part, "Precompiled"))
        return read_map(normalizer, part, error);
    for (size_t i = 0; i < COUNT_OF(known); i++) {
        if (!tokenizer_part_is(part, known[i].type))
            continue;
        Step step = known[i].step;
        const Json *text = json_get(part, step.kind == STEP_PREPEND ? "prepend" : "content");
        step.text = arena_text(&normalizer->arena, json_text(text));
        step.strips_left = json_is_true(json_get(part, "strip_left"));
        step.strips_right = json_is_true(json_get(part, "strip_right"));
        if (step.kind == STEP_REPLACE)
            step.pattern = pattern_from_json(json_get(part, "pattern"), error);
        array_push(&normalizer->steps, step);
        return step.kind != STEP_REPLACE || step.pattern;
    }
    return tokenizer_part_refuse("normalizer", part, error);
}

Normalizer *normalizer_create(const Json *description, Error *error)
{
    Normalizer *normalizer = NEW(Normalizer);
    if (tokenizer_part_walk(description, "normalizers", read_step, normalizer, error))
        return normalizer;
    normalizer_destroy(normalizer);
    return NULL;
}

void normalizer_destroy(Normalizer *normalizer)
{
    if (!normalizer)
        return;
    for (size_t i = 0; i < normalizer->steps.count; i++) {
        pattern_destroy(normalizer->steps.items[i].pattern);
        character_map_destroy(normalizer->steps.items[i].map);
    }
    free(normalizer->steps.items);
    arena_release(&normalizer->arena);
    free(normalizer);
}

static bool append_replaced(const Step *step, PatternScratch *scratch, Text text, TextBuffer *out, Error *error)
{
    PatternSearch search = {.pattern = step->pattern, .scratch = scratch, .text = text};
    size_t copied = 0;
    for (; pattern_search_next(&search); copied = search.match.end) {
        text_buffer_append(out, text_slice(text, copied, search.match.start));
        text_buffer_append(out, step->text);
    }
    text_buffer_append(out, text_slice(text, copied, text.length));
    return pattern_search_finish(&search, error);
}

static Text stripped(const Step *step, Text text)
{
    if (step->strips_left)
        text = text_slice(text, white_space_end(text, 0), text.length);
    return step->strips_right ? text_slice(text, 0, white_space_start(text, text.length)) : text;
}

bool normalizer_apply(const Normalizer *normalizer, NormalizerScratch *scratch, Text *text, Error *error)
{
    for (size_t i = 0; i < normalizer->steps.count && text->length; i++) {
        const Step *step = &normalizer->steps.items[i];
        TextBuffer *out = &scratch->buffers[i % 2];
        text_buffer_truncate(out, 0);
        switch (step->kind) {
        case STEP_NORMAL_FORM:
            normal_form_append(step->form, *text, out);
            break;
        case STEP_CHARACTERS:
            character_rule_append(step->rule, *text, out);
            break;
        case STEP_MAP:
            character_map_append(step->map, *text, out);
            break;
        case STEP_PREPEND:
            text_buffer_append(out, step->text);
            text_buffer_append(out, *text);
            break;
        case STEP_REPLACE:
            if (!append_replaced(step, scratch->patterns, *text, out, error))
                return false;
            break;
        case STEP_STRIP:
            text_buffer_append(out, stripped(step, *text));
            break;
        }
        *text = text_buffer_view(out);
    }
    return true;
}
