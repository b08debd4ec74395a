/* What a rank settles before it records anything: the model's configuration, its dtype and the backend. */
#pragma once

#include "common/model_config.h"
#include "common/topology.h"
#include "kernels/backend.h"

/* Reads the model's configuration, and checks it against the flags. */
bool rank_read_config(ModelConfig *config, const Options *options, const char *model_folder, Error *error);
DType rank_gpu_dtype(const ModelConfig *config, const Options *options);
/* On a GPU, it gives `config` the dtype above. */
Backend *rank_open_backend(ModelConfig *config, const Options *options, const Topology *topology, Peers *peers,
                           Error *error);
