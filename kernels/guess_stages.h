/* The bookkeeping of OP_GUESS, an item at a time. Both backends compile it: the CPU loops over the items, and CUDA
 * gives each a thread, or for GUESS_GROW a crew. They differ only in the stages that scan a history, a vocabulary or a
 * pool. */
#pragma once

#include "kernels/crew.h"
#include "kernels/guess_path.h"

/* A GuessOp and its launch, with nothing left that points to the host. */
typedef struct {
    GuessStage stage;
    GuessTable table;
    Batch target;
    Batch draft;
    int32_t level;
    int32_t item_count;
    const Guesser *guessers;
} GuessWork;

static inline GuessWork guess_work(const GuessOp *op, const Batch *batch, int32_t item_count)
{
    GuessWork work = {op->stage, *op->table, op->target ? *op->target : *batch,      *batch,
                      op->level, item_count, (const Guesser *)(op->table->input + 1)};
    return work;
}

/* Whether there is such a guesser, and it goes as deep as this level. Those that do come first. */
SAMPLING_FUNCTION bool guess_takes_part(const GuessWork *work, int32_t guesser)
{
    return guesser < work->table.input->guessers && work->guessers[guesser].depth > work->level;
}

/* Past the tokens that have KV comes the last one drawn. */
SAMPLING_FUNCTION int32_t guess_token_at(const Batch *batch, int32_t slot, int32_t position)
{
    return position < batch->slot_length[slot] ? batch->kv_tokens[batch_kv_index(batch, slot, position)]
                                               : batch->slot_token[slot];
}

SAMPLING_FUNCTION GuessNode *guess_nodes(const GuessTable *table, int32_t guesser)
{
    return table->nodes + (size_t)guesser * table->nodes_max;
}

SAMPLING_FUNCTION void guess_set_node(GuessNode *node, int32_t token, int32_t parent)
{
    node->token = token;
    node->parent = parent;
}

/* Returns the nodes, of which the root is filled in. */
SAMPLING_FUNCTION GuessNode *guess_begin_tree(const GuessWork *work, int32_t guesser)
{
    int32_t slot = work->guessers[guesser].slot;
    GuessNode *nodes = guess_nodes(&work->table, guesser);
    work->table.slot_guesser[slot] = guesser + 1;
    work->table.trees[guesser].root_position = work->target.slot_length[slot];
    guess_set_node(nodes, work->target.slot_token[slot], -1);
    return nodes;
}

/* Looking up */

/* The best match has the greatest rank: the longest run that ends at `end` and also at the root, then the latest. */
SAMPLING_FUNCTION uint64_t guess_match_rank(const GuessWork *work, int32_t slot, int32_t end)
{
    const Batch *batch = &work->target;
    int32_t root = batch->slot_length[slot], length = 0;
    while (length < work->table.match_tokens_max && length <= end &&
           guess_token_at(batch, slot, end - length) == guess_token_at(batch, slot, root - length))
        length++;
    return (uint64_t)length << 32 | (uint32_t)end;
}

/* A copy that reaches the root goes on with what it has copied. */
SAMPLING_FUNCTION void guess_copy_match(const GuessWork *work, int32_t guesser, uint64_t rank)
{
    const Guesser *own = &work->guessers[guesser];
    int32_t end = (int32_t)(uint32_t)rank, period = work->target.slot_length[own->slot] - end;
    GuessNode *nodes = guess_begin_tree(work, guesser);
    for (int32_t i = 0; i + 1 < own->node_count; i++)
        guess_set_node(&nodes[i + 1], guess_token_at(&work->target, own->slot, end + 1 + i % period), i);
}

/* Drafting with a model */

/* The rows that each guesser has in this level. */
SAMPLING_FUNCTION int32_t guess_level_width(const GuessWork *work)
{
    return work->level == 0 ? 1 : work->table.branches;
}

SAMPLING_FUNCTION Candidate *guess_candidates(const GuessTable *table, int32_t guesser)
{
    return table->candidates + (size_t)guesser * table->candidates_max;
}

/* Among the draft's KV entries for a tree, past any for the root. */
SAMPLING_FUNCTION int32_t guess_draft_entry(const GuessWork *work, int32_t branch)
{
    return (work->level - 1) * work->table.branches + branch;
}

