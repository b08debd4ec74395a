/* OP_EXPERTS. A slab of rows is routed, and then each expert in turn runs two linear ops over the rows that chose it.
 * A row's terms are therefore added in the order of the experts' numbers, whatever else is in the batch. */
#include <string.h>

#include "common/arithmetic.h"
#include "kernels/cpu/cpu_ops.h"
#include "kernels/cpu/routing.h"

enum {
    SLAB_ROWS = 2048,
    BATCH_ROWS = 288, /* of one expert at a time */
};

/* The rows that one expert is about to take. */
typedef struct {
    int32_t place; /* among the op's weights */
    int32_t count;
    int32_t rows[BATCH_ROWS]; /* in the slab */
    float weights[BATCH_ROWS];
} Gathered;

/* It follows the linear ops' part of the workspace. */
typedef struct {
    Tensor in;
    Tensor gates_and_ups; /* only for experts with biases */
    Tensor inner;
    Tensor out;
    Tensor sums;
    Tensor choices;
    size_t end_bytes;
} Layout;

static Tensor expert_weight(const ExpertsOp *op, const Tensor *all, int32_t place)
{
    Tensor weight = *all;
    weight.rows /= op->held_experts + op->shared_experts;
    if (place > 0)
        weight.data = (char *)weight.data + place * tensor_bytes(&weight);
    return weight;
}

static Tensor reserve(char *workspace, size_t *used_bytes, int32_t rows, int32_t columns)
{
    Tensor tensor = {workspace ? workspace + *used_bytes : NULL, DTYPE_F32, rows, .columns = columns};
    *used_bytes += ROUND_UP(tensor_bytes(&tensor), TENSOR_ALIGNMENT);
    return tensor;
}

static Layout lay_out(const ExpertsOp *op, char *workspace)
{
    int32_t hidden = op->gate_up->columns;
    const Tensor *wider = hidden > op->down->columns ? op->gate_up : op->down;
    size_t used_bytes = ROUND_UP(cpu_linear_workspace_bytes(&(LinearOp){.weight = wider}), TENSOR_ALIGNMENT);
    Layout layout;
    layout.in = reserve(workspace, &used_bytes, BATCH_ROWS, hidden);
    layout.gates_and_ups = reserve(workspace, &used_bytes, BATCH_ROWS, op->gate_up_bias ? 2 * op->down->columns : 0);
    layout.inner = reserve(workspace, &used_bytes, BATCH_ROWS, op->down->columns);
    layout.out = reserve(workspace, &used_bytes, BATCH_ROWS, hidden);
    layout.sums = reserve(workspace, &used_bytes, SLAB_ROWS, hidden);
    layout.choices =
        reserve(workspace, &used_bytes, SLAB_ROWS, op->routing.chosen * (int32_t)(sizeof(Choice) / sizeof(float)));
    layout.end_bytes = used_bytes;
    return layout;
}

size_t cpu_experts_workspace_bytes(const ExpertsOp *op)
{
    return lay_out(op, NULL).end_bytes;
}

typedef struct {
    const CpuContext *context;
    const ExpertsOp *op;
    Layout layout;
    int32_t first_row;
    int32_t rows;
} Slab;

static Choice *choices_of(const Slab *slab, int32_t row)
{
    return (Choice *)slab->layout.choices.data + (size_t)row * slab->op->routing.chosen;
}

static void route_slab(const Slab *slab)
{
    const ExpertsOp *op = slab->op;
    const Tensor *sums = &slab->layout.sums;
#pragma omp parallel for num_threads(threads_for(slab->context, slab->rows, sums->columns))
    for (int32_t row = 0; row < slab->rows; row++) {
        cpu_route(&op->routing, float_row(op->logits, slab->first_row + row),
                  op->correction_bias ? op->correction_bias->data : NULL, choices_of(slab, row));
        if (op->addend)
            memcpy(float_row(sums, row), float_row(op->addend, slab->first_row + row), tensor_row_bytes(sums));
        else
            memset(float_row(sums, row), 0, tensor_row_bytes(sums));
    }
}

