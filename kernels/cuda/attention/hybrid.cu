#include "kernels/cuda/attention/hybrid.cuh"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <iterator>

#include "kernels/cuda/attention/reference.cuh"
#include "kernels/cuda/attention/tensor_cores.cuh"
#include "kernels/cuda/flex/flex.cuh"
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
    {&FLEX_ATTENTION, &FLEX_LATENT_ATTENTION},
    {&REFERENCE_ATTENTION, &REFERENCE_LATENT_ATTENTION},
};

/* It and those after it serve the variants, and need no plan. */
const Kernels *const FIRST_GENERAL = std::end(FASTEST_FIRST) - 2;

const AttentionSpec &spec_of(const Op &layer)
{
    return layer.kind == OP_ATTENTION ? layer.attention.spec : layer.latent_attention.spec;
}

bool is_plain(const Op &layer)
{
    if (layer.kind == OP_ATTENTION)
        return attention_is_plain(&layer.attention);
    return latent_attention_is_plain(&layer.latent_attention) && !dtype_is_fp8(spec_of(layer).kv_dtype);
}

const AttentionBackend *choose_fastest(const Context &context, const Kernels *first, const AttentionSpec &spec)
{
    const Kernels *reference = std::end(FASTEST_FIRST) - 1;
    Error refusal = {};
    for (const Kernels *kernels = first; kernels < reference; kernels++)
        if (const AttentionBackend *backend = kernels->serving(spec);
            backend && backend->supports(context, spec, &refusal))
            return backend;
    log_warning("Attention will be slow, since only the reference backend fits this model. %s", refusal.message);
    return reference->serving(spec);
}

const AttentionBackend *choose(const Context &context, const char *name, const Op &layer, Error *error)
{
    const AttentionSpec &spec = spec_of(layer);
    const Kernels *first = is_plain(layer) ? FASTEST_FIRST : FIRST_GENERAL;
    if (!name)
        return choose_fastest(context, first, spec);
    for (const Kernels &kernels : FASTEST_FIRST) {
        if (strcmp(name, kernels.grouped->name) != 0)
            continue;
        if (&kernels < first) {
            error_write(error, ERROR_UNSUPPORTED,
                        "The attention backend %s cannot serve this model: it lacks windows, soft caps, sinks, mask "
                        "rules, sparse attention and 8-bit latents, which flex_attention has.",
                        name);
            return nullptr;
        }
        if (!kernels.serving(spec))
            error_write(error, ERROR_UNSUPPORTED,
                        "The attention backend %s cannot serve this model: it lacks multi-head latent attention.",
                        name);
        return kernels.serving(spec);
    }
    error_write(error, ERROR_BAD_REQUEST,
                "There is no attention backend named \"%s\" on a GPU. The choices are hopper, ampere, "
                "flex_attention and reference.",
                name);
    return nullptr;
}

bool pick(BackendPair &pair, const Context &context, const BackendConfig &config, const Op &layer, Error *error)
{
    auto name = [&](const char *own) { return own ? own : config.attention_backend; };
    const char *prefill = name(config.prefill_attention_backend), *decode = name(config.decode_attention_backend);
    if (!(pair.prefill = choose(context, prefill, layer, error)) ||
        !(pair.decode = decode == prefill ? pair.prefill : choose(context, decode, layer, error)))
        return false;
    return pair.prefill == pair.decode || !context.deterministic ||
           error_set(error, ERROR_UNSUPPORTED,
                     "--enable-deterministic-inference needs one attention backend for prefill and decode, not %s and "
                     "%s, whose sums differ.",
                     pair.prefill->name, pair.decode->name);
}

void name_backends(Attention &attention)
{
    int length = 0;
    for (const BackendPair &pair : {attention.plain, attention.variant}) {
        const bool repeats =
            length > 0 && pair.prefill == attention.plain.prefill && pair.decode == attention.plain.decode;
        const bool is_hybrid = pair.prefill != pair.decode;
        if (pair.prefill && !repeats)
            length += snprintf(attention.name + length, sizeof attention.name - length, "%s%s%s%s", length ? ", " : "",
                               pair.prefill->name, is_hybrid ? "+" : "", is_hybrid ? pair.decode->name : "");
    }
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

bool attention_admit(Attention &attention, const Context &context, const BackendConfig &config, const Op &layer,
                     Error *error)
{
    BackendPair &pair = is_plain(layer) ? attention.plain : attention.variant;
    if (!pair.decode && !pick(pair, context, config, layer, error))
        return false;
    name_backends(attention);
    return admit(*pair.prefill, context, spec_of(layer), pair.prefill_bytes, error) &&
           (pair.decode == pair.prefill || admit(*pair.decode, context, spec_of(layer), pair.decode_bytes, error));
}

bool run_attention(const Attention &attention, const Context &context, const Op &op, const Launch &step,
                   void *workspace, Linear *linear, Error *error)
{
    const bool is_variant = op.kind != OP_PLAN_ATTENTION && !is_plain(op);
    const BackendPair &pair = is_variant ? attention.variant : attention.plain;
    char *own_workspace = static_cast<char *>(workspace) + (is_variant ? attention.plain.bytes() : 0);
    if (pair.prefill == pair.decode)
        return !pair.prefill || run(*pair.prefill, context, op, step, own_workspace, linear, error);

    Launch only_long = step, only_short = step;
    only_long.shape.has_short = only_short.shape.has_long = false;
    char *decode_workspace = own_workspace + pair.prefill_bytes;
    return (!step.shape.has_long || run(*pair.prefill, context, op, only_long, own_workspace, linear, error)) &&
           (!step.shape.has_short || run(*pair.decode, context, op, only_short, decode_workspace, linear, error));
}
