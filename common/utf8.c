#include "common/utf8.h"

size_t utf8_decode(const char *bytes, size_t length, int32_t *code_point)
{
    uint8_t lead = (uint8_t)bytes[0];
    if (lead < 0xc2 || lead > 0xf4) {
        *code_point = lead < 0x80 ? lead : UTF8_INVALID;
        return 1;
    }
    size_t width = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    /* The second byte's range is what rules out overlong forms, surrogates and values past U+10FFFF. */
    uint8_t lowest = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    uint8_t highest = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    int32_t value = lead & (0x7f >> width);
    for (size_t i = 1; i < width; i++, lowest = 0x80, highest = 0xbf) {
        if (i == length || (uint8_t)bytes[i] < lowest || (uint8_t)bytes[i] > highest) {
            *code_point = i == length ? UTF8_INCOMPLETE : UTF8_INVALID;
            return i;
        }
        value = value << 6 | (bytes[i] & 0x3f);
    }
    *code_point = value;
    return width;
}

bool utf8_is_valid(Text text)
{
    int32_t code_point = 0;
    for (size_t at = 0; at < text.length && code_point >= 0;)
        at += utf8_decode(text.bytes + at, text.length - at, &code_point);
    return code_point >= 0;
}

size_t utf8_count(Text text)
{
    size_t count = 0;
    int32_t code_point;
    for (size_t at = 0; at < text.length; count++)
        at += utf8_decode(text.bytes + at, text.length - at, &code_point);
    return count;
}

void utf8_append(TextBuffer *buffer, int32_t code_point)
{
    static const uint8_t leads[] = {0, 0x00, 0xc0, 0xe0, 0xf0};
    if (code_point < 0 || code_point > 0x10ffff || (code_point >= 0xd800 && code_point <= 0xdfff))
        code_point = UTF8_REPLACEMENT;
    size_t width = code_point < 0x80 ? 1 : code_point < 0x800 ? 2 : code_point < 0x10000 ? 3 : 4;
    char *bytes = text_buffer_extend(buffer, width);
    for (size_t i = width - 1; i > 0; i--, code_point >>= 6)
        bytes[i] = (char)(0x80 | (code_point & 0x3f));
    bytes[0] = (char)(leads[width] | code_point);
}