SAMPLING_FUNCTION void guess_set_draft_row(const GuessWork *work, int32_t row, int32_t token, int32_t position,
                                           int32_t kv_index, uint64_t path)
{
    const Batch *draft = &work->draft;
    draft->row_token[row] = token;
    draft->row_position[row] = position;
    draft->row_kv_index[row] = kv_index;
    if (draft->row_path)
        draft->row_path[row] = path_unless_straight(path);
}

SAMPLING_FUNCTION void guess_pad_draft_row(const GuessWork *work, int32_t row)
{
    guess_set_draft_row(work, row, 0, 0, 0, 0);
    work->table.row_source[row] = 0;
    work->table.row_state[row] = -1;
}

/* The row after which the level ends does it, or the first row of an empty level. */
SAMPLING_FUNCTION void guess_count_level(const GuessWork *work, int32_t row)
{
    int32_t width = guess_level_width(work), guesser = row / width;
    bool takes_part = guess_takes_part(work, guesser);
    if (takes_part ? row % width > 0 || guess_takes_part(work, guesser + 1) : row > 0)
        return;
    int32_t count = guesser + takes_part;
    BatchCounts counts = {count, width == 1 ? count : 0, count * width, 0};
    *work->draft.counts = counts;
}

SAMPLING_FUNCTION int32_t guess_state(const GuessWork *work, int32_t slot, int32_t branch)
{
    return branch * work->target.limits.slots + slot;
}

SAMPLING_FUNCTION void guess_level_row(const GuessWork *work, int32_t row)
{
    const GuessTable *table = &work->table;
    int32_t width = guess_level_width(work), guesser = row / width, branch = row % width;
    guess_count_level(work, row);
    if (!guess_takes_part(work, guesser)) {
        guess_pad_draft_row(work, row);
        return;
    }
    int32_t slot = work->guessers[guesser].slot, root = work->target.slot_length[slot];
    int32_t token = work->target.slot_token[slot], position = root, stored = root;
    uint64_t path = 0;
    if (work->level > 0) {
        const Candidate *candidate = guess_candidates(table, guesser) + table->expanded[row];
        int32_t first = table->reads_next_token ? root : root + 1;
        token = candidate->token;
        position = first + work->level - 1;
        stored = first + guess_draft_entry(work, branch);
        path = candidate->parent_path | path_bit(guess_draft_entry(work, branch));
        table->row_source[row] = guess_state(work, slot, candidate->branch);
    }
    table->row_state[row] = guess_state(work, slot, branch);
    guess_set_draft_row(work, row, token, position, batch_kv_index(&work->target, slot, stored), path);
    if (branch == 0) {
        Sequence sequence = {slot, row, width, stored + width};
        work->draft.sequences[guesser] = sequence;
    }
}

/* How a row of a level turns logits into choices. The draft adds the noise that the target will add at the same
 * position, so where their distributions are alike they draw the same token. */
typedef struct {
    float temperature;
    bool is_random;
    uint64_t stream;
} GuessDraw;

SAMPLING_FUNCTION GuessDraw guess_draw(const GuessWork *work, int32_t row)
{
    const Guesser *own = &work->guessers[row / guess_level_width(work)];
    GuessDraw draw = {own->temperature > 0 ? own->temperature : 1, own->temperature > 0,
                      sampling_stream(own->seed, work->target.slot_length[own->slot] + work->level)};
    return draw;
}

SAMPLING_FUNCTION int32_t guess_token_of(const GuessTable *table, int32_t column)
{
    return table->token_map ? table->token_map[column] : column;
}

/* The best of those that can have a row in the next level, or else of those that can join the tree. */
SAMPLING_FUNCTION int32_t guess_best_candidate(const Candidate *candidates, int32_t first, int32_t end, bool for_tree)
{
    int32_t best = -1;
    float best_score = 0;
    crew_meet();
    for (int32_t i = first + CREW_MEMBER; i < end; i += CREW_SIZE) {
        const Candidate one = candidates[i];
        bool is_open = for_tree ? !one.node && (one.parent < 0 || candidates[one.parent].node) : !one.is_expanded;
        if (is_open && (best < 0 || one.score > best_score)) {
            best = i;
            best_score = one.score;
        }
    }
    return crew_best(best, best_score);
}

