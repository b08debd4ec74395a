#include "tp_worker/weights/packed.h"

#include <inttypes.h>

#include "tp_worker/digest.h"

typedef struct {
    PackedMatrix *matrix;
    const QuantizationConfig *config;
    TensorFinder finder;
    Text stem; /* of the tensors' names */
} Search;

static const StoredTensor *claim(const Search *search, const char *suffix)
{
    char *name = string_format("%.*s%s", TEXT_ARGUMENTS(search->stem), suffix);
    const StoredTensor *tensor = search->finder.claim(search->finder.context, name);
    free(name);
    return tensor;
}

static bool require(const Search *search, const char *suffix, const StoredTensor **tensor, Error *error)
{
    *tensor = claim(search, suffix);
    return *tensor || error_set(error, ERROR_BAD_REQUEST, "%s: The tensor %s has no %.*s%s beside it.",
                                search->matrix->codes->file->path, search->matrix->codes->name,
                                TEXT_ARGUMENTS(search->stem), suffix);
}

static bool has_format(const StoredTensor *tensor, const char *format)
{
    return strcmp(tensor->format, format) == 0;
}

static int64_t size_of(const StoredTensor *tensor, int32_t dimension)
{
    return dimension < tensor->dimension_count ? tensor->shape[dimension] : 1;
}

/* A tensor of more than two dimensions is a stack of experts, whose rows follow each other. */
static bool expect_shape(const StoredTensor *tensor, const char *format, size_t value_bytes, int64_t rows,
                         int64_t columns, Error *error)
{
    if (!has_format(tensor, format))
        return error_set(error, ERROR_UNSUPPORTED, "%s: The tensor %s is stored as %s, and should be %s.",
                         tensor->file->path, tensor->name, tensor->format, format);
    int64_t leading = tensor->dimension_count > 2 ? tensor->shape[0] * tensor->shape[1] : size_of(tensor, 0);
    return (leading == rows && tensor->bytes == (uint64_t)(rows * columns) * value_bytes) ||
           error_set(error, ERROR_BAD_REQUEST,
                     "%s: The tensor %s does not have the shape [%" PRId64 ", %" PRId64
                     "], which config.json calls for.",
                     tensor->file->path, tensor->name, rows, columns);
}

static bool expect_words(const StoredTensor *tensor, int64_t rows, int64_t columns, Error *error)
{
    return expect_shape(tensor, "I32", sizeof(int32_t), rows, columns, error);
}

/* Scales are floats, or else the exponents of powers of two, which is all that CODE_E2M1 can keep. */
static bool expect_scales(const PackedMatrix *matrix, int64_t rows, int64_t columns, Error *error)
{
    const StoredTensor *scales = matrix->scales;
    if (scales->has_dtype && matrix->format.code != CODE_E2M1)
        return expect_shape(scales, scales->format, dtype_bytes(scales->dtype), rows, columns, error);
    return expect_shape(scales, has_format(scales, "F8_E8M0") ? "F8_E8M0" : "U8", 1, rows, columns, error);
}

/* The length of `count` runs that cover `total`. The last may be short only if config.json gives the length. */
static int32_t run_length(int32_t total, int64_t count, int32_t configured)
{
    if (configured > 0 && DIVIDE_UP(total, configured) == count)
        return configured;
    return count > 0 && total % count == 0 ? (int32_t)(total / count) : configured > 0 ? configured : total;
}

static bool set_group(const Search *search, int64_t groups, Error *error)
{
    PackedMatrix *matrix = search->matrix;
    int32_t columns = run_length(matrix->columns, groups, search->config->format.group_columns);
    matrix->format.group_columns = columns < matrix->columns ? columns : 0;
    return matrix->format.group_columns % CODE_BLOCK_COLUMNS == 0 ||
           error_set(error, ERROR_UNSUPPORTED,
                     "%s: The tensor %s has a group size of %d; multiples of %d are supported.",
                     matrix->scales->file->path, matrix->scales->name, columns, CODE_BLOCK_COLUMNS);
}

