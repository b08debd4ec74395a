#include "tp_worker/step/step_plan.h"

#include "common/arithmetic.h"
#include "dp_attention/layout.h"
#include "tp_worker/step/prefix_groups.h"

static bool check_token(const SlotTable *table, int32_t token, Error *error)
{
    return (token >= 0 && token < table->sampling.vocabulary_size) ||
           error_set(error, ERROR_SYSTEM, "The token %d is outside the vocabulary.", token);
}

static int32_t guess_depth_of(const Pb__Step *step, size_t sequence)
{
    return step->n_guess_depths ? step->guess_depths[sequence] : 0;
}

/* Adds the rows that they take, or that their drafting does. */
static bool check_guesses(const SlotTable *table, const Pb__Step *step, int64_t *rows, Error *error)
{
    if (step->n_guess_depths && step->n_guess_depths != step->n_slots)
        return error_set(error, ERROR_SYSTEM, "It has %zu slots and %zu depths.", step->n_slots, step->n_guess_depths);
    int64_t all_room = 0;
    for (size_t i = 0; i < step->n_guess_depths; i++) {
        int32_t depth = step->guess_depths[i];
        if (depth == 0)
            continue;
        if (depth < 0 || depth > table->speculation.depth || step->token_counts[i] != 0 ||
            step->followers[i] != FOLLOWER_DRAW)
            return error_set(error, ERROR_SYSTEM, "Slot %d cannot guess at a depth of %d.", step->slots[i], depth);
        all_room += speculation_room(&table->speculation, depth);
        *rows += speculation_rows(&table->speculation, depth) - 1;
    }
    return all_room <= table->limits.logit_rows ||
           error_set(error, ERROR_SYSTEM, "Its guesses take %zu rows, and the limit is %d.", (size_t)all_room,
                     table->limits.logit_rows);
}

static bool check_sizes(const SlotTable *table, const Pb__Step *step, Error *error)
{
    if (step->n_token_counts != step->n_slots || step->n_followers != step->n_slots)
        return error_set(error, ERROR_SYSTEM, "It has %zu slots, %zu token counts and %zu followers.", step->n_slots,
                         step->n_token_counts, step->n_followers);
    int64_t tokens = 0, rows = 0;
    for (size_t i = 0; i < step->n_slots; i++) {
        if (step->token_counts[i] < 0)
            return error_set(error, ERROR_SYSTEM, "It gives slot %d a negative count of tokens.", step->slots[i]);
        tokens += step->token_counts[i];
        rows += MAX(step->token_counts[i], 1);
    }
    if ((size_t)tokens != step->n_tokens)
        return error_set(error, ERROR_SYSTEM, "It counts %zu tokens, but holds %zu.", (size_t)tokens, step->n_tokens);
    if (!check_guesses(table, step, &rows, error))
        return false;
    if (rows > table->limits.rows)
        return error_set(error, ERROR_SYSTEM, "It has %zu rows, and the limit is %d.", (size_t)rows,
                         table->limits.rows);
    for (size_t i = 0; i < step->n_tokens; i++)
        if (!check_token(table, step->tokens[i], error))
            return false;
    return true;
}

static bool plan_sequences(StepPlan *plan, SlotTable *table, const Pb__Step *step, Error *error)
{
    size_t first_token = 0;
    for (size_t i = 0; i < step->n_slots; i++) {
        int32_t token_count = step->token_counts[i], follower = step->followers[i], depth = guess_depth_of(step, i);
        int32_t row_count = MAX(token_count, speculation_rows(&table->speculation, depth));
        int32_t room = MAX(token_count, speculation_room(&table->speculation, depth));
        Slot *slot = slot_table_extend(table, step->slots[i], room, step->number, error);
        if (!slot ||
            (follower != FOLLOWER_DRAW && follower != FOLLOWER_NOTHING && !check_token(table, follower, error)))
            return false;
        if (token_count == 0 && !slot->has_drawn)
            return error_set(error, ERROR_SYSTEM, "Slot %d has drawn no token to go on from.", slot->index);
        slot->has_drawn = follower == FOLLOWER_DRAW;
        int32_t first_position = slot->length - room;
        slot->length = first_position + MAX(token_count, 1 + depth);
        plan->sequences[i] = (PlannedSequence){.slot = slot,
                                               .row_count = row_count,
                                               .first_position = first_position,
                                               .tokens = token_count ? &step->tokens[first_token] : NULL,
                                               .follower = follower,
                                               .guess_depth = depth};
        first_token += (size_t)token_count;
    }
    return true;
}

