/* Finds the weights of a recorded model that may be quantized, by the ops that read them. */
#pragma once

#include "tp_worker/models/model.h"

/* Gives them the format that the manifest's `quantization` expects. Routers, and whatever no linear op or expert
 * multiplies, stay plain. */
void model_quantize(Model *model);