static bool match_row_scales(const Search *search, Error *error)
{
    PackedMatrix *matrix = search->matrix;
    matrix->scales = claim(search, ".weight_scale_inv"); /* a factor all the same */
    if (!matrix->scales && !require(search, ".weight_scale", &matrix->scales, error))
        return false;
    matrix->scale_rows = run_length(matrix->rows, size_of(matrix->scales, 0), search->config->block_rows);
    return set_group(search, size_of(matrix->scales, 1), error) &&
           expect_scales(matrix, DIVIDE_UP(matrix->rows, matrix->scale_rows), packed_group_count(matrix), error);
}

static bool match_bytes(const Search *search, Error *error)
{
    PackedMatrix *matrix = search->matrix;
    bool is_integer = has_format(matrix->codes, "I8");
    matrix->packing = PACKING_ROWS;
    matrix->format.code = is_integer ? CODE_INT8 : CODE_E4M3;
    if (search->config->is_asymmetric && claim(search, ".weight_zero_point"))
        return error_set(error, ERROR_UNSUPPORTED, "%s: The tensor %s has zero points, and is not packed in words.",
                         matrix->codes->file->path, matrix->codes->name);
    return expect_shape(matrix->codes, is_integer ? "I8" : "F8_E4M3", 1, matrix->rows, matrix->columns, error) &&
           match_row_scales(search, error);
}

static bool match_mxfp4(const Search *search, const char *scales_suffix, Error *error)
{
    PackedMatrix *matrix = search->matrix;
    matrix->packing = PACKING_ROWS;
    matrix->format = (WeightFormat){CODE_E2M1, .group_columns = CODE_BLOCK_COLUMNS};
    return expect_shape(matrix->codes, "U8", 1, matrix->rows, DIVIDE_UP(matrix->columns, 2), error) &&
           require(search, scales_suffix, &matrix->scales, error) &&
           expect_scales(matrix, matrix->rows, packed_group_count(matrix), error);
}

/* Layers may differ in their bits, so the size of the packed dimension tells. Returns the codes in a word. */
static int32_t set_integer_code(PackedMatrix *matrix, int64_t words)
{
    matrix->format.code = words == DIVIDE_UP(matrix->columns, 4) ? CODE_INT8 : CODE_INT4;
    return 32 / code_bits(matrix->format.code);
}

static bool match_offset_rows(const Search *search, Error *error)
{
    PackedMatrix *matrix = search->matrix;
    matrix->packing = PACKING_OFFSET_ROWS;
    matrix->groups = claim(search, ".weight_g_idx");
    int32_t word_codes = set_integer_code(matrix, size_of(matrix->codes, 1));
    if (!expect_words(matrix->codes, matrix->rows, DIVIDE_UP(matrix->columns, word_codes), error) ||
        !match_row_scales(search, error))
        return false;
    return !search->config->is_asymmetric || matrix->format.code != CODE_INT4 ||
           (require(search, ".weight_zero_point", &matrix->zeros, error) &&
            expect_words(matrix->zeros, DIVIDE_UP(matrix->rows, word_codes), packed_group_count(matrix), error));
}

static bool match_transposed(const Search *search, Error *error)
{
    PackedMatrix *matrix = search->matrix;
    bool is_awq = search->config->method == QUANT_METHOD_AWQ;
    matrix->packing = is_awq ? PACKING_AWQ : PACKING_GPTQ;
    matrix->zero_addend = search->config->method == QUANT_METHOD_GPTQ;
    matrix->groups = claim(search, ".g_idx");
    if (!is_awq)
        claim(search, ".bias"); /* AutoGPTQ gives every layer one, of zeros where the model has none */
    int32_t word_codes = set_integer_code(matrix, is_awq ? 0 : size_of(matrix->codes, 0));
    int32_t row_words = DIVIDE_UP(matrix->rows, word_codes);
    return (is_awq ? expect_words(matrix->codes, matrix->columns, row_words, error)
                   : expect_words(matrix->codes, DIVIDE_UP(matrix->columns, word_codes), matrix->rows, error)) &&
           require(search, ".scales", &matrix->scales, error) && require(search, ".qzeros", &matrix->zeros, error) &&
           set_group(search, size_of(matrix->scales, 0), error) &&
           expect_scales(matrix, packed_group_count(matrix), matrix->rows, error) &&
           expect_words(matrix->zeros, packed_group_count(matrix), row_words, error);
}

