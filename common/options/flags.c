/* Finding a flag by what the user typed. */
#include "common/options/flags.h"

#include <strings.h>

enum {
    NAME_BYTES_MAX = 80,
    CANDIDATES_SHOWN_MAX = 8,
};

bool words_next(const char *list, Text *word)
{
    const char *start = word->bytes ? word->bytes + word->length : list;
    if (!start || !*start)
        return false;
    start += *start == ' ';
    *word = (Text){start, strcspn(start, " ")};
    return true;
}

Text words_find(const char *list, const char *word)
{
    for (Text listed = {0}; words_next(list, &listed);)
        if (strlen(word) == listed.length && strncasecmp(word, listed.bytes, listed.length) == 0)
            return listed;
    return TEXT("");
}

void words_join(TextBuffer *out, const char *list, const char *before, const char *after)
{
    for (Text word = {0}; words_next(list, &word);)
        text_buffer_format(out, "%s%s%.*s%s", word.bytes == list ? "" : ", ", before, TEXT_ARGUMENTS(word), after);
}

Text flag_name(const Flag *flag)
{
    return (Text){flag->names, strcspn(flag->names, " ")};
}

bool flags_next(FlagEntry *entry)
{
    if (entry->flag && (++entry->flag)->names)
        return true;
    const FlagGroup *previous = entry->group;
    entry->group = previous ? previous + 1 : stored_flag_groups;
    if (!entry->group->title && previous && previous->treatment == FLAG_STORED)
        entry->group = sglang_flag_groups;
    entry->flag = entry->group->flags;
    return entry->flag != NULL;
}

static bool has_name(const Flag *flag, Text typed, bool (*matches)(Text name, Text typed))
{
    for (Text name = {0}; words_next(flag->names, &name);)
        if (matches(name, typed))
            return true;
    return false;
}

static size_t smaller(size_t a, size_t b)
{
    return a < b ? a : b;
}

static size_t edit_distance(Text name, Text typed)
{
    size_t row[NAME_BYTES_MAX + 1];
    for (size_t j = 0; j <= NAME_BYTES_MAX; j++)
        row[j] = j;
    for (size_t i = 0; i < name.length; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= typed.length; j++) {
            size_t replaced = diagonal + (name.bytes[i] != typed.bytes[j - 1]);
            diagonal = row[j];
            row[j] = smaller(replaced, smaller(row[j], row[j - 1]) + 1);
        }
    }
    return row[typed.length];
}

static bool fail_unknown(Text typed, Error *error)
{
    Text nearest = {0};
    size_t nearest_distance = typed.length / 3 + 2;
    for (FlagEntry entry = {0}; flags_next(&entry);) {
        for (Text name = {0}; words_next(entry.flag->names, &name);) {
            size_t distance = edit_distance(name, typed);
            if (distance < nearest_distance) {
                nearest = name;
                nearest_distance = distance;
            }
        }
    }
    if (!nearest.length)
        return error_set(error, ERROR_BAD_REQUEST, "Unknown flag --%.*s. --help lists the flags.",
                         TEXT_ARGUMENTS(typed));
    return error_set(error, ERROR_BAD_REQUEST, "Unknown flag --%.*s. Did you mean --%.*s?", TEXT_ARGUMENTS(typed),
                     TEXT_ARGUMENTS(nearest));
}

static bool fail_ambiguous(Text typed, Error *error)
{
    TextBuffer candidates = {0};
    size_t count = 0;
    for (FlagEntry entry = {0}; flags_next(&entry);)
        if (has_name(entry.flag, typed, text_starts_with) && count++ < CANDIDATES_SHOWN_MAX)
            text_buffer_format(&candidates, "%s--%.*s", count > 1 ? ", " : "", TEXT_ARGUMENTS(flag_name(entry.flag)));
    error_write(error, ERROR_BAD_REQUEST, "--%.*s is ambiguous: it could be %s%s.", TEXT_ARGUMENTS(typed),
                text_buffer_view(&candidates).bytes, count > CANDIDATES_SHOWN_MAX ? " and others" : "");
    text_buffer_release(&candidates);
    return false;
}

bool flags_find(Text name, FlagEntry *found, Error *error)
{
    char dashed[NAME_BYTES_MAX] = {0};
    Text typed = {dashed, smaller(name.length, sizeof dashed)};
    for (size_t i = 0; i < typed.length; i++)
        dashed[i] = name.bytes[i] == '_' ? '-' : name.bytes[i];

    size_t prefix_count = 0;
    for (FlagEntry entry = {0}; typed.length && flags_next(&entry);) {
        if (!has_name(entry.flag, typed, text_starts_with))
            continue;
        *found = entry;
        if (has_name(entry.flag, typed, text_equal))
            return true;
        prefix_count++;
    }
    if (prefix_count == 1)
        return true;
    return prefix_count ? fail_ambiguous(typed, error) : fail_unknown(typed, error);
}
