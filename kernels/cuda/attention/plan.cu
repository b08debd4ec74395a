#include "kernels/cuda/attention/plan.cuh"

#include "kernels/cuda/attention/block_sums.cuh"

namespace
{

struct PrefillPlanner {
    const Plan &plan;
    const Batch &batch;
    int groups;
    int first_sequence;

    __device__ Source describe(int index) const
    {
        if (index < groups) {
            const PrefixGroup group = batch.prefix_groups[index];
            const int tokens = group.page_count * PAGE_TOKENS, slot = batch.sequences[group.first_sequence].slot;
            return {slot * batch.limits.pages_per_slot, group.first_sequence, group.sequence_count, tokens, tokens};
        }
        const Sequence sequence = batch.sequences[first_sequence + index - groups];
        return {sequence.slot * batch.limits.pages_per_slot, sequence.first_row, sequence.row_count,
                sequence.kv_length - sequence.row_count, sequence.kv_length};
    }

    __device__ int row_tiles(const Source &source) const
    {
        return DIVIDE_UP(source.rows, plan.tile_tokens);
    }

    __device__ int unsplit_tiles(const Source &source) const
    {
        return row_tiles(source) * (plan.query_heads / plan.tile_heads);
    }

    /* The key tiles that every row attends to. Only these can begin a split. */
    __device__ static int common_key_tiles(const Source &source)
    {
        return min(source.first_position, source.kv_length - 1) / KEY_TILE + 1;
    }

    __device__ int work(const Source &source) const
    {
        return unsplit_tiles(source) * (common_key_tiles(source) + source.rows / (2 * KEY_TILE));
    }

    /* A tile is split only if it is several times a block's fair share, so split tiles never outnumber blocks. */
    __device__ int splits(const Source &source, int total_work, int blocks) const
    {
        const int key_tiles = common_key_tiles(source);
        return max(1, min(key_tiles * blocks / total_work, min(key_tiles / 2, SPLITS_MAX)));
    }

    /* Blocks claim tiles in this order. The longest go first, so that the step ends evenly, but among only as many
     * heads at a time as have their keys and values in L2 together. */
    __device__ Tile tile(const Source &source, int index) const
    {
        const int group = plan.query_heads / plan.kv_heads, columns = plan.query_heads / plan.tile_heads;
        const int band_columns = min(columns, max(1, plan.cache_tokens / source.kv_length) * (group / plan.tile_heads));
        const int split = index % source.splits, unsplit = index / source.splits;
        const int band = unsplit / (band_columns * row_tiles(source));
        const int in_band = unsplit % (band_columns * row_tiles(source));
        const int columns_here = min(band_columns, columns - band * band_columns);
        const int head = (band * band_columns + in_band % columns_here) * plan.tile_heads;
        const int row = (row_tiles(source) - 1 - in_band / columns_here) * plan.tile_tokens;

        auto split_start = [&](int number) { return common_key_tiles(source) * number / source.splits * KEY_TILE; };
        Tile tile;
        tile.table_index = source.table_index;
        tile.first_row = source.first_row + row;
        tile.rows = min(plan.tile_tokens, source.rows - row);
        tile.first_position = source.first_position + row;
        tile.first_key = split_start(split);
        tile.end_key =
            split + 1 < source.splits ? split_start(split + 1) : min(tile.first_position + tile.rows, source.kv_length);
        tile.first_part = source.first_part == NO_PARTS
                              ? NO_PARTS
                              : source.first_part + (row * plan.query_heads + head) * source.splits + split;
        tile.splits = source.splits;
        tile.first_head = head;
        tile.kv_head = head / group;
        return tile;
    }
};

/* In a fused pass, prefill gets as many SMs as let it end with decode. */
__device__ int count_prefill_blocks(const PrefillPlanner &planner, int sources, int work, int short_sequences)
{
    constexpr float TILE_START_WORK = 1.5f;
    const Plan &plan = planner.plan;
    const int tiles = block_sum(sources, [&](int i) { return planner.unsplit_tiles(planner.describe(i)); });
    const int pages =
        block_sum(short_sequences, [&](int i) { return planner.batch.sequences[i].kv_length / PAGE_TOKENS + 2; });
    const float prefill_work = work + TILE_START_WORK * tiles;
    const float decode_work = plan.page_work * pages * plan.kv_heads * plan.bundles_per_kv_head;
    return max(1, min(int(plan.prefill_blocks * prefill_work / (prefill_work + decode_work)), plan.prefill_blocks - 1));
}

__global__ void __launch_bounds__(PLAN_THREADS, 1) plan_prefill(Plan plan, Batch batch, Route route)
{
    wait_for_previous();
    const BatchCounts counts = *batch.counts;
    const PrefillPlanner planner = {plan, batch, route.shares_prefixes ? counts.prefix_groups : 0,
                                    route.prefilled.first_row(counts)};
    const int end_sequence = route.prefilled.has_long ? counts.sequences : counts.short_sequences;
    const int sources = planner.groups + end_sequence - planner.first_sequence;
    const int total_work = block_sum(sources, [&](int i) { return planner.work(planner.describe(i)); });
    const bool is_beside_decode = route.is_fused && counts.short_sequences > 0;
    const int blocks = is_beside_decode ? count_prefill_blocks(planner, sources, total_work, counts.short_sequences)
                                        : plan.prefill_blocks;

    RunningSum tiles, parts, split_sequences;
    for (int first = 0; first < sources; first += PLAN_THREADS) {
        const int index = first + threadIdx.x;
        Source source = {};
        if (index < sources) {
            source = planner.describe(index);
            source.splits = route.splits_keys ? planner.splits(source, total_work, blocks) : 1;
        }
        const bool is_group = index < planner.groups, needs_merge = !is_group && source.splits > 1;
        const bool has_parts = is_group || needs_merge;
        const int first_part = parts.add(has_parts ? source.rows * plan.query_heads * source.splits : 0);
        source.first_part = has_parts ? first_part : NO_PARTS;
        source.first_tile = tiles.add(planner.unsplit_tiles(source) * source.splits);
        const int merge_index = split_sequences.add(needs_merge);
        if (needs_merge)
            plan.split_sequences[merge_index] = index;
        if (index < sources)
            plan.sources[index] = source;
    }
    if (threadIdx.x == 0)
        *plan.counts = {tiles.total, min(blocks, tiles.total), is_beside_decode, split_sequences.total, 0};
    __syncthreads();

    for (int index = threadIdx.x; index < tiles.total; index += PLAN_THREADS) {
        const Source source = find_last(plan.sources, sources, &Source::first_tile, index);
        plan.tiles[index] = planner.tile(source, index - source.first_tile);
    }
}

struct DecodePlanner {
    const Plan &plan;
    const Batch &batch;
    int groups;
    int bundles;

