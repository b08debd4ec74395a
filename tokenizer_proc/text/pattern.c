#include "tokenizer_proc/text/pattern.h"

#include <pcre2.h>

#include "common/memory.h"

/* Unicode's White_Space and its complement. PCRE2's own \s also takes U+180E. */
#define SPACES "\\t-\\r \\x{85}\\x{a0}\\x{1680}\\x{2000}-\\x{200a}\\x{2028}\\x{2029}\\x{202f}\\x{205f}\\x{3000}"
#define NOT_SPACES                                                                            \
    "\\x{0}-\\x{8}\\x{e}-\\x{1f}!-\\x{84}\\x{86}-\\x{9f}\\x{a1}-\\x{167f}\\x{1681}-\\x{1fff}" \
    "\\x{200b}-\\x{2027}\\x{202a}-\\x{202e}\\x{2030}-\\x{205e}\\x{2060}-\\x{2fff}\\x{3001}-\\x{10ffff}"

struct Pattern {
    pcre2_code *code;
    pcre2_match_context *limits;
    bool has_machine_code;
};

static Pattern *compile(Text source, uint32_t options, Text original, Error *error)
{
    int status;
    size_t offset;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)source.bytes, source.length, options, &status, &offset, NULL);
    if (!code) {
        PCRE2_UCHAR reason[256];
        pcre2_get_error_message(status, reason, sizeof reason);
        error_write(error, ERROR_UNSUPPORTED, "Cannot compile a pattern (%s): %.*s", reason, TEXT_ARGUMENTS(original));
        return NULL;
    }
    Pattern *pattern = NEW(Pattern);
    pattern->code = code;
    pattern->has_machine_code = pcre2_jit_compile(code, PCRE2_JIT_COMPLETE) == 0;
    /* Ordinary patterns step back over a whole run of white space, which the default limit would cut short. */
    pattern->limits = pcre2_match_context_create(NULL);
    CHECK(pattern->limits);
    pcre2_set_match_limit(pattern->limits, INT32_MAX);
    return pattern;
}

static void translate_escape(char letter, bool is_in_class, TextBuffer *out)
{
    const char *members = letter == 's' ? SPACES : letter == 'S' ? NOT_SPACES : letter == 'h' ? "0-9a-fA-F" : NULL;
    if (members)
        text_buffer_format(out, is_in_class ? "%s" : "[%s]", members);
    else if (letter == 'v')
        text_buffer_append_string(out, "\\x{b}");
    else
        text_buffer_append(out, (Text){(char[]){'\\', letter}, 2});
}

static bool translate(Text regex, TextBuffer *out, Error *error)
{
    bool is_in_class = false;
    for (size_t at = 0; at < regex.length; at++) {
        Text rest = text_slice(regex, at, regex.length);
        if (rest.bytes[0] == '\\' && rest.length > 1) {
            translate_escape(regex.bytes[++at], is_in_class, out);
            continue;
        }
        if (is_in_class && (rest.bytes[0] == '[' || text_starts_with(rest, TEXT("&&"))))
            return error_set(error, ERROR_UNSUPPORTED,
                             "Nested and intersected character classes are not supported in a pattern: %.*s",
                             TEXT_ARGUMENTS(regex));
        if (rest.bytes[0] == '[' || rest.bytes[0] == ']')
            is_in_class = rest.bytes[0] == '[';
        text_buffer_append_byte(out, rest.bytes[0]);
    }
    return true;
}

Pattern *pattern_from_regex(Text regex, Error *error)
{
    const uint32_t options = PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
    TextBuffer source = {0};
    Pattern *pattern =
        translate(regex, &source, error) ? compile(text_buffer_view(&source), options, regex, error) : NULL;
    text_buffer_release(&source);
    return pattern;
}

Pattern *pattern_from_literal(Text literal, Error *error)
{
    return compile(literal, PCRE2_UTF | PCRE2_LITERAL, literal, error);
}

Pattern *pattern_from_json(const Json *description, Error *error)
{
    if (json_kind(json_get(description, "Regex")) == JSON_STRING)
        return pattern_from_regex(json_text(json_get(description, "Regex")), error);
    if (json_kind(json_get(description, "String")) == JSON_STRING)
        return pattern_from_literal(json_text(json_get(description, "String")), error);
    error_write(error, ERROR_BAD_REQUEST, "A pattern must have a \"String\" or a \"Regex\".");
    return NULL;
}

void pattern_destroy(Pattern *pattern)
{
    if (!pattern)
        return;
    pcre2_code_free(pattern->code);
    pcre2_match_context_free(pattern->limits);
    free(pattern);
}

PatternScratch *pattern_scratch_create(void)
{
    PatternScratch *scratch = pcre2_match_data_create(1, NULL);
    CHECK(scratch);
    return scratch;
}

void pattern_scratch_destroy(PatternScratch *scratch)
{
    pcre2_match_data_free(scratch);
}

static bool match_from(PatternSearch *search, size_t start, uint32_t options)
{
    const Pattern *pattern = search->pattern;
    PCRE2_SPTR subject = (PCRE2_SPTR)search->text.bytes;
    int status = PCRE2_ERROR_JIT_STACKLIMIT;
    if (pattern->has_machine_code)
        status = pcre2_jit_match(pattern->code, subject, search->text.length, start, options, search->scratch,
                                 pattern->limits);
    if (status == PCRE2_ERROR_JIT_STACKLIMIT)
        status = pcre2_match(pattern->code, subject, search->text.length, start,
                             options | PCRE2_NO_JIT | PCRE2_NO_UTF_CHECK, search->scratch, pattern->limits);
    if (status < 0) {
        search->failure = status == PCRE2_ERROR_NOMATCH ? 0 : status;
        return false;
    }
    const size_t *offsets = pcre2_get_ovector_pointer(search->scratch);
    search->match = (Span){offsets[0], offsets[1]};
    return true;
}

bool pattern_search_next(PatternSearch *search)
{
    /* An empty match may not touch the match before it. */
    uint32_t options = search->has_started ? PCRE2_NOTEMPTY_ATSTART : 0;
    if (search->has_started && search->match.end == search->text.length)
        return false;
    search->has_started = true;
    return match_from(search, search->match.end, options);
}

bool pattern_search_finish(const PatternSearch *search, Error *error)
{
    if (!search->failure)
        return true;
    PCRE2_UCHAR reason[256];
    pcre2_get_error_message(search->failure, reason, sizeof reason);
    return error_set(error, ERROR_BAD_REQUEST, "The tokenizer's pattern cannot split this text: %s.", reason);
}
