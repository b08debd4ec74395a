#include "tokenizer_proc/text/merges.h"

#define NO_RANK UINT32_MAX

enum {
    NO_SYMBOL = -1,
};

typedef struct {
    int32_t left;
    int32_t right;
    uint32_t rank; /* from 1, so 0 marks an empty slot */
} Rule;

struct Merges {
    Rule *slots; /* by pair, with linear probing, at most half full */
    int slot_bits;
    int32_t *results; /* by rank */
};

static Rule *slot_for(const Merges *merges, int32_t left, int32_t right)
{
    uint64_t pair = (uint64_t)left << 32 | (uint32_t)right;
    size_t mask = ((size_t)1 << merges->slot_bits) - 1;
    size_t at = pair * UINT64_C(0x9e3779b97f4a7c15) >> (64 - merges->slot_bits);
    while (merges->slots[at].rank && (merges->slots[at].left != left || merges->slots[at].right != right))
        at = (at + 1) & mask;
    return &merges->slots[at];
}

static bool split_rule(const Json *rule, Text *left, Text *right)
{
    if (json_kind(rule) == JSON_ARRAY) {
        *left = json_text(json_at(rule, 0));
        *right = json_text(json_at(rule, 1));
        return json_count(rule) == 2;
    }
    Text line = json_text(rule);
    size_t space = text_find(line, TEXT(" "), 0);
    if (space == TEXT_NOT_FOUND)
        return false;
    *left = text_slice(line, 0, space);
    *right = text_slice(line, space + 1, line.length);
    return true;
}

static bool read_rule(Merges *merges, const Vocabulary *vocabulary, const Json *description, uint32_t rank,
                      TextBuffer *joined, Error *error)
{
    Text left, right;
    if (!split_rule(description, &left, &right))
        return error_set(error, ERROR_BAD_REQUEST, "Merge %u is not a pair of tokens.", rank);
    text_buffer_truncate(joined, 0);
    text_buffer_append(joined, left);
    text_buffer_append(joined, right);
    Rule rule = {vocabulary_find_in_model(vocabulary, left), vocabulary_find_in_model(vocabulary, right), rank};
    merges->results[rank] = vocabulary_find_in_model(vocabulary, text_buffer_view(joined));
    if (rule.left == TOKEN_NONE || rule.right == TOKEN_NONE || merges->results[rank] == TOKEN_NONE)
        return error_set(error, ERROR_BAD_REQUEST,
                         "Merge %u, of \"%.*s\" and \"%.*s\", needs a token that is not in the vocabulary.", rank,
                         TEXT_ARGUMENTS(left), TEXT_ARGUMENTS(right));
    *slot_for(merges, rule.left, rule.right) = rule;
    return true;
}

Merges *merges_create(const Json *rules, const Vocabulary *vocabulary, Error *error)
{
    if (json_kind(rules) != JSON_ARRAY) {
        error_write(error, ERROR_BAD_REQUEST, "model.merges must be an array, not %s.", json_kind_name(rules));
        return NULL;
    }
    size_t count = json_count(rules);
    Merges *merges = NEW(Merges);
    for (merges->slot_bits = 1; (size_t)1 << merges->slot_bits <= 2 * count;)
        merges->slot_bits++;
    merges->slots = NEW_ARRAY(Rule, (size_t)1 << merges->slot_bits);
    merges->results = NEW_ARRAY(int32_t, count + 1);

    TextBuffer joined = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++)
        ok = read_rule(merges, vocabulary, json_at(rules, i), (uint32_t)i + 1, &joined, error);
    text_buffer_release(&joined);
    if (ok)
        return merges;
    merges_destroy(merges);
    return NULL;
}

void merges_destroy(Merges *merges)
{
    if (!merges)
        return;
    free(merges->slots);
    free(merges->results);
    free(merges);
}

void merges_visit(const Merges *merges, void (*visit)(void *target, int32_t left, int32_t right), void *target)
{
    for (size_t i = 0; i < (size_t)1 << merges->slot_bits; i++)
        if (merges->slots[i].rank)
            visit(target, merges->slots[i].left, merges->slots[i].right);
}

/* The queue is a binary heap of rank << 32 | position, so that of equal rules the leftmost comes first. */
static void queue_push(MergeScratch *scratch, uint64_t entry)
{
    array_push(&scratch->queue, entry);
    uint64_t *heap = scratch->queue.items;
    size_t at = scratch->queue.count - 1;
    for (; at > 0 && heap[(at - 1) / 2] > entry; at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = entry;
}

static uint64_t queue_pop(MergeScratch *scratch)
{
    uint64_t *heap = scratch->queue.items;
    size_t count = --scratch->queue.count, at = 0;
    uint64_t first = heap[0], last = heap[count];
    for (size_t child = 1; child < count; at = child, child = 2 * child + 1) {
        child += heap[child + 1] < heap[child];
        if (heap[child] >= last)
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return first;
}

static void rank_symbol(const Merges *merges, MergeScratch *scratch, int32_t position)
{
    MergeSymbol *symbol = &scratch->symbols.items[position];
    uint32_t rank = 0;
    if (symbol->next != NO_SYMBOL)
        rank = slot_for(merges, symbol->id, scratch->symbols.items[symbol->next].id)->rank;
    symbol->rank = rank ? rank : NO_RANK;
    if (rank)
        queue_push(scratch, (uint64_t)rank << 32 | (uint32_t)position);
}

static void join_with_next(const Merges *merges, MergeScratch *scratch, int32_t position)
{
    MergeSymbol *symbols = scratch->symbols.items, *symbol = &symbols[position], *absorbed = &symbols[symbol->next];
    symbol->id = merges->results[symbol->rank];
    symbol->next = absorbed->next;
    absorbed->rank = NO_RANK;
    if (symbol->next != NO_SYMBOL)
        symbols[symbol->next].previous = position;
    rank_symbol(merges, scratch, position);
    if (symbol->previous != NO_SYMBOL)
        rank_symbol(merges, scratch, symbol->previous);
}

size_t merges_apply(const Merges *merges, MergeScratch *scratch, int32_t *ids, size_t count)
{
    if (count < 2)
        return count;
    CHECK(count <= INT32_MAX);
    array_reserve(&scratch->symbols, count);
    MergeSymbol *symbols = scratch->symbols.items;
    int32_t last = (int32_t)count - 1;
    for (int32_t i = last; i >= 0; i--) {
        symbols[i] = (MergeSymbol){.id = ids[i], .previous = i - 1, .next = i < last ? i + 1 : NO_SYMBOL};
        rank_symbol(merges, scratch, i);
    }
    while (scratch->queue.count) {
        uint64_t entry = queue_pop(scratch);
        int32_t position = (int32_t)(entry & UINT32_MAX);
        bool is_current = symbols[position].rank == entry >> 32;
        if (is_current)
            join_with_next(merges, scratch, position);
    }
    size_t kept = 0;
    for (int32_t i = 0; i != NO_SYMBOL; i = symbols[i].next)
        ids[kept++] = symbols[i].id;
    return kept;
}

void merge_scratch_release(MergeScratch *scratch)
{
    free(scratch->symbols.items);
    free(scratch->queue.items);
    *scratch = (MergeScratch){0};
}