/* From the layout's `in` to its `out`. */
static void multiply_by_expert(const Slab *slab, int32_t place, int32_t rows)
{
    const ExpertsOp *op = slab->op;
    const Layout *layout = &slab->layout;
    Tensor gate_up = expert_weight(op, op->gate_up, place), down = expert_weight(op, op->down, place), biases[2];
    LinearOp first = {.in.values = &layout->in, .weight = &gate_up, .epilogue = LINEAR_SWIGLU, .out = &layout->inner};
    LinearOp second = {.in.values = &layout->inner, .weight = &down, .out = &layout->out};
    if (op->gate_up_bias) {
        biases[0] = expert_weight(op, op->gate_up_bias, place);
        biases[1] = expert_weight(op, op->down_bias, place);
        first = (LinearOp){first.in, &gate_up, &biases[0], LINEAR_STORE, .out = &layout->gates_and_ups};
        second.bias = &biases[1];
    }
    cpu_linear(slab->context, &first, rows);
    if (op->gate_up_bias)
        cpu_pointwise(slab->context,
                      &(PointwiseOp){{POINTWISE_CLAMPED_SWIGLU, op->gate_limit}, first.out, &layout->inner}, rows);
    cpu_linear(slab->context, &second, rows);
}

static void run_expert(const Slab *slab, const Gathered *gathered)
{
    const Layout *layout = &slab->layout;
    int32_t hidden = layout->in.columns;
#pragma omp parallel for num_threads(threads_for(slab->context, gathered->count, hidden))
    for (int32_t i = 0; i < gathered->count; i++)
        memcpy(float_row(&layout->in, i), float_row(slab->op->in.values, slab->first_row + gathered->rows[i]),
               tensor_row_bytes(&layout->in));

    multiply_by_expert(slab, gathered->place, gathered->count);

#pragma omp parallel for num_threads(threads_for(slab->context, gathered->count, hidden))
    for (int32_t i = 0; i < gathered->count; i++) {
        float *sum = float_row(&layout->sums, gathered->rows[i]), weight = gathered->weights[i];
        const float *term = float_row(&layout->out, i);
#pragma omp simd
        for (int32_t column = 0; column < hidden; column++)
            sum[column] += weight * term[column];
    }
}

static bool find_weight(const Slab *slab, int32_t row, int32_t place, float *weight)
{
    const ExpertsOp *op = slab->op;
    *weight = 1;
    if (place >= op->held_experts)
        return true;
    const Choice *choices = choices_of(slab, row);
    for (int32_t i = 0; i < op->routing.chosen; i++) {
        *weight = choices[i].weight;
        if (choices[i].expert == op->first_expert + place)
            return true;
    }
    return false;
}

static void run_rows_of_expert(const Slab *slab, int32_t place)
{
    Gathered gathered;
    gathered.place = place;
    for (int32_t row = 0; row < slab->rows;) {
        for (gathered.count = 0; row < slab->rows && gathered.count < BATCH_ROWS; row++)
            if (find_weight(slab, row, place, &gathered.weights[gathered.count]))
                gathered.rows[gathered.count++] = row;
        if (gathered.count > 0)
            run_expert(slab, &gathered);
    }
}

static void finish_slab(const Slab *slab)
{
    const ExpertsOp *op = slab->op;
    const Tensor *sums = &slab->layout.sums;
#pragma omp parallel for num_threads(threads_for(slab->context, slab->rows, sums->columns))
    for (int32_t row = 0; row < slab->rows; row++) {
        if (op->out)
            memcpy(float_row(op->out, slab->first_row + row), float_row(sums, row), tensor_row_bytes(sums));
        else
            slab->context->routines->add(float_row(op->update.residual, slab->first_row + row), float_row(sums, row),
                                         DTYPE_F32, sums->columns);
    }
}

void cpu_experts(const CpuContext *context, const ExpertsOp *op, int32_t rows)
{
    for (int32_t first_row = 0; first_row < rows; first_row += SLAB_ROWS) {
        Slab slab = {context, op, lay_out(op, context->workspace), first_row, MIN(SLAB_ROWS, rows - first_row)};
        route_slab(&slab);
        for (int32_t place = 0; place < op->held_experts + op->shared_experts; place++)
            run_rows_of_expert(&slab, place);
        finish_slab(&slab);
    }
    if (!op->out && op->update.norm_weight)
        cpu_norm_residual(context, &op->update, rows);
}
