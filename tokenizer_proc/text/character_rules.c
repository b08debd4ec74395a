#include "tokenizer_proc/text/character_rules.h"

#include <utf8proc.h>

#include "common/memory.h"
#include "common/utf8.h"

void character_lowercase(int32_t character, TextBuffer *out)
{
    const int32_t dotted_capital_i = 0x130, dot_above = 0x307; /* the one letter that becomes two characters */
    utf8_append(out, utf8proc_tolower(character));
    if (character == dotted_capital_i)
        utf8_append(out, dot_above);
}

void character_drop_marks(int32_t character, TextBuffer *out)
{
    utf8proc_category_t category = utf8proc_category(character);
    if (category < UTF8PROC_CATEGORY_MN || category > UTF8PROC_CATEGORY_ME)
        utf8_append(out, character);
}

void character_drop_accents(int32_t character, TextBuffer *out)
{
    if (utf8proc_category(character) != UTF8PROC_CATEGORY_MN)
        utf8_append(out, character);
}

void character_clean(int32_t character, TextBuffer *out)
{
    utf8proc_category_t category = utf8proc_category(character);
    bool is_separator = category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
    if (is_separator || character == '\t' || character == '\n' || character == '\r')
        text_buffer_append_byte(out, ' ');
    else if (category < UTF8PROC_CATEGORY_CC && character != UTF8_REPLACEMENT)
        utf8_append(out, character);
}

static bool is_ideograph(int32_t character)
{
    static const int32_t blocks[][2] = {{0x3400, 0x4dbf},   {0x4e00, 0x9fff},   {0xf900, 0xfaff},  {0x20000, 0x2a6df},
                                        {0x2a700, 0x2b81f}, {0x2b920, 0x2ceaf}, {0x2f800, 0x2fa1f}};
    for (size_t i = 0; i < COUNT_OF(blocks) && character >= blocks[i][0]; i++)
        if (character <= blocks[i][1])
            return true;
    return false;
}

void character_space_ideographs(int32_t character, TextBuffer *out)
{
    Text margin = is_ideograph(character) ? TEXT(" ") : TEXT("");
    text_buffer_append(out, margin);
    utf8_append(out, character);
    text_buffer_append(out, margin);
}

void character_rule_append(CharacterRule *rule, Text text, TextBuffer *out)
{
    for (size_t at = 0; at < text.length;) {
        int32_t character;
        at += utf8_decode(text.bytes + at, text.length - at, &character);
        rule(character, out);
    }
}
