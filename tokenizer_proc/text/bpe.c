#include "tokenizer_proc/text/bpe.h"

#include <stdatomic.h>

#include "common/utf8.h"
#include "tokenizer_proc/text/characters.h"

#define SPACE_MARK TEXT("\xe2\x96\x81") /* U+2581, which SentencePiece writes for a space */

enum {
    DIRECT_CHARACTERS = 0x800, /* those of one or two bytes, which include the byte-level alphabet */
};

struct Bpe {
    const Vocabulary *vocabulary;
    Merges *merges;
    int32_t character_ids[DIRECT_CHARACTERS];
    int32_t byte_ids[256]; /* TOKEN_NONE without byte fallback */
    int32_t unknown_id;
    bool fuses_unknown;
    bool ignores_merges; /* a word that is a token is that token */
    /* By id: merging the token's own spelling has been seen to give the token, so that word needs no merging again. */
    atomic_bool *is_own_encoding;
    bool cuts_at_marks;
    bool joins_mark[256]; /* some rule joins a token that ends in this byte to one that starts with the space mark */
};

static bool refuse_options(const Json *model, Error *error)
{
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    for (size_t i = 0; i < COUNT_OF(affixes); i++)
        if (json_text(json_get(model, affixes[i])).length)
            return error_set(error, ERROR_UNSUPPORTED, "The BPE option %s is not supported.", affixes[i]);
    if (json_number(json_get(model, "dropout")) != 0)
        return error_set(error, ERROR_UNSUPPORTED, "The BPE option dropout is not supported.");
    return true;
}

static void index_characters(Bpe *bpe, bool has_byte_fallback)
{
    TextBuffer spelling = {0};
    for (int32_t character = 0; character < DIRECT_CHARACTERS; character++) {
        text_buffer_truncate(&spelling, 0);
        utf8_append(&spelling, character);
        bpe->character_ids[character] = vocabulary_find_in_model(bpe->vocabulary, text_buffer_view(&spelling));
    }
    for (int byte = 0; byte < 256; byte++) {
        text_buffer_truncate(&spelling, 0);
        text_buffer_format(&spelling, "<0x%02X>", byte);
        bpe->byte_ids[byte] =
            has_byte_fallback ? vocabulary_find_in_model(bpe->vocabulary, text_buffer_view(&spelling)) : TOKEN_NONE;
    }
    text_buffer_release(&spelling);
}

static void note_mark_rule(void *target, int32_t left, int32_t right)
{
    Bpe *bpe = target;
    if (!text_starts_with(vocabulary_spelling(bpe->vocabulary, right), SPACE_MARK))
        return;
    Text spelling = vocabulary_spelling(bpe->vocabulary, left);
    bpe->joins_mark[(uint8_t)spelling.bytes[spelling.length - 1]] = true;
}

Bpe *bpe_create(const Json *model, const Vocabulary *vocabulary, Error *error)
{
    Merges *merges = refuse_options(model, error) ? merges_create(json_get(model, "merges"), vocabulary, error) : NULL;
    if (!merges)
        return NULL;
    Bpe *bpe = NEW(Bpe);
    bpe->vocabulary = vocabulary;
    bpe->merges = merges;
    bpe->unknown_id = vocabulary_find_in_model(vocabulary, json_text(json_get(model, "unk_token")));
    bpe->fuses_unknown = json_is_true(json_get(model, "fuse_unk"));
    bpe->ignores_merges = json_is_true(json_get(model, "ignore_merges"));
    bpe->is_own_encoding = NEW_ARRAY(atomic_bool, (size_t)vocabulary_size(vocabulary));
    index_characters(bpe, json_is_true(json_get(model, "byte_fallback")));
    bpe->cuts_at_marks = !bpe->ignores_merges && vocabulary_find_in_model(vocabulary, SPACE_MARK) != TOKEN_NONE;
    if (bpe->cuts_at_marks)
        merges_visit(merges, note_mark_rule, bpe);
    return bpe;
}

void bpe_destroy(Bpe *bpe)
{
    if (!bpe)
        return;
    merges_destroy(bpe->merges);
    free(bpe->is_own_encoding);
    free(bpe);
}

/* The token of the character at `start`, or TOKEN_NONE. */
static int32_t character_id(const Bpe *bpe, Text word, size_t start, size_t *end)
{
    uint8_t lead = (uint8_t)word.bytes[start];
    *end = start + (lead < 0x80 ? 1 : lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4);
    if (lead < 0x80)
        return bpe->character_ids[lead];
    if (lead < 0xe0)
        return bpe->character_ids[(lead & 0x1f) << 6 | (word.bytes[start + 1] & 0x3f)];
    return vocabulary_find_in_model(bpe->vocabulary, text_slice(word, start, *end));
}

static bool append_bytes(const Bpe *bpe, Text character, TokenIds *ids)
{
    for (size_t i = 0; i < character.length; i++)
        if (bpe->byte_ids[(uint8_t)character.bytes[i]] == TOKEN_NONE)
            return false;
    for (size_t i = 0; i < character.length; i++)
        array_push(ids, bpe->byte_ids[(uint8_t)character.bytes[i]]);
    return true;
}

/* A character with no token becomes its bytes, or else the unknown token, or else nothing. */
static void append_characters(const Bpe *bpe, Text word, TokenIds *ids)
{
    bool follows_unknown = false;
    for (size_t start = 0, end; start < word.length; start = end) {
        int32_t id = character_id(bpe, word, start, &end);
        bool is_unknown = id == TOKEN_NONE && !append_bytes(bpe, text_slice(word, start, end), ids);
        if (is_unknown && !(follows_unknown && bpe->fuses_unknown))
            id = bpe->unknown_id;
        if (id != TOKEN_NONE)
            array_push(ids, id);
        follows_unknown = is_unknown;
    }
}

static void encode_part(const Bpe *bpe, MergeScratch *scratch, Text part, TokenIds *ids)
{
    int32_t whole = vocabulary_find_in_model(bpe->vocabulary, part);
    if (whole != TOKEN_NONE &&
        (bpe->ignores_merges || atomic_load_explicit(&bpe->is_own_encoding[whole], memory_order_relaxed))) {
        array_push(ids, whole);
        return;
    }
    size_t first = ids->count;
    append_characters(bpe, part, ids);
    if (ids->count == first)
        return;
    ids->count = first + merges_apply(bpe->merges, scratch, ids->items + first, ids->count - first);
    if (ids->count == first + 1 && ids->items[first] == whole)
        atomic_store_explicit(&bpe->is_own_encoding[whole], true, memory_order_relaxed);
}

static bool can_cut_before_mark(const Bpe *bpe, Text word, size_t mark)
{
    size_t end;
    return !bpe->joins_mark[(uint8_t)word.bytes[mark - 1]] &&
           character_id(bpe, word, character_start(word, mark), &end) != TOKEN_NONE;
}

/* SentencePiece-style files pass a whole text as one word. Cutting it wherever no rule can reach across gives the same
 * tokens, and most parts are then a single look-up. */
void bpe_encode(const Bpe *bpe, MergeScratch *scratch, Text word, TokenIds *ids)
{
    size_t start = 0;
    for (size_t mark = 0; bpe->cuts_at_marks && (mark = text_find(word, SPACE_MARK, mark + 1)) != TEXT_NOT_FOUND;) {
        if (can_cut_before_mark(bpe, word, mark)) {
            encode_part(bpe, scratch, text_slice(word, start, mark), ids);
            start = mark;
        }
    }
    encode_part(bpe, scratch, text_slice(word, start, word.length), ids);
}
