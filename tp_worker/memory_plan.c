#include "tp_worker/memory_plan.h"

#include <math.h>

#include "common/arithmetic.h"
#include "common/speculation.h"
#include "common/weight_codes.h"
#include "common/window_pages.h"
#include "dp_attention/layout.h"

#define GIB (1024.0 * 1024 * 1024)

enum {
    DEFAULT_PAGE_TOKENS = 16,
    PAGE_TOKENS_MAX = 1024,
    SLOTS_MAX = 1 << 16,
    ROWS_MAX = 1 << 20,
    LOGIT_ROWS_MIN = 64,
    LOGIT_ROWS_MAX = GUESS_STEP_ROWS_MAX,
    POOL_TOKENS_MAX = 1 << 24, /* the scheduler's bookkeeping grows with the pool */
};

typedef struct {
    double least_bytes; /* of a rank's share of the device */
    int32_t slots;
    int32_t rows;
    double static_fraction;
    double reserve_bytes; /* left free for graphs, and for kernels that load on first use */
} Tier;

static const Tier GPU_TIERS[] = {
    {60 * GIB, 512, 8192, 0.90, 1.5 * GIB},
    {30 * GIB, 256, 4096, 0.88, GIB},
    {10 * GIB, 128, 2048, 0.85, GIB},
    {0, 64, 1024, 0.80, 0.5 * GIB},
};
static const Tier CPU_TIER = {.slots = 64, .rows = 512};

static bool is_cpu(const MemoryPolicy *policy)
{
    return strcmp(policy->device->kind, "cpu") == 0;
}

static int32_t share_count(const MemoryPolicy *policy)
{
    return MAX(is_cpu(policy) ? policy->topology->host_shares : policy->topology->device_shares, 1);
}

static const Tier *find_tier(const MemoryPolicy *policy, size_t total_bytes)
{
    if (is_cpu(policy))
        return &CPU_TIER;
    const Tier *tier = GPU_TIERS;
    while ((double)total_bytes / share_count(policy) < tier->least_bytes)
        tier++;
    return tier;
}

static bool choose_page_tokens(const MemoryPolicy *policy, int32_t *page_tokens, Error *error)
{
    int32_t asked = policy->options->page_size, required = policy->device->page_tokens;
    if (required && asked && asked != required && policy->topology->rank == 0)
        log_warning("--page-size %d has no effect: this device's attention works on pages of %d tokens.", asked,
                    required);
    *page_tokens = required ? required : asked ? asked : DEFAULT_PAGE_TOKENS;
    if (*page_tokens > PAGE_TOKENS_MAX || (*page_tokens & (*page_tokens - 1)) != 0)
        return error_set(error, ERROR_BAD_REQUEST, "--page-size must be a power of two up to %d, got %d.",
                         PAGE_TOKENS_MAX, asked);
    return true;
}

static int32_t choose_rows(const Options *options, const Tier *tier)
{
    if (options->chunked_prefill_size > 0)
        return options->chunked_prefill_size;
    return options->chunked_prefill_size < 0 ? options->max_prefill_tokens : tier->rows;
}

/* Guesses, fetched KV and prompts that run whole take their pages from the one table. */
static int32_t choose_window_tokens(const MemoryPolicy *policy)
{
    const Options *options = policy->options;
    bool needs_one_table = options->disable_hybrid_swa_memory || speculation_of(options).kind != SPECULATION_NONE ||
                           mask_looks_ahead(policy->config->mask.rule) || options_is_disaggregated(options);
    return needs_one_table ? 0 : policy->config->window.tokens;
}

bool memory_plan_limits(const MemoryPolicy *policy, size_t total_bytes, BatchLimits *limits, Error *error)
{
    const Options *options = policy->options;
    const Tier *tier = find_tier(policy, total_bytes);
    if (!choose_page_tokens(policy, &limits->page_tokens, error))
        return false;
    limits->pages_per_slot = DIVIDE_UP(policy->config->context_tokens, limits->page_tokens);
    limits->window_tokens = choose_window_tokens(policy);
    limits->slots =
        options->max_running_requests > 0 ? layout_share_of(options, options->max_running_requests) : tier->slots;
    limits->rows = MAX(layout_share_of(options, choose_rows(options, tier)), limits->slots);
    if (encoder_is_bidirectional(&policy->config->encoder))
        limits->rows = MAX(limits->rows, policy->config->context_tokens);
    Speculation speculation = speculation_of(options);
    int64_t decode_rows = (int64_t)limits->slots * speculation_room(&speculation, speculation.depth);
    limits->logit_rows = (int32_t)MIN(MAX(decode_rows, LOGIT_ROWS_MIN), MIN(limits->rows, LOGIT_ROWS_MAX));

    int32_t most_slots = MIN(SLOTS_MAX, INT32_MAX / limits->pages_per_slot);
    if (limits->slots > most_slots)
        return error_set(error, ERROR_BAD_REQUEST,
                         "--max-running-requests can be at most %d with this context length and page size, got %d.",
                         most_slots, limits->slots);
    if ((int64_t)limits->rows * options_shard_count(options) > ROWS_MAX)
        return error_set(error, ERROR_BAD_REQUEST,
                         "A step can hold at most %d tokens, and --chunked-prefill-size asks for %ld.", ROWS_MAX,
                         (long)limits->rows * options_shard_count(options));
    return true;
}

/* As in SGLang, the fraction covers the weights and the pool. */
static double static_pool_bytes(const MemoryPolicy *policy, const MemoryUse *use, double fraction)
{
    return fraction * (double)use->total_bytes / share_count(policy) - (double)use->weight_bytes;
}

