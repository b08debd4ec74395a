#include "bench/dataset.h"

#include <ctype.h>

#include "bench/sharegpt.h"
#include "common/arithmetic.h"
#include "common/json_writer.h"
#include "common/log.h"
#include "tokenizer_proc/text/tokenizer.h"

enum {
    PROMPTS_MAX = 1 << 20,
    LENGTH_MAX = 1 << 24,
    WORDS_MIN = 64,
    SHAREGPT_TOKENS_MIN = 2,
    WARM_UP_INPUT_TOKENS = 256,
    WARM_UP_OUTPUT_TOKENS = 16,
};

struct Dataset {
    const DatasetSettings *settings;
    Tokenizer *tokenizer;
    ChatTemplate *chat_template;
    BenchRandom random;
    ARRAY(Text) words;
    Exchanges exchanges;
    int32_t special_tokens; /* that the tokenizer puts around a prompt */
    TokenIds ids;           /* of the text last counted */
    TextBuffer text;        /* the prompt being made */
    Arena arena;
};

void dataset_add_flags(DatasetSettings *settings, CommandFlags *flags)
{
    *settings = (DatasetSettings){
        .prompt_count = 1000,
        .random_input_tokens = 1024,
        .random_output_tokens = 1024,
        .group_count = 64,
        .prompts_per_group = 16,
        .prefix_tokens = 2048,
        .question_tokens = 128,
        .group_output_tokens = 256,
        .seed = 42,
    };
#define LENGTH(member) .integer = &settings->member, .lowest = 1, .highest = LENGTH_MAX
    const CommandFlag table[] = {
        {"dataset-name", "Default: sharegpt with --dataset-path, and random without.", .string = &settings->name,
         .choices = "random|random-ids|generated-shared-prefix|sharegpt"},
        {"dataset-path", "A file of conversations in ShareGPT's form.", .string = &settings->path},
        {"num-prompts", "Prompts from random or sharegpt.", .integer = &settings->prompt_count, .lowest = 1,
         .highest = PROMPTS_MAX},
        {"sharegpt-output-len", "Output tokens, instead of as many as the recorded answer has.",
         LENGTH(sharegpt_output_tokens)},
        {"sharegpt-context-len", "Leave out conversations with more tokens than this.",
         LENGTH(sharegpt_context_tokens)},
        {"random-input-len", "The most input tokens.", LENGTH(random_input_tokens)},
        {"random-output-len", "The most output tokens.", LENGTH(random_output_tokens)},
        {"random-range-ratio", "The fewest tokens, as a share of the most: 0 by default, and 1 for fixed lengths.",
         .real = &settings->random_range_ratio, .highest = 1},
        {"gsp-num-groups", "Shared prefixes.", LENGTH(group_count)},
        {"gsp-prompts-per-group", "Prompts that share each prefix.", LENGTH(prompts_per_group)},
        {"gsp-system-prompt-len", "Tokens in a shared prefix.", LENGTH(prefix_tokens)},
        {"gsp-question-len", "Tokens after the shared prefix.", LENGTH(question_tokens)},
        {"gsp-output-len", "Output tokens.", LENGTH(group_output_tokens)},
        {"prompt-suffix", "Text to add to each prompt.", .string = &settings->suffix},
        {"apply-chat-template", "Send each prompt as a user's turn.", .is_on = &settings->applies_chat_template},
        {"seed", "Fixes the prompts and the arrival times.", .integer = &settings->seed},
    };
#undef LENGTH
    command_flags_add(flags, table, COUNT_OF(table));
}

const char *dataset_name(const Dataset *dataset)
{
    const DatasetSettings *settings = dataset->settings;
    return settings->name ? settings->name : settings->path ? "sharegpt" : "random";
}

static bool is_named(const Dataset *dataset, const char *name)
{
    return strcmp(dataset_name(dataset), name) == 0;
}

static bool count_tokens(Dataset *dataset, Text text, bool with_special_tokens, int32_t *count, Error *error)
{
    dataset->ids.count = 0;
    bool ok = tokenizer_encode(dataset->tokenizer, text, with_special_tokens, &dataset->ids, error);
    *count = (int32_t)dataset->ids.count;
    return ok;
}

