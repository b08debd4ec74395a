#include "kernels/cuda/attention/hybrid.cuh"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <iterator>

#include "kernels/cuda/attention/reference.cuh"
#include "kernels/cuda/attention/tensor_cores.cuh"
#include "kernels/cuda/latent/latent.cuh"

extern "C" {
#include "common/log.h"
}

namespace
{

struct Kernels {
    const AttentionBackend *grouped;
    const AttentionBackend *latent;

    const AttentionBackend *serving(const AttentionSpec &spec) const
    {
        return spec.latent.width ? latent : grouped;
    }
};

const Kernels FASTEST_FIRST[] = {
    {&HOPPER_ATTENTION, &HOPPER_LATENT_ATTENTION},
    {&AMPERE_ATTENTION, nullptr},
    {&REFERENCE_ATTENTION, &REFERENCE_LATENT_ATTENTION},
};

const AttentionBackend *choose_fastest(const Context &context, const AttentionSpec &spec)
{
    const Kernels *reference = std::end(FASTEST_FIRST) - 1;
    Error refusal = {};
    for (const Kernels *kernels = FASTEST_FIRST; kernels < reference; kernels++)
        if (const AttentionBackend *backend = kernels->serving(spec);
            backend && backend->supports(context, spec, &refusal))
            return backend;
    log_warning("Attention will be slow, since only the reference backend fits this model. %s", refusal.message);
    return reference->serving(spec);
}

const AttentionBackend *choose(const Context &context, const char *name, const AttentionSpec &spec, Error *error)
{
    if (!name)
        return choose_fastest(context, spec);
    for (const Kernels &kernels : FASTEST_FIRST) {
        if (strcmp(name, kernels.grouped->name) != 0)
            continue;
        if (!kernels.serving(spec))
            error_write(error, ERROR_UNSUPPORTED,
                        "The attention backend %s cannot serve this model: it lacks multi-head latent attention.",
                        name);
        return kernels.serving(spec);
    }
    error_write(error, ERROR_BAD_REQUEST,
                "There is no attention backend named \"%s\" on a GPU. The choices are hopper, ampere and reference.",
                name);
    return nullptr;
}

bool pick(Attention &attention, const Context &context, const BackendConfig &config, const AttentionSpec &spec,
          Error *error)
{
    auto name = [&](const char *own) { return own ? own : config.attention_backend; };
    const char *prefill = name(config.prefill_attention_backend), *decode = name(config.decode_attention_backend);
    if (!(attention.prefill = choose(context, prefill, spec, error)) ||
        !(attention.decode = decode == prefill ? attention.prefill : choose(context, decode, spec, error)))
        return false;
    const bool is_hybrid = attention.prefill != attention.decode;
    snprintf(attention.name, sizeof attention.name, "%s%s%s", attention.prefill->name, is_hybrid ? "+" : "",
             is_hybrid ? attention.decode->name : "");
    return !is_hybrid || !context.deterministic ||
           error_set(error, ERROR_UNSUPPORTED,
                     "--enable-deterministic-inference needs one attention backend for prefill and decode, not %s and "
                     "%s, whose sums differ.",
                     attention.prefill->name, attention.decode->name);
}

bool admit(const AttentionBackend &backend, const Context &context, const AttentionSpec &spec, size_t &bytes,
           Error *error)
{
    CHECK((spec.latent.width > 0) == (backend.run_latent != nullptr));
    if (!backend.supports(context, spec, error))
        return error_prefix(error, "The attention backend %s cannot serve this model", backend.name);
    bytes = std::max(bytes, ROUND_UP(backend.workspace_bytes(context, spec), TENSOR_ALIGNMENT));
    return true;
}

bool run(const AttentionBackend &backend, const Context &context, const Op &op, const Launch &step, void *workspace,
         Linear *linear, Error *error)
{
    if (op.kind == OP_PLAN_ATTENTION)
        return backend.plan(context, op.plan_attention, step, workspace, error);
    return op.kind == OP_ATTENTION ? backend.run(context, op.attention, step, workspace, error)
                                   : backend.run_latent(context, op.latent_attention, step, workspace, linear, error);
}

} // namespace

bool attention_admit(Attention &attention, const Context &context, const BackendConfig &config,
                     const AttentionSpec &spec, Error *error)
{
    return (attention.decode || pick(attention, context, config, spec, error)) &&
           admit(*attention.prefill, context, spec, attention.prefill_bytes, error) &&
           (attention.decode == attention.prefill ||
            admit(*attention.decode, context, spec, attention.decode_bytes, error));
}

bool run_attention(const Attention &attention, const Context &context, const Op &op, const Launch &step,
                   void *workspace, Linear *linear, Error *error)
{
    if (attention.prefill == attention.decode)
        return run(*attention.prefill, context, op, step, workspace, linear, error);

    Launch only_long = step, only_short = step;
    only_long.shape.has_short = only_short.shape.has_long = false;
    void *decode_workspace = static_cast<char *>(workspace) + attention.prefill_bytes;
    return (!step.shape.has_long || run(*attention.prefill, context, op, only_long, workspace, linear, error)) &&
           (!step.shape.has_short || run(*attention.decode, context, op, only_short, decode_workspace, linear, error));
}
