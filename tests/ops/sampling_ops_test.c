/* OP_SAMPLE: each rule of sampling.h against the exact token and scores, and against the distribution of many draws. */
#include <string.h>

#include "tests/ops/sampling_reference.h"
#include "tests/ops/step.h"

typedef enum {
    LOGITS_SPREAD,
    LOGITS_NEARLY_FLAT,
    LOGITS_COARSE, /* many ties, at the top too */
    LOGITS_EQUAL,
    LOGITS_HOLED, /* NaN and -infinity among them */
    LOGITS_NONE_FINITE,
} Logits;

typedef enum {
    MASK_NONE,
    MASK_HALF,
    MASK_LAST_TOKEN,
    MASK_EVERYTHING,
} Mask;

/* A zero leaves a control off. */
typedef struct {
    const char *name;
    float temperature;
    int32_t top_k;
    float top_p, min_p;
    float frequency, presence, repetition;
    int32_t bias_count;
    Mask mask;
    Logits logits;
    bool given, scored;
    int32_t top_count, chosen_count;
    bool statistical;
} Rule;

static const Rule rules[] = {
    {.name = "greedy"},
    {"greedy ties", .logits = LOGITS_COARSE},
    {"greedy over equals", .logits = LOGITS_EQUAL, .scored = true, .top_count = 3},
    {"greedy with holes", .logits = LOGITS_HOLED},
    {"greedy ignores truncation", .top_k = 5, .top_p = 0.3f, .min_p = 0.5f},
    {"greedy with penalties", .frequency = 1.5f, .presence = 2, .repetition = 1.5f, .scored = true, .top_count = 20},
    {"greedy with a mask", .mask = MASK_HALF},
    {"nothing finite, greedy", .logits = LOGITS_NONE_FINITE},
    {"nothing finite", 1, 5, 0.5f, .logits = LOGITS_NONE_FINITE},
    {"temperature 1", 1, .statistical = true},
    {"cold", 0.4f, .statistical = true},
    {"hot", 2.5f, .scored = true, .statistical = true},
    {"nearly frozen", .temperature = 0.001f},
    {"flat", 1, .logits = LOGITS_NEARLY_FLAT, .statistical = true},
    {"holes", 1, 0, 0.9f, .logits = LOGITS_HOLED, .scored = true, .top_count = 5},
    {"top-k 1", 1, 1, .logits = LOGITS_NEARLY_FLAT},
    {"top-k 12", 1.5f, 12, .statistical = true},
    {"top-k with ties", 3, 40, .logits = LOGITS_COARSE, .statistical = true},
    {"top-k past the vocabulary", 1, 1 << 20, .logits = LOGITS_SPREAD},
    {"top-p", 1, 0, 0.7f, .statistical = true},
    {"top-p over flat logits", 1, 0, 0.1f, .logits = LOGITS_NEARLY_FLAT},
    {"tiny top-p", 1, 0, 1e-9f, .logits = LOGITS_COARSE},
    {"top-p over equals", 1, 3, 0.2f, .logits = LOGITS_EQUAL},
    {"min-p", 1.5f, .min_p = 0.1f, .statistical = true},
    {"min-p 1", 1, .min_p = 1, .logits = LOGITS_COARSE},
    {"all limits", 1.2f, 50, 0.6f, 0.02f, .scored = true, .top_count = 128, .statistical = true},
    {"frequency", 1, .frequency = 0.6f, .scored = true, .top_count = 30, .statistical = true},
    {"presence", 1, .presence = -1.5f, .scored = true, .top_count = 30, .statistical = true},
    {"repetition", 1, .repetition = 1.4f, .scored = true, .chosen_count = 40, .statistical = true},
    {"biases", 0.8f, .bias_count = 300, .scored = true, .top_count = 8, .statistical = true},
    {"a mask", 1, .mask = MASK_HALF, .scored = true, .chosen_count = 9, .statistical = true},
    {"one token allowed", 1, 4, 0.5f, .mask = MASK_LAST_TOKEN, .scored = true, .top_count = 4},
    {"no token allowed", 1, .mask = MASK_EVERYTHING},
    {"everything", 0.9f, 200, 0.95f, 0.001f, 0.4f, 0.3f, 1.2f, 20, MASK_HALF, .scored = true, .top_count = 10,
     .chosen_count = 128, .statistical = true},
    {"a given token", .given = true, .scored = true},
    {"a given token, with ties", 0.5f, 1, .logits = LOGITS_COARSE, .given = true, .scored = true, .top_count = 100,
     .chosen_count = 3},
};

