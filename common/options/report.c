/* Options as JSON. */
#include "common/options/flags.h"

static void write_key(const Flag *flag, JsonWriter *writer)
{
    TextBuffer key = {0};
    text_buffer_append(&key, flag_name(flag));
    for (size_t i = 0; i < key.length; i++)
        key.bytes[i] = key.bytes[i] == '-' ? '_' : key.bytes[i];
    json_write_key(writer, text_buffer_view(&key));
    text_buffer_release(&key);
}

/* A number that is left to the device or the model is null, as in SGLang. */
static void write_flag(const Flag *flag, const Options *options, JsonWriter *writer)
{
    const void *field = (const char *)options + flag->offset;
    write_key(flag, writer);
    if (flag->type == FLAG_SWITCH)
        json_write_bool(writer, NULL, *(const bool *)field);
    else if (flag->type == FLAG_INT64)
        json_write_integer(writer, NULL, *(const int64_t *)field);
    else if (flag->type == FLAG_INT32 && (flag->initial || *(const int32_t *)field))
        json_write_integer(writer, NULL, *(const int32_t *)field);
    else if (flag->type == FLAG_REAL && *(const double *)field != 0)
        json_write_real(writer, NULL, *(const double *)field);
    else if (flag->type == FLAG_LIST && *(const char *const *)field)
        json_write_verbatim(writer, NULL, text_of(*(const char *const *)field));
    else if ((flag->type == FLAG_STRING || flag->type == FLAG_JSON) && !flag->secret)
        json_write_string(writer, NULL, *(const char *const *)field);
    else
        json_write_null(writer, NULL);
}

void options_write_json(const Options *options, JsonWriter *writer)
{
    for (FlagEntry entry = {0}; flags_next(&entry);)
        if (entry.group->treatment == FLAG_STORED && entry.flag->offset != offsetof(Options, wants_help))
            write_flag(entry.flag, options, writer);
}

void options_write_shared_json(const Options *options, JsonWriter *writer)
{
    for (FlagEntry entry = {0}; flags_next(&entry);)
        if (entry.flag->shared)
            write_flag(entry.flag, options, writer);
}