static bool is_word(Text bytes)
{
    for (size_t i = 1; i < bytes.length; i++)
        if (!islower((unsigned char)bytes.bytes[i]))
            return false;
    return bytes.length > 1 && bytes.bytes[0] == ' ';
}

/* Arbitrary tokens would come back from the server's tokenizer as a different number of tokens. Words do not. */
static void collect_words(Dataset *dataset)
{
    for (int32_t id = 0; id < tokenizer_size(dataset->tokenizer); id++)
        if (is_word(tokenizer_token_bytes(dataset->tokenizer, id)))
            array_push(&dataset->words, tokenizer_token_bytes(dataset->tokenizer, id));
    if (dataset->words.count < WORDS_MIN)
        for (int letter = 'a'; letter <= 'z'; letter++)
            array_push(&dataset->words, text_of(arena_format(&dataset->arena, " %c", letter)));
}

static bool check_settings(const Dataset *dataset, Error *error)
{
    const DatasetSettings *settings = dataset->settings;
    if (is_named(dataset, "sharegpt") && !settings->path)
        return error_set(error, ERROR_BAD_REQUEST, "--dataset-name sharegpt needs --dataset-path.");
    if ((int64_t)settings->group_count * settings->prompts_per_group > PROMPTS_MAX)
        return error_set(error, ERROR_BAD_REQUEST, "--gsp-num-groups times --gsp-prompts-per-group is more than %d.",
                         PROMPTS_MAX);
    if (settings->path && !is_named(dataset, "sharegpt"))
        log_warning("--dataset-path has no effect: %s makes up its own text.", dataset_name(dataset));
    return true;
}

static bool load(Dataset *dataset, const ChatTemplateSource *source, Error *error)
{
    dataset->tokenizer = tokenizer_load(source->folder, error);
    if (!dataset->tokenizer || !count_tokens(dataset, TEXT(""), true, &dataset->special_tokens, error))
        return false;
    collect_words(dataset);
    if (dataset->settings->applies_chat_template) {
        dataset->chat_template = chat_template_load(source, error);
        if (!dataset->chat_template || !chat_template_check(dataset->chat_template, error))
            return false;
    }
    return !is_named(dataset, "sharegpt") ||
           sharegpt_read(dataset->settings->path, &dataset->exchanges, &dataset->arena, error);
}

Dataset *dataset_open(const DatasetSettings *settings, HubRequest tokenizer, ChatTemplateSource chat_template,
                      Error *error)
{
    Dataset *dataset = NEW(Dataset);
    dataset->settings = settings;
    dataset->random.state = (uint64_t)settings->seed;
    char *folder = check_settings(dataset, error) ? hub_resolve(&tokenizer, error) : NULL;
    chat_template.folder = folder;
    bool ok = folder && load(dataset, &chat_template, error);
    free(folder);
    if (ok)
        return dataset;
    dataset_close(dataset);
    return NULL;
}

void dataset_close(Dataset *dataset)
{
    if (!dataset)
        return;
    if (dataset->chat_template)
        chat_template_destroy(dataset->chat_template);
    tokenizer_destroy(dataset->tokenizer);
    free(dataset->words.items);
    free(dataset->exchanges.items);
    free(dataset->ids.items);
    text_buffer_release(&dataset->text);
    arena_release(&dataset->arena);
    free(dataset);
}

void workload_release(Workload *workload)
{
    free(workload->prompts.items);
    arena_release(&workload->arena);
    *workload = (Workload){0};
}

/* Adds random words to the prompt being made, and cuts it at `total_tokens`. */
static bool fill_with_words(Dataset *dataset, int32_t new_tokens, int32_t total_tokens, Error *error)
{
    for (int32_t i = 0; i < new_tokens; i++)
        text_buffer_append(&dataset->text,
                           dataset->words.items[bench_random_below(&dataset->random, dataset->words.count)]);
    int32_t count;
    if (!count_tokens(dataset, text_buffer_view(&dataset->text), false, &count, error))
        return false;
    if (count > total_tokens) {
        text_buffer_truncate(&dataset->text, 0);
        tokenizer_decode(dataset->tokenizer, dataset->ids.items, (size_t)total_tokens, false, &dataset->text);
    }
    return true;
}