enum {
    RULES = COUNT_OF(rules),
    SLOTS = 128,
    PROMPT_TOKENS = 50,
    HISTORY = 70, /* tokens in each slot, so that the generated ones cross a page's edge */
    BIASES_MAX = 300,
    SCORES_MAX = 256,
    MASK_WORDS_MAX = 151936 / 32,
    UNTOUCHED = -7,
};

/* A rule with its inputs. */
typedef struct {
    const Rule *rule;
    SamplingInput input;
    float *logits;
    int32_t history[HISTORY], chosen[SCORES_MAX];
    TokenValue biases[BIASES_MAX];
    uint32_t mask[MASK_WORDS_MAX];
    Distribution expected;
} Subject;

typedef struct {
    Rig *rig;
    int32_t vocabulary_size;
    Array *logits;
    Op begin, sample;
    LogitPass pass;
    Subject subjects[RULES];

    const Subject *in_slot[SLOTS];
    LogitRow rows[SLOTS];
    LogitResult results[SLOTS];
    TokenValue scores[SLOTS * SCORES_MAX];
} Head;

static float make_logit(Rig *rig, Logits kind)
{
    float bell = -1.5f;
    for (int term = 0; term < 3; term++)
        bell += rig_random(rig, 1 << 24) * 0x1p-24f;
    switch (kind) {
    case LOGITS_NEARLY_FLAT:
        return bell / 4;
    case LOGITS_COARSE:
        return fminf(roundf(bell * 6), 6);
    case LOGITS_EQUAL:
        return -3;
    case LOGITS_HOLED:
        if (rig_random(rig, 2))
            return bell * 6;
        __attribute__((fallthrough));
    case LOGITS_NONE_FINITE:
        return rig_random(rig, 2) ? NAN : -INFINITY;
    default:
        return bell * 6;
    }
}

/* Most are likely, so that a penalty shows in what is drawn; the rest have logits of either sign. */
static int32_t pick_token(Rig *rig, const float *logits, int32_t size)
{
    int32_t best = (int32_t)rig_random(rig, size);
    for (int32_t tries = rig_random(rig, 4) ? 500 : 0; tries > 0; tries--) {
        int32_t token = (int32_t)rig_random(rig, size);
        best = logits[token] > logits[best] ? token : best;
    }
    return best;
}

static void make_subject(Rig *rig, Subject *subject, const Rule *rule, int32_t size)
{
    subject->rule = rule;
    subject->logits = NEW_ARRAY(float, size);
    for (int32_t token = 0; token < size; token++)
        subject->logits[token] = make_logit(rig, rule->logits);
    for (int32_t i = 0; i < HISTORY; i++) {
        bool repeats = i > PROMPT_TOKENS + 2 && i % 3 == 1;
        subject->history[i] = repeats ? subject->history[i - 3] : pick_token(rig, subject->logits, size);
    }
    for (int32_t i = 0; i < rule->chosen_count; i++)
        subject->chosen[i] = subject->history[(HISTORY - 1 - i % HISTORY)];
    for (int32_t i = 0; i < rule->bias_count; i++)
        subject->biases[i] = (TokenValue){size - 1 - 3 * i, i == 1 ? -INFINITY : rig_random(rig, 9000) / 1000.0f - 3};
    for (int32_t word = 0; rule->mask == MASK_HALF && word < DIVIDE_UP(size, 32); word++)
        subject->mask[word] = word % 5 == 0 ? UINT32_MAX : rig_random(rig, UINT32_MAX);
    if (rule->mask == MASK_LAST_TOKEN) /* the bits past the vocabulary are set too */
        subject->mask[(size - 1) / 32] = UINT32_MAX << (size - 1) % 32;

    LogitRow row = {
        .token = rule->given ? (int32_t)rig_random(rig, size) : TOKEN_DRAW,
        .temperature = rule->temperature,
        .top_k = rule->top_k,
        .top_p = rule->top_p ? rule->top_p : 1,
        .min_p = rule->min_p,
        .prompt_tokens = PROMPT_TOKENS,
        .frequency_penalty = rule->frequency,
        .presence_penalty = rule->presence,
        .repetition_penalty = rule->repetition ? rule->repetition : 1,
        .bias_count = rule->bias_count,
        .scored = rule->scored,
        .top_count = rule->top_count,
        .chosen_count = rule->chosen_count,
    };
    subject->input = (SamplingInput){row,
                                     size,
                                     subject->logits,
                                     subject->history + PROMPT_TOKENS,
                                     HISTORY - PROMPT_TOKENS,
                                     subject->biases,
                                     rule->mask ? subject->mask : NULL};
}

