#include "tp_worker/models/adapter_sites.h"

#include "common/lora_options.h"
#include "tp_worker/dealer.h"

static const Tensor *record_plan(const AdapterSites *sites, Program *program, const Tensor *slot_adapters,
                                 const Tensor *marks)
{
    const Tensor *plan = program_activation(program, DTYPE_F32, LOW_RANK_PLAN_COLUMNS);
    program_add(program, (Op){OP_PLAN_ADAPTERS, "plan_adapters",
                              .plan_adapters = {slot_adapters, sites->limits.slot_count, plan, marks}});
    return plan;
}

void adapter_sites_begin(AdapterSites *sites, AdapterLimits limits, DType dtype, int32_t request_slots, bool has_shards,
                         Program *program)
{
    if (limits.slot_count == 0)
        return;
    *sites = (AdapterSites){limits, dtype, .slot_adapters = program_tensor(program, DTYPE_F32, 1, request_slots),
                            .marks = has_shards ? program_activation(program, DTYPE_F32, 1) : NULL};
    sites->plan = record_plan(sites, program, sites->slot_adapters, sites->marks);
}

void adapter_sites_span_shards(AdapterSites *sites, Program *program)
{
    if (!sites->marks || sites->all_shards_plan)
        return;
    ExchangeOp gather = {sites->marks, program_activation(program, DTYPE_F32, 1)};
    program_add(program, (Op){OP_GATHER_ROWS, "gather_adapters", .exchange = gather});
    sites->all_shards_plan = record_plan(sites, program, NULL, gather.all);
}

/* Empty unless the slice is of a targeted projection. Shared experts are linear ops only under --ep, and are left out
 * so that an adapter loads under every split or under none. */
static Text targeted_module(const AdapterSites *sites, const WeightSlice *slice)
{
    Text name = text_of(slice->name), suffix = TEXT(".weight");
    if (!text_ends_with(name, suffix) || strstr(slice->name, "experts."))
        return TEXT("");
    Text module = text_slice(name, 0, name.length - suffix.length);
    const char *dot = memrchr(module.bytes, '.', module.length);
    Text projection = text_slice(module, dot ? (size_t)(dot + 1 - module.bytes) : 0, module.length);
    return lora_targets_hold(sites->limits.targets, projection) ? module : TEXT("");
}

static LowRankPart add_site(AdapterSites *sites, Program *program, const char *module, const WeightSlice *slice)
{
    size_t values = sizeof(LowRankHeader) / dtype_bytes(sites->dtype) +
                    low_rank_value_count(sites->limits.rank_max, slice->target_columns, slice->rows.count);
    CHECK(values <= INT32_MAX);
    Tensor *slots = program_tensor(program, sites->dtype, sites->limits.slot_count, (int32_t)values);
    array_push(&sites->sites, (AdapterSite){module, *slice, slots});
    return (LowRankPart){slots, slice->target_row, slice->rows.count};
}

bool adapter_sites_record(AdapterSites *sites, Manifest *manifest, Program *program, Op product, bool spans_shards)
{
    if (!sites->plan)
        return false;
    LinearOp *linear = &product.linear;
    LowRankOp op = {.plan = spans_shards ? sites->all_shards_plan : sites->plan,
                    .in = linear->in.values,
                    .adapter_slots = sites->limits.slot_count};
    for (size_t i = 0; i < manifest->slices.count; i++) {
        const WeightSlice *slice = &manifest->slices.items[i];
        Text module = slice->target == linear->weight ? targeted_module(sites, slice) : TEXT("");
        if (module.length) {
            CHECK(op.part_count < LOW_RANK_PARTS_MAX);
            op.parts[op.part_count++] = add_site(sites, program, arena_text(&manifest->arena, module).bytes, slice);
        }
    }
    if (op.part_count == 0)
        return false;
    CHECK(!linear->in.squares && linear->epilogue != LINEAR_RESIDUAL && linear->out->dtype == op.in->dtype);

    /* A gate must see the changed sums, so it moves from the product to the op after it. */
    op.epilogue = linear->epilogue;
    if (op.epilogue != LINEAR_STORE) {
        op.out = linear->out;
        linear->out = program_activation(program, op.out->dtype, linear->weight->rows);
        linear->epilogue = LINEAR_STORE;
    }
    op.sums = linear->out;
    op.narrow = program_activation(program, DTYPE_F32,
                                   op.part_count * low_rank_slices(op.in->columns) * sites->limits.rank_max);
    program_add(program, product);
    program_add(program, (Op){OP_LOW_RANK, product.label, .low_rank = op});
    return true;
}

static size_t lay_out(const AdapterSites *sites, void *block)
{
    Dealer dealer = {block, 0};
    if (sites->slot_adapters)
        deal_tensor(&dealer, sites->slot_adapters);
    for (size_t i = 0; i < sites->sites.count; i++)
        deal_tensor(&dealer, sites->sites.items[i].slots);
    return dealer.used_bytes;
}

size_t adapter_sites_bytes(const AdapterSites *sites)
{
    return lay_out(sites, NULL);
}

void adapter_sites_bind(const AdapterSites *sites, char *block)
{
    lay_out(sites, block);
}
