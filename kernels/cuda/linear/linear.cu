#include "kernels/cuda/linear/linear.cuh"

#include <unordered_map>

#include "kernels/cuda/linear/library.cuh"
#include "kernels/cuda/ops.cuh"
#include "kernels/cuda/quantized/quantized.cuh"

constexpr int TILE_OUTPUTS_MIN = 64;
constexpr int CODED_ROWS_MAX = 128;
constexpr int TILED_CODES_ROWS_MAX = 192;
constexpr int NARROWED_TILE_ROWS_MAX = 128;
/* A narrower product gains little time from E4M3 inputs, and a model so small loses the most accuracy by them. */
constexpr int NARROWED_WIDTH_MIN = 768;

enum class Kernel {
    STREAM,
    TILE,
    WIDE,
    LIBRARY,
    CODED,
    WIDENED,
    NARROWED_TILE,
    NARROWED_WIDE,
};

/* In place of a count of partial sums: the norm is finished, and its values are E4M3. */
constexpr int NARROWED_NORM = -1;

/* A tensor that products read. */
struct Input {
    bool may_be_narrow = true; /* all its readers would narrow it */
    bool has_spans = false;    /* its last producer left it narrowed so */
};

struct Linear {
    Library *library;
    void *scratch;
    /* Ops are launched in the order in which they run, and a producer is in the same graph as its readers, so these two
     * hold inside graphs too. The first has, by the address of a Normed's squares, the partial sums that its last
     * producer left in each row. */
    std::unordered_map<const void *, int> norm_parts;
    std::unordered_map<const Tensor *, Input> inputs;
};

static bool has_fused_kernels(const Context &context, const LinearOp &op)
{
    return runs_hopper_code(context) && op.weight->dtype != DTYPE_F32;
}

bool linear_supports(const Context &context, const LinearOp &op, Error *error)
{
    const int multiple = op.epilogue == LINEAR_SWIGLU ? 16 : 8;
    if (op.weight->columns % 8 != 0 || op.weight->rows % multiple != 0)
        return error_set(error, ERROR_UNSUPPORTED,
                         "The CUDA backend needs widths that are multiples of 8, not %d x %d.",
                         op.weight->rows * 8 / multiple, op.weight->columns);
    if (op.weight->format.code)
        return coded_supports(*op.weight, error);
    return !context.deterministic || has_fused_kernels(context, op) ||
           error_set(error, ERROR_UNSUPPORTED,
                     "--enable-deterministic-inference on a GPU needs Hopper and a 16-bit --dtype, because cuBLASLt's "
                     "sums depend on the batch.");
}

static size_t library_scratch_bytes(const Context &context, const LinearOp &op)
{
    return op.epilogue == LINEAR_SWIGLU && !has_fused_kernels(context, op) ? 2 * tensor_bytes(op.out) : 0;
}

static bool may_narrow(const Context &context, const LinearOp &op)
{
    const Tensor &weight = *op.weight;
    return context.quantizes_activations && !context.deterministic && has_fused_kernels(context, op) &&
           weight.format.code == CODE_E4M3 && weight.format.group_columns == 0 && has_tiles(weight.format) &&
           weight.columns % 16 == 0 && MIN(weight.rows, weight.columns) >= NARROWED_WIDTH_MIN;
}

/* Not the output layer, which is too large to hold twice. */
static bool may_widen(const Context &context, const LinearOp &op)
{
    return op.weight->format.code && !context.deterministic &&
           !(op.epilogue == LINEAR_STORE && op.out->dtype == DTYPE_F32);
}

static Tensor widened_weight(const Context &context, const LinearOp &op, void *scratch)
{
    const uintptr_t address = uintptr_t(scratch) + ROUND_UP(library_scratch_bytes(context, op), TENSOR_ALIGNMENT);
    return {reinterpret_cast<void *>(address), op.weight->dtype, op.weight->rows, op.weight->columns, {}};
}

size_t linear_scratch_bytes(const Context &context, const LinearOp &op)
{
    if (may_narrow(context, op))
        return narrowed_bytes(op.in.values->rows, op.weight->columns);
    if (!may_widen(context, op))
        return library_scratch_bytes(context, op);
    const Tensor widened = widened_weight(context, op, nullptr);
    return uintptr_t(widened.data) + tensor_bytes(&widened);
}

Linear *linear_create(void *workspace, void *scratch, Error *error)
{
    Library *library = library_create(workspace, LINEAR_WORKSPACE_BYTES, error);
    return library ? new Linear{library, scratch, {}, {}} : nullptr;
}

void linear_destroy(Linear *linear)
{
    library_destroy(linear->library);
    delete linear;
}

void linear_note_readers(Linear *linear, const Context &context, OpList ops)
{
    for (const Op *op = ops.items; op < ops.items + ops.count; op++)
        if (op->kind == OP_LINEAR)
            linear->inputs[op->linear.in.values].may_be_narrow &= may_narrow(context, op->linear);
        else if (op->kind == OP_EXPERTS)
            linear->inputs[op->experts.in.values].may_be_narrow = false;
}

