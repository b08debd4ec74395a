/* From a flag's text to its field. */
#include <errno.h>
#include <math.h>

#include "common/options/flags.h"

bool flag_read_switch(const char *value, bool *on)
{
    *on = words_find("true yes on", value).length > 0;
    return *on || words_find("false no off", value).length > 0;
}

const char *flag_join_list(const char *const *words, size_t count, Arena *arena)
{
    TextBuffer json = {0};
    JsonWriter writer = {.out = &json};
    json_begin_array(&writer, NULL);
    for (size_t i = 0; i < count; i++)
        json_write_string(&writer, NULL, words[i]);
    json_end_array(&writer);
    const char *list = arena_text(arena, text_buffer_view(&json)).bytes;
    text_buffer_release(&json);
    return list;
}

static bool read_integer(const char *value, int64_t *integer)
{
    static const struct {
        const char *suffix;
        int64_t scale;
    } units[] = {{"", 1}, {"k", 1000}, {"M", 1000000}, {"Ki", 1 << 10}, {"Mi", 1 << 20}};

    char *end;
    errno = 0;
    int64_t digits = strtoll(value, &end, 10);
    for (size_t i = 0; i < COUNT_OF(units) && end != value && !errno; i++)
        if (strcmp(end, units[i].suffix) == 0)
            return !__builtin_mul_overflow(digits, units[i].scale, integer);
    return false;
}

static bool store_integer(const Flag *flag, const char *value, void *field, Error *error)
{
    int64_t integer;
    int64_t highest = flag->highest < (double)INT64_MAX ? (int64_t)flag->highest : INT64_MAX;
    if (!read_integer(value, &integer) || integer < (int64_t)flag->lowest || integer > highest)
        return error_set(error, ERROR_BAD_REQUEST, "--%.*s must be an integer from %.0f to %lld, not \"%s\".",
                         TEXT_ARGUMENTS(flag_name(flag)), flag->lowest, (long long)highest, value);
    if (flag->type == FLAG_INT32)
        *(int32_t *)field = (int32_t)integer;
    else
        *(int64_t *)field = integer;
    return true;
}

static bool store_real(const Flag *flag, const char *value, double *field, Error *error)
{
    char *end;
    *field = strtod(value, &end);
    if (*end || isnan(*field) || *field < flag->lowest || *field > flag->highest)
        return error_set(error, ERROR_BAD_REQUEST, "--%.*s must be a number from %g to %g, not \"%s\".",
                         TEXT_ARGUMENTS(flag_name(flag)), flag->lowest, flag->highest, value);
    return true;
}

static bool check_object(const Flag *flag, const char *value, Error *error)
{
    Json *document;
    if (!json_parse(text_of(value), &document, error))
        return error_prefix(error, "--%.*s", TEXT_ARGUMENTS(flag_name(flag)));
    bool ok = json_kind(document) == JSON_OBJECT ||
              error_set(error, ERROR_BAD_REQUEST, "--%.*s must be a JSON object, not %s.",
                        TEXT_ARGUMENTS(flag_name(flag)), json_kind_name(document));
    json_release(document);
    return ok;
}

static bool store_choice(const Flag *flag, const char *value, Arena *arena, const char **field, Error *error)
{
    Text choice = words_find(flag->choices, value);
    if (choice.length) {
        *field = text_is(choice, value) ? value : arena_text(arena, choice).bytes;
        return true;
    }
    TextBuffer choices = {0};
    words_join(&choices, flag->choices, "", "");
    error_write(error, ERROR_BAD_REQUEST, "--%.*s does not support \"%s\". Its choices are %s.",
                TEXT_ARGUMENTS(flag_name(flag)), value, choices.bytes);
    text_buffer_release(&choices);
    return false;
}

bool flag_store(const Flag *flag, const char *value, Options *options, Error *error)
{
    void *field = (char *)options + flag->offset;
    /* An unset shell variable must not turn into, say, a server with no key. */
    if (!*value)
        return error_set(error, ERROR_BAD_REQUEST, "--%.*s has an empty value.", TEXT_ARGUMENTS(flag_name(flag)));
    if (flag->type == FLAG_SWITCH)
        return flag_read_switch(value, field);
    if (flag->type == FLAG_INT32 || flag->type == FLAG_INT64)
        return store_integer(flag, value, field, error);
    if (flag->type == FLAG_REAL)
        return store_real(flag, value, field, error);
    if (flag->choices)
        return store_choice(flag, value, &options->arena, field, error);
    *(const char **)field = value;
    return flag->type != FLAG_JSON || check_object(flag, value, error);
}
