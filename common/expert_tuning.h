/* Tuned tiles for the experts' products: a JSON file for each shape, which maps row counts to tiles.
 *
 * Files are looked for in $SLUICE_MOE_CONFIG_DIR, and then among those of expert_tuning/, which are built in. */
#pragma once

#include "common/dtype.h"
#include "common/error.h"
#include "common/expert_tiles.h"
#include "common/weight_format.h"

typedef struct {
    int32_t experts; /* the routed ones that a rank holds */
    int32_t width;   /* of a rank's share of one */
    const char *device;
    DType dtype;
    WeightCode code;
} ExpertShape;

/* The dtype's name, or a quantized weight's code's. */
const char *expert_shape_precision(const ExpertShape *shape);

/* With no file for the shape, the tuning is empty. A file that is wrong is an error. */
bool expert_tuning_load(ExpertTuning *tuning, const ExpertShape *shape, Error *error);
/* Returns the file's path, which the caller frees, or NULL. */
char *expert_tuning_save(const ExpertTuning *tuning, const ExpertShape *shape, const char *folder, Error *error);