/* NULL unless its producer should narrow it. */
static Input *find_narrow_input(Linear &linear, const Tensor *values, int rows)
{
    const auto found = linear.inputs.find(values);
    return found != linear.inputs.end() && found->second.may_be_narrow && rows > STREAM_ROWS_MAX ? &found->second
                                                                                                 : nullptr;
}

/* They follow its codes. */
static float *span_scales_of(const Tensor &values, int rows)
{
    return reinterpret_cast<float *>(static_cast<uint8_t *>(values.data) + size_t(rows) * values.columns);
}

void linear_note_finished_norm(Linear *linear, const Normed &normed)
{
    if (normed.squares)
        linear->norm_parts[normed.squares->data] = 0;
}

int linear_norm_parts(Linear *linear, const Normed &normed)
{
    return normed.squares ? linear->norm_parts[normed.squares->data] : 0;
}

bool run_norm_for_products(Linear *linear, const Context &context, const AddNormOp &op, int rows, Error *error)
{
    const Normed &out = op.update.out;
    const bool narrows = out.squares && find_narrow_input(*linear, out.values, rows);
    if (out.squares)
        linear->norm_parts[out.squares->data] = narrows ? NARROWED_NORM : 0;
    return run_add_norm(context, op, rows, narrows, error);
}

static void describe_input(Product &product, Linear &linear, const Normed &in)
{
    const int parts = linear_norm_parts(&linear, in);
    const Input *narrow = find_narrow_input(linear, in.values, product.rows);
    product.in = in.values->data;
    product.in_squares = data_of<float>(in.squares);
    product.in_parts = MAX(parts, 0);
    product.epsilon = in.epsilon;
    product.scales_spans = narrow && narrow->has_spans;
    product.in_scales = parts == NARROWED_NORM ? product.in_squares
                        : product.scales_spans ? span_scales_of(*in.values, product.rows)
                                               : nullptr;
}

static Product describe(Linear &linear, const LinearOp &op, int rows)
{
    Product product = {};
    product.weight = op.weight->data;
    product.format = op.weight->format;
    product.bias = data_of<void>(op.bias);
    product.rows = rows;
    describe_input(product, linear, op.in);
    product.inputs = op.weight->columns;
    product.outputs = op.weight->rows;
    product.epilogue = op.epilogue;
    if (op.epilogue != LINEAR_RESIDUAL) {
        product.stores_f32 = op.out->dtype == DTYPE_F32;
        product.out = op.out->data;
        return product;
    }
    product.residual = data_of<float>(op.update.residual);
    product.norm_weight = data_of<void>(op.update.norm_weight);
    product.stores_f32 = !product.norm_weight;
    product.out = product.norm_weight ? op.update.out.values->data : product.residual;
    product.out_squares = data_of<float>(op.update.out.squares);
    return product;
}

static Kernel choose_quantized_kernel(const Context &context, const LinearOp &op, int rows)
{
    const bool is_tiled = has_fused_kernels(context, op) && has_tiles(op.weight->format);
    if (rows > (is_tiled ? TILED_CODES_ROWS_MAX : CODED_ROWS_MAX) && may_widen(context, op))
        return Kernel::WIDENED;
    return is_tiled ? Kernel::TILE : Kernel::CODED;
}

static Kernel choose_kernel(const Context &context, const LinearOp &op, const Product &product)
{
    const int rows = product.rows;
    if (has_fused_kernels(context, op) && has_tiles(product.format) && !context.deterministic &&
        can_stream(context, product))
        return Kernel::STREAM;
    if (may_narrow(context, op))
        return rows <= NARROWED_TILE_ROWS_MAX ? Kernel::NARROWED_TILE : Kernel::NARROWED_WIDE;
    if (op.weight->format.code)
        return choose_quantized_kernel(context, op, rows);
    if (!has_fused_kernels(context, op))
        return Kernel::LIBRARY;
    /* The wider the model, the longer its products stay bound by their weights. */
    const bool is_large = MIN(op.weight->rows, op.weight->columns) >= 4096;
    if (rows <= (is_large || product.best ? 128 : 64))
        return Kernel::TILE;
    /* cuBLASLt has more tile shapes, but needs a second kernel for SwiGLU, and its sums depend on the batch. */
    const bool splits_well = op.epilogue == LINEAR_RESIDUAL && is_large && rows <= 256 && op.weight->columns >= 8192;
    const bool wide_wins =
        op.epilogue == LINEAR_SWIGLU || splits_well || (op.epilogue == LINEAR_STORE && is_large && rows >= 4096);
    return wide_wins || product.best || context.deterministic ? Kernel::WIDE : Kernel::LIBRARY;
}

