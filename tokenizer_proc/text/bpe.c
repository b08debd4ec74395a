#include "tokenizer_proc/text/bpe.h"

#include <pthread.h>

#include "common/utf8.h"
#include "tokenizer_proc/text/characters.h"
#include "tokenizer_proc/text/merges.h"
#include "tokenizer_proc/text/word_cache.h"

#define SPACE_MARK "\u2581" /* what SentencePiece writes for a space */

enum {
    DIRECT_CHARACTERS = 0x800, /* those of one or two bytes, which include the byte-level alphabet */
};

struct BpeScratch {
    WordCache words;
    MergeScratch merging;
    BpeScratch *next_idle;
};

struct Bpe {
    const Vocabulary *vocabulary;
    Merges *merges;
    int32_t character_ids[DIRECT_CHARACTERS];
    int32_t space_mark_id;
    int32_t byte_ids[256]; /* TOKEN_NONE without byte fallback */
    int32_t unknown_id;
    bool fuses_unknown;
    bool ignores_merges; /* a word that is a token is that token */
    bool cuts_words;
    bool is_joined[256][256]; /* some rule joins a token that ends in one byte to a token that starts with the other */
    pthread_mutex_t idle_lock;
    BpeScratch *idle;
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
    bpe->space_mark_id = vocabulary_find_in_model(bpe->vocabulary, TEXT(SPACE_MARK));
    for (int byte = 0; byte < 256; byte++) {
        text_buffer_truncate(&spelling, 0);
        text_buffer_format(&spelling, "<0x%02X>", byte);
        bpe->byte_ids[byte] =
            has_byte_fallback ? vocabulary_find_in_model(bpe->vocabulary, text_buffer_view(&spelling)) : TOKEN_NONE;
    }
    text_buffer_release(&spelling);
}

static void note_rule(void *target, int32_t left, int32_t right)
{
    Bpe *bpe = target;
    Text before = vocabulary_spelling(bpe->vocabulary, left), after = vocabulary_spelling(bpe->vocabulary, right);
    bpe->is_joined[(uint8_t)before.bytes[before.length - 1]][(uint8_t)after.bytes[0]] = true;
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
    pthread_mutex_init(&bpe->idle_lock, NULL);
    index_characters(bpe, json_is_true(json_get(model, "byte_fallback")));
    bpe->cuts_words = json_is_true(json_get(model, "byte_fallback")) && !bpe->ignores_merges;
    if (bpe->cuts_words)
        merges_visit(merges, note_rule, bpe);
    return bpe;
}

void bpe_destroy(Bpe *bpe)
{
    if (!bpe)
        return;
    merges_destroy(bpe->merges);
    while (bpe->idle)
        free(bpe_borrow_scratch(bpe));
    pthread_mutex_destroy(&bpe->idle_lock);
    free(bpe);
}

BpeScratch *bpe_borrow_scratch(Bpe *bpe)
{
    pthread_mutex_lock(&bpe->idle_lock);
    BpeScratch *scratch = bpe->idle;
    if (scratch)
        bpe->idle = scratch->next_idle;
    pthread_mutex_unlock(&bpe->idle_lock);
    return scratch ? scratch : NEW(BpeScratch);
}

void bpe_return_scratch(Bpe *bpe, BpeScratch *scratch)
{
    merge_scratch_release(&scratch->merging); /* it is as large as the longest word was */
    pthread_mutex_lock(&bpe->idle_lock);
    scratch->next_idle = bpe->idle;
    bpe->idle = scratch;
    pthread_mutex_unlock(&bpe->idle_lock);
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
    if (memcmp(word.bytes + start, SPACE_MARK, strlen(SPACE_MARK)) == 0)
        return bpe->space_mark_id;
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

static void encode_part(const Bpe *bpe, BpeScratch *scratch, Text part, TokenIds *ids)
{
    if (word_cache_find(&scratch->words, part, ids))
        return;
    size_t first = ids->count;
    int32_t whole = bpe->ignores_merges ? vocabulary_find_in_model(bpe->vocabulary, part) : TOKEN_NONE;
    if (whole != TOKEN_NONE)
        array_push(ids, whole);
    else
        append_characters(bpe, part, ids);
    if (ids->count == first)
        return;
    size_t count = merges_apply(bpe->merges, &scratch->merging, ids->items + first, ids->count - first);
    ids->count = first + count;
    word_cache_store(&scratch->words, part, ids->items + first, count);
}

/* The table speaks of tokens' spellings, so it holds only between characters that have tokens of their own. */
static bool can_cut_at(const Bpe *bpe, Text word, size_t at)
{
    uint8_t before = (uint8_t)word.bytes[at - 1], after = (uint8_t)word.bytes[at];
    bool starts_character = (after & 0xc0) != 0x80;
    size_t end;
    return starts_character && !bpe->is_joined[before][after] && character_id(bpe, word, at, &end) != TOKEN_NONE &&
           character_id(bpe, word, character_start(word, at), &end) != TOKEN_NONE;
}

/* SentencePiece-style files pass a whole text as one word. Cutting it wherever no rule can reach across gives the same
 * tokens, and most parts are then a single look-up. */
void bpe_encode(const Bpe *bpe, BpeScratch *scratch, Text word, TokenIds *ids)
{
    size_t start = 0;
    for (size_t at = 1; bpe->cuts_words && at < word.length; at++) {
        if (can_cut_at(bpe, word, at)) {
            encode_part(bpe, scratch, text_slice(word, start, at), ids);
            start = at;
        }
    }
    encode_part(bpe, scratch, text_slice(word, start, word.length), ids);
}
