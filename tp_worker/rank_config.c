#include "tp_worker/rank_config.h"

#include "common/log.h"
#include "tp_worker/models/model.h"

static bool is_given(const char *flag)
{
    return flag && strcmp(flag, "auto") != 0;
}

bool rank_read_config(ModelConfig *config, const Options *options, const char *model_folder, Error *error)
{
    if (!model_config_load(config, model_folder, options, error) ||
        !model_check_split(config, options->tp_size, options_shard_count(options), error))
        return false;
    if (is_given(options->kv_cache_dtype) && !dtype_is_fp8(config->quantization.kv_dtype) &&
        config->dtype != DTYPE_BF16)
        return error_set(
            error, ERROR_UNSUPPORTED,
            "--kv-cache-dtype %s needs --dtype bfloat16: a 16-bit KV cache has the model's type, which is %s.",
            options->kv_cache_dtype, dtype_name(config->dtype));
    return true;
}

DType rank_gpu_dtype(const ModelConfig *config, const Options *options)
{
    return config->dtype == DTYPE_F32 && !is_given(options->dtype) ? DTYPE_BF16 : config->dtype;
}

Backend *rank_open_backend(ModelConfig *config, const Options *options, const Topology *topology, Peers *peers,
                           Error *error)
{
    BackendConfig wanted = {.dtype = config->dtype,
                            .device_index = topology->device_index,
                            .device_shares = topology->device_shares,
                            .thread_count = topology->thread_count,
                            .attention_backend = options->attention_backend,
                            .prefill_attention_backend = options->prefill_attention_backend,
                            .decode_attention_backend = options->decode_attention_backend,
                            .deterministic = options->enable_deterministic_inference,
                            .quantizes_activations = config->quantization.quantizes_activations,
                            .peers = peers,
                            .shard_count = options_shard_count(options),
                            .splits_steps = options->enable_two_batch_overlap,
                            .join_timeout_seconds = options->dist_timeout};
    Backend *backend = backend_open(options->device, &wanted, error);
    if (!backend || config->dtype == rank_gpu_dtype(config, options) || strcmp(backend->info.kind, "cpu") == 0)
        return backend;

    if (topology->rank == 0)
        log_info("Serving this float32 checkpoint in bfloat16, which is what a GPU is fast at.");
    backend->destroy(backend);
    wanted.dtype = config->dtype = DTYPE_BF16;
    return backend_open(options->device, &wanted, error);
}
