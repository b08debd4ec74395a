#include "tokenizer_proc/text/unigram.h"

#include <math.h>
#include <stdio.h>

#include "common/arithmetic.h"
#include "common/utf8.h"

#define UNKNOWN_PENALTY 10.0 /* below the lowest score, as in SentencePiece */

struct Unigram {
    const Vocabulary *vocabulary;
    double *scores;
    double unknown_score;
    int32_t unknown;
    bool has_byte_fallback;
    size_t piece_bytes_max;
};

/* The last piece of the best cut of a word's first bytes. */
typedef struct {
    double score;
    uint32_t length; /* 0 until there is one */
    int32_t id;
} Cut;

Unigram *unigram_create(const Json *description, const Vocabulary *vocabulary, Error *error)
{
    const Json *entries = json_get(description, "vocab");
    int32_t count = (int32_t)json_count(entries);
    Unigram model = {vocabulary, .unknown_score = INFINITY, .unknown = TOKEN_NONE};
    if (!json_field_int32(description, "unk_id", 0, count - 1, &model.unknown, error) ||
        !json_field_bool(description, "byte_fallback", &model.has_byte_fallback, error))
        return NULL;
    if (model.unknown == TOKEN_NONE) {
        error_write(error, ERROR_UNSUPPORTED, "A Unigram model without an unk_id is not supported.");
        return NULL;
    }
    model.scores = NEW_ARRAY(double, count);
    for (int32_t id = 0; id < count; id++) {
        model.scores[id] = json_number(json_at(json_at(entries, id), 1));
        model.unknown_score = fmin(model.unknown_score, model.scores[id] - UNKNOWN_PENALTY);
        model.piece_bytes_max = MAX(model.piece_bytes_max, vocabulary_spelling(vocabulary, id).length);
    }
    return memory_copy(&model, sizeof model);
}

void unigram_destroy(Unigram *model)
{
    if (model)
        free(model->scores);
    free(model);
}

static size_t character_end(Text word, size_t start)
{
    int32_t character;
    return start + utf8_decode(word.bytes + start, word.length - start, &character);
}

static void offer(Cut *cuts, size_t start, size_t end, int32_t id, double score)
{
    Cut cut = {cuts[start].score + score, (uint32_t)(end - start), id};
    if (!cuts[end].length || cut.score > cuts[end].score)
        cuts[end] = cut;
}

static void offer_pieces(const Unigram *model, Text word, size_t start, Cut *cuts)
{
    size_t first_end = character_end(word, start), end = start;
    do {
        end = character_end(word, end);
        int32_t id = vocabulary_find_in_model(model->vocabulary, text_slice(word, start, end));
        if (id != TOKEN_NONE)
            offer(cuts, start, end, id, model->scores[id]);
        else if (end == first_end)
            offer(cuts, start, end, model->unknown, model->unknown_score);
    } while (end < word.length && end - start < model->piece_bytes_max);
}

/* Last byte first. It appends nothing unless every byte has a token. */
static bool append_bytes_backwards(const Unigram *model, Text run, TokenIds *ids)
{
    size_t first_id = ids->count;
    for (size_t i = run.length; i > 0; i--) {
        char spelling[sizeof "<0xFF>"];
        snprintf(spelling, sizeof spelling, "<0x%02X>", (unsigned char)run.bytes[i - 1]);
        int32_t id = vocabulary_find_in_model(model->vocabulary, text_of(spelling));
        if (id == TOKEN_NONE) {
            ids->count = first_id;
            return false;
        }
        array_push(ids, id);
    }
    return true;
}

static void append_unknown_backwards(const Unigram *model, Text run, TokenIds *ids)
{
    int32_t id = vocabulary_find_in_model(model->vocabulary, run);
    if (id != TOKEN_NONE || !model->has_byte_fallback || !append_bytes_backwards(model, run, ids))
        array_push(ids, id == TOKEN_NONE ? model->unknown : id);
}

static void append_backwards(const Unigram *model, Text word, const Cut *cuts, TokenIds *ids)
{
    for (size_t end = word.length, start = end; end > 0; end = start) {
        while (start > 0 && cuts[start].id == model->unknown)
            start -= cuts[start].length;
        if (start < end) {
            append_unknown_backwards(model, text_slice(word, start, end), ids);
        } else {
            array_push(ids, cuts[end].id);
            start -= cuts[end].length;
        }
    }
}

void unigram_encode(const Unigram *model, Text word, TokenIds *ids)
{
    Cut *cuts = NEW_ARRAY(Cut, word.length + 1);
    for (size_t start = 0; start < word.length; start = character_end(word, start))
        offer_pieces(model, word, start, cuts);
    size_t first_id = ids->count;
    append_backwards(model, word, cuts, ids);
    free(cuts);
    for (size_t low = first_id, high = ids->count; low + 1 < high; low++, high--) {
        int32_t id = ids->items[low];
        ids->items[low] = ids->items[high - 1];
        ids->items[high - 1] = id;
    }
}