SAMPLING_FUNCTION void guess_make_tree(const GuessWork *work, int32_t guesser, int32_t candidate_count)
{
    Candidate *candidates = guess_candidates(&work->table, guesser);
    GuessNode *nodes = guess_nodes(&work->table, guesser);
    if (CREW_MEMBER == 0)
        guess_begin_tree(work, guesser);
    for (int32_t node = 1; node < work->guessers[guesser].node_count; node++) {
        Candidate *best = &candidates[guess_best_candidate(candidates, 0, candidate_count, true)];
        if (CREW_MEMBER > 0)
            continue;
        guess_set_node(&nodes[node], best->token, best->parent < 0 ? 0 : candidates[best->parent].node);
        best->node = node;
    }
}

SAMPLING_FUNCTION void guess_grow(const GuessWork *work, int32_t guesser)
{
    const GuessTable *table = &work->table;
    int32_t branches = table->branches, width = guess_level_width(work);
    int32_t first = work->level == 0 ? 0 : branches + (work->level - 1) * branches * branches;
    int32_t *expanded = table->expanded + (size_t)guesser * branches;
    Candidate *candidates = guess_candidates(table, guesser);
    for (int32_t i = CREW_MEMBER; i < width * branches; i += CREW_SIZE) {
        TokenValue choice = table->choices[guesser * width * branches + i];
        Candidate child = {choice.token, -1, i / branches, 0, choice.value, false, 0};
        if (work->level > 0) {
            child.parent = expanded[child.branch];
            child.score += candidates[child.parent].score;
            child.parent_path = candidates[child.parent].parent_path | path_bit(guess_draft_entry(work, child.branch));
        }
        candidates[first + i] = child;
    }
    if (work->level + 1 == work->guessers[guesser].depth) {
        guess_make_tree(work, guesser, first + width * branches);
        return;
    }
    for (int32_t branch = 0; branch < branches; branch++) {
        int32_t best = guess_best_candidate(candidates, first, first + width * branches, false);
        if (CREW_MEMBER > 0)
            continue;
        expanded[branch] = best;
        candidates[best].is_expanded = true;
    }
}

/* Verifying */

