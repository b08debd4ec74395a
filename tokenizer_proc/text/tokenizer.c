/* The stages, in order: added tokens, the normalizer, normalized added tokens, the pre-tokenizer, the model. */
#include "tokenizer_proc/text/tokenizer.h"

#include "common/tokenizer_file.h"
#include "common/utf8.h"
#include "tokenizer_proc/text/added_tokens.h"
#include "tokenizer_proc/text/bpe.h"
#include "tokenizer_proc/text/detokenizer.h"
#include "tokenizer_proc/text/normalizer.h"
#include "tokenizer_proc/text/pre_tokenizer.h"
#include "tokenizer_proc/text/special_tokens.h"
#include "tokenizer_proc/text/unigram.h"
#include "tokenizer_proc/text/word_piece.h"

enum {
    TEXT_BYTES_MAX = 1 << 28,
};

struct Tokenizer {
    Json *config;
    Json *special_tokens_map;
    Vocabulary *vocabulary;
    SpecialTokens special;
    AddedTokens *raw_tokens;
    Normalizer *normalizer;
    AddedTokens *normalized_tokens;
    PreTokenizer *pre_tokenizer;
    Bpe *bpe; /* one of these three is set */
    WordPiece *word_piece;
    Unigram *unigram;
};

/* One call's state. */
typedef struct {
    const Tokenizer *tokenizer;
    NormalizerScratch normalizing;
    BpeScratch *merging;
    TokenIds *ids;
    Error *error;
} Encoder;

static Encoder encoder_start(const Tokenizer *tokenizer, TokenIds *ids, Error *error)
{
    return (Encoder){
        .tokenizer = tokenizer,
        .normalizing.patterns = pattern_scratch_create(),
        .merging = tokenizer->bpe ? bpe_borrow_scratch(tokenizer->bpe) : NULL,
        .ids = ids,
        .error = error,
    };
}

static void encoder_release(Encoder *encoder)
{
    pattern_scratch_destroy(encoder->normalizing.patterns);
    text_buffer_release(&encoder->normalizing.buffers[0]);
    text_buffer_release(&encoder->normalizing.buffers[1]);
    if (encoder->merging)
        bpe_return_scratch(encoder->tokenizer->bpe, encoder->merging);
}

static bool index_added_tokens(Tokenizer *tokenizer, Error *error)
{
    tokenizer->raw_tokens = added_tokens_create();
    tokenizer->normalized_tokens = added_tokens_create();
    Encoder encoder = encoder_start(tokenizer, NULL, error);
    size_t count;
    const AddedToken *tokens = vocabulary_added_tokens(tokenizer->vocabulary, &count);
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++) {
        Text text = vocabulary_spelling(tokenizer->vocabulary, tokens[i].id);
        ok = !tokens[i].is_normalized || normalizer_apply(tokenizer->normalizer, &encoder.normalizing, &text, error);
        if (ok)
            added_tokens_insert(tokens[i].is_normalized ? tokenizer->normalized_tokens : tokenizer->raw_tokens, text,
                                &tokens[i]);
    }
    encoder_release(&encoder);
    return ok;
}

static bool read_model(Tokenizer *tokenizer, const Json *model, Error *error)
{
    ModelType type = tokenizer_model_type(model);
    if (type == MODEL_WORD_PIECE)
        tokenizer->word_piece = word_piece_create(model, tokenizer->vocabulary, error);
    else if (type == MODEL_UNIGRAM)
        tokenizer->unigram = unigram_create(model, tokenizer->vocabulary, error);
    else
        tokenizer->bpe = bpe_create(model, tokenizer->vocabulary, error);
    return tokenizer->word_piece || tokenizer->unigram || tokenizer->bpe;
}

static bool read_stages(Tokenizer *tokenizer, const Json *file, Error *error)
{
    tokenizer->vocabulary = vocabulary_create(file, tokenizer->config, error);
    if (!tokenizer->vocabulary)
        return false;
    special_tokens_read_roles(&tokenizer->special, tokenizer->vocabulary, tokenizer->config,
                              tokenizer->special_tokens_map);
    tokenizer->normalizer = normalizer_create(json_get(file, "normalizer"), error);
    if (!tokenizer->normalizer)
        return false;
    tokenizer->pre_tokenizer = pre_tokenizer_create(json_get(file, "pre_tokenizer"), error);
    if (!tokenizer->pre_tokenizer)
        return false;
    return read_model(tokenizer, json_get(file, "model"), error) && index_added_tokens(tokenizer, error) &&
           special_tokens_read_frame(&tokenizer->special, json_get(file, "post_processor"), tokenizer->config, error);
}

Tokenizer *tokenizer_load(const char *folder, Error *error)
{
    Tokenizer *tokenizer = NEW(Tokenizer);
    Json *file = NULL;
    bool ok = tokenizer_file_parse(folder, "tokenizer.json", true, &file, error) &&
              tokenizer_file_parse(folder, "tokenizer_config.json", false, &tokenizer->config, error) &&
              tokenizer_file_parse(folder, "special_tokens_map.json", false, &tokenizer->special_tokens_map, error) &&
              (read_stages(tokenizer, file, error) || error_prefix(error, "%s/tokenizer.json", folder));
    json_release(file);
    if (ok)
        return tokenizer;
    tokenizer_destroy(tokenizer);
    return NULL;
}

