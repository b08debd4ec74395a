#include "tokenizer_proc/text/characters.h"

#include <utf8proc.h>

#include "common/utf8.h"

static size_t read_character(Text text, size_t start, int32_t *character)
{
    return utf8_decode(text.bytes + start, text.length - start, character);
}

size_t character_start(Text text, size_t end)
{
    size_t start = end - 1;
    while (start > 0 && (text.bytes[start] & 0xc0) == 0x80)
        start--;
    return start;
}

static bool is_white_space(int32_t character)
{
    utf8proc_category_t category = utf8proc_category(character);
    return (character >= '\t' && character <= '\r') || character == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

size_t white_space_end(Text text, size_t start)
{
    while (start < text.length) {
        int32_t character;
        size_t length = read_character(text, start, &character);
        if (!is_white_space(character))
            break;
        start += length;
    }
    return start;
}

size_t white_space_start(Text text, size_t end)
{
    while (end > 0) {
        int32_t character;
        size_t length = read_character(text, character_start(text, end), &character);
        if (!is_white_space(character))
            break;
        end -= length;
    }
    return end;
}

bool is_word_at(Text text, size_t start)
{
    if (start >= text.length)
        return false;
    int32_t character;
    read_character(text, start, &character);
    utf8proc_category_t category = utf8proc_category(character);
    bool is_joiner = character == 0x200c || character == 0x200d;
    /* The categories of letters, marks, digits and letter-like numbers are numbered in one run. */
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) || category == UTF8PROC_CATEGORY_PC ||
           is_joiner;
}

bool is_word_before(Text text, size_t end)
{
    return end > 0 && is_word_at(text, character_start(text, end));
}