static Head *open_head(const Device *device, int32_t size, int32_t most_rows)
{
    Head *head = NEW(Head);
    Rig *rig = head->rig = rig_open(device, (BackendConfig){.dtype = DTYPE_BF16}, "vocabulary of %d", size);
    head->vocabulary_size = size;
    head->logits = rig_array(rig, DTYPE_F32, most_rows, ROUND_UP(size, 8));
    head->begin = (Op){.kind = OP_BEGIN_STEP, .label = "begin"};
    head->sample = (Op){OP_SAMPLE, "sample", .sample = {tensor_of(head->logits), size}};
    int32_t page_tokens = rig_page_tokens(rig, 16), pages = DIVIDE_UP(HISTORY, page_tokens);
    rig_prepare(rig, (OpList){&head->begin, 1}, (OpList){&head->sample, 1},
                (BatchLimits){.rows = SLOTS * HISTORY, SLOTS, most_rows, page_tokens, pages}, 1 + SLOTS * pages);
    head->pass = (LogitPass){
        .rows = rig_allocate(rig, sizeof head->rows),
        .biases = rig_allocate(rig, sizeof(TokenValue) * SLOTS * BIASES_MAX),
        .masks = rig_allocate(rig, sizeof(uint32_t) * SLOTS * MASK_WORDS_MAX),
        .chosen_tokens = rig_allocate(rig, sizeof(int32_t) * SLOTS * SCORES_MAX),
        .results = rig_allocate(rig, sizeof head->results),
        .scores = rig_allocate(rig, sizeof head->scores),
    };
    for (size_t i = 0; i < RULES; i++)
        make_subject(rig, &head->subjects[i], &rules[i], size);
#pragma omp parallel for schedule(dynamic)
    for (size_t i = 0; i < RULES; i++)
        head->subjects[i].expected = distribution_compute(&head->subjects[i].input);
    return head;
}

static int close_head(Head *head)
{
    for (size_t i = 0; i < RULES; i++) {
        free(head->subjects[i].logits);
        distribution_release(&head->subjects[i].expected);
    }
    int failures = rig_close(head->rig);
    free(head);
    return failures;
}

static void load_row(Head *head, int32_t slot)
{
    const Subject *subject = head->in_slot[slot];
    const Rule *rule = subject->rule;
    LogitPass *pass = &head->pass;
    LogitRow *row = &head->rows[slot];
    *row = subject->input.row;
    row->slot = slot;
    row->row = (slot + 1) * HISTORY - 1;
    row->first_bias = slot * BIASES_MAX;
    row->first_chosen = row->first_score = slot * SCORES_MAX;
    row->mask = rule->mask ? slot : -1;

    size_t size = head->vocabulary_size, words = DIVIDE_UP(size, 32), columns = head->logits->tensor.columns;
    rig_write(head->rig, pass->biases + row->first_bias, subject->biases, row->bias_count * sizeof(TokenValue));
    rig_write(head->rig, pass->chosen_tokens + row->first_chosen, subject->chosen, row->chosen_count * sizeof(int32_t));
    rig_write(head->rig, pass->masks + slot * words, subject->mask, rule->mask ? words * sizeof(uint32_t) : 0);
    float *logits = memcpy(head->logits->given + slot * columns, subject->logits, size * sizeof(float));
    for (size_t padding = size; padding < columns; padding++)
        logits[padding] = 1000;

    pass->adjusts |= rule->frequency || rule->presence || rule->repetition || rule->bias_count || rule->mask;
    pass->truncates |= rule->top_k || rule->top_p || rule->min_p;
    pass->scores_rows |= rule->scored;
}

/* Gives the first `count` slots the history and the logits of their subjects. */
static void load_slots(Head *head, int32_t count)
{
    Rig *rig = head->rig;
    head->pass.row_count = count;
    head->pass.adjusts = head->pass.truncates = head->pass.scores_rows = false;
    Step step = {0};
    int32_t pages = rig->batch.limits.pages_per_slot;
    for (int32_t slot = 0; slot < count; slot++) {
        step_assign_pages(&step, slot, 1 + (SLOTS - 1 - slot) * pages, pages);
        step_add(&step, slot, 0, head->in_slot[slot]->history, HISTORY);
        load_row(head, slot);
    }
    rig_run(rig, (OpList){&head->begin, 1}, &(Launch){&rig->batch, .shape = step_send(rig, &step)}, NULL);
}

