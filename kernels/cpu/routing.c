#include "kernels/cpu/routing.h"

#include <math.h>

static void find_scores(const Routing *routing, const float *logits, float *scores)
{
    if (routing->uses_sigmoid) {
        for (int32_t i = 0; i < routing->experts; i++)
            scores[i] = 1 / (1 + expf(-logits[i]));
        return;
    }
    float largest = -INFINITY, sum = 0;
    for (int32_t i = 0; i < routing->experts; i++)
        largest = fmaxf(largest, logits[i]);
    for (int32_t i = 0; i < routing->experts; i++)
        sum += scores[i] = expf(logits[i] - largest);
    for (int32_t i = 0; i < routing->experts; i++)
        scores[i] /= sum;
}

/* Closes the best open entry, and returns its number. NaN cannot keep it from finding one. */
static int32_t take_best(const float *ranks, bool *is_closed, int32_t count)
{
    int32_t best = 0;
    while (is_closed[best])
        best++;
    for (int32_t i = best + 1; i < count; i++)
        if (!is_closed[i] && ranks[i] > ranks[best])
            best = i;
    is_closed[best] = true;
    return best;
}

static float rank_group(const Routing *routing, const float *ranks, int32_t count)
{
    float best = -INFINITY, second = -INFINITY;
    for (int32_t i = 0; i < count; i++) {
        second = fmaxf(second, fminf(best, ranks[i]));
        best = fmaxf(best, ranks[i]);
    }
    return routing->ranks_groups_by_two ? best + second : best;
}

static void close_worse_groups(const Routing *routing, const float *ranks, bool *is_closed)
{
    int32_t group_experts = routing->experts / routing->groups;
    CHECK(group_experts > 0);
    float group_ranks[EXPERT_GROUPS_MAX] = {0};
    bool is_kept[EXPERT_GROUPS_MAX] = {false};
    for (int32_t group = 0; group < routing->groups; group++)
        group_ranks[group] = rank_group(routing, ranks + (size_t)group * group_experts, group_experts);
    for (int32_t i = 0; i < routing->kept_groups; i++)
        take_best(group_ranks, is_kept, routing->groups);
    for (int32_t i = 0; i < routing->experts; i++)
        is_closed[i] = !is_kept[i / group_experts];
}

void cpu_route(const Routing *routing, const float *logits, const float *correction_bias, Choice *choices)
{
    float scores[EXPERTS_MAX] = {0}, ranks[EXPERTS_MAX] = {0};
    bool is_closed[EXPERTS_MAX] = {false};
    find_scores(routing, logits, scores);
    for (int32_t i = 0; i < routing->experts; i++)
        ranks[i] = scores[i] + (correction_bias ? correction_bias[i] : 0);
    if (routing->kept_groups < routing->groups)
        close_worse_groups(routing, ranks, is_closed);

    float sum = 1e-20f;
    for (int32_t i = 0; i < routing->chosen; i++) {
        int32_t expert = take_best(ranks, is_closed, routing->experts);
        choices[i] = (Choice){expert, scores[expert]};
        sum += scores[expert];
    }
    for (int32_t i = 0; i < routing->chosen; i++)
        choices[i].weight *= routing->renormalizes ? routing->scale / sum : routing->scale;
}
