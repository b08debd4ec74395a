/* The projections of a recorded model that LoRA adapters may change. The builder finds them by the names of their
 * weights, so no model's file knows of adapters, and the format of the weights does not matter. */
#pragma once

#include "kernels/program.h"
#include "tp_worker/weights/manifest.h"

typedef struct {
    int32_t slot_count; /* 0 without LoRA */
    int32_t rank_max;
    uint32_t targets; /* see common/lora_options.h */
} AdapterLimits;

typedef struct {
    const char *module; /* as PEFT names it: model.layers.0.self_attn.q_proj */
    WeightSlice share;  /* this rank's part of the module's weight */
    Tensor *slots;      /* see LowRankPart */
} AdapterSite;

/* Empty when zeroed. */
typedef struct {
    AdapterLimits limits;
    DType dtype; /* of the slots */
    Tensor *slot_adapters;
    const Tensor *plan;  /* NULL without LoRA */
    const Tensor *marks; /* under DP attention, like the next */
    const Tensor *all_shards_plan;
    ARRAY(AdapterSite) sites;
} AdapterSites;

/* Goes after OP_BEGIN_STEP. It records nothing without LoRA. */
void adapter_sites_begin(AdapterSites *sites, AdapterLimits limits, DType dtype, int32_t request_slots, bool has_shards,
                         Program *program);
/* Goes after each gather of the shards' rows. The first time, it gathers their adapters too. */
void adapter_sites_span_shards(AdapterSites *sites, Program *program);

/* Records `product`, whose input is a finished activation, and then the adapters' changes to it. Returns false, having
 * recorded nothing, if they may change no part of it. */
bool adapter_sites_record(AdapterSites *sites, Manifest *manifest, Program *program, Op product, bool spans_shards);

/* The size of the block that adapter_sites_bind lays the tensors out in. */
size_t adapter_sites_bytes(const AdapterSites *sites);
void adapter_sites_bind(const AdapterSites *sites, char *block);
