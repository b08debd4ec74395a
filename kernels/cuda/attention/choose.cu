#include <string.h>

#include "kernels/cuda/attention/reference.cuh"
#include "kernels/cuda/attention/tensor_cores.cuh"

extern "C" {
#include "common/log.h"
}

namespace
{

const AttentionBackend *const FASTEST_FIRST[] = {&HOPPER_ATTENTION, &AMPERE_ATTENTION, &REFERENCE_ATTENTION};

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

    error_write(error, ERROR_BAD_REQUEST,
                "There is no attention backend named \"%s\". On CUDA the choices are hopper, ampere and reference.",
                name);
    return nullptr;
}