static void draw_with_new_seeds(Head *head)
{
    Rig *rig = head->rig;
    int32_t count = head->pass.row_count;
    for (int32_t slot = 0; slot < count; slot++)
        head->rows[slot].seed = (uint64_t)rig_random(rig, UINT32_MAX) << 32 | rig_random(rig, UINT32_MAX);
    rig_write(rig, head->pass.rows, head->rows, count * sizeof(LogitRow));
    array_send(rig, head->logits, count, count);
    rig_run(rig, (OpList){&head->sample, 1}, &(Launch){&rig->batch, {.rows = count}, .logits = &head->pass}, NULL);
    rig_read(rig, head->results, head->pass.results, count * sizeof(LogitResult));
}

/* Whether no token that is surely kept beats `token` by more than f32's error, in the logits or in the noise. */
static bool is_best_draw(const Distribution *expected, uint64_t seed, int32_t token, int32_t *best_token)
{
    uint64_t stream = sampling_stream(seed, HISTORY - 1);
    double best = -INFINITY;
    for (int32_t i = 0; i < expected->surely_kept; i++) {
        double noisy = expected->ranked[i].logprob + sampling_noise(stream, expected->ranked[i].token);
        if (noisy > best) {
            best = noisy;
            *best_token = expected->ranked[i].token;
        }
    }
    return expected->logprobs[token] >= expected->ranked[expected->possibly_kept - 1].logprob &&
           expected->logprobs[token] + sampling_noise(stream, token) >= best - 2 * expected->error;
}

static bool check_token(const Head *head, int32_t slot, int32_t slot_token)
{
    const Subject *subject = head->in_slot[slot];
    const Distribution *expected = &subject->expected;
    const LogitRow *row = &head->rows[slot];
    int32_t token = head->results[slot].token;
    int32_t wanted = row->token >= 0 ? row->token : expected->possibly_kept ? expected->ranked[0].token : TOKEN_FAILED;
    bool is_random = row->token == TOKEN_DRAW && row->temperature > 0 && wanted != TOKEN_FAILED;
    bool is_right =
        is_random ? token >= 0 && token < head->vocabulary_size && is_best_draw(expected, row->seed, token, &wanted)
                  : token == wanted;
    if (!is_right)
        rig_fail(head->rig, "%s: the token is %d, not %d", subject->rule->name, token, wanted);
    if (slot_token != (row->token >= 0 ? UNTOUCHED : MAX(token, 0)))
        rig_fail(head->rig, "%s: the slot table has %d after token %d", subject->rule->name, slot_token, token);
    return is_right;
}

/* Tokens whose scores are nearly equal may come in either order, but exact equals go by id. */
static void check_scores(const Head *head, int32_t slot)
{
    const Subject *subject = head->in_slot[slot];
    const Distribution *expected = &subject->expected;
    const LogitRow *row = &head->rows[slot];
    const char *name = subject->rule->name;
    LogitResult result = head->results[slot];
    expect_close(head->rig, name, slot, 0, result.logprob, expected->logprobs[result.token], expected->error);
    for (int32_t i = 0; i < row->top_count + row->chosen_count; i++) {
        TokenValue score = head->scores[row->first_score + i];
        int32_t wanted = i < row->top_count ? expected->ranked[i].token : subject->chosen[i - row->top_count];
        expect_close(head->rig, name, slot, 1 + i, score.value, expected->logprobs[wanted], expected->error);
        bool is_token = score.token >= 0 && score.token < head->vocabulary_size;
        double gap = is_token ? fabs(expected->logprobs[score.token] - expected->logprobs[wanted]) : INFINITY;
        bool may_swap = i < row->top_count && (isnan(gap) || (gap > 0 && gap <= expected->error));
        if (score.token != wanted && !may_swap)
            rig_fail(head->rig, "%s: score %d is of token %d, not %d", name, i, score.token, wanted);
    }
}

static void draw_and_check(Head *head)
{
    Rig *rig = head->rig;
    int32_t count = head->pass.row_count, slot_tokens[SLOTS];
    for (int32_t slot = 0; slot < SLOTS; slot++)
        slot_tokens[slot] = UNTOUCHED;
    rig_write(rig, rig->batch.slot_token, slot_tokens, sizeof slot_tokens);
    size_t score_bytes = sizeof(TokenValue) * count * SCORES_MAX;
    rig_write(rig, head->pass.scores, memset(head->scores, 0xff, score_bytes), score_bytes);
    draw_with_new_seeds(head);
    rig_read(rig, slot_tokens, rig->batch.slot_token, sizeof slot_tokens);
    rig_read(rig, head->scores, head->pass.scores, score_bytes);
#pragma omp parallel for schedule(dynamic)
    for (int32_t slot = 0; slot < count; slot++)
        if (check_token(head, slot, slot_tokens[slot]) && head->rows[slot].scored)
            check_scores(head, slot);
}

