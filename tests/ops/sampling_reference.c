#include "tests/ops/sampling_reference.h"

#include "common/memory.h"

static double adjusted_logit(const SamplingInput *input, int32_t token, int32_t count, double bias)
{
    double logit = input->logits[token];
    if (isnan(logit) || (input->mask && !(input->mask[token / 32] >> token % 32 & 1)))
        return -INFINITY;
    const LogitRow *row = &input->row;
    if (count > 0) {
        logit = logit > 0 ? logit / row->repetition_penalty : logit * row->repetition_penalty;
        logit -= (double)row->frequency_penalty * count + row->presence_penalty;
    }
    return (logit + bias) / (row->temperature == 0 ? 1 : row->temperature);
}

static void compute_logprobs(Distribution *distribution, const SamplingInput *input)
{
    int32_t size = input->vocabulary_size, *counts = NEW_ARRAY(int32_t, size);
    double *values = distribution->logprobs, largest = -INFINITY, magnitude = 0, total = 0;
    for (int32_t i = 0; i < input->generated_count; i++)
        counts[input->generated[i]]++;
    for (int32_t i = 0; i < input->row.bias_count; i++)
        values[input->biases[i].token] = input->biases[i].value;
    for (int32_t token = 0; token < size; token++) {
        values[token] = adjusted_logit(input, token, counts[token], values[token]);
        largest = fmax(largest, values[token]);
        magnitude = isfinite(values[token]) ? fmax(magnitude, fabs(values[token])) : magnitude;
    }
    for (int32_t token = 0; token < size; token++)
        total += exp(values[token] - largest);
    for (int32_t token = 0; token < size && isfinite(largest); token++)
        values[token] -= largest + log(total);
    /* Up to 8 roundings at the size of the largest logit, and the f32 sum of the whole vocabulary. */
    distribution->error = 0x1p-21 * magnitude + 0x1p-16;
    free(counts);
}

static int compare_ranked(const void *left, const void *right)
{
    const Ranked *a = left, *b = right;
    return a->logprob != b->logprob ? (a->logprob < b->logprob ? 1 : -1) : a->token - b->token;
}

/* `slack` moves the limits on probability outwards, or inwards if it is negative. */
static int32_t count_kept(const Ranked *ranked, const SamplingInput *input, double slack)
{
    const LogitRow *row = &input->row;
    double mass = 0;
    int32_t kept = 0;
    for (; kept < input->vocabulary_size && isfinite(ranked[kept].logprob); mass += exp(ranked[kept++].logprob)) {
        if (kept == 0 || ranked[kept].logprob == ranked[kept - 1].logprob)
            continue;
        if ((row->top_k > 0 && kept >= row->top_k) || (row->top_p < 1 && mass >= row->top_p + slack) ||
            ranked[kept].logprob - ranked[0].logprob + slack < log((double)row->min_p))
            break;
    }
    return kept;
}

Distribution distribution_compute(const SamplingInput *input)
{
    int32_t size = input->vocabulary_size;
    Distribution distribution = {.logprobs = NEW_ARRAY(double, size), .ranked = NEW_ARRAY(Ranked, size)};
    compute_logprobs(&distribution, input);
    for (int32_t token = 0; token < size; token++)
        distribution.ranked[token] = (Ranked){distribution.logprobs[token], token};
    qsort(distribution.ranked, size, sizeof(Ranked), compare_ranked);
    distribution.surely_kept = count_kept(distribution.ranked, input, -distribution.error);
    distribution.possibly_kept = count_kept(distribution.ranked, input, distribution.error);
    return distribution;
}

void distribution_release(Distribution *distribution)
{
    free(distribution->logprobs);
    free(distribution->ranked);
}
