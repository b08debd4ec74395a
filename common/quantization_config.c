#include "common/quantization_config.h"

#include <strings.h>

#include "common/memory.h"
#include "common/weight_codes.h"

enum {
    GROUP_COLUMNS_MAX = 1 << 20,
};

/* A value of --quantization or --torchao-config. One with a code quantizes at load, and one with a method agrees with
 * checkpoints of that method. */
typedef struct {
    const char *name;
    WeightFormat format;
    bool scales_by_tensor;
    bool quantizes_activations;
    QuantMethod method;
} Mode;

static const Mode MODES[] = {
    {"fp8", .format.code = CODE_E4M3, .quantizes_activations = true},
    {"w8a8_fp8", .format.code = CODE_E4M3, .quantizes_activations = true},
    {"w8a8_int8", .format.code = CODE_INT8},
    {"int8wo", .format.code = CODE_INT8},
    {"int8dq", .format.code = CODE_INT8},
    {"fp8wo", .format.code = CODE_E4M3},
    {"fp8dq-per_row", .format.code = CODE_E4M3, .quantizes_activations = true},
    {"fp8dq-per_tensor", .format.code = CODE_E4M3, .scales_by_tensor = true, .quantizes_activations = true},
    {"int4wo-32", .format = {CODE_INT4, .group_columns = 32}},
    {"int4wo-64", .format = {CODE_INT4, .group_columns = 64}},
    {"int4wo-128", .format = {CODE_INT4, .group_columns = 128}},
    {"int4wo-256", .format = {CODE_INT4, .group_columns = 256}},
    {"compressed-tensors", .method = QUANT_METHOD_COMPRESSED_TENSORS},
    {"awq", .method = QUANT_METHOD_AWQ},
    {"awq_marlin", .method = QUANT_METHOD_AWQ},
    {"gptq", .method = QUANT_METHOD_GPTQ},
    {"gptq_marlin", .method = QUANT_METHOD_GPTQ},
    {"mxfp4", .method = QUANT_METHOD_MXFP4},
};

/* `choices` are words with a space after each. A field that is left out passes. */
static bool expect_choice(const Json *object, const char *key, const char *choices, Error *error)
{
    Text value = {0};
    if (!json_field_text(object, key, &value, error))
        return false;
    for (const char *word = choices; value.bytes && *word; word += strcspn(word, " ") + 1)
        if (strcspn(word, " ") == value.length && strncasecmp(word, value.bytes, value.length) == 0)
            return true;
    return !value.bytes || error_set(error, ERROR_UNSUPPORTED, "The %s \"%.*s\" is not supported. These are: %.*s.",
                                     key, TEXT_ARGUMENTS(value), (int)strlen(choices) - 1, choices);
}

static bool field_is(const Json *object, const char *key, const char *value)
{
    Text text = json_text(json_get(object, key));
    return text.length == strlen(value) && strncasecmp(text.bytes, value, text.length) == 0;
}

static bool read_group(QuantizationConfig *config, const Json *object, int32_t usual_columns, Error *error)
{
    int32_t columns = usual_columns;
    if (!json_field_int32(object, "group_size", -1, GROUP_COLUMNS_MAX, &columns, error))
        return false;
    config->format.group_columns = MAX(columns, 0);
    return true;
}

static bool read_block(QuantizationConfig *config, const Json *object, const char *key, Error *error)
{
    const Json *block = json_get(object, key);
    int64_t rows = json_integer(json_at(block, 0)), columns = json_integer(json_at(block, 1));
    if (!block)
        return true;
    if (json_count(block) != 2 || MIN(rows, columns) < 1 || MAX(rows, columns) > GROUP_COLUMNS_MAX)
        return error_set(error, ERROR_BAD_REQUEST, "%s must be two positive sizes.", key);
    config->block_rows = (int32_t)rows;
    config->format.group_columns = (int32_t)columns;
    return true;
}

