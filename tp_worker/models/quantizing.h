/* What quantization adds to a recorded model, so that the model's own file need not know of it. */
#pragma once

#include "tp_worker/models/model.h"

/* Finds the weights that may be quantized, by the ops that read them, and gives them the format that the manifest's
 * `quantization` expects. Routers, and whatever no linear op or expert multiplies, stay plain. */
void model_quantize(Model *model);

/* For the layer whose names begin with `scope`; NULL unless the KV has 8 bits. A scale that is not stored is 1. */
const Tensor *declare_kv_scales(Model *model, const char *scope);