static void order_short_first(StepPlan *plan)
{
    int32_t count = 0;
    for (int32_t i = 0; i < plan->counts.sequences; i++)
        if (plan->sequences[i].row_count == 1)
            plan->order[count++] = &plan->sequences[i];
    plan->counts.short_sequences = count;
    for (int32_t i = 0; i < plan->counts.sequences; i++)
        if (plan->sequences[i].row_count > 1)
            plan->order[count++] = &plan->sequences[i];
}

static void number_rows(StepPlan *plan)
{
    for (int32_t i = 0; i < plan->counts.sequences; i++) {
        plan->order[i]->first_row = plan->counts.rows;
        plan->counts.rows += plan->order[i]->row_count;
    }
}

static StepPlan reserve_plan(size_t sequence_count, Arena *arena)
{
    return (StepPlan){.sequences = ARENA_ARRAY(arena, PlannedSequence, sequence_count),
                      .order = ARENA_ARRAY(arena, PlannedSequence *, sequence_count)};
}

bool step_plan_make(StepPlan *plan, SlotTable *table, const Pb__Step *step, bool groups_prefixes, Arena *arena,
                    Error *error)
{
    if (!check_sizes(table, step, error) || !slot_table_update(table, step, error))
        return false;
    *plan = reserve_plan(step->n_slots, arena);
    plan->counts.sequences = (int32_t)step->n_slots;
    plan->speculates = table->speculation.kind != SPECULATION_NONE;
    if (!plan_sequences(plan, table, step, error))
        return false;
    order_short_first(plan);
    if (groups_prefixes)
        plan->counts.prefix_groups = prefix_groups_find(plan->order, plan->counts.short_sequences,
                                                        table->limits.page_tokens, plan->prefix_groups, arena);
    number_rows(plan);
    return true;
}

static void add_piece(StepPlan *half, const PlannedSequence *sequence, int32_t offset, int32_t row_count)
{
    if (row_count > 0)
        half->sequences[half->counts.sequences++] =
            (PlannedSequence){.slot = sequence->slot,
                              .row_count = row_count,
                              .first_position = sequence->first_position + offset,
                              .tokens = sequence->tokens ? sequence->tokens + offset : NULL};
}

static int32_t rows_in_first_half(const PlannedSequence *sequence, int32_t first_half_rows)
{
    return MAX(MIN(first_half_rows - sequence->first_row, sequence->row_count), 0);
}

void step_plan_split(StepPlan *plan, int32_t second_half_row, StepPlan *halves, Arena *arena)
{
    int32_t count = plan->counts.sequences, first_half_rows = layout_half_rows(plan->counts.rows, 0);
    halves[0] = reserve_plan((size_t)count, arena);
    halves[1] = reserve_plan((size_t)count, arena);
    for (int32_t i = 0; i < count; i++) {
        const PlannedSequence *sequence = plan->order[i];
        int32_t leading_rows = rows_in_first_half(sequence, first_half_rows);
        add_piece(&halves[0], sequence, 0, leading_rows);
        add_piece(&halves[1], sequence, leading_rows, sequence->row_count - leading_rows);
    }
    for (StepPlan *half = halves; half < halves + 2; half++) {
        half->speculates = plan->speculates;
        order_short_first(half);
        number_rows(half);
    }

    const PlannedSequence *first_piece = halves[0].sequences, *second_piece = halves[1].sequences;
    for (int32_t i = 0; i < count; i++) {
        PlannedSequence *sequence = plan->order[i];
        int32_t leading_rows = rows_in_first_half(sequence, first_half_rows);
        if (leading_rows < sequence->row_count) {
            sequence->leading_rows = leading_rows;
            sequence->first_trailing_row = second_half_row + (second_piece++)->first_row;
        }
        sequence->first_row = leading_rows > 0 ? (first_piece++)->first_row : sequence->first_trailing_row;
    }
}

