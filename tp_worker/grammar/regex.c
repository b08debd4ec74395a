#include "tp_worker/grammar/regex.h"

#include <ctype.h>
#include <string.h>

#include "common/memory.h"

/* XGrammar knows these escapes, or refuses them itself. It would take any other letter for the letter alone. */
static const char ESCAPE_LETTERS[] = "abBcdDefknpPrsStuvwWx";

static const struct {
    const char *plain, *in_json;
} JSON_SPELLINGS[] = {
    {"\"", "(\\\\\")"}, {"\\\"", "(\\\\\")"}, {"\\\\", "(\\\\\\\\)"}, {"\\n", "(\\\\n)"}, {"\n", "(\\\\n)"},
    {"\\r", "(\\\\r)"}, {"\r", "(\\\\r)"},    {"\\t", "(\\\\t)"},     {"\t", "(\\\\t)"},
};

static Text spell_in_json(Text atom)
{
    for (size_t i = 0; i < COUNT_OF(JSON_SPELLINGS); i++)
        if (text_is(atom, JSON_SPELLINGS[i].plain))
            return text_of(JSON_SPELLINGS[i].in_json);
    return atom;
}

bool regex_normalize(Text source, bool is_in_json, TextBuffer *normal, Error *error)
{
    bool is_in_class = false;
    for (size_t at = 0; at < source.length;) {
        Text atom = {source.bytes + at, source.bytes[at] == '\\' && at + 1 < source.length ? 2 : 1};
        at += atom.length;
        unsigned char escaped = atom.length == 2 ? atom.bytes[1] : 0;
        if (escaped == 'A' && at == atom.length)
            atom = TEXT("^");
        else if (tolower(escaped) == 'z' && at == source.length)
            atom = TEXT("$");
        else if (escaped == 'x' && at + 2 <= source.length && isxdigit((unsigned char)source.bytes[at]))
            atom = TEXT("\\u00"); /* or every hex digit that follows would be taken */
        else if (isalpha(escaped) && !strchr(ESCAPE_LETTERS, escaped))
            return error_set(error, ERROR_BAD_REQUEST, "The escape \\%c at byte %zu is not supported.", escaped,
                             at - 1);
        is_in_class = text_is(atom, "[") || (is_in_class && !text_is(atom, "]"));
        text_buffer_append(normal, is_in_json && !is_in_class ? spell_in_json(atom) : atom);
    }
    return true;
}