static bool match_layout(const Search *search, Error *error)
{
    PackedMatrix *matrix = search->matrix;
    QuantMethod method = search->config->method;
    if (method == QUANT_METHOD_AWQ || method == QUANT_METHOD_GPTQ || method == QUANT_METHOD_GPTQ_V2)
        return !(matrix->codes = claim(search, ".qweight")) || match_transposed(search, error);
    if (method == QUANT_METHOD_MXFP4)
        return !(matrix->codes = claim(search, "_blocks")) || match_mxfp4(search, "_scales", error);
    if ((matrix->codes = claim(search, ".weight_packed")))
        return has_format(matrix->codes, "U8") ? match_mxfp4(search, ".weight_scale", error)
                                               : match_offset_rows(search, error);
    matrix->codes = claim(search, ".weight");
    return !matrix->codes || matrix->codes->has_dtype || match_bytes(search, error);
}

int32_t *packed_read_groups(const PackedMatrix *matrix, Error *error)
{
    CodedRow layout = coded_row(matrix->format, matrix->columns);
    int32_t *groups = NEW_ARRAY(int32_t, matrix->columns);
    bool ok = !matrix->groups || safetensors_read(matrix->groups, 0, matrix->columns * sizeof *groups, groups, error);
    /* compressed-tensors fills one that it has not used with -1. */
    bool is_unused = !matrix->groups || groups[0] == -1;
    for (int32_t i = 0; ok && i < matrix->columns; i++) {
        if (is_unused)
            groups[i] = i / layout.group_columns;
        else if (groups[i] < 0 || groups[i] >= layout.groups)
            ok = error_set(error, ERROR_BAD_REQUEST, "%s: The tensor %s names group %d, and there are %d.",
                           matrix->groups->file->path, matrix->groups->name, groups[i], layout.groups);
    }
    if (ok)
        return groups;
    free(groups);
    return NULL;
}

static bool examine_groups(PackedMatrix *matrix, Error *error)
{
    int32_t *groups =
        expect_words(matrix->groups, matrix->columns, 1, error) ? packed_read_groups(matrix, error) : NULL;
    if (!groups)
        return false;
    CodedRow layout = coded_row(matrix->format, matrix->columns);
    int32_t *sizes = NEW_ARRAY(int32_t, layout.groups);
    bool is_in_order = true, is_even = true;
    uint64_t digest = 0;
    for (int32_t i = 0; i < matrix->columns; i++) {
        is_in_order &= groups[i] == i / layout.group_columns;
        is_even &= ++sizes[groups[i]] <= MIN(layout.group_columns, matrix->columns - groups[i] * layout.group_columns);
        digest = digest_add(digest, groups[i]);
    }
    if (is_in_order)
        matrix->groups = NULL;
    matrix->order_digest = is_even && !is_in_order ? digest | 1 : 0;
    free(sizes);
    free(groups);
    return true;
}

bool packed_find(PackedMatrix *matrix, const WeightSlice *slice, const QuantizationConfig *config, TensorFinder finder,
                 Error *error)
{
    /* Activations are never quantized, so their scales are not needed. */
    static const char *const UNREAD[] = {".input_scale",      ".input_zero_point", ".output_scale",
                                         ".activation_scale", ".weight_shape",     ".weight_zero_point"};
    *matrix = (PackedMatrix){
        .rows = MAX(slice->stacked_experts, 1) * slice->stored_rows, .columns = slice->stored_columns, .scale_rows = 1};
    if (!config->method || slice->is_vector)
        return true;
    Search search = {matrix, config, finder, text_of(slice->name)};
    if (text_ends_with(search.stem, TEXT(".weight")))
        search.stem.length -= strlen(".weight");
    if (!match_layout(&search, error))
        return false;
    for (size_t i = 0; matrix->packing && i < COUNT_OF(UNREAD); i++)
        claim(&search, UNREAD[i]);
    return !matrix->groups || examine_groups(matrix, error);
}