Shape step_plan_shape(const StepPlan *plan, const BatchLimits *limits)
{
    const BatchCounts *counts = &plan->counts;
    Shape shape = {.rows = counts->rows,
                   .has_short = counts->short_sequences > 0,
                   .has_long = counts->sequences != counts->short_sequences,
                   .has_prefix_groups = counts->prefix_groups > 0};
    for (int32_t i = counts->short_sequences; i < counts->sequences; i++) {
        const PlannedSequence *sequence = plan->order[i];
        int32_t kv_length = sequence->first_position + sequence->row_count;
        shape.long_pages += DIVIDE_UP(kv_length, limits->page_tokens);
        shape.long_pairs += (int64_t)sequence->row_count * kv_length;
    }
    return shape;
}

/* A row needs at most one new page. The rest of the room is for cached prefixes. */
static int32_t page_write_capacity(const BatchLimits *limits)
{
    return 8 * limits->rows;
}

bool step_plan_fits(const StepPlan *plan, const BatchLimits *limits)
{
    int32_t unsent = 0;
    for (int32_t i = 0; i < plan->counts.sequences; i++)
        unsent += slot_unsent_count(plan->sequences[i].slot);
    return unsent <= page_write_capacity(limits);
}

size_t step_input_capacity(const BatchLimits *limits)
{
    return sizeof(StepInput) + limits->slots * sizeof(SequenceInput) + PREFIX_GROUPS_MAX * sizeof(PrefixGroup) +
           limits->rows * sizeof(int32_t) + page_write_capacity(limits) * sizeof(PageWrite);
}

/* Page writes end a StepInput, so this returns its size. */
static size_t append_page_writes(const StepPlan *plan, const BatchLimits *limits, StepInput *input, PageWrite *writes)
{
    int32_t capacity = page_write_capacity(limits), count = 0;
    for (int32_t i = 0; i < plan->counts.sequences; i++)
        count += slot_take_page_writes(plan->sequences[i].slot, writes + count, capacity - count);
    input->page_writes = count;
    return (size_t)((char *)(writes + count) - (char *)input);
}

size_t step_plan_pack(const StepPlan *plan, const BatchLimits *limits, StepInput *input)
{
    input->counts = plan->counts;
    SequenceInput *sequences = (SequenceInput *)(input + 1);
    PrefixGroup *groups = (PrefixGroup *)(sequences + plan->counts.sequences);
    int32_t *tokens = (int32_t *)(groups + plan->counts.prefix_groups);

    memcpy(groups, plan->prefix_groups, plan->counts.prefix_groups * sizeof *groups);
    for (int32_t i = 0; i < plan->counts.sequences; i++) {
        const PlannedSequence *sequence = plan->order[i];
        int32_t position = plan->speculates && !sequence->tokens ? FROM_SLOT : sequence->first_position;
        sequences[i] = (SequenceInput){sequence->slot->index, sequence->first_row, sequence->row_count, position};
        for (int32_t row = 0; row < sequence->row_count; row++)
            tokens[sequence->first_row + row] = sequence->tokens ? sequence->tokens[row] : FROM_SLOT;
    }
    return append_page_writes(plan, limits, input, (PageWrite *)(tokens + plan->counts.rows));
}

size_t step_plan_pack_page_writes(const StepPlan *plan, const BatchLimits *limits, StepInput *input)
{
    input->counts = (BatchCounts){0};
    return append_page_writes(plan, limits, input, (PageWrite *)(input + 1));
}
