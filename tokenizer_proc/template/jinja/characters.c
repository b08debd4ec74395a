#include "tokenizer_proc/template/jinja/characters.h"

#include "common/utf8.h"

Character characters_take_first(Text *text)
{
    int32_t code;
    size_t length = utf8_decode(text->bytes, text->length, &code);
    Character first = {code < 0 ? UTF8_REPLACEMENT : code, {text->bytes, length}};
    *text = text_slice(*text, length, text->length);
    return first;
}

Character characters_take_last(Text *text)
{
    size_t start = text->length - 1;
    while (start > 0 && (text->bytes[start] & 0xc0) == 0x80)
        start--;
    Text last = text_slice(*text, start, text->length);
    text->length = start;
    return characters_take_first(&last);
}

size_t characters_offset(Text text, size_t index)
{
    Text rest = text;
    for (size_t i = 0; i < index && rest.length; i++)
        characters_take_first(&rest);
    return text.length - rest.length;
}

static bool ends_line(int32_t code)
{
    return (code >= '\n' && code <= '\r') || (code >= 0x1c && code <= 0x1e) || code == 0x85 || code == 0x2028 ||
           code == 0x2029;
}

bool character_is_space(int32_t code)
{
    return code == ' ' || code == '\t' || ends_line(code) || code == 0x1f || code == 0xa0 || code == 0x1680 ||
           (code >= 0x2000 && code <= 0x200a) || code == 0x202f || code == 0x205f || code == 0x3000;
}

static bool is_in(Character character, const Text *set)
{
    return set ? text_find(*set, character.text, 0) != TEXT_NOT_FOUND : character_is_space(character.code);
}

Text characters_strip(Text text, const Text *set, Side side)
{
    for (Text rest = text; (side & SIDE_LEFT) && rest.length && is_in(characters_take_first(&rest), set);)
        text = rest;
    for (Text rest = text; (side & SIDE_RIGHT) && rest.length && is_in(characters_take_last(&rest), set);)
        text = rest;
    return text;
}

Text characters_take_line(Text *text, bool keep_end)
{
    Text line = {text->bytes, 0};
    while (text->length) {
        Character character = characters_take_first(text);
        if (ends_line(character.code)) {
            if (character.code == '\r' && text_starts_with(*text, TEXT("\n")))
                characters_take_first(text);
            break;
        }
        line.length += character.text.length;
    }
    return keep_end ? (Text){line.bytes, (size_t)(text->bytes - line.bytes)} : line;
}