static bool make_random_text(Dataset *dataset, int32_t tokens, Error *error)
{
    text_buffer_truncate(&dataset->text, 0);
    tokens = MAX(1, tokens - dataset->special_tokens);
    return fill_with_words(dataset, tokens, tokens, error);
}

static bool render_as_turn(Dataset *dataset, Error *error)
{
    TextBuffer json = {0};
    JsonWriter writer = {.out = &json};
    json_begin_array(&writer, NULL);
    json_begin_object(&writer, NULL);
    json_write_string(&writer, "role", "user");
    json_write_text(&writer, "content", text_buffer_view(&dataset->text));
    json_end_object(&writer);
    json_end_array(&writer);
    Json *messages;
    text_buffer_truncate(&dataset->text, 0);
    bool ok = json_parse(text_buffer_view(&json), &messages, error) &&
              chat_template_render(dataset->chat_template,
                                   &(Conversation){.messages = messages, .add_generation_prompt = true}, &dataset->text,
                                   error);
    json_release(messages);
    text_buffer_release(&json);
    return ok;
}

/* Finishes the prompt being made. Its text lasts until the next one is begun. */
static bool finish_prompt(Dataset *dataset, int32_t output_tokens, Prompt *prompt, Error *error)
{
    if (dataset->settings->suffix)
        text_buffer_append_string(&dataset->text, dataset->settings->suffix);
    if (dataset->chat_template && !render_as_turn(dataset, error))
        return false;
    Text text = text_buffer_view(&dataset->text);
    Text bos = tokenizer_token_spelling(dataset->tokenizer, tokenizer_bos_id(dataset->tokenizer));
    if (dataset->special_tokens && text_starts_with(text, bos)) /* the server would add a second one */
        text = text_slice(text, bos.length, text.length);
    *prompt = (Prompt){.text = text, .output_tokens = output_tokens};
    return count_tokens(dataset, text, true, &prompt->input_tokens, error);
}

static void keep_prompt(Workload *workload, Prompt prompt)
{
    prompt.text = arena_text(&workload->arena, prompt.text);
    array_push(&workload->prompts, prompt);
}

static bool add_prompt(Dataset *dataset, int32_t output_tokens, Workload *workload, Error *error)
{
    Prompt prompt;
    if (!finish_prompt(dataset, output_tokens, &prompt, error))
        return false;
    keep_prompt(workload, prompt);
    return true;
}

static int32_t draw_length(Dataset *dataset, int32_t most)
{
    int32_t fewest = MAX(1, (int32_t)(most * dataset->settings->random_range_ratio));
    return fewest + (int32_t)bench_random_below(&dataset->random, (size_t)(most - fewest) + 1);
}

static bool draw_random(Dataset *dataset, Workload *workload, Error *error)
{
    const DatasetSettings *settings = dataset->settings;
    for (int32_t i = 0; i < settings->prompt_count; i++)
        if (!make_random_text(dataset, draw_length(dataset, settings->random_input_tokens), error) ||
            !add_prompt(dataset, draw_length(dataset, settings->random_output_tokens), workload, error))
            return false;
    return true;
}

static bool draw_group(Dataset *dataset, Workload *workload, Error *error)
{
    const DatasetSettings *settings = dataset->settings;
    if (!make_random_text(dataset, settings->prefix_tokens, error))
        return false;
    Text prefix = arena_text(&workload->arena, text_buffer_view(&dataset->text));
    int32_t total_tokens = MAX(1, settings->prefix_tokens - dataset->special_tokens) + settings->question_tokens;
    for (int32_t i = 0; i < settings->prompts_per_group; i++) {
        text_buffer_truncate(&dataset->text, 0);
        text_buffer_append(&dataset->text, prefix);
        if (!fill_with_words(dataset, settings->question_tokens, total_tokens, error) ||
            !add_prompt(dataset, settings->group_output_tokens, workload, error))
            return false;
    }
    return true;
}

