#include "kernels/cuda/latent/plan.cuh"

#include "kernels/cuda/attention/block_sums.cuh"

namespace
{

/* Changing stretches costs a team about as much as a page, so each item is followed by as long a gap. */
constexpr int GAP_PAGES = 1;

struct Item {
    int table_index;
    int rows; /* 0 for a row that begins no item */
    int keys;

    __device__ int pages() const
    {
        return DIVIDE_UP(keys, PAGE_TOKENS);
    }
};

struct Deal {
    int run_pages;   /* for each team */
    int even_extent; /* if not 0, every item takes this much room, and so none is cut */

    __device__ int extent(const Item &item) const
    {
        return item.rows == 0 ? 0 : even_extent ? even_extent : item.pages() + GAP_PAGES;
    }
};

struct Planner {
    const LatentPlan &plan;
    const Batch &batch;
    const BatchCounts counts;
    const int first_row = plan.absorbed.first_row(counts);
    const int end_row = plan.absorbed.end_row(counts);

    __device__ Item item_at(int row) const
    {
        if (row >= end_row)
            return {};
        const Sequence sequence = row < counts.short_sequences
                                      ? batch.sequences[row]
                                      : find_last(batch.sequences, counts.sequences, &Sequence::first_row, row);
        const int later_rows = sequence.first_row + sequence.row_count - row, rows = min(plan.item_rows, later_rows);
        if ((row - sequence.first_row) % plan.item_rows != 0)
            return {};
        const int keys = sequence.kv_length - later_rows + rows;
        if (plan.chosen_count)
            return {row * plan.chosen_count, rows, min(keys, plan.chosen_count)};
        return {sequence.slot * batch.limits.pages_per_slot, rows, keys};
    }

    __device__ Deal choose_deal() const
    {
        /* A page takes a team about as long as merging this many parts. */
        constexpr float PARTS_PER_PAGE = 16;
        /* Writing and merging parts costs about this fraction of a run. */
        constexpr int SPLITTING_SHARE = 16;
        const int rows = end_row - first_row;
        const int items = block_sum(rows, [&](int i) { return int(item_at(first_row + i).rows > 0); });
        const int pages = block_sum(rows, [&](int i) { return item_at(first_row + i).pages(); });
        const int longest = block_max(rows, [&](int i) { return item_at(first_row + i).pages(); });

        const int quickest = int(ceilf(sqrtf(max(longest, 1) / PARTS_PER_PAGE)));
        const int run = max(DIVIDE_UP(pages + (items - 1) * GAP_PAGES, plan.teams), quickest);
        const int even_run = DIVIDE_UP(items, plan.teams) * (longest + GAP_PAGES);
        if (!plan.splits_keys || even_run - GAP_PAGES <= run + run / SPLITTING_SHARE)
            return {max(even_run, 1), longest + GAP_PAGES};
        return {run, 0};
    }

    __device__ void cut(const Deal &deal, const Item &item, int row, int start, RowParts parts) const
    {
        const int first_team = start / deal.run_pages, item_index = 1 + plan.teams + row;
        for (int split = 0; split < parts.splits; split++) {
            const int run_start = (first_team + split) * deal.run_pages, run_end = run_start + deal.run_pages;
            const int from = max(start, run_start), skipped_keys = (from - start) * PAGE_TOKENS;
            const bool opens_run = from - run_start <= GAP_PAGES;
            const bool closes_run = start + deal.extent(item) >= run_end || row + item.rows == end_row;
            plan.stretches[opens_run ? 1 + first_team + split : item_index] = {
                item.table_index + (plan.chosen_count ? skipped_keys : from - start),
                min(item.keys - skipped_keys, min(run_end - from, item.pages()) * PAGE_TOKENS),
                closes_run ? 0 : item_index + item.rows,
                row * plan.heads,
                item.rows * plan.heads,
                item.keys - item.rows + 1 - skipped_keys,
                parts.splits > 1 ? parts.first_part + split : NO_PARTS,
                parts.splits,
            };
        }
    }
};

__global__ void __launch_bounds__(PLAN_THREADS, 1) plan_absorbed(LatentPlan plan, Batch batch)
{
    wait_for_previous();
    for (int i = threadIdx.x; i <= plan.teams; i += PLAN_THREADS)
        plan.stretches[i] = {};
    const Planner planner = {plan, batch, *batch.counts};
    const Deal deal = planner.choose_deal();

    RunningSum pages, parts, split_rows;
    for (int first = planner.first_row; first < planner.end_row; first += PLAN_THREADS) {
        const int row = first + threadIdx.x;
        const Item item = planner.item_at(row);
        const int start = pages.add(deal.extent(item));
        const int splits = item.rows ? (start + item.pages() - 1) / deal.run_pages - start / deal.run_pages + 1 : 0;
        const int own_split_rows = splits > 1 ? item.rows : 0;
        const int first_part = parts.add(own_split_rows * plan.heads * splits);
        const int first_split_row = split_rows.add(own_split_rows);
        planner.cut(deal, item, row, start, {first_part, splits});
        for (int i = 0; i < item.rows; i++)
            plan.row_parts[row + i] = {first_part + i * plan.heads * splits, splits};
        for (int i = 0; i < own_split_rows; i++)
            plan.split_rows[first_split_row + i] = row + i;
    }
    if (threadIdx.x == 0)
        plan.counts->split_rows = split_rows.total;
}

__global__ void __launch_bounds__(PLAN_THREADS, 1) plan_expanded(LatentPlan plan, Batch batch)
{
    wait_for_previous();
    const BatchCounts counts = *batch.counts;
    const int prompts = counts.sequences - counts.short_sequences;
    RunningSum pages, tiles;
    for (int first = 0; first <= prompts; first += PLAN_THREADS) {
        const int index = first + threadIdx.x;
        const Sequence sequence = index < prompts ? batch.sequences[counts.short_sequences + index] : Sequence{};
        const int first_page = pages.add(DIVIDE_UP(sequence.kv_length, PAGE_TOKENS));
        const int first_tile = tiles.add(DIVIDE_UP(sequence.row_count, PROMPT_TILE_ROWS) * plan.heads);
        if (index <= prompts)
            plan.prompts[index] = {sequence.slot * batch.limits.pages_per_slot,
                                   sequence.first_row,
                                   sequence.row_count,
                                   sequence.kv_length,
                                   first_page,
                                   first_tile};
    }
    if (threadIdx.x == 0) {
        plan.counts->prompts = prompts;
        plan.counts->claims = 0;
    }
}

} // namespace

bool plan_latent_step(const Context &context, const LatentPlan &plan, const Batch &batch, Error *error)
{
    const Grid grid = {1, PLAN_THREADS};
    return (!plan.absorbed.any() || launch(context, plan_absorbed, grid, error, plan, batch)) &&
           (!plan.expands || launch(context, plan_expanded, grid, error, plan, batch));
}