static bool read_bits(QuantizationConfig *config, const Json *object, const char *key, bool is_symmetric, Error *error)
{
    int32_t bits = 4;
    if (!json_field_int32(object, key, 1, 64, &bits, error))
        return false;
    if (bits != 4 && (bits != 8 || !is_symmetric))
        return error_set(error, ERROR_UNSUPPORTED,
                         "%s weights of %d bits are not supported; 4 bits are, and symmetric ones of 8.",
                         is_symmetric ? "Symmetric" : "Asymmetric", bits);
    config->format.code = bits == 4 ? CODE_INT4 : CODE_INT8;
    return true;
}

static bool read_fp8(QuantizationConfig *config, const Json *object, Error *error)
{
    config->format.code = CODE_E4M3;
    config->quantizes_activations = true;
    return expect_choice(object, "fmt", "e4m3 ", error) && read_block(config, object, "weight_block_size", error);
}

static bool read_awq(QuantizationConfig *config, const Json *object, Error *error)
{
    return expect_choice(object, "version", "gemm ", error) && expect_choice(object, "format", "gemm ", error) &&
           read_bits(config, object, "bits", false, error) && read_group(config, object, 128, error);
}

static bool read_gptq(QuantizationConfig *config, const Json *object, Error *error)
{
    const char *key = json_get(object, "checkpoint_format") ? "checkpoint_format" : "format";
    bool is_symmetric = true;
    if (field_is(object, key, "gptq_v2"))
        config->method = QUANT_METHOD_GPTQ_V2;
    return expect_choice(object, key, "gptq gptq_v2 ", error) && json_field_bool(object, "sym", &is_symmetric, error) &&
           read_bits(config, object, "bits", is_symmetric, error) && read_group(config, object, 128, error);
}

static bool read_mxfp4(QuantizationConfig *config, const Json *object, Error *error)
{
    (void)object, (void)error;
    config->format = (WeightFormat){CODE_E2M1, .group_columns = CODE_BLOCK_COLUMNS};
    return true;
}

static bool expect_compressed_format(const Json *object, Error *error)
{
    return expect_choice(object, "format",
                         "float-quantized int-quantized naive-quantized pack-quantized mxfp4-pack-quantized "
                         "mixed-precision dense ",
                         error);
}

static bool read_compressed_weights(QuantizationConfig *config, const Json *weights, Error *error)
{
    bool is_symmetric = true;
    if (!expect_choice(weights, "type", "int float ", error) ||
        !expect_choice(weights, "strategy", "tensor channel group block ", error) ||
        !json_field_bool(weights, "symmetric", &is_symmetric, error) ||
        !read_bits(config, weights, "num_bits", is_symmetric, error) || !read_group(config, weights, 0, error))
        return false;
    config->is_asymmetric |= !is_symmetric;
    if (field_is(weights, "type", "float"))
        config->format.code = config->format.code == CODE_INT4 ? CODE_E2M1 : CODE_E4M3;
    return read_block(config, weights, "block_structure", error);
}

static bool read_compressed_tensors(QuantizationConfig *config, const Json *object, Error *error)
{
    if (json_count(json_get(object, "transform_config")) > 0)
        return error_set(error, ERROR_UNSUPPORTED, "A transform_config is not supported.");
    if (!expect_compressed_format(object, error) ||
        !expect_choice(json_get(object, "sparsity_config"), "format", "dense ", error))
        return false;
    for (JsonMember group = {0}; json_next_member(json_get(object, "config_groups"), &group);) {
        const Json *weights = json_get(group.value, "weights");
        config->quantizes_activations |= field_is(json_get(group.value, "input_activations"), "type", "float");
        if (!expect_compressed_format(group.value, error) ||
            (weights && !read_compressed_weights(config, weights, error)))
            return error_prefix(error, "%s", group.key);
    }
    return true;
}