static double gpu_pool_bytes(const MemoryPolicy *policy, const MemoryUse *use)
{
    const Tier *tier = find_tier(policy, use->total_bytes);
    double asked = policy->options->mem_fraction_static;
    /* Workers that share a GPU start side by side, so what is free now may be another's. */
    double own_room = static_pool_bytes(policy, use, 1) - (double)use->working_bytes - tier->reserve_bytes;
    double free_room = (double)use->free_bytes / MIN(share_count(policy), policy->topology->rank_count);
    return fmin(static_pool_bytes(policy, use, asked > 0 ? asked : tier->static_fraction),
                fmin(own_room, free_room) - tier->reserve_bytes);
}

/* A host's memory is not Sluice's alone, and the prefix cache will in time touch all that it is given. */
static double cpu_pool_bytes(const MemoryPolicy *policy, const BatchLimits *limits, const MemoryUse *use)
{
    /* The host's other workers start side by side with this one, and have yet to touch their weights. */
    double others_bytes = (share_count(policy) - 1.0) * (double)(use->weight_bytes + use->working_bytes);
    double room = ((double)use->free_bytes - others_bytes) / share_count(policy);
    if (policy->options->mem_fraction_static > 0)
        return fmin(static_pool_bytes(policy, use, policy->options->mem_fraction_static), 0.9 * room);
    if (policy->options->max_total_tokens > 0)
        return 0.9 * room;
    double context_bytes = (limits->pages_per_slot + 1.0) * (double)(use->page_bytes + use->window_page_bytes);
    return fmin(fmin(fmax(2 * GIB, context_bytes), context_bytes * limits->slots), room / 2);
}

int32_t memory_plan_window_pages(const MemoryPolicy *policy, const BatchLimits *limits, int32_t page_count)
{
    if (!limits->window_tokens)
        return 0;
    /* Beyond what the running requests and two steps' prompts can hold, as much again serves the prefix cache. */
    double span = window_span_pages(limits->window_tokens, limits->page_tokens);
    double useful = 2 * (limits->slots * span + (double)STEPS_IN_FLIGHT_MAX * limits->rows / limits->page_tokens);
    double pages = fmax(fmin(policy->options->swa_full_tokens_ratio * (page_count - 1), useful), span);
    return (int32_t)fmin(pages + 1, page_count);
}

size_t memory_plan_pool_bytes(const MemoryPolicy *policy, const BatchLimits *limits, const MemoryUse *use,
                              int32_t page_count)
{
    return page_count * use->page_bytes + memory_plan_window_pages(policy, limits, page_count) * use->window_page_bytes;
}

static int32_t count_fitting_pages(const MemoryPolicy *policy, const BatchLimits *limits, const MemoryUse *use,
                                   double pool_bytes)
{
    int32_t count = 0;
    for (int32_t bit = 1 << 30; bit; bit >>= 1)
        if ((double)memory_plan_pool_bytes(policy, limits, use, count | bit) <= pool_bytes)
            count |= bit;
    return count;
}

bool memory_plan_pages(const MemoryPolicy *policy, const BatchLimits *limits, const MemoryUse *use, int32_t *page_count,
                       Error *error)
{
    double pool_bytes = is_cpu(policy) ? cpu_pool_bytes(policy, limits, use) : gpu_pool_bytes(policy, use);
    double fitting_pages = count_fitting_pages(policy, limits, use, pool_bytes) - 1;
    if (fitting_pages < 1)
        return error_set(error, ERROR_UNAVAILABLE,
                         "No memory is left for the KV cache on %s: of %.2f GiB, the weights take %.2f, working memory "
                         "takes %.2f, and %.2f is free. Raise --mem-fraction-static or --tp, or lower "
                         "--chunked-prefill-size.",
                         policy->device->name, use->total_bytes / GIB, use->weight_bytes / GIB,
                         use->working_bytes / GIB, use->free_bytes / GIB);
    int32_t asked_tokens = policy->options->max_total_tokens;
    int32_t wanted_pages = MAX((asked_tokens > 0 ? asked_tokens : POOL_TOKENS_MAX) / limits->page_tokens, 1);
    wanted_pages = MIN(wanted_pages, INT32_MAX / limits->page_tokens - 1);
    *page_count = (int32_t)fmin(fitting_pages, wanted_pages) + 1;
    if (asked_tokens > 0 && fitting_pages < wanted_pages)
        log_warning("--max-total-tokens %d does not fit in memory; the KV cache will hold %d.", asked_tokens,
                    (*page_count - 1) * limits->page_tokens);
    return true;
}

void memory_plan_log(const MemoryPolicy *policy, const BatchLimits *limits, const MemoryUse *use, int32_t page_count)
{
    LogLevel level = policy->topology->rank == 0 ? LOG_LEVEL_INFO : LOG_LEVEL_DEBUG;
    WeightCode code = policy->config->quantization.format.code;
    log_write(level, "Memory on %s: weights %.2f GiB (%s), KV cache %.2f GiB, working %.2f GiB, of %.1f GiB",
              policy->device->name, use->weight_bytes / GIB, code ? code_name(code) : dtype_name(policy->config->dtype),
              (double)memory_plan_pool_bytes(policy, limits, use, page_count) / GIB, use->working_bytes / GIB,
              use->total_bytes / GIB);
    log_write(level, "Room%s for %d tokens in pages of %d, %d running requests, %d tokens a step, a context of %d",
              options_shard_count(policy->options) > 1 ? " in each shard" : "", (page_count - 1) * limits->page_tokens,
              limits->page_tokens, limits->slots, limits->rows, policy->config->context_tokens);
    if (limits->window_tokens)
        log_write(level, "The layers with a window of %d tokens have their own room, for %d tokens",
                  limits->window_tokens,
                  (memory_plan_window_pages(policy, limits, page_count) - 1) * limits->page_tokens);
}
