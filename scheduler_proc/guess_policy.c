#include "scheduler_proc/guess_policy.h"

#include <math.h>

#include "common/arithmetic.h"

#define PROBE_SHARE 0.015    /* of the time, for guesses that are made only to see whether they would pay */
#define ROW_SHARE_MIN 0.001  /* noise can make a row seem free */
#define FIRST_HIT_RATE 0.6   /* before anything is known */
#define REQUEST_MEMORY 0.75F /* how much of a record outlasts a step */
#define SERVER_MEMORY 0.98F

enum {
    FREE_ROWS = 16,      /* until it is measured, reading the weights is taken to cost as much as this many rows */
    PLAIN_INTERVAL = 64, /* one step in so many makes no guesses, to keep its cost known */
    FIRST_PLAIN_STEP = 2,
};

static GuessCosts *costs_at(GuessPolicy *policy, int64_t streams)
{
    return &policy->costs[MIN((int32_t)(4 * log2((double)streams)), GUESS_COST_BUCKETS - 1)];
}

void guess_policy_begin_step(GuessPolicy *policy, int32_t streams)
{
    policy->least_depth = policy->most_depth = policy->speculation.depth;
    if (policy->is_fixed || streams == 0)
        return;
    GuessCosts *costs = costs_at(policy, streams);
    double row_share = costs->row_share > 0 ? costs->row_share : 1.0 / (streams + FREE_ROWS);
    policy->row_price = row_share * streams * fmax(policy->speedup, 1);
    policy->least_depth = 0;
    if (costs->planned_steps++ % PLAIN_INTERVAL == FIRST_PLAIN_STEP) {
        policy->most_depth = 0;
        return;
    }
    /* A measurement that was far too high must not put the next one off for long. */
    double probe_cost = fmin(row_share * streams, 1) * (speculation_rows(&policy->speculation, 1) - 1);
    policy->probe_credit += PROBE_SHARE;
    if (policy->probe_credit >= probe_cost) {
        policy->probe_credit = 0;
        policy->least_depth = 1;
    }
}

/* As if there had been one more trial, which went as expected. */
static double hit_rate(GuessRecord record, double expected)
{
    return (record.hits + expected) / (record.trials + 1);
}

int32_t guess_policy_depth(const GuessPolicy *policy, GuessRecord record)
{
    const Speculation *speculation = &policy->speculation;
    double rate = hit_rate(record, hit_rate(policy->record, FIRST_HIT_RATE)), chance = rate;
    int32_t depth = 0;
    for (; depth < policy->most_depth; depth++) {
        int32_t rows = speculation_rows(speculation, depth + 1) - speculation_rows(speculation, depth);
        if (depth >= policy->least_depth && chance <= rows * policy->row_price)
            break;
        chance *= rate;
    }
    return depth;
}

static void add_to_record(GuessRecord *record, float memory, int32_t depth, int32_t accepted)
{
    record->hits = record->hits * memory + (float)accepted;
    record->trials = record->trials * memory + (float)MIN(accepted + 1, depth);
}

void guess_policy_note_guesses(GuessPolicy *policy, GuessRecord *record, int32_t depth, int32_t accepted)
{
    add_to_record(record, REQUEST_MEMORY, depth, accepted);
    add_to_record(&policy->record, SERVER_MEMORY, depth, accepted);
}

/* A delay from elsewhere only ever lengthens a step, so a long one may move an estimate only so far. */
static void blend(double *estimate, double sample)
{
    *estimate = *estimate > 0 ? 0.75 * *estimate + 0.25 * fmin(sample, 2 * *estimate) : sample;
}

void guess_policy_note_step(GuessPolicy *policy, GuessOutcome outcome)
{
    if (outcome.streams == 0 || outcome.duration_ns <= 0)
        return;
    GuessCosts *costs = costs_at(policy, outcome.streams);
    int64_t guessed_rows = outcome.rows - outcome.streams;
    double duration_ns = (double)outcome.duration_ns;
    /* No plain step takes longer than one with guesses. */
    if (guessed_rows == 0 || duration_ns < costs->plain_ns)
        blend(&costs->plain_ns, duration_ns);
    if (costs->plain_ns == 0)
        return;
    double slowdown = duration_ns / costs->plain_ns;
    if (guessed_rows > 0)
        blend(&costs->row_share, fmax((slowdown - 1) / (double)guessed_rows, ROW_SHARE_MIN));
    blend(&policy->speedup, (double)outcome.tokens / (double)outcome.streams / slowdown);
}
