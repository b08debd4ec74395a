#include "tokenizer_proc/text/word_piece.h"

#include "common/arithmetic.h"
#include "common/utf8.h"
#include "tokenizer_proc/text/characters.h"

struct WordPiece {
    const Vocabulary *vocabulary;
    TextBuffer prefix; /* of a piece that continues a word */
    int32_t unknown;
    int32_t word_characters_max;
    size_t piece_bytes_max;
};

WordPiece *word_piece_create(const Json *description, const Vocabulary *vocabulary, Error *error)
{
    Text prefix = TEXT("##"), unknown = TEXT("[UNK]");
    WordPiece model = {vocabulary, .word_characters_max = 100};
    if (!json_field_text(description, "continuing_subword_prefix", &prefix, error) ||
        !json_field_text(description, "unk_token", &unknown, error) ||
        !json_field_int32(description, "max_input_chars_per_word", 0, INT32_MAX, &model.word_characters_max, error))
        return NULL;
    model.unknown = vocabulary_find_in_model(vocabulary, unknown);
    if (model.unknown == TOKEN_NONE) {
        error_write(error, ERROR_BAD_REQUEST, "The unk_token \"%.*s\" is not in the vocabulary.",
                    TEXT_ARGUMENTS(unknown));
        return NULL;
    }
    text_buffer_append(&model.prefix, prefix);
    for (int32_t id = 0; id < vocabulary_size(vocabulary); id++)
        model.piece_bytes_max = MAX(model.piece_bytes_max, vocabulary_spelling(vocabulary, id).length);
    return memory_copy(&model, sizeof model);
}

void word_piece_destroy(WordPiece *model)
{
    if (model)
        text_buffer_release(&model->prefix);
    free(model);
}

/* Returns the bytes of `rest` that the piece takes, or 0 if none fits. */
static size_t append_longest(const WordPiece *model, Text prefix, Text rest, TextBuffer *scratch, TokenIds *ids)
{
    size_t end = MIN(rest.length, model->piece_bytes_max);
    Text candidates = rest;
    if (prefix.length) {
        text_buffer_truncate(scratch, 0);
        text_buffer_append(scratch, prefix);
        text_buffer_append(scratch, text_slice(rest, 0, end));
        candidates = text_buffer_view(scratch);
    }
    for (; end > 0; end = character_start(rest, end)) {
        int32_t id = vocabulary_find_in_model(model->vocabulary, text_slice(candidates, 0, prefix.length + end));
        if (id != TOKEN_NONE) {
            array_push(ids, id);
            break;
        }
    }
    return end;
}

void word_piece_encode(const WordPiece *model, Text word, TokenIds *ids)
{
    size_t first_id = ids->count, at = 0;
    TextBuffer scratch = {0};
    for (size_t taken = utf8_count(word) <= (size_t)model->word_characters_max; taken && at < word.length;) {
        Text prefix = at ? text_buffer_view(&model->prefix) : TEXT("");
        taken = append_longest(model, prefix, text_slice(word, at, word.length), &scratch, ids);
        at += taken;
    }
    text_buffer_release(&scratch);
    if (at < word.length) {
        ids->count = first_id;
        array_push(ids, model->unknown);
    }
}
