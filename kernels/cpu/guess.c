/* OP_GUESS and OP_COPY_ROWS, and attention for rows that lie in a tree. */
#include <string.h>

#include "common/arithmetic.h"
#include "kernels/cpu/cpu_ops.h"
#include "kernels/guess_stages.h"

/* A token this far below the likeliest is drawn less than once in a million times, and is not worth its noise. */
#define CHOICE_FLOOR (-14.0F)

static void look_up(const GuessWork *work, int32_t guesser)
{
    int32_t slot = work->guessers[guesser].slot;
    uint64_t best = 0;
    for (int32_t end = 0; end < work->target.slot_length[slot]; end++) {
        uint64_t rank = guess_match_rank(work, slot, end);
        best = MAX(best, rank);
    }
    guess_copy_match(work, guesser, best);
}

static void choose(const Routines *routines, const GuessWork *work, int32_t row, float *logits, int32_t size)
{
    int32_t count = work->table.branches;
    TokenValue *choices = work->table.choices + (size_t)row * count;
    for (int32_t i = 0; i < count; i++)
        choices[i] = (TokenValue){0, -INFINITY};
    GuessDraw draw = guess_draw(work, row);
    if (!routines->temper(logits, size, draw.temperature))
        return;

    double total = 0;
    for (int32_t column = 0; (column = routines->next_above(logits, column, size, CHOICE_FLOOR)) < size; column++) {
        int32_t token = guess_token_of(&work->table, column);
        float value = logits[column] + (draw.is_random ? sampling_noise(draw.stream, token) : 0);
        total += count > 1 ? expf(value) : 0;
        if (value > choices[count - 1].value)
            cpu_rank_entry(choices, count, (TokenValue){token, value});
    }
    for (int32_t i = 0; i < count; i++)
        choices[i].value = count > 1 ? choices[i].value - (float)log(total) : 0;
}

static void move_kv(const GuessWork *work, int32_t guesser, const GuessOp *op)
{
    if (!path_unless_straight(work->table.trees[guesser].accepted))
        return;
    size_t page_words = tensor_row_bytes(op->pools[0]) / sizeof(uint32_t);
    int32_t entry_words = (int32_t)(op->columns * dtype_bytes(op->pools[0]->dtype) / sizeof(uint32_t));
    for (int32_t pool = 0; pool < op->pool_count; pool++)
        for (int32_t word = 0; word < (int32_t)(page_words / work->target.limits.page_tokens); word++)
            guess_move_word(work, guesser, op->pools[pool]->data, page_words, entry_words, word);
}

void cpu_guess(const CpuContext *context, const GuessOp *op, const Launch *launch)
{
    GuessWork work = guess_work(op, launch->batch, launch->shape.rows);
    bool is_heavy = op->stage == GUESS_LOOK_UP || op->stage == GUESS_CHOOSE;
#pragma omp parallel for num_threads(is_heavy &&work.item_count > 1 ? context->thread_count : 1) schedule(dynamic)
    for (int32_t item = 0; item < work.item_count; item++) {
        if (guess_skips(&work, item))
            continue;
        if (op->stage == GUESS_LOOK_UP)
            look_up(&work, item);
        else if (op->stage == GUESS_CHOOSE)
            choose(context->routines, &work, item, float_row(op->tensor, item), op->columns);
        else if (op->stage == GUESS_MOVE_KV)
            move_kv(&work, item, op);
        else
            guess_keep_books(&work, item);
    }
}

void cpu_copy_rows(const CopyRowsOp *op, int32_t rows)
{
    for (int32_t item = 0; item < rows; item++) {
        int32_t to = copy_rows_to(op->table, op->order, item);
        if (to >= 0)
            memcpy(float_row(op->out, to) + op->first_column,
                   float_row(op->in, copy_rows_from(op->table, op->order, item)), tensor_row_bytes(op->in));
    }
}

void cpu_attend_paths(const Routines *routines, KvHead head, const Query *queries, int32_t count,
                      AttendScratch *scratch)
{
    for (int32_t first = 0, end = 0; first < count; first = end) {
        while (end < count && queries[end].path == queries[first].path)
            end++;
        head.path = queries[first].path;
        head.path_end = queries[first].last_token;
        routines->attend(&head, queries + first, end - first, scratch);
    }
}
