/* The prompts that `bench offline` and `bench serve` send. A seed fixes them. */
#pragma once

#include "bench/random.h"
#include "common/arena.h"
#include "common/command_flags.h"
#include "launch/hub/hub.h"
#include "tokenizer_proc/template/chat_template.h"

typedef struct {
    const char *name; /* NULL means sharegpt if there is a path, and random if not */
    const char *path;
    int32_t prompt_count;
    int32_t sharegpt_output_tokens;
    int32_t sharegpt_context_tokens;
    int32_t random_input_tokens;
    int32_t random_output_tokens;
    double random_range_ratio;
    int32_t group_count;
    int32_t prompts_per_group;
    int32_t prefix_tokens;
    int32_t question_tokens;
    int32_t group_output_tokens;
    const char *suffix;
    bool applies_chat_template;
    int32_t seed;
} DatasetSettings;

typedef struct {
    Text text;
    int32_t input_tokens; /* by our tokenizer, special tokens included */
    int32_t output_tokens;
} Prompt;

/* Empty when zeroed. */
typedef struct {
    ARRAY(Prompt) prompts;
    Arena arena;
} Workload;

typedef struct Dataset Dataset;

/* Also sets the defaults. */
void dataset_add_flags(DatasetSettings *settings, CommandFlags *flags);

/* Borrows the settings. The source's folder is filled in from `tokenizer`. */
Dataset *dataset_open(const DatasetSettings *settings, HubRequest tokenizer, ChatTemplateSource chat_template,
                      Error *error);
void dataset_close(Dataset *dataset);

const char *dataset_name(const Dataset *dataset);

/* Each call draws afresh, so a later run does not find an earlier one's prompts in the server's cache. */
bool dataset_draw(Dataset *dataset, Workload *workload, Error *error);
/* Up to `count` short random prompts, none longer than the longest in `measured`. */
bool dataset_draw_warm_up(Dataset *dataset, const Workload *measured, int32_t count, Workload *workload, Error *error);

void workload_release(Workload *workload);
