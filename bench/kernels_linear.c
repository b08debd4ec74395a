/* The matrix products of a decoder, chained as they are in a step, because each one fetches its weights while the
 * one before it still runs. */
#include "bench/kernels_rig.h"
#include "common/arena.h"
#include "common/arithmetic.h"
#include "common/memory.h"

typedef struct {
    const char *name;
    int32_t width;
    int32_t qkv_width;
    int32_t attention_width;
    int32_t mlp_width;
} LayerShape;

static const LayerShape LAYERS[] = {
    {"0.6B", 1024, 4096, 2048, 3072},
    {"1B", 2048, 3072, 2048, 8192},
    {"8B", 4096, 6144, 4096, 14336},
};

static const int32_t ROW_COUNTS[] = {1, 8, 32, 64, 128, 256, 8192};

enum {
    LAYER_PRODUCTS = 4,
};

static void measure(KernelRig *rig, const LayerShape *layer, int32_t rows, DType dtype, Arena *arena)
{
    const DType activation = kernel_rig_activation_dtype(rig);
    const Normed normed = {kernel_rig_tensor(rig, activation, rows, layer->width, 1),
                           kernel_rig_tensor(rig, DTYPE_F32, rows, NORM_PARTS, 0), 1e-5f};
    const ResidualUpdate update = {kernel_rig_tensor(rig, DTYPE_F32, rows, layer->width, 1),
                                   kernel_rig_tensor(rig, dtype, 1, layer->width, 1), normed};
    const Tensor *qkv = kernel_rig_tensor(rig, activation, rows, layer->qkv_width, 1);
    const Tensor *attended = kernel_rig_tensor(rig, activation, rows, layer->attention_width, 1);
    const Tensor *inner = kernel_rig_tensor(rig, activation, rows, layer->mlp_width, 1);
    const LinearOp products[LAYER_PRODUCTS] = {
        {.in = normed, .epilogue = LINEAR_STORE, .out = qkv},
        {.in = {.values = attended}, .epilogue = LINEAR_RESIDUAL, .update = update},
        {.in = normed, .epilogue = LINEAR_SWIGLU, .out = inner, .feeds_products = true},
        {.in = {.values = inner}, .epilogue = LINEAR_RESIDUAL, .update = update},
    };
    const int32_t outputs[LAYER_PRODUCTS] = {layer->qkv_width, layer->width, 2 * layer->mlp_width, layer->width};

    const double weights = (double)layer->width * (layer->qkv_width + layer->attention_width + 3 * layer->mlp_width);
    const KernelWork work = {.bytes = weights * kernel_rig_weight_bytes(rig), .flops = 2 * weights * rows};
    const int32_t repeats = MAX(2, kernel_rig_repeats(work.bytes));
    const size_t count = (size_t)repeats * LAYER_PRODUCTS;
    Op *ops = ARENA_ARRAY(arena, Op, count);
    for (size_t i = 0; i < count; i++) {
        ops[i] = (Op){.kind = OP_LINEAR, .label = "linear", .linear = products[i % LAYER_PRODUCTS]};
        ops[i].linear.weight = kernel_rig_weight(rig, outputs[i % LAYER_PRODUCTS], ops[i].linear.in.values->columns);
    }
    const Batch batch = {.limits = {.rows = rows, .slots = 1, .logit_rows = 1, .page_tokens = 64, .pages_per_slot = 1}};
    kernel_rig_measure(rig, (OpList){ops, LAYER_PRODUCTS}, (OpList){ops, count}, repeats,
                       &(Launch){.batch = &batch, .shape = {.rows = rows}}, work);
}

bool bench_linear_kernels(const KernelSettings *settings, Error *error)
{
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(LAYERS) * COUNT_OF(ROW_COUNTS); i++) {
        const LayerShape *layer = &LAYERS[i / COUNT_OF(ROW_COUNTS)];
        const int32_t rows = ROW_COUNTS[i % COUNT_OF(ROW_COUNTS)];
        Arena arena = {0};
        KernelRig *rig = kernel_rig_open(settings, arena_format(&arena, "linear %s layer, %d rows", layer->name, rows));
        if (rig) {
            measure(rig, layer, rows, settings->backend.dtype, &arena);
            ok = kernel_rig_close(rig, error);
        }
        arena_release(&arena);
    }
    return ok;
}
