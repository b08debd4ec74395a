#include "tests/ops/experts_reference.h"

#include <math.h>

#include "common/memory.h"
#include "tests/ops/reference.h"

static int32_t place_of(const double *ranks, int32_t count, int32_t entry)
{
    int32_t place = 0;
    for (int32_t i = 0; i < count; i++)
        place += ranks[i] > ranks[entry] || (ranks[i] == ranks[entry] && i < entry);
    return place;
}

static double rank_at(const double *ranks, int32_t count, int32_t place)
{
    for (int32_t i = 0; i < count; i++)
        if (place_of(ranks, count, i) == place)
            return ranks[i];
    return -INFINITY;
}

static double gap_after(const double *ranks, int32_t count, int32_t places)
{
    return rank_at(ranks, count, places - 1) - rank_at(ranks, count, places);
}

double reference_route(double *weights, const Routing *routing, const float *logits, const float *correction_bias)
{
    int32_t count = routing->experts, group_experts = count / routing->groups;
    CHECK(group_experts > 0);
    double ranks[EXPERTS_MAX] = {0}, group_ranks[EXPERT_GROUPS_MAX] = {0}, total = 0, chosen_total = 0;
    for (int32_t i = 0; i < count; i++)
        total += exp((double)logits[i]);
    for (int32_t i = 0; i < count; i++) {
        double power = exp((double)logits[i]);
        weights[i] = power / (routing->uses_sigmoid ? 1 + power : total);
        ranks[i] = weights[i] + (correction_bias ? correction_bias[i] : 0);
    }
    for (int32_t group = 0; group < routing->groups; group++)
        for (int32_t place = 0; place < 1 + routing->ranks_groups_by_two; place++)
            group_ranks[group] += rank_at(ranks + (size_t)group * group_experts, group_experts, place);
    for (int32_t i = 0; i < count; i++)
        if (place_of(group_ranks, routing->groups, i / group_experts) >= routing->kept_groups)
            ranks[i] = -INFINITY;
    for (int32_t i = 0; i < count; i++)
        chosen_total += weights[i] = place_of(ranks, count, i) < routing->chosen ? weights[i] : 0;
    for (int32_t i = 0; i < count; i++)
        weights[i] *= routing->scale / (routing->renormalizes ? chosen_total : 1);
    return fmin(gap_after(group_ranks, routing->groups, routing->kept_groups),
                gap_after(ranks, count, routing->chosen));
}

void reference_expert(double *sums, double *variances, const ReferenceExpert *expert, const double *in, double weight)
{
    size_t hidden = expert->hidden_width, width = expert->width;
    double *inner = NEW_ARRAY(double, width), *deviations = NEW_ARRAY(double, width);
    for (size_t i = 0; i < width; i++) {
        Dot gate = reference_dot(in, expert->gate_up + i * hidden, expert->hidden_width);
        Dot up = reference_dot(in, expert->gate_up + (width + i) * hidden, expert->hidden_width);
        inner[i] = reference_silu(gate.sum) * up.sum;
        /* The slope of silu is at most 1.1. */
        deviations[i] = hypot(inner[i], hypot(1.1 * gate.spread * up.sum, reference_silu(gate.sum) * up.spread));
    }
    for (size_t i = 0; i < hidden; i++) {
        double out = reference_dot(inner, expert->down + i * width, expert->width).sum;
        double spread = reference_dot(deviations, expert->down + i * width, expert->width).spread;
        sums[i] += weight * out;
        variances[i] += weight * weight * (spread * spread + out * out);
    }
    free(inner);
    free(deviations);
}