/* Values that have not been divided yet can pass the range of float16, so only bfloat16 leaves a norm unfinished. */
static bool can_fuse_norm(const Context &context, const LinearOp &op, Kernel kernel)
{
    const int tile_outputs = kernel == Kernel::CODED ? CODED_TILE_ROWS : TILE_OUTPUTS_MIN;
    return (kernel == Kernel::STREAM || kernel == Kernel::TILE || kernel == Kernel::NARROWED_TILE ||
            kernel == Kernel::CODED) &&
           !context.deterministic && op.weight->dtype == DTYPE_BF16 && op.update.out.squares &&
           op.weight->rows <= NORM_PARTS * tile_outputs;
}

static bool run_with_separate_norm(Linear *linear, const Context &context, const LinearOp &op, int rows, Error *error)
{
    LinearOp without_norm = op;
    without_norm.update.norm_weight = nullptr;
    const Tensor no_addend = {nullptr, op.update.norm_weight->dtype, 0, 0, {}};
    return run_linear(linear, context, without_norm, rows, error) &&
           run_norm_for_products(linear, context, {&no_addend, false, op.update}, rows, error);
}

static bool run_widened(Linear *linear, const Context &context, const LinearOp &op, int rows, Error *error)
{
    const Tensor weight = widened_weight(context, op, linear->scratch);
    LinearOp plain = op;
    plain.weight = &weight;
    Context in_turn = context;
    in_turn.starts_early = false;
    return run_widen(context, *op.weight, weight.data, error) && run_linear(linear, in_turn, plain, rows, error);
}

static void decide_spans(Linear &linear, const Context &context, const LinearOp &op, Kernel kernel, Product &product)
{
    Input *next = find_narrow_input(linear, op.out, product.rows);
    if (!next)
        return;
    next->has_spans = op.feeds_products && kernel == Kernel::NARROWED_WIDE && op.epilogue == LINEAR_SWIGLU &&
                      wide_product_can_narrow(context, product);
    product.out_scales = next->has_spans ? span_scales_of(*op.out, product.rows) : nullptr;
}

static bool run_product(Linear *linear, const Context &context, const LinearOp &op, Product product, Error *error)
{
    const int rows = product.rows;
    const Kernel kernel = choose_kernel(context, op, product);
    product.leads = context.leads;
    decide_spans(*linear, context, op, kernel, product);
    if (kernel == Kernel::WIDENED)
        return run_widened(linear, context, op, rows, error);
    if (op.epilogue == LINEAR_RESIDUAL && op.update.norm_weight && !can_fuse_norm(context, op, kernel))
        return run_with_separate_norm(linear, context, op, rows, error);

    if ((kernel == Kernel::NARROWED_TILE || kernel == Kernel::NARROWED_WIDE) && !product.in_scales &&
        !narrow_input(context, op.weight->dtype, &product, linear->scratch, error))
        return false;
    if (kernel == Kernel::NARROWED_WIDE)
        return run_wide_product(context, op.weight->dtype, product, error);
    if (kernel == Kernel::WIDE || kernel == Kernel::LIBRARY) {
        if (product.in_parts > 0 && !finish_input(context, op.weight->dtype, product, error))
            return false;
        product.in_parts = 0;
        linear_note_finished_norm(linear, op.in);
        return kernel == Kernel::WIDE
                   ? run_wide_product(context, op.weight->dtype, product, error)
                   : run_library_product(linear->library, context, op.weight->dtype, product, linear->scratch, error);
    }
    int parts = DIVIDE_UP(product.outputs, CODED_TILE_ROWS);
    auto run_fused = kernel == Kernel::STREAM ? run_stream_product : run_tile_product;
    if (!(kernel == Kernel::CODED ? run_coded_product(context, *op.weight, product, error)
                                  : run_fused(context, op.weight->dtype, product, &parts, error)))
        return false;
    if (product.norm_weight)
        linear->norm_parts[product.out_squares] = parts;
    return true;
}

bool run_linear(Linear *linear, const Context &context, const LinearOp &op, int rows, Error *error)
{
    return run_product(linear, context, op, describe(*linear, op, rows), error);
}

bool linear_can_lead(Linear *linear, const Context &context, const LinearOp &op, int rows)
{
    if (rows == 0)
        return false;
    const Kernel kernel = choose_kernel(context, op, describe(*linear, op, rows));
    return kernel == Kernel::STREAM || kernel == Kernel::TILE || kernel == Kernel::NARROWED_TILE;
}

bool linear_can_rank(const Context &context, const LinearOp &op)
{
    return has_fused_kernels(context, op) && has_tiles(op.weight->format);
}

bool run_linear_for_best(Linear *linear, const Context &context, const LinearOp &op, int rows, Ranked *best,
                         Error *error)
{
    Product product = describe(*linear, op, rows);
    product.best = best;
    product.ranked_outputs = op.vocabulary_size;
    return run_product(linear, context, op, product, error);
}