    __device__ int group_of(int row) const
    {
        for (int i = 0; i < groups; i++)
            if (unsigned(row - batch.prefix_groups[i].first_sequence) < unsigned(batch.prefix_groups[i].sequence_count))
                return i;
        return -1;
    }

    __device__ int own_pages(int row) const
    {
        const int group = group_of(row);
        return DIVIDE_UP(batch.sequences[row].kv_length, PAGE_TOKENS) -
               (group < 0 ? 0 : batch.prefix_groups[group].page_count);
    }

    /* The item as one segment. */
    __device__ Segment whole(int item) const
    {
        const int row = item / bundles, bundle = item % bundles, group = group_of(row);
        const int group_heads = plan.query_heads / plan.kv_heads;
        const int head_in_group = bundle % plan.bundles_per_kv_head * BUNDLE_HEADS;
        const Sequence sequence = batch.sequences[row];

        Segment segment = {sequence.slot * batch.limits.pages_per_slot, sequence.kv_length};
        segment.kv_head = bundle / plan.bundles_per_kv_head;
        segment.first_head = segment.kv_head * group_heads + head_in_group;
        segment.heads = min(BUNDLE_HEADS, group_heads - head_in_group);
        segment.row = row;
        segment.new_kv_index = batch.row_kv_index[row];
        if (group >= 0) {
            const Source prefix = plan.sources[group];
            segment.table_index += prefix.kv_length / PAGE_TOKENS;
            segment.tokens -= prefix.kv_length;
            segment.parts = prefix.splits;
            segment.first_part =
                prefix.first_part + ((row - prefix.first_row) * plan.query_heads + segment.first_head) * prefix.splits;
        }
        return segment;
    }
};

/* Changing segments costs a block about as much as this many pages, so each item is followed by as long a gap. */
constexpr int GAP_PAGES = 1;

/* How the pages are dealt. */
struct Deal {
    int run_pages; /* for each block */
    int blocks;
    bool shares_blocks; /* or else each item starts a new run */

