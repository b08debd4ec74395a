#include "common/token_decoder.h"

#include <ctype.h>
#include <stdlib.h>

#include "common/memory.h"
#include "common/tokenizer_file.h"
#include "common/utf8.h"

static bool refuse_use(const Json *part, Error *error)
{
    return error_set(error, ERROR_UNSUPPORTED, "The decoder \"%s\" is not supported with these settings or here.",
                     json_text(json_get(part, "type")).bytes);
}

/* Both ways of turning a spelling into bytes come after the replacement, and before tokens are fused. */
static bool has_left_spellings(const TokenDecoder *decoder)
{
    return decoder->is_byte_level || decoder->has_byte_fallback || decoder->is_fused;
}

static bool read_replacement(TokenDecoder *decoder, const Json *part, Text replaced, Text replacement, Error *error)
{
    if (!replaced.length || decoder->replaced.length || has_left_spellings(decoder))
        return refuse_use(part, error);
    decoder->replaced = replaced;
    decoder->replacement = replacement;
    return true;
}

static bool read_metaspace(TokenDecoder *decoder, const Json *part, Error *error)
{
    const Json *adds_space = json_get(part, "add_prefix_space");
    if (!text_is(json_text(json_get(part, "prepend_scheme")), "never") && (!adds_space || json_is_true(adds_space)))
        decoder->leading_space = LEADING_SPACE_DROP_ALL;
    return read_replacement(decoder, part, json_text(json_get(part, "replacement")), TEXT(" "), error);
}

static bool read_strip(TokenDecoder *decoder, const Json *part, Error *error)
{
    uint64_t start = json_unsigned(json_get(part, "start"));
    if (!decoder->is_fused || decoder->leading_space != LEADING_SPACE_KEPT || start > 1 ||
        json_integer(json_get(part, "stop")) || !text_is(json_text(json_get(part, "content")), " "))
        return refuse_use(part, error);
    decoder->leading_space = start ? LEADING_SPACE_DROP_ONE : LEADING_SPACE_KEPT;
    return true;
}

static bool read_word_piece(TokenDecoder *decoder, const Json *part, Error *error)
{
    if (decoder->replaced.length || has_left_spellings(decoder))
        return refuse_use(part, error);
    decoder->separates_tokens = decoder->joins_punctuation = true;
    decoder->continuing_prefix = TEXT("##");
    decoder->leading_space = LEADING_SPACE_DROP_ONE;
    return json_field_text(part, "prefix", &decoder->continuing_prefix, error) &&
           json_field_bool(part, "cleanup", &decoder->joins_punctuation, error);
}

static bool read_part(void *target, const Json *part, Error *error)
{
    TokenDecoder *decoder = target;
    bool is_byte_level = tokenizer_part_is(part, "ByteLevel");
    if (is_byte_level || tokenizer_part_is(part, "ByteFallback")) {
        if (has_left_spellings(decoder) || (is_byte_level && decoder->replaced.length))
            return refuse_use(part, error);
        decoder->is_byte_level = decoder->is_fused = is_byte_level;
        decoder->has_byte_fallback = !is_byte_level;
        return true;
    }
    if (tokenizer_part_is(part, "Fuse")) {
        decoder->is_fused = true;
        return true;
    }
    if (tokenizer_part_is(part, "Replace"))
        return read_replacement(decoder, part, json_text(json_get(json_get(part, "pattern"), "String")),
                                json_text(json_get(part, "content")), error);
    if (tokenizer_part_is(part, "Metaspace"))
        return read_metaspace(decoder, part, error);
    if (tokenizer_part_is(part, "WordPiece"))
        return read_word_piece(decoder, part, error);
    if (tokenizer_part_is(part, "Strip"))
        return read_strip(decoder, part, error);
    return tokenizer_part_refuse("decoder", part, error);
}

bool token_decoder_read(TokenDecoder *decoder, const Json *description, Arena *arena, Error *error)
{
    *decoder = (TokenDecoder){
        .replaced = TEXT(""),
        .replacement = TEXT(""),
        .continuing_prefix = TEXT(""),
        .separates_tokens = !description,
        .leading_space = description ? LEADING_SPACE_KEPT : LEADING_SPACE_DROP_ONE,
    };
    if (!tokenizer_part_walk(description, "decoders", read_part, decoder, error))
        return false;
    decoder->replaced = arena_text(arena, decoder->replaced);
    decoder->replacement = arena_text(arena, decoder->replacement);
    decoder->continuing_prefix = arena_text(arena, decoder->continuing_prefix);
    return true;
}

/* A spelling with a character outside the alphabet, as added tokens have, stands for itself. */
static void append_byte_level(Text spelling, TextBuffer *bytes)
{
    size_t start = bytes->length;
    for (size_t at = 0; at < spelling.length;) {
        int32_t character;
        at += utf8_decode(spelling.bytes + at, spelling.length - at, &character);
        int byte = byte_alphabet_byte(character);
        if (byte < 0) {
            text_buffer_truncate(bytes, start);
            text_buffer_append(bytes, spelling);
            return;
        }
        text_buffer_append_byte(bytes, (char)byte);
    }
}

static bool is_byte_token(Text spelling)
{
    return spelling.length == 6 && text_starts_with(spelling, TEXT("<0x")) && spelling.bytes[5] == '>' &&
           isxdigit((unsigned char)spelling.bytes[3]) && isxdigit((unsigned char)spelling.bytes[4]);
}

static bool joins_previous_word(Text spelling)
{
    static const char *const openings[] = {".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re"};
    for (size_t i = 0; i < COUNT_OF(openings); i++)
        if (text_starts_with(spelling, text_of(openings[i])))
            return true;
    return false;
}

void token_decoder_append(const TokenDecoder *decoder, Text spelling, TextBuffer *bytes)
{
    if (decoder->is_byte_level) {
        append_byte_level(spelling, bytes);
        return;
    }
    if (decoder->has_byte_fallback && is_byte_token(spelling)) {
        text_buffer_append_byte(bytes, (char)strtol(spelling.bytes + 3, NULL, 16));
        return;
    }
    if (decoder->continuing_prefix.length && text_starts_with(spelling, decoder->continuing_prefix))
        spelling = text_slice(spelling, decoder->continuing_prefix.length, spelling.length);
    else if (decoder->separates_tokens && !(decoder->joins_punctuation && joins_previous_word(spelling)))
        text_buffer_append_byte(bytes, ' ');
    size_t start = 0;
    for (size_t at; decoder->replaced.length && (at = text_find(spelling, decoder->replaced, start)) != TEXT_NOT_FOUND;
         start = at + decoder->replaced.length) {
        text_buffer_append(bytes, text_slice(spelling, start, at));
        text_buffer_append(bytes, decoder->replacement);
    }
    text_buffer_append(bytes, text_slice(spelling, start, spelling.length));
}