static bool draw_shared_prefixes(Dataset *dataset, Workload *workload, Error *error)
{
    for (int32_t i = 0; i < dataset->settings->group_count; i++)
        if (!draw_group(dataset, workload, error))
            return false;
    Prompt *prompts = workload->prompts.items;
    for (size_t left = workload->prompts.count; left > 1; left--) {
        size_t pick = bench_random_below(&dataset->random, left);
        Prompt picked = prompts[pick];
        prompts[pick] = prompts[left - 1];
        prompts[left - 1] = picked;
    }
    return true;
}

static bool add_exchange(Dataset *dataset, Exchange exchange, Workload *workload, Error *error)
{
    int32_t output_tokens = dataset->settings->sharegpt_output_tokens,
            limit = dataset->settings->sharegpt_context_tokens;
    bool is_recorded = !output_tokens;
    text_buffer_truncate(&dataset->text, 0);
    text_buffer_append(&dataset->text, exchange.question);
    Prompt prompt;
    if ((is_recorded && !count_tokens(dataset, exchange.answer, true, &output_tokens, error)) ||
        !finish_prompt(dataset, output_tokens, &prompt, error))
        return false;
    bool is_short = prompt.input_tokens < SHAREGPT_TOKENS_MIN || (is_recorded && output_tokens < SHAREGPT_TOKENS_MIN);
    if (!is_short && (!limit || prompt.input_tokens + output_tokens <= limit))
        keep_prompt(workload, prompt);
    return true;
}

/* What is drawn leaves the dataset. */
static bool draw_sharegpt(Dataset *dataset, Workload *workload, Error *error)
{
    const DatasetSettings *settings = dataset->settings;
    Exchanges *exchanges = &dataset->exchanges;
    while (exchanges->count && workload->prompts.count < (size_t)settings->prompt_count) {
        size_t pick = bench_random_below(&dataset->random, exchanges->count);
        Exchange exchange = exchanges->items[pick];
        exchanges->items[pick] = exchanges->items[--exchanges->count];
        if (!add_exchange(dataset, exchange, workload, error))
            return false;
    }
    if (!workload->prompts.count)
        return error_set(error, ERROR_BAD_REQUEST, "%s has no unused conversation of a fitting length.",
                         settings->path);
    if (workload->prompts.count < (size_t)settings->prompt_count)
        log_warning("%s gives only %zu of the %d prompts.", settings->path, workload->prompts.count,
                    settings->prompt_count);
    return true;
}

bool dataset_draw(Dataset *dataset, Workload *workload, Error *error)
{
    if (is_named(dataset, "sharegpt"))
        return draw_sharegpt(dataset, workload, error);
    if (is_named(dataset, "generated-shared-prefix"))
        return draw_shared_prefixes(dataset, workload, error);
    return draw_random(dataset, workload, error);
}

bool dataset_draw_warm_up(Dataset *dataset, const Workload *measured, int32_t count, Workload *workload, Error *error)
{
    Prompt longest = {0};
    for (size_t i = 0; i < measured->prompts.count; i++)
        if (measured->prompts.items[i].input_tokens > longest.input_tokens)
            longest = measured->prompts.items[i];
    Prompt prompt = {.input_tokens = MIN(longest.input_tokens, WARM_UP_INPUT_TOKENS),
                     .output_tokens = MIN(longest.output_tokens, WARM_UP_OUTPUT_TOKENS)};

    /* The measured prompts are the same with and without a warm-up. */
    BenchRandom measured_random = dataset->random;
    dataset->random.state = ~dataset->random.state;
    bool ok = true;
    for (size_t i = 0; ok && i < MIN((size_t)count, measured->prompts.count); i++) {
        ok = make_random_text(dataset, prompt.input_tokens, error);
        prompt.text = text_buffer_view(&dataset->text);
        keep_prompt(workload, prompt);
    }
    dataset->random = measured_random;
    return ok;
}
