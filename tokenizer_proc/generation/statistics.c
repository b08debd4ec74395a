#include "tokenizer_proc/generation/statistics.h"

#include <math.h>

/* The first three are SGLang's buckets, so that its dashboards read the same. */
static const double first_token_bounds[HISTOGRAM_BOUNDS_MAX] = {.1, .2, .4, .6, .8, 1,   2,   4,   6,       8,
                                                                10, 20, 40, 60, 80, 100, 200, 400, INFINITY};
static const double request_bounds[HISTOGRAM_BOUNDS_MAX] = {
    .1, .2, .4, .6, .8, 1, 2, 4, 6, 8, 10, 20, 40, 60, 80, 100, 200, 400, 600, 1200, 1800, 2400, INFINITY};
static const double between_tokens_bounds[HISTOGRAM_BOUNDS_MAX] = {.002, .004, .006, .008, .01, .015, .02, .025,
                                                                   .03,  .035, .04,  .06,  .08, .1,   .2,  .4,
                                                                   .6,   .8,   1,    2,    4,   6,    8,   INFINITY};
static const double queued_bounds[HISTOGRAM_BOUNDS_MAX] = {.001, .01, .1, .2,  .5,  1,   2,    5,
                                                           10,   20,  50, 100, 200, 500, 1000, INFINITY};
static const double token_bounds[HISTOGRAM_BOUNDS_MAX] = {10,  30,  100, 300, 1e3, 3e3,
                                                          1e4, 3e4, 1e5, 3e5, 1e6, INFINITY};

void histogram_add(Histogram *histogram, double value, uint64_t times)
{
    size_t bucket = 0;
    while (value > histogram->bounds[bucket])
        bucket++;
    histogram->counts[bucket] += times;
    histogram->sum += value * (double)times;
}

Statistics statistics_empty(void)
{
    DeliveryStatistics delivery = {.first_token_seconds.bounds = first_token_bounds,
                                   .request_seconds.bounds = request_bounds};
    return (Statistics){.whole = delivery,
                        .streamed = delivery,
                        .between_tokens_seconds.bounds = between_tokens_bounds,
                        .queued_seconds.bounds = queued_bounds,
                        .prompt_tokens.bounds = token_bounds,
                        .generated_tokens.bounds = token_bounds};
}

static DeliveryStatistics *delivery_of(Statistics *statistics, const Choice *choice)
{
    return choice->request->is_streamed ? &statistics->streamed : &statistics->whole;
}

void statistics_count_tokens(Statistics *statistics, const Choice *choice, size_t count, double seconds)
{
    DeliveryStatistics *delivery = delivery_of(statistics, choice);
    delivery->generated_tokens += count;
    if (choice->tokens.count == count)
        histogram_add(&delivery->first_token_seconds, seconds, 1);
    else
        histogram_add(&statistics->between_tokens_seconds, seconds / (double)count, count);
}

void statistics_count_finish(Statistics *statistics, const Choice *choice)
{
    DeliveryStatistics *delivery = delivery_of(statistics, choice);
    delivery->requests++;
    delivery->prompt_tokens += choice->prompt->tokens.count;
    statistics->cached_tokens += choice->cached_tokens;
    statistics->aborted_requests += choice->finish == FINISH_ABORT;
    statistics->grammar_requests += choice->prompt->parameters.sampling.grammar != NULL;
    histogram_add(&delivery->request_seconds, choice->seconds, 1);
    histogram_add(&statistics->prompt_tokens, (double)choice->prompt->tokens.count, 1);
    histogram_add(&statistics->generated_tokens, (double)choice->tokens.count, 1);
}
