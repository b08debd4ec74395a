/* Running totals over all requests, for /metrics. */
#pragma once

#include "tokenizer_proc/generation/choice.h"

enum {
    HISTOGRAM_BOUNDS_MAX = 24,
};

typedef struct {
    const double *bounds; /* rising, and ending in INFINITY */
    uint64_t counts[HISTOGRAM_BOUNDS_MAX];
    double sum;
} Histogram;

void histogram_add(Histogram *histogram, double value, uint64_t times);

typedef struct {
    uint64_t requests;
    uint64_t prompt_tokens;
    uint64_t generated_tokens;
    Histogram first_token_seconds;
    Histogram request_seconds;
} DeliveryStatistics;

typedef struct {
    DeliveryStatistics whole;
    DeliveryStatistics streamed;
    uint64_t cached_tokens;
    uint64_t aborted_requests;
    uint64_t grammar_requests;
    Histogram between_tokens_seconds;
    Histogram queued_seconds;
    Histogram prompt_tokens;
    Histogram generated_tokens;
} Statistics;

Statistics statistics_empty(void);

/* The choice has just been given `count` tokens, `seconds` after its last ones or else after its request came. */
void statistics_count_tokens(Statistics *statistics, const Choice *choice, size_t count, double seconds);
void statistics_count_finish(Statistics *statistics, const Choice *choice);
