/* The bookkeeping of OP_GUESS, an item at a time. Both backends compile it: the CPU loops over the items, and CUDA
 * gives each a thread. They differ only in the stages that scan a history, a vocabulary or a pool. */
#pragma once

#include "kernels/guess_path.h"

/* A GuessOp and its launch, with nothing left that points to the host. */
typedef struct {
    GuessStage stage;
    GuessTable table;
    Batch target;
    Batch draft;
    int32_t level;
    BatchCounts counts;
    int32_t item_count;
    const LogitRow *logit_rows;
    const LogitResult *results;
} GuessWork;

static inline GuessWork guess_work(const GuessOp *op, const Batch *batch, int32_t item_count, const LogitPass *pass)
{
    GuessWork work = {op->stage,
                      *op->table,
                      op->target ? *op->target : *batch,
                      *batch,
                      op->level,
                      op->counts,
                      item_count,
                      pass ? pass->rows : NULL,
                      pass ? pass->results : NULL};
    return work;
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
    int32_t slot = work->table.guessers[guesser].slot;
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
    const Guesser *own = &work->table.guessers[guesser];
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
    if (row == 0)
        *draft->counts = work->counts;
    draft->row_token[row] = token;
    draft->row_position[row] = position;
    draft->row_kv_index[row] = kv_index;
    if (draft->row_path)
        draft->row_path[row] = path_unless_straight(path);
}

SAMPLING_FUNCTION void guess_level_row(const GuessWork *work, int32_t row)
{
    const GuessTable *table = &work->table;
    int32_t width = guess_level_width(work), guesser = row / width, branch = row % width;
    int32_t slot = table->guessers[guesser].slot, root = work->target.slot_length[slot];
    int32_t token = work->target.slot_token[slot], position = root, stored = root;
    uint64_t path = 0;
    if (work->level > 0) {
        const Candidate *candidate = guess_candidates(table, guesser) + table->expanded[row];
        int32_t first = table->reads_next_token ? root : root + 1;
        token = candidate->token;
        position = first + work->level - 1;
        stored = first + guess_draft_entry(work, branch);
        path = candidate->parent_path | path_bit(guess_draft_entry(work, branch));
        table->row_source[row] = slot * table->branches + candidate->branch;
    }
    table->row_state[row] = slot * table->branches + branch;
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
    const Guesser *own = &work->table.guessers[row / guess_level_width(work)];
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
    for (int32_t i = first; i < end; i++) {
        const Candidate *one = &candidates[i];
        bool is_open = for_tree ? !one->node && (one->parent < 0 || candidates[one->parent].node) : !one->is_expanded;
        if (is_open && (best < 0 || one->score > candidates[best].score))
            best = i;
    }
    return best;
}

SAMPLING_FUNCTION void guess_make_tree(const GuessWork *work, int32_t guesser, int32_t candidate_count)
{
    Candidate *candidates = guess_candidates(&work->table, guesser);
    GuessNode *nodes = guess_begin_tree(work, guesser);
    for (int32_t node = 1; node < work->table.guessers[guesser].node_count; node++) {
        Candidate *best = &candidates[guess_best_candidate(candidates, 0, candidate_count, true)];
        best->node = node;
        guess_set_node(&nodes[node], best->token, best->parent < 0 ? 0 : candidates[best->parent].node);
    }
}

SAMPLING_FUNCTION void guess_grow(const GuessWork *work, int32_t guesser)
{
    const GuessTable *table = &work->table;
    int32_t branches = table->branches, width = guess_level_width(work);
    int32_t first = work->level == 0 ? 0 : branches + (work->level - 1) * branches * branches;
    int32_t *expanded = table->expanded + (size_t)guesser * branches;
    Candidate *candidates = guess_candidates(table, guesser);
    for (int32_t i = 0; i < width * branches; i++) {
        TokenValue choice = table->choices[guesser * width * branches + i];
        Candidate child = {choice.token, -1, i / branches, 0, choice.value, false, 0};
        if (work->level > 0) {
            child.parent = expanded[child.branch];
            child.score += candidates[child.parent].score;
            child.parent_path = candidates[child.parent].parent_path | path_bit(guess_draft_entry(work, child.branch));
        }
        candidates[first + i] = child;
    }
    if (work->level + 1 == table->guessers[guesser].depth) {
        guess_make_tree(work, guesser, first + width * branches);
        return;
    }
    for (int32_t branch = 0; branch < branches; branch++) {
        expanded[branch] = guess_best_candidate(candidates, first, first + width * branches, false);
        candidates[expanded[branch]].is_expanded = true;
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

SAMPLING_FUNCTION void guess_accept(const GuessWork *work, int32_t logit_row)
{
    const Batch *batch = &work->target;
    int32_t slot = work->logit_rows[logit_row].slot;
    bool is_first = logit_row == 0 || work->logit_rows[logit_row - 1].slot != slot;
    int32_t guesser = is_first ? work->table.slot_guesser[slot] - 1 : -1;
    if (guesser < 0)
        return;
    GuessTree *tree = &work->table.trees[guesser];
    const GuessNode *nodes = guess_nodes(&work->table, guesser);
    tree->accepted = path_accepted(nodes, work->results + logit_row, work->table.guessers[guesser].node_count);

    int32_t length = path_length(tree->accepted);
    for (int32_t depth = 1; depth < length; depth++)
        batch->kv_tokens[batch_kv_index(batch, slot, tree->root_position + depth)] =
            nodes[path_node(tree->accepted, depth)].token;
    int32_t last_token = work->results[logit_row + path_node(tree->accepted, length - 1)].token;
    batch->slot_token[slot] = last_token == TOKEN_FAILED ? 0 : last_token;
    batch->slot_length[slot] = tree->root_position + length;
    work->table.slot_guesser[slot] = 0;
}

/* Moves one word of one plane of the accepted entries. A pool's row is [planes][page_tokens][entry_words]. */
SAMPLING_FUNCTION void guess_move_word(const GuessWork *work, int32_t guesser, uint32_t *pool, size_t page_words,
                                       int32_t entry_words, int32_t word)
{
    const GuessTree *tree = &work->table.trees[guesser];
    int32_t slot = work->table.guessers[guesser].slot, page_tokens = work->target.limits.page_tokens;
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
    const DraftSequence *all = table->draft_sequences;
    int32_t index = guess_find_sequence(&all->first_row, sizeof *all, work->counts.sequences, row);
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
    table->row_state[row] = position == length - 1 ? own->slot * table->branches : -1;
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
    return order == ROWS_FROM_SOURCE  ? table->row_source[item]
           : order == ROWS_FROM_STATE ? table->row_state[item]
                                      : item;
}

SAMPLING_FUNCTION int32_t copy_rows_to(const GuessTable *table, RowOrder order, int32_t item)
{
    return order == ROWS_TO_STATE ? table->row_state[item] : item;
}
