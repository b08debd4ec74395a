#include "tests/fuzz/json_mutator.h"

#include "common/memory.h"
#include "common/text.h"

static const char *const awkward_values[] = {
    "null",  "true", "false",  "0",           "1",           "-1",          "2",
    "7",     "0.5",  "1e308",  "NaN",         "2147483647",  "2147483648",  "9223372036854775807",
    "65536", "\"\"", "\"a\"",  "\"\\u0000\"", "\"\\ud800\"", "\"\\u00e9\"", "-9223372036854775808",
    "[]",    "[[]]", "[null]", "[0]",         "[\"\"]",      "[{}]",        "{}",
};

static bool is_one_of(const char *set, char byte)
{
    return byte && strchr(set, byte);
}

/* The value, or the key, that follows the next colon, bracket or comma. */
static Text find_value(Text text, size_t from)
{
    size_t start = from;
    while (start < text.length && !is_one_of(":[,", text.bytes[start++]))
        continue;
    size_t end = start;
    bool is_quoted = false;
    for (int depth = 0; end < text.length && text.bytes[end]; end++) {
        char byte = text.bytes[end];
        if (is_quoted && byte == '\\' && end + 1 < text.length)
            end++;
        else if (byte == '"')
            is_quoted = !is_quoted;
        else if (!is_quoted && (byte == '[' || byte == '{'))
            depth++;
        else if (!is_quoted && ((byte == ']' || byte == '}') ? depth-- == 0 : is_one_of(",:", byte) && depth == 0))
            break;
    }
    return text_slice(text, start, end);
}

size_t json_mutate(char *bytes, size_t length, size_t length_max, unsigned seed)
{
    if (!length)
        return 0;
    Text text = {bytes, length};
    Text old = find_value(text, (size_t)rand_r(&seed) % length);
    Text new = rand_r(&seed) % 4 ? text_of(awkward_values[(size_t)rand_r(&seed) % COUNT_OF(awkward_values)])
                                 : find_value(text, (size_t)rand_r(&seed) % length);
    size_t start = (size_t)(old.bytes - bytes), new_length = length - old.length + new.length;
    if (!old.length || new_length > length_max)
        return 0;
    char *copy = memory_copy(new.bytes, new.length);
    memmove(bytes + start + new.length, old.bytes + old.length, length - start - old.length);
    memcpy(bytes + start, copy, new.length);
    free(copy);
    return new_length;
}