static bool read_checkpoint(QuantizationConfig *config, const Json *object, Error *error)
{
    static const struct {
        const char *name;
        QuantMethod method;
        bool (*read)(QuantizationConfig *config, const Json *object, Error *error);
    } READERS[] = {
        {"fp8", QUANT_METHOD_FP8, read_fp8},
        {"compressed-tensors", QUANT_METHOD_COMPRESSED_TENSORS, read_compressed_tensors},
        {"awq", QUANT_METHOD_AWQ, read_awq},
        {"gptq", QUANT_METHOD_GPTQ, read_gptq},
        {"mxfp4", QUANT_METHOD_MXFP4, read_mxfp4},
    };
    size_t i = 0;
    while (i < COUNT_OF(READERS) && !field_is(object, "quant_method", READERS[i].name))
        i++;
    if (i == COUNT_OF(READERS))
        return error_set(
            error, ERROR_UNSUPPORTED,
            "The quant_method \"%.*s\" is not supported. These are: fp8 compressed-tensors awq gptq mxfp4.",
            TEXT_ARGUMENTS(json_text(json_get(object, "quant_method"))));
    config->method = READERS[i].method;
    if (!READERS[i].read(config, object, error))
        return error_prefix(error, "%s", READERS[i].name);
    return config->format.group_columns % CODE_BLOCK_COLUMNS == 0 ||
           error_set(error, ERROR_UNSUPPORTED, "A group size of %d is not supported; multiples of %d are.",
                     config->format.group_columns, CODE_BLOCK_COLUMNS);
}

static bool apply_mode(QuantizationConfig *config, const char *flag, const char *name, Error *error)
{
    const Mode *mode = MODES;
    while (mode < MODES + COUNT_OF(MODES) && strcmp(mode->name, name) != 0)
        mode++;
    CHECK(mode < MODES + COUNT_OF(MODES));
    if (!config->method && !mode->format.code)
        return error_set(error, ERROR_BAD_REQUEST,
                         "%s %s needs a checkpoint in that format, and this one has no quantization_config. "
                         "--quantization fp8 and --torchao-config quantize at load.",
                         flag, name);
    /* So fp8wo serves any FP8 checkpoint with its activations as they are. */
    if (mode->format.code)
        config->quantizes_activations = mode->quantizes_activations;
    if (!config->method) {
        config->format = mode->format;
        config->scales_by_tensor = mode->scales_by_tensor;
        return true;
    }
    QuantMethod method = config->method == QUANT_METHOD_GPTQ_V2 ? QUANT_METHOD_GPTQ : config->method;
    return (mode->method ? mode->method == method : mode->format.code == config->format.code) ||
           error_set(error, ERROR_BAD_REQUEST,
                     "%s %s does not agree with the checkpoint, whose quantization_config describes %s weights. Leave "
                     "the flag out to serve it as it is.",
                     flag, name, code_name(config->format.code));
}

bool quantization_config_read(QuantizationConfig *config, const Json *model, const Options *options, Error *error)
{
    *config = (QuantizationConfig){.quantizes_head = options->quantize_lm_head};
    Text kv_name = text_of(options->kv_cache_dtype ? options->kv_cache_dtype : "");
    if (text_starts_with(kv_name, TEXT("fp8_")))
        config->kv_dtype = text_is(kv_name, "fp8_e4m3") ? DTYPE_E4M3 : DTYPE_E5M2;
    const Json *object = json_get(model, "quantization_config");
    if (object && !read_checkpoint(config, object, error))
        return error_prefix(error, "quantization_config");
    if (options->quantization && options->torchao_config)
        return error_set(error, ERROR_BAD_REQUEST, "Give --quantization or --torchao-config, not both.");
    return (!options->quantization || apply_mode(config, "--quantization", options->quantization, error)) &&
           (!options->torchao_config || apply_mode(config, "--torchao-config", options->torchao_config, error));
}
