/* OP_LINEAR. Rows are packed a slab at a time. A task multiplies a block of the slab by a panel of the weight, and
 * applies the epilogue while the products are in the first cache. */
#include <string.h>

#include "common/arithmetic.h"
#include "kernels/cpu/cpu_ops.h"

enum {
    BLOCK_ROWS = 6 * PACKED_ROWS_MULTIPLE,
    SLAB_ROWS = 8 * BLOCK_ROWS,
};

typedef struct {
    const void *packed;
    int32_t first_row;
    int32_t rows;
    int32_t first_output;
    int32_t outputs;
} Task;

typedef float Products[BLOCK_ROWS][PANEL_OUTPUTS];

static size_t packed_row_bytes(const LinearOp *op)
{
    return ROUND_UP((size_t)op->weight->columns, PACKED_COLUMNS_MULTIPLE) * sizeof(float);
}

size_t cpu_linear_workspace_bytes(const LinearOp *op)
{
    return SLAB_ROWS * packed_row_bytes(op);
}

static int32_t output_width(const LinearOp *op)
{
    return op->epilogue == LINEAR_SWIGLU ? op->weight->rows / 2 : op->weight->rows;
}

static void multiply(const Routines *routines, const LinearOp *op, const Task *task, int32_t first_weight_row,
                     Products products)
{
    const Tensor *weight = op->weight;
    Panel panel = {
        .packed = task->packed,
        .rows = task->rows,
        .inputs = weight->columns,
        .weight = (const char *)weight->data + first_weight_row * tensor_row_bytes(weight),
        .dtype = weight->dtype,
        .outputs = task->outputs,
        .format = weight->format,
    };
    (weight->format.code ? routines->multiply_coded : routines->multiply)(products, &panel);
    if (!op->bias)
        return;
    const char *bias = (const char *)op->bias->data + first_weight_row * dtype_bytes(op->bias->dtype);
    for (int32_t row = 0; row < task->rows; row++)
        routines->add(products[row], bias, op->bias->dtype, task->outputs);
}

static void run_task(const Routines *routines, const LinearOp *op, const Task *task)
{
    _Alignas(64) Products products, ups;
    multiply(routines, op, task, task->first_output, products);
    if (op->epilogue == LINEAR_SWIGLU)
        multiply(routines, op, task, output_width(op) + task->first_output, ups);

    const Tensor *target = op->epilogue == LINEAR_RESIDUAL ? op->update.residual : op->out;
    for (int32_t row = 0; row < task->rows; row++) {
        float *out = float_row(target, task->first_row + row) + task->first_output;
        if (op->epilogue == LINEAR_SWIGLU)
            routines->swiglu(out, products[row], ups[row], task->outputs);
        else if (op->epilogue == LINEAR_RESIDUAL)
            routines->add(out, products[row], DTYPE_F32, task->outputs);
        else
            memcpy(out, products[row], task->outputs * sizeof *out);
    }
}

static void pack_rows(const Routines *routines, const Tensor *weight, void *packed, const float *in, int32_t rows)
{
    if (weight->format.ordered_rows)
        routines->pack_in_order(packed, in, rows, weight->columns,
                                (const int32_t *)((const char *)weight->data + tensor_order_offset(weight, 0)));
    else
        routines->pack(packed, in, rows, weight->columns, weight->format.code ? DTYPE_F32 : weight->dtype);
}

static void pack_slab(const CpuContext *context, const LinearOp *op, int32_t first_row, int32_t rows)
{
    const Tensor *weight = op->weight;
#pragma omp parallel for num_threads(rows > PACKED_ROWS_MULTIPLE ? threads_for(context, rows, weight->columns) : 1)
    for (int32_t row = 0; row < rows; row += PACKED_ROWS_MULTIPLE)
        pack_rows(context->routines, weight, (char *)context->workspace + row * packed_row_bytes(op),
                  float_row(op->in.values, first_row + row), MIN(PACKED_ROWS_MULTIPLE, rows - row));
}

static void multiply_slab(const CpuContext *context, const LinearOp *op, int32_t first_row, int32_t rows)
{
    int32_t width = output_width(op), blocks = DIVIDE_UP(rows, BLOCK_ROWS);
    /* Narrower panels give many threads even shares of a small weight. */
    bool is_small = blocks * width < 4 * PANEL_OUTPUTS * context->thread_count;
    int32_t panel_outputs = is_small ? PANEL_OUTPUTS / 2 : PANEL_OUTPUTS, panels = DIVIDE_UP(width, panel_outputs);
    int32_t block_rows = ROUND_UP(DIVIDE_UP(rows, blocks), PACKED_ROWS_MULTIPLE);
    /* A guided schedule hands out long runs of the weight, and still evens out a thread that lost its core. */
#pragma omp parallel for num_threads(context->thread_count) schedule(guided)
    for (int32_t i = 0; i < DIVIDE_UP(rows, block_rows) * panels; i++) {
        int32_t row = i / panels * block_rows, output = i % panels * panel_outputs;
        Task task = {
            .packed = (const char *)context->workspace + row * packed_row_bytes(op),
            .first_row = first_row + row,
            .rows = MIN(block_rows, rows - row),
            .first_output = output,
            .outputs = MIN(panel_outputs, width - output),
        };
        run_task(context->routines, op, &task);
    }
}

void cpu_linear(const CpuContext *context, const LinearOp *op, int32_t rows)
{
    for (int32_t first_row = 0; first_row < rows; first_row += SLAB_ROWS) {
        int32_t slab_rows = MIN(SLAB_ROWS, rows - first_row);
        pack_slab(context, op, first_row, slab_rows);
        multiply_slab(context, op, first_row, slab_rows);
    }
    if (op->epilogue == LINEAR_RESIDUAL && op->update.norm_weight)
        cpu_norm_residual(context, &op->update, rows);
}