    __device__ int extent(int pages) const
    {
        return shares_blocks ? pages + GAP_PAGES : ROUND_UP(pages, run_pages);
    }
};

__device__ Deal choose_deal(const DecodePlanner &planner, int rows, int blocks)
{
    /* A page takes a block about as long as collecting this many letters. */
    constexpr float LETTERS_PER_PAGE = 8;
    /* Up to here, waiting for even one letter takes longer than the pages that it would save. */
    constexpr int UNSPLIT_PAGES = 3;
    const int items = rows * planner.bundles;
    const int pages = planner.bundles * block_sum(rows, [&](int row) { return planner.own_pages(row); });
    const int longest = block_max(rows, [&](int row) { return planner.own_pages(row); });
    const int quickest = longest <= UNSPLIT_PAGES ? max(longest, 1) : int(ceilf(sqrtf(longest / LETTERS_PER_PAGE)));

    const int extent = pages + (items - 1) * GAP_PAGES;
    const int shared_run = max(max(DIVIDE_UP(extent, blocks), quickest), GAP_PAGES + 1);
    for (int run = max(DIVIDE_UP(pages, blocks), quickest); items <= blocks && run <= shared_run; run++) {
        const int runs = block_sum(rows, [&](int row) { return DIVIDE_UP(planner.own_pages(row), run); });
        if (runs * planner.bundles <= blocks)
            return {run, runs * planner.bundles, false};
    }
    return {shared_run, DIVIDE_UP(extent, shared_run), true};
}

/* Runs go to blocks in descending order. So the block that begins an item, and comes to it last, waits only for
 * blocks that were launched before it and that do their share of the item first. */
__device__ void cut_item(const Plan &plan, const Deal &deal, const Segment &whole, int item, int start, bool is_last)
{
    const int end = start + DIVIDE_UP(whole.tokens, PAGE_TOKENS);
    const int first_run = start / deal.run_pages, last_run = (end - 1) / deal.run_pages;
    const int item_index = 1 + plan.decode_blocks + item;
    for (int run = first_run; run <= last_run; run++) {
        const int run_start = run * deal.run_pages, run_end = run_start + deal.run_pages, from = max(start, run_start);
        const bool opens_run = from - run_start <= GAP_PAGES;
        const bool closes_run = !deal.shares_blocks || is_last || end + GAP_PAGES >= run_end;
        Segment segment = whole;
        segment.table_index += from - start;
        segment.tokens = min(whole.tokens, (run_end - start) * PAGE_TOKENS) - (from - start) * PAGE_TOKENS;
        segment.next = closes_run ? 0 : item_index + 1;
        segment.new_kv_index = run == last_run ? whole.new_kv_index : -1;
        segment.senders = run == first_run ? last_run - first_run : SENDS_RESULT;
        plan.segments[opens_run ? deal.blocks - run : item_index] = segment;
    }
}

__global__ void __launch_bounds__(PLAN_THREADS, 1) plan_decode(Plan plan, Batch batch, Route route)
{
    wait_for_previous();
    const BatchCounts counts = *batch.counts;
    const DecodePlanner planner = {plan, batch, route.shares_prefixes ? counts.prefix_groups : 0,
                                   plan.kv_heads * plan.bundles_per_kv_head};
    const int sms = max(plan.prefill_blocks - (route.is_fused ? plan.counts->blocks : 0), 1);
    const Deal deal = choose_deal(planner, counts.short_sequences, plan.decode_blocks / plan.prefill_blocks * sms);
    for (int block = deal.blocks + threadIdx.x; block < plan.decode_blocks; block += PLAN_THREADS)
        plan.segments[1 + block] = {};

    const int items = counts.short_sequences * planner.bundles;
    RunningSum pages;
    for (int first = 0; first < items; first += PLAN_THREADS) {
        const int item = first + threadIdx.x;
        const Segment whole = item < items ? planner.whole(item) : Segment{};
        const int start = pages.add(deal.extent(DIVIDE_UP(whole.tokens, PAGE_TOKENS)));
        if (item < items)
            cut_item(plan, deal, whole, item, start, item == items - 1);
    }
}

} // namespace

bool plan_step(const Context &context, const Plan &plan, const Batch &batch, const Route &route, Error *error)
{
    const Grid grid = {1, PLAN_THREADS};
    return (!route.prefills || launch(context, plan_prefill, grid, error, plan, batch, route)) &&
           (!route.decodes || launch(context, plan_decode, grid, error, plan, batch, route));
}