/* The last of `count` ascending first rows that is at most `row`. They are `stride` bytes apart. */
SAMPLING_FUNCTION int32_t guess_find_sequence(const int32_t *first_rows, size_t stride, int32_t count, int32_t row)
{
    int32_t low = 0;
    for (int32_t high = count - 1; low < high;) {
        int32_t middle = (low + high + 1) / 2;
        if (first_rows[middle * stride / sizeof *first_rows] <= row)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

SAMPLING_FUNCTION int32_t guess_guesser_of_row(const GuessWork *work, int32_t row)
{
    const Batch *batch = &work->target;
    if (row >= batch->counts->rows)
        return -1;
    int32_t sequence =
        guess_find_sequence(&batch->sequences->first_row, sizeof(Sequence), batch->counts->sequences, row);
    return work->table.slot_guesser[batch->sequences[sequence].slot] - 1;
}

SAMPLING_FUNCTION void guess_place(const GuessWork *work, int32_t row)
{
    const Batch *batch = &work->target;
    int32_t guesser = guess_guesser_of_row(work, row);
    uint64_t path = 0;
    if (guesser >= 0) {
        const GuessNode *nodes = guess_nodes(&work->table, guesser);
        int32_t root = work->table.trees[guesser].root_position, own = batch->row_position[row] - root;
        for (int32_t node = own; node >= 0; node = nodes[node].parent)
            path |= path_bit(node);
        batch->row_token[row] = batch->kv_tokens[batch->row_kv_index[row]] = nodes[own].token;
        batch->row_position[row] = root + path_length(path) - 1;
    }
    if (batch->row_path)
        batch->row_path[row] = path_unless_straight(path);
}

SAMPLING_FUNCTION void guess_accept(const GuessWork *work, int32_t guesser)
{
    const Batch *batch = &work->target;
    int32_t slot = work->guessers[guesser].slot;
    GuessTree *tree = &work->table.trees[guesser];
    const GuessNode *nodes = guess_nodes(&work->table, guesser);
    const LogitResult *drawn = work->table.drawn + (size_t)guesser * work->table.nodes_max;
    tree->accepted = path_accepted(nodes, drawn, work->guessers[guesser].node_count);

    int32_t length = path_length(tree->accepted);
    for (int32_t depth = 1; depth < length; depth++)
        batch->kv_tokens[batch_kv_index(batch, slot, tree->root_position + depth)] =
            nodes[path_node(tree->accepted, depth)].token;
    int32_t last_token = drawn[path_node(tree->accepted, length - 1)].token;
    batch->slot_token[slot] = last_token == TOKEN_FAILED ? 0 : last_token;
    batch->slot_length[slot] = tree->root_position + length;
    work->table.slot_guesser[slot] = 0;
}

/* Moves one word of one plane of the accepted entries. A pool's row is [planes][page_tokens][entry_words]. */
SAMPLING_FUNCTION void guess_move_word(const GuessWork *work, int32_t guesser, uint32_t *pool, size_t page_words,
                                       int32_t entry_words, int32_t word)
{
    const GuessTree *tree = &work->table.trees[guesser];
    int32_t slot = work->guessers[guesser].slot, page_tokens = work->target.limits.page_tokens;
    uint32_t *own = pool + (size_t)(word / entry_words) * page_tokens * entry_words + word % entry_words;
    for (int32_t depth = 1; depth < path_length(path_unless_straight(tree->accepted)); depth++) {
        size_t from = batch_kv_index(&work->target, slot, tree->root_position + path_node(tree->accepted, depth));
        size_t to = batch_kv_index(&work->target, slot, tree->root_position + depth);
        own[to / page_tokens * page_words + to % page_tokens * entry_words] =
            own[from / page_tokens * page_words + from % page_tokens * entry_words];
    }
}

/* Catching up */

SAMPLING_FUNCTION void guess_catch_up_row(const GuessWork *work, int32_t row)
{
    const GuessTable *table = &work->table;
    const BatchCounts counts = table->input->draft_counts;
    if (row == 0)
        *work->draft.counts = counts;
    if (row >= counts.rows) {
        guess_pad_draft_row(work, row);
        return;
    }
    const DraftSequence *all = (const DraftSequence *)(work->guessers + table->input->guessers);
    int32_t index = guess_find_sequence(&all->first_row, sizeof *all, counts.sequences, row);
    const DraftSequence *own = &all[index];
    int32_t length = work->target.slot_length[own->slot], offset = row - own->first_row;
    int32_t first = own->guesser < 0 ? length - own->row_count : table->trees[own->guesser].root_position;
    int32_t position = first + offset, read = table->reads_next_token ? position + 1 : position;
    int32_t token =
        read >= length && own->follower != FROM_SLOT ? own->follower : guess_token_at(&work->target, own->slot, read);
    guess_set_draft_row(work, row, token, position, batch_kv_index(&work->target, own->slot, position), 0);
    if (offset == 0) {
        Sequence sequence = {own->slot, row, own->row_count, first + own->row_count};
        work->draft.sequences[index] = sequence;
    }

    if (own->guesser >= 0)
        offset = position < length ? path_node(table->trees[own->guesser].accepted, offset) : 0;
    table->row_source[row] = offset < own->leading_rows ? own->first_target_row + offset
                                                        : own->first_trailing_row + offset - own->leading_rows;
    table->row_state[row] = position == length - 1 ? guess_state(work, own->slot, 0) : -1;
}

/* Whether an item is padding that needs no work. */
SAMPLING_FUNCTION bool guess_skips(const GuessWork *work, int32_t item)
{
    if (work->stage == GUESS_LEVEL_ROWS || work->stage == GUESS_PLACE || work->stage == GUESS_CATCH_UP_ROWS)
        return false;
    return !guess_takes_part(work, work->stage == GUESS_CHOOSE ? item / guess_level_width(work) : item);
}

/* For the stages that are bookkeeping alone. */
SAMPLING_FUNCTION void guess_keep_books(const GuessWork *work, int32_t item)
{
    if (work->stage == GUESS_LEVEL_ROWS)
        guess_level_row(work, item);
    else if (work->stage == GUESS_GROW)
        guess_grow(work, item);
    else if (work->stage == GUESS_PLACE)
        guess_place(work, item);
    else if (work->stage == GUESS_ACCEPT)
        guess_accept(work, item);
    else
        guess_catch_up_row(work, item);
}

/* The rows that an OP_COPY_ROWS reads and writes for an item. It skips one that writes -1. */
SAMPLING_FUNCTION int32_t copy_rows_from(const GuessTable *table, RowOrder order, int32_t item)
{
    int32_t row = order == ROWS_FROM_SOURCE  ? table->row_source[item]
                  : order == ROWS_FROM_STATE ? table->row_state[item]
                                             : item;
    return row < 0 ? 0 : row;
}

SAMPLING_FUNCTION int32_t copy_rows_to(const GuessTable *table, RowOrder order, int32_t item)
{
    return order == ROWS_TO_STATE ? table->row_state[item] : item;
}
