#include "tokenizer_proc/text/detokenizer.h"

#include "common/utf8.h"

static bool gives_text(const Detokenizer *detokenizer, int32_t id)
{
    return tokenizer_token_bytes(detokenizer->tokenizer, id).length &&
           !(detokenizer->skip_special_tokens && tokenizer_is_special(detokenizer->tokenizer, id));
}

void detokenizer_start(Detokenizer *detokenizer, const Tokenizer *tokenizer, const int32_t *prompt, size_t prompt_count,
                       bool skip_special_tokens)
{
    *detokenizer = (Detokenizer){tokenizer, skip_special_tokens, .is_at_start = true};
    for (size_t i = 0; i < prompt_count && detokenizer->is_at_start; i++)
        detokenizer->is_at_start = !gives_text(detokenizer, prompt[i]);
}

/* Feeds the unfinished character, if there is one, and returns how many bytes it took. */
static size_t complete_pending(Detokenizer *detokenizer, Text bytes, TextBuffer *out)
{
    size_t taken = 0;
    while (detokenizer->pending_length && taken < bytes.length) {
        int32_t character;
        detokenizer->pending[detokenizer->pending_length++] = bytes.bytes[taken];
        utf8_decode(detokenizer->pending, detokenizer->pending_length, &character);
        if (character != UTF8_INVALID) /* the byte that broke a character may begin the next */
            taken++;
        if (character != UTF8_INCOMPLETE) {
            utf8_append(out, character == UTF8_INVALID ? UTF8_REPLACEMENT : character);
            detokenizer->pending_length = 0;
        }
    }
    return taken;
}

static void push_bytes(Detokenizer *detokenizer, Text bytes, TextBuffer *out)
{
    size_t start = complete_pending(detokenizer, bytes, out);
    for (size_t at = start, length; at < bytes.length; at += length) {
        int32_t character;
        length = utf8_decode(bytes.bytes + at, bytes.length - at, &character);
        if (character >= 0)
            continue;
        text_buffer_append(out, text_slice(bytes, start, at));
        start = at + length;
        if (character == UTF8_INVALID) {
            utf8_append(out, UTF8_REPLACEMENT);
        } else {
            memcpy(detokenizer->pending, bytes.bytes + at, length);
            detokenizer->pending_length = (uint8_t)length;
        }
    }
    text_buffer_append(out, text_slice(bytes, start, bytes.length));
}

void detokenizer_push(Detokenizer *detokenizer, const int32_t *ids, size_t count, TextBuffer *out)
{
    const Vocabulary *vocabulary = tokenizer_vocabulary(detokenizer->tokenizer);
    for (size_t i = 0; i < count; i++) {
        if (!gives_text(detokenizer, ids[i]))
            continue;
        push_bytes(detokenizer,
                   detokenizer->is_at_start ? vocabulary_opening_bytes(vocabulary, ids[i])
                                            : vocabulary_bytes(vocabulary, ids[i]),
                   out);
        detokenizer->is_at_start = false;
    }
}

void detokenizer_finish(Detokenizer *detokenizer, TextBuffer *out)
{
    if (detokenizer->pending_length)
        utf8_append(out, UTF8_REPLACEMENT);
    detokenizer->pending_length = 0;
}
