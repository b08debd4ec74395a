/* OP_SAMPLE, a row to a thread, with no sorting. */
#include <omp.h>
#include <string.h>

#include "common/arithmetic.h"
#include "kernels/cpu/cpu_ops.h"
#include "kernels/guess_path.h"

typedef struct {
    const Routines *routines;
    const Batch *batch;
    const LogitPass *pass;
    const LogitRow *row;
    float *logits;
    int32_t vocabulary_size;
} Sampler;

size_t cpu_sample_workspace_bytes(const CpuContext *context, const SampleOp *op)
{
    return (size_t)context->thread_count * op->vocabulary_size * sizeof(int32_t);
}

static int32_t token_at(const Batch *batch, const LogitRow *row, int32_t position)
{
    int32_t stored = path_stored_position(batch_row_path(batch, row->row), batch->row_position[row->row], position);
    return batch->kv_tokens[batch_kv_index(batch, row->slot, stored)];
}

static void penalize(const Sampler *sampler, int32_t *counts)
{
    const LogitRow *row = sampler->row;
    if (row->frequency_penalty == 0 && row->presence_penalty == 0 && row->repetition_penalty == 1)
        return;
    int32_t last = sampler->batch->row_position[row->row];
    memset(counts, 0, sampler->vocabulary_size * sizeof *counts);
    for (int32_t position = row->prompt_tokens; position <= last; position++) {
        int32_t token = token_at(sampler->batch, row, position);
        if (token < sampler->vocabulary_size)
            counts[token]++;
    }
    for (int32_t position = row->prompt_tokens; position <= last; position++) {
        int32_t token = token_at(sampler->batch, row, position);
        if (token >= sampler->vocabulary_size || counts[token] == 0)
            continue;
        float logit = sampler->logits[token];
        logit = logit > 0 ? logit / row->repetition_penalty : logit * row->repetition_penalty;
        sampler->logits[token] = logit - (row->frequency_penalty * counts[token] + row->presence_penalty);
        counts[token] = 0;
    }
}

static void apply_mask(const Sampler *sampler)
{
    int32_t size = sampler->vocabulary_size;
    const uint32_t *mask = sampler->pass->masks + (size_t)sampler->row->mask * DIVIDE_UP(size, 32);
    for (int32_t first = 0; first < size; first += 32) {
        uint32_t allowed = mask[first / 32];
        for (int32_t i = 0; allowed != UINT32_MAX && i < MIN(32, size - first); i++)
            if (!(allowed >> i & 1))
                sampler->logits[first + i] = -INFINITY;
    }
}

static void adjust(const Sampler *sampler, int32_t *counts)
{
    const LogitRow *row = sampler->row;
    penalize(sampler, counts);
    for (int32_t i = row->first_bias; i < row->first_bias + row->bias_count; i++)
        sampler->logits[sampler->pass->biases[i].token] += sampler->pass->biases[i].value;
    if (row->mask >= 0)
        apply_mask(sampler);
}

static Tail measure_above(const Sampler *sampler, float floor)
{
    return sampler->routines->measure_above(sampler->logits, sampler->vocabulary_size, floor);
}

/* The noise is fixed, so the best kept token is also the best of any wider set, once it is found to be kept. A token
 * that is not kept rules out all that are no likelier, which on average is half of the probability left. */
static int32_t draw(const Sampler *sampler, double total_mass)
{
    const LogitRow *row = sampler->row;
    if (row->temperature == 0 || row->min_p > 1)
        return sampler->routines->next_above(sampler->logits, 0, sampler->vocabulary_size, nextafterf(0, -1));

    uint64_t stream = sampling_stream(row->seed, sampler->batch->row_position[row->row]);
    float floor = row->min_p > 0 ? nextafterf(logf(row->min_p), -INFINITY) : -INFINITY;
    for (;;) {
        int32_t token = sampler->routines->draw_above(sampler->logits, sampler->vocabulary_size, floor, stream);
        floor = sampler->logits[token];
        if (floor == 0 || (row->top_k == 0 && row->top_p >= 1))
            return token;
        Tail likelier = measure_above(sampler, floor);
        bool in_top_k = row->top_k == 0 || likelier.count < row->top_k;
        if (in_top_k && (row->top_p >= 1 || likelier.mass < row->top_p * total_mass))
            return token;
    }
}

void cpu_rank_entry(TokenValue *top, int32_t count, TokenValue entry)
{
    int32_t place = count - 1;
    for (; place > 0 && top[place - 1].value < entry.value; place--)
        top[place] = top[place - 1];
    top[place] = entry;
}

static void find_top(const Sampler *sampler, TokenValue *top, int32_t count)
{
    const float *logits = sampler->logits;
    int32_t token = 0, size = sampler->vocabulary_size;
    for (; token < count; token++)
        cpu_rank_entry(top, token + 1, (TokenValue){token, logits[token]});
    for (; (token = sampler->routines->next_above(logits, token, size, top[count - 1].value)) < size; token++)
        cpu_rank_entry(top, count, (TokenValue){token, logits[token]});
}

static void write_scores(const Sampler *sampler, float log_total)
{
    const LogitRow *row = sampler->row;
    if (row->top_count + row->chosen_count == 0)
        return;
    TokenValue *scores = sampler->pass->scores + row->first_score;
    if (row->top_count > 0)
        find_top(sampler, scores, row->top_count);
    for (int32_t i = 0; i < row->chosen_count; i++) {
        int32_t token = sampler->pass->chosen_tokens[row->first_chosen + i];
        scores[row->top_count + i] = (TokenValue){token, sampler->logits[token]};
    }
    for (int32_t i = 0; i < row->top_count + row->chosen_count; i++)
        scores[i].value -= log_total;
}

static LogitResult sample_row(const Sampler *sampler, int32_t *counts)
{
    const LogitRow *row = sampler->row;
    if (sampler->pass->adjusts)
        adjust(sampler, counts);
    float temperature = row->temperature == 0 ? 1 : row->temperature;
    bool any_finite = sampler->routines->temper(sampler->logits, sampler->vocabulary_size, temperature);
    bool needs_total = any_finite && (row->scored || (row->top_p < 1 && row->temperature != 0));
    double total_mass = needs_total ? measure_above(sampler, -INFINITY).mass : 1;

    LogitResult result = {.token = row->token};
    if (row->token == TOKEN_DRAW) {
        result.token = any_finite ? draw(sampler, total_mass) : TOKEN_FAILED;
        sampler->batch->slot_token[row->slot] = any_finite ? result.token : 0;
    }
    if (row->scored) {
        float log_total = (float)log(total_mass);
        result.logprob = any_finite ? sampler->logits[result.token] - log_total : -INFINITY;
        write_scores(sampler, log_total);
    }
    return result;
}

void cpu_sample(const CpuContext *context, const SampleOp *op, const Launch *launch)
{
    const LogitPass *pass = launch->logits;
    int32_t size = op->vocabulary_size;
#pragma omp parallel for num_threads(threads_for(context, pass->row_count, size)) schedule(dynamic)
    for (int32_t i = 0; i < pass->row_count; i++) {
        Sampler sampler = {context->routines, launch->batch, pass, &pass->rows[i], float_row(op->logits, i), size};
        pass->results[i] = sample_row(&sampler, (int32_t *)context->workspace + (size_t)omp_get_thread_num() * size);
        if (pass->rows[i].echo)
            *pass->rows[i].echo = pass->results[i];
    }
}
