#include <string.h>

#include "kernels/cuda/attention/reference.cuh"
#include "kernels/cuda/attention/tensor_cores.cuh"

extern "C" {
#include "common/log.h"
}

namespace
{

const AttentionBackend *const FASTEST_FIRST[] = {&HOPPER_ATTENTION, &AMPERE_ATTENTION, &REFERENCE_ATTENTION};

const char *const SGLANG_NAMES[] = {
    "aiter",
    "ascend",
    "compressed",
    "cutedsl_mla",
    "cutlass_mla",
    "dsa",
    "dsv4",
    "fa3",
    "fa4",
    "flashinfer",
    "dual_chunk_flash_attn",
    "flashmla",
    "flex_attention",
    "hpc_ops",
    "intel_amx",
    "intel_xpu",
    "nsa",
    "tokenspeed_mla",
    "torch_native",
    "triton",
    "trtllm_mha",
    "trtllm_mla",
    "wave",
};

bool is_sglang_name(const char *name)
{
    for (const char *known : SGLANG_NAMES)
        if (strcmp(name, known) == 0)
            return true;
    return false;
}

const AttentionBackend *choose_fastest(const Context &context, const AttentionSpec &spec, Error *error)
{
    Error refusal = {};
    for (const AttentionBackend *backend : FASTEST_FIRST) {
        if (!backend->supports(context, spec, &refusal))
            continue;
        if (backend == &REFERENCE_ATTENTION)
            log_warning("Attention will be slow, since only the reference backend fits this model. %s",
                        refusal.message);
        return backend;
    }
    *error = refusal;
    return nullptr;
}

} // namespace

const AttentionBackend *attention_backend_choose(const Context &context, const char *name, const AttentionSpec &spec,
                                                 Error *error)
{
    if (!name)
        return choose_fastest(context, spec, error);

    for (const AttentionBackend *backend : FASTEST_FIRST) {
        if (strcmp(name, backend->name) != 0)
            continue;
        if (backend->supports(context, spec, error))
            return backend;
        error_write_prefix(error, "--attention-backend %s", name);
        return nullptr;
    }

    if (!is_sglang_name(name)) {
        error_write(error, ERROR_BAD_REQUEST,
                    "There is no attention backend named \"%s\". On CUDA the choices are hopper, ampere and reference.",
                    name);
        return nullptr;
    }
    const AttentionBackend *backend = choose_fastest(context, spec, error);
    if (backend)
        log_info("--attention-backend %s names one of SGLang's backends; using %s in its place.", name, backend->name);
    return backend;
}