static int check_rules(const Device *device, int32_t vocabulary_size, int32_t copies)
{
    Head *head = open_head(device, vocabulary_size, MAX(RULES, copies));
    for (int32_t i = 0; i < RULES; i++) {
        int32_t count = i % 2 ? 1 + copies / 2 : copies;
        rig_situation(head->rig, "%d rows of one rule", count);
        for (int32_t slot = 0; slot < count; slot++)
            head->in_slot[slot] = &head->subjects[i];
        load_slots(head, count);
        draw_and_check(head);
    }
    rig_situation(head->rig, "all rules in one pass");
    for (int32_t slot = 0; slot < RULES; slot++)
        head->in_slot[slot] = &head->subjects[slot];
    load_slots(head, RULES);
    draw_and_check(head);
    draw_and_check(head);
    return close_head(head);
}

static void test_rules_over_a_small_vocabulary(void **state)
{
    const Device *device = *state;
    assert_int_equal(check_rules(device, 1001, device->quick ? 2 : SLOTS), 0);
}

static void test_rules_over_a_large_vocabulary(void **state)
{
    const Device *device = *state;
    assert_int_equal(check_rules(device, device->quick ? 20011 : 151936, 1), 0);
}

/* Pearson's test, over bins of neighbouring ranks that each expect 20 draws or more. The seeds are fixed, and a right
 * sampler would exceed the limit for about one choice of them in a million. */
static void check_frequencies(Rig *rig, const Distribution *expected, const int32_t *counts, int32_t draws)
{
    double kept_mass = 0, statistic = 0, bin_expected = 0, bin_found = 0;
    int32_t bins = 0, kept_draws = 0;
    for (int32_t i = 0; i < expected->possibly_kept; i++)
        kept_mass += exp(expected->ranked[i].logprob);
    double draws_left = draws;
    for (int32_t i = 0; i < expected->possibly_kept; i++) {
        double share = draws * exp(expected->ranked[i].logprob) / kept_mass;
        draws_left -= share;
        bin_expected += share;
        bin_found += counts[expected->ranked[i].token];
        kept_draws += counts[expected->ranked[i].token];
        if ((bin_expected >= 20 && draws_left >= 20) || i == expected->possibly_kept - 1) {
            statistic += pow(bin_found - bin_expected, 2) / bin_expected;
            bin_expected = bin_found = 0;
            bins++;
        }
    }
    double variance = 2.0 / (9 * (bins - 1)), limit = (bins - 1) * pow(1 - variance + 4.75 * sqrt(variance), 3);
    if (kept_draws != draws || bins < 3 || statistic > limit)
        rig_fail(rig, "%d of %d draws are kept tokens, and chi-squared is %.1f over %d bins, with a limit of %.1f",
                 kept_draws, draws, statistic, bins, limit);
}

static void test_draws_follow_the_distribution(void **state)
{
    enum {
        VOCABULARY = 1001
    };
    const Device *device = *state;
    int32_t passes = device->quick ? 4 : 80;
    Head *head = open_head(device, VOCABULARY, SLOTS);
    for (const Subject *subject = head->subjects; subject < head->subjects + RULES; subject++) {
        if (!subject->rule->statistical)
            continue;
        rig_situation(head->rig, "%s", subject->rule->name);
        for (int32_t slot = 0; slot < SLOTS; slot++)
            head->in_slot[slot] = subject;
        load_slots(head, SLOTS);
        for (int32_t slot = 0; slot < SLOTS; slot++)
            head->rows[slot].scored = head->pass.scores_rows = false;
        int32_t counts[VOCABULARY] = {0};
        for (int32_t pass = 0; pass < passes; pass++) {
            draw_with_new_seeds(head);
            for (const LogitResult *result = head->results; result < head->results + SLOTS; result++)
                if (result->token >= 0 && result->token < VOCABULARY)
                    counts[result->token]++;
        }
        check_frequencies(head->rig, &subject->expected, counts, passes * SLOTS);
    }
    assert_int_equal(close_head(head), 0);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_rules_over_a_small_vocabulary),
        cmocka_unit_test(test_rules_over_a_large_vocabulary),
        cmocka_unit_test(test_draws_follow_the_distribution),
    };
    return run_op_tests(argc, argv, tests, COUNT_OF(tests));
}