void tokenizer_destroy(Tokenizer *tokenizer)
{
    if (!tokenizer)
        return;
    bpe_destroy(tokenizer->bpe);
    word_piece_destroy(tokenizer->word_piece);
    unigram_destroy(tokenizer->unigram);
    pre_tokenizer_destroy(tokenizer->pre_tokenizer);
    added_tokens_destroy(tokenizer->normalized_tokens);
    normalizer_destroy(tokenizer->normalizer);
    added_tokens_destroy(tokenizer->raw_tokens);
    special_tokens_release(&tokenizer->special);
    vocabulary_destroy(tokenizer->vocabulary);
    json_release(tokenizer->special_tokens_map);
    json_release(tokenizer->config);
    free(tokenizer);
}

typedef bool Stage(Encoder *encoder, Text text, bool is_first);

/* Appends the added tokens in `text`, and gives what lies between them to the next stage. */
static bool encode_around(Encoder *encoder, const AddedTokens *tokens, Text text, bool is_first, Stage *next)
{
    Span span;
    for (size_t at = 0; at < text.length; at = span.end) {
        int32_t id = added_tokens_find(tokens, text, at, &span);
        if (at < span.start && !next(encoder, text_slice(text, at, span.start), is_first && at == 0))
            return false;
        if (id != TOKEN_NONE)
            array_push(encoder->ids, id);
    }
    return true;
}

static void encode_word(void *target, Text word)
{
    Encoder *encoder = target;
    const Tokenizer *tokenizer = encoder->tokenizer;
    if (tokenizer->word_piece)
        word_piece_encode(tokenizer->word_piece, word, encoder->ids);
    else if (tokenizer->unigram)
        unigram_encode(tokenizer->unigram, word, encoder->ids);
    else
        bpe_encode(tokenizer->bpe, encoder->merging, word, encoder->ids);
}

static bool encode_normalized(Encoder *encoder, Text text, bool is_first)
{
    return pre_tokenizer_run(encoder->tokenizer->pre_tokenizer, encoder->normalizing.patterns, text, is_first,
                             (WordSink){encode_word, encoder}, encoder->error);
}

static bool encode_raw(Encoder *encoder, Text text, bool is_first)
{
    const Tokenizer *tokenizer = encoder->tokenizer;
    return normalizer_apply(tokenizer->normalizer, &encoder->normalizing, &text, encoder->error) &&
           encode_around(encoder, tokenizer->normalized_tokens, text, is_first, encode_normalized);
}

static void append_ids(TokenIds *ids, const TokenIds *more)
{
    for (size_t i = 0; i < more->count; i++)
        array_push(ids, more->items[i]);
}

bool tokenizer_encode(const Tokenizer *tokenizer, Text text, bool add_special_tokens, TokenIds *ids, Error *error)
{
    if (text.length > TEXT_BYTES_MAX)
        return error_set(error, ERROR_BAD_REQUEST,
                         "The text (%zu bytes) is longer than the tokenizer takes (%d bytes).", text.length,
                         TEXT_BYTES_MAX);
    if (!utf8_is_valid(text))
        return error_set(error, ERROR_BAD_REQUEST, "The text is not valid UTF-8.");
    if (add_special_tokens)
        append_ids(ids, &tokenizer->special.single.before);
    Encoder encoder = encoder_start(tokenizer, ids, error);
    bool ok = encode_around(&encoder, tokenizer->raw_tokens, text, true, encode_raw);
    encoder_release(&encoder);
    if (add_special_tokens)
        append_ids(ids, &tokenizer->special.single.after);
    return ok;
}

const TokenFrame *tokenizer_frame(const Tokenizer *tokenizer, bool is_pair)
{
    return is_pair ? &tokenizer->special.pair : &tokenizer->special.single;
}

void tokenizer_decode(const Tokenizer *tokenizer, const int32_t *ids, size_t count, bool skip_special_tokens,
                      TextBuffer *out)
{
    Detokenizer detokenizer;
    detokenizer_start(&detokenizer, tokenizer, NULL, 0, skip_special_tokens);
    detokenizer_push(&detokenizer, ids, count, out);
    detokenizer_finish(&detokenizer, out);
}

const Vocabulary *tokenizer_vocabulary(const Tokenizer *tokenizer)
{
    return tokenizer->vocabulary;
}

int32_t tokenizer_size(const Tokenizer *tokenizer)
{
    return vocabulary_size(tokenizer->vocabulary);
}

Text tokenizer_token_bytes(const Tokenizer *tokenizer, int32_t id)
{
    return vocabulary_bytes(tokenizer->vocabulary, id);
}

Text tokenizer_token_spelling(const Tokenizer *tokenizer, int32_t id)
{
    return vocabulary_spelling(tokenizer->vocabulary, id);
}

int32_t tokenizer_token_id(const Tokenizer *tokenizer, Text spelling)
{
    return vocabulary_find(tokenizer->vocabulary, spelling);
}

bool tokenizer_is_special(const Tokenizer *tokenizer, int32_t id)
{
    return vocabulary_is_special(tokenizer->vocabulary, id);
}

int32_t tokenizer_bos_id(const Tokenizer *tokenizer)
{
    return special_tokens_find(&tokenizer->special, "bos_token");
}

int32_t tokenizer_eos_id(const Tokenizer *tokenizer)
{
    return special_tokens_find(&tokenizer->special, "eos_token");
}

const NamedToken *tokenizer_named_tokens(const Tokenizer *tokenizer, size_t *count)
{
    *count = tokenizer->special.named.count;
    return tokenizer->special.named.items;
}

const Json *tokenizer_config(const Tokenizer *tokenizer)
{
    return tokenizer->config;
}
