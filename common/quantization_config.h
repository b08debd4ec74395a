/* How a model is to be quantized: the quantization_config of its config.json, together with the flags. */
#pragma once

#include "common/dtype.h"
#include "common/json.h"
#include "common/options.h"
#include "common/weight_format.h"

typedef enum {
    QUANT_METHOD_NONE, /* the checkpoint is not quantized */
    QUANT_METHOD_FP8,
    QUANT_METHOD_COMPRESSED_TENSORS,
    QUANT_METHOD_AWQ,
    QUANT_METHOD_GPTQ,
    QUANT_METHOD_GPTQ_V2,
    QUANT_METHOD_MXFP4,
} QuantMethod;

/* Plain data. Nothing is quantized when it is zeroed. */
typedef struct {
    QuantMethod method;
    /* What layers are quantized to at load, or else what the checkpoint's are expected to be. Its tensors have the last
     * word on each layer, which also settles the ones that it leaves unquantized. */
    WeightFormat format;
    int32_t block_rows;         /* that share a stored scale, or 0 where the tensors' shapes tell */
    bool is_asymmetric;         /* compressed-tensors stores zero points */
    bool scales_by_tensor;      /* at load: one scale for each stored tensor */
    bool quantizes_activations; /* the checkpoint or the mode allows it */
    bool quantizes_head;
    DType kv_dtype; /* an 8-bit one, or else the KV has the model's dtype */
} QuantizationConfig;

/* Refuses by name a format that Sluice cannot read, and flags that contradict the checkpoint. */
bool quantization_config_read(QuantizationConfig *config, const Json *model, const Options *options, Error *error);
