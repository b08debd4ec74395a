#include "tests/ops/sights.h"

enum {
    MASK_WORDS = LENGTH_MAX / MASK_WORD_TOKENS,
};

Sights sights_declare(const Pool *pool, AttentionSpec spec, int32_t chosen_count)
{
    return (Sights){
        pool, spec,
        .block_mask = {NULL, DTYPE_F32, ROWS_MAX, .columns = mask_needs_bits(spec.mask) ? 2 * MASK_WORDS : 0},
        .chosen_tokens = {NULL, DTYPE_F32, ROWS_MAX, .columns = chosen_count}};
}

/* A page is empty, full or ragged for all of a sequence's rows, or differs from row to row. A row sees itself. */
static uint64_t mask_word(const Pool *pool, int32_t row, int32_t word)
{
    uint64_t noise = sampling_mix((uint64_t)row * MASK_WORDS + word);
    uint64_t kind = sampling_mix((uint64_t)pool->row_slot[row] * MASK_WORDS + word) % 5;
    uint64_t bits = kind < 2 ? 0 : kind == 2 ? UINT64_MAX : kind == 3 || noise % 7 == 0 ? noise : 0;
    int32_t position = pool->row_position[row];
    return position / MASK_WORD_TOKENS == word ? bits | UINT64_C(1) << position % MASK_WORD_TOKENS : bits;
}

/* One from each of as many equal stretches. */
static int32_t list_chosen(const Sights *sights, int32_t row, int32_t *positions)
{
    int32_t length = sights->pool->row_position[row] + 1, count = MIN(length, sights->chosen_tokens.columns);
    for (int32_t i = 0; i < count; i++)
        positions[i] = i * length / count + (int32_t)(sampling_mix((uint64_t)row * LENGTH_MAX + i) % (length / count));
    return count;
}

int32_t sights_list(const Sights *sights, int32_t row, int32_t *positions)
{
    if (sights->chosen_tokens.columns)
        return list_chosen(sights, row, positions);
    const Pool *pool = sights->pool;
    int32_t last_row = row, count = 0, window = sights->spec.window_tokens;
    while (mask_looks_ahead(sights->spec.mask) && last_row + 1 < pool->rows &&
           pool->row_slot[last_row + 1] == pool->row_slot[row])
        last_row++;
    for (int32_t key = 0; key <= pool->row_position[last_row]; key++)
        if ((!window || pool->row_position[row] - key < window) &&
            (!sights->block_mask.columns || mask_word(pool, row, key / MASK_WORD_TOKENS) >> key % MASK_WORD_TOKENS & 1))
            positions[count++] = key;
    return count;
}

static void fill_row(const Sights *sights, const Tensor *tensor, int32_t row, void *out)
{
    const Pool *pool = sights->pool;
    if (tensor == &sights->block_mask) {
        for (int32_t word = 0; word < MASK_WORDS; word++)
            ((uint64_t *)out)[word] = mask_word(pool, row, word);
        return;
    }
    int32_t *indices = out;
    for (int32_t i = list_chosen(sights, row, indices) - 1; i >= 0; i--)
        indices[i] = pool_kv_index(pool, pool->row_slot[row], indices[i]);
}

static void send_rows(const Sights *sights, Tensor *tensor)
{
    if (!tensor->columns)
        return;
    Rig *rig = sights->pool->rig;
    if (!tensor->data)
        tensor->data = rig_allocate(rig, tensor_bytes(tensor));
    char *rows = memory_allocate(1, tensor_bytes(tensor));
    for (int32_t row = 0; row < sights->pool->rows; row++)
        fill_row(sights, tensor, row, rows + row * tensor_row_bytes(tensor));
    rig_write(rig, tensor->data, rows, tensor_bytes(tensor));
    free(rows);
}

void sights_send(Sights *sights)
{
    send_rows(sights, &sights->block_mask);
    send_rows(sights, &sights->chosen_tokens);
}
