#include "common/speculation.h"

#include <string.h>

#include "common/arithmetic.h"
#include "common/memory.h"

enum {
    DEFAULT_DEPTH = 3,
    DEFAULT_TREE_NODES = 8,
    DEFAULT_NGRAM_NODES = 12,
};

static SpeculationKind kind_of(const char *algorithm)
{
    static const struct {
        const char *name;
        SpeculationKind kind;
    } KINDS[] = {{"NGRAM", SPECULATION_NGRAM},
                 {"STANDALONE", SPECULATION_STANDALONE},
                 {"EAGLE", SPECULATION_EAGLE},
                 {"NEXTN", SPECULATION_EAGLE},
                 {"EAGLE3", SPECULATION_EAGLE3}};
    for (size_t i = 0; algorithm && i < COUNT_OF(KINDS); i++)
        if (strcmp(algorithm, KINDS[i].name) == 0)
            return KINDS[i].kind;
    return SPECULATION_NONE;
}

static Speculation chain_of(SpeculationKind kind, int32_t depth)
{
    return (Speculation){kind, depth, .branches = 1, .nodes = depth + 1};
}

Speculation speculation_of(const Options *options)
{
    SpeculationKind kind = kind_of(options->speculative_algorithm);
    int32_t depth = options->speculative_num_steps, nodes = options->speculative_num_draft_tokens;
    if (kind == SPECULATION_NONE)
        return (Speculation){0};
    if (kind == SPECULATION_NGRAM)
        return chain_of(kind, nodes ? nodes - 1 : depth ? depth : DEFAULT_NGRAM_NODES - 1);
    if (options->speculative_eagle_topk <= 1)
        return chain_of(kind, depth ? depth : nodes ? nodes - 1 : DEFAULT_DEPTH);
    nodes = nodes ? nodes : DEFAULT_TREE_NODES;
    return (Speculation){kind, MIN(depth ? depth : DEFAULT_DEPTH, nodes - 1), options->speculative_eagle_topk, nodes};
}

static bool check_at_most(const char *flag, int32_t value, int32_t most, Error *error)
{
    return value <= most ||
           error_set(error, ERROR_BAD_REQUEST, "--speculative-%s can be at most %d, got %d.", flag, most, value);
}

static bool check_sizes(const Options *options, Error *error)
{
    if (!check_at_most("num-steps", options->speculative_num_steps, GUESS_NODES_MAX - 1, error) ||
        !check_at_most("num-draft-tokens", options->speculative_num_draft_tokens, GUESS_NODES_MAX, error) ||
        !check_at_most("eagle-topk", options->speculative_eagle_topk, GUESS_BRANCHES_MAX, error))
        return false;
    if (options->speculative_num_draft_tokens == 1)
        return error_set(error, ERROR_BAD_REQUEST,
                         "--speculative-num-draft-tokens counts the last token drawn, so it must be at least 2.");
    Speculation speculation = speculation_of(options);
    return check_at_most("num-steps, with this --speculative-eagle-topk,", speculation.depth,
                         GUESS_NODES_MAX / MAX(speculation.branches, 1) + 1, error);
}

bool speculation_check(const Options *options, Error *error)
{
    SpeculationKind kind = kind_of(options->speculative_algorithm);
    bool has_path = options->speculative_draft_model_path != NULL;
    if (has_path && kind <= SPECULATION_NGRAM)
        return error_set(error, ERROR_BAD_REQUEST,
                         "--speculative-draft-model-path needs --speculative-algorithm EAGLE, EAGLE3, NEXTN or "
                         "STANDALONE.");
    if (!has_path && (kind == SPECULATION_STANDALONE || kind == SPECULATION_EAGLE3))
        return error_set(error, ERROR_BAD_REQUEST, "--speculative-algorithm %s needs --speculative-draft-model-path.",
                         options->speculative_algorithm);
    return kind == SPECULATION_NONE || check_sizes(options, error);
}

bool speculation_has_dummy_draft(const Options *options)
{
    const char *format = options->speculative_draft_load_format;
    return options->dry_run || strcmp(format ? format : options->load_format, "dummy") == 0;
}

int32_t speculation_candidates(const Speculation *speculation, int32_t depth)
{
    return speculation->branches * (1 + (depth - 1) * speculation->branches);
}

int32_t speculation_rows(const Speculation *speculation, int32_t depth)
{
    if (depth == 0)
        return 1;
    int32_t share = DIVIDE_UP((speculation->nodes - 1) * depth, speculation->depth);
    return 1 + MIN(share, speculation_candidates(speculation, depth));
}

int32_t speculation_room(const Speculation *speculation, int32_t depth)
{
    return MAX(speculation_rows(speculation, depth), 1 + speculation->branches * (depth - 1));
}
