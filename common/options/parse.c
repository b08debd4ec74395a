/* From the command line to Options: gather the settings, then apply the last of each flag. */
#include "common/disaggregation.h"
#include "common/lora_options.h"
#include "common/options/flags.h"
#include "common/speculation.h"

typedef struct {
    char *const *arguments;
    int count;
    int next;
} CommandLine;

void options_set_defaults(Options *options)
{
    *options = (Options){0};
    Error error;
    for (FlagEntry entry = {0}; flags_next(&entry);)
        if (entry.flag->initial)
            CHECK(flag_store(entry.flag, entry.flag->initial, options, &error));
}

void options_release(Options *options)
{
    arena_release(&options->arena);
}

LogLevel options_log_level(const Options *options)
{
    if (strcmp(options->log_level, "debug") == 0)
        return LOG_LEVEL_DEBUG;
    if (strcmp(options->log_level, "info") == 0)
        return LOG_LEVEL_INFO;
    return words_find("warning warn", options->log_level).length ? LOG_LEVEL_WARNING : LOG_LEVEL_ERROR;
}

static bool is_flag(const char *argument)
{
    return strncmp(argument, "--", 2) == 0;
}

static const char *take_value(CommandLine *line)
{
    return line->next < line->count && !is_flag(line->arguments[line->next]) ? line->arguments[line->next++] : NULL;
}

static const char *take_list(CommandLine *line, const char *first, Arena *arena)
{
    const char **words = ARENA_ARRAY(arena, const char *, line->count);
    size_t count = 0;
    for (const char *word = first; word; word = take_value(line))
        words[count++] = word;
    return flag_join_list(words, count, arena);
}

static bool read_flag(CommandLine *line, const char *argument, Arena *arena, Setting *setting, Error *error)
{
    Text name = {argument + 2, strcspn(argument + 2, "=")};
    if (!flags_find(name, &setting->entry, error))
        return false;
    const Flag *flag = setting->entry.flag;
    if (name.bytes[name.length] == '=')
        setting->value = name.bytes + name.length + 1;
    else
        setting->value = flag->type == FLAG_SWITCH ? "true" : take_value(line);
    if (!setting->value)
        return error_set(error, ERROR_BAD_REQUEST, "--%.*s needs a value.", TEXT_ARGUMENTS(flag_name(flag)));
    if (flag->type == FLAG_LIST)
        setting->value = take_list(line, setting->value, arena);
    return true;
}

static const Setting *find_last(const Settings *settings, size_t offset)
{
    for (size_t i = settings->count; i-- > 0;) {
        const Setting *setting = &settings->items[i];
        if (setting->entry.group->treatment == FLAG_STORED && setting->entry.flag->offset == offset)
            return setting;
    }
    return NULL;
}

static bool read_command_line(CommandLine line, Arena *arena, Settings *settings, Error *error)
{
    Setting model = {0};
    while (line.next < line.count) {
        const char *argument = line.arguments[line.next++];
        argument = strcmp(argument, "-h") == 0 ? "--help" : argument;
        Setting setting = {0};
        if (is_flag(argument)) {
            if (!read_flag(&line, argument, arena, &setting, error))
                return false;
            setting.value = arena_text(arena, text_of(setting.value)).bytes;
            array_push(settings, setting);
        } else if (argument[0] == '-') {
            return error_set(error, ERROR_BAD_REQUEST, "Unknown flag %.*s. Flags begin with two dashes.",
                             (int)strcspn(argument, "="), argument);
        } else if (model.value) {
            return error_set(error, ERROR_BAD_REQUEST,
                             "Only the model needs no flag, but both \"%s\" and \"%s\" have none.", model.value,
                             argument);
        } else {
            CHECK(flags_find(TEXT("model-path"), &model.entry, error));
            model.value = arena_text(arena, text_of(argument)).bytes;
        }
    }
    const Setting *flagged = find_last(settings, offsetof(Options, model_path));
    if (model.value && flagged)
        return error_set(error, ERROR_BAD_REQUEST, "Unexpected argument \"%s\": the model is already \"%s\".",
                         model.value, flagged->value);
    if (model.value)
        array_push(settings, model);
    return true;
}

static bool refuse(const Setting *setting, Error *error)
{
    const Flag *flag = setting->entry.flag;
    if (words_find(flag->choices, setting->value).length)
        return true;
    return error_set(error, ERROR_UNSUPPORTED,
                     "Sluice does not support %s, which --%.*s asks for. Remove the flag%s%s.",
                     setting->entry.group->title, TEXT_ARGUMENTS(flag_name(flag)),
                     flag->choices ? " or set it to " : "", flag->choices ? flag->choices : "");
}

static bool apply(const Setting *setting, Options *options, TextBuffer *ignored, Error *error)
{
    const Flag *flag = setting->entry.flag;
    bool on = true;
    if (flag->type == FLAG_SWITCH && !flag_read_switch(setting->value, &on))
        return error_set(error, ERROR_BAD_REQUEST, "--%.*s is a switch: it is true or false, not \"%s\".",
                         TEXT_ARGUMENTS(flag_name(flag)), setting->value);
    FlagTreatment treatment = setting->entry.group->treatment;
    if (!on || treatment == FLAG_SILENT)
        return true;
    if (treatment == FLAG_REFUSED)
        return refuse(setting, error);

    Text hint = words_find(flag->hints, setting->value);
    if (treatment == FLAG_STORED && !hint.length)
        return flag_store(flag, setting->value, options, error);
    text_buffer_format(ignored, "%s--%.*s%s%.*s", ignored->length ? ", " : "", TEXT_ARGUMENTS(flag_name(flag)),
                       hint.length ? " " : "", TEXT_ARGUMENTS(hint));
    return true;
}

static bool is_overridden(const Settings *settings, size_t index)
{
    for (size_t later = index + 1; later < settings->count; later++)
        if (settings->items[later].entry.flag == settings->items[index].entry.flag)
            return true;
    return false;
}

/* For a switch that has no field in Options. */
static bool is_switched_on(const Settings *settings, const char *name)
{
    bool on = false;
    for (size_t i = 0; i < settings->count; i++)
        if (text_is(flag_name(settings->items[i].entry.flag), name))
            flag_read_switch(settings->items[i].value, &on);
    return on;
}

static void add_notice(Options *options, const char *notice)
{
    const char **notices = ARENA_ARRAY(&options->arena, const char *, options->notice_count + 1);
    for (size_t i = 0; i < options->notice_count; i++)
        notices[i] = options->notices[i];
    notices[options->notice_count++] = notice;
    options->notices = notices;
}

static bool apply_all(const Settings *settings, Options *options, Error *error)
{
    TextBuffer ignored = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < settings->count; i++) {
        const Setting *setting = &settings->items[i];
        ok = is_overridden(settings, i) || apply(setting, options, &ignored, error);
        if (!ok && setting->place)
            error_write_prefix(error, "%s", setting->place);
    }
    if (is_switched_on(settings, "enable-ep-moe"))
        options->ep_size = options->tp_size;
    if (ignored.length)
        add_notice(options, arena_format(&options->arena, "These flags tune SGLang's internals and have no effect: %s.",
                                         ignored.bytes));
    text_buffer_release(&ignored);
    if (!find_last(settings, offsetof(Options, model_path)))
        add_notice(options, arena_format(&options->arena, "No model was named, so this is %s.", options->model_path));
    return ok;
}

static bool settle(Options *options, Error *error)
{
    if (!options->tokenizer_path)
        options->tokenizer_path = options->model_path;
    if (!options->served_model_name)
        options->served_model_name = options->model_path;
    if (options->node_rank >= options->nnodes)
        return error_set(error, ERROR_BAD_REQUEST, "--node-rank (%d) must be less than --nnodes (%d).",
                         options->node_rank, options->nnodes);
    if (options->tp_size % options_shard_count(options) != 0)
        return error_set(
            error, ERROR_BAD_REQUEST,
            "--enable-dp-attention divides the ranks into shards, so --tp (%d) must be a multiple of --dp (%d).",
            options->tp_size, options->dp_size);
    if (options->enable_two_batch_overlap && options->tp_size == 1) {
        add_notice(options, "--enable-two-batch-overlap has no effect: a lone rank has no communication to hide.");
        options->enable_two_batch_overlap = false;
    }
    options->enable_lora |= options->lora_paths != NULL;
    return lora_options_check(options, error);
}

static bool gather_and_apply(Options *options, const Settings *typed, Settings *all, Error *error)
{
    const Setting *config = find_last(typed, offsetof(Options, config));
    if (config && !config_file_read(config->value, options, all, error))
        return false;
    const Setting *nested = find_last(all, offsetof(Options, config));
    if (nested)
        return error_set(error, ERROR_BAD_REQUEST, "%s: One --config file cannot name another.", nested->place);
    for (size_t i = 0; i < typed->count; i++)
        array_push(all, typed->items[i]);
    return apply_all(all, options, error) && settle(options, error) && disaggregation_check(options, error) &&
           speculation_check(options, error);
}

bool options_parse(Options *options, int count, char *const *arguments, Error *error)
{
    return options_parse_again(options, count, arguments, (Text){0}, error);
}

bool options_parse_again(Options *options, int count, char *const *arguments, Text config_text, Error *error)
{
    options_set_defaults(options);
    options->config_text = config_text;
    Settings typed = {0};
    Settings all = {0};
    bool ok = read_command_line((CommandLine){arguments, count, 0}, &options->arena, &typed, error);
    options->wants_help = ok && find_last(&typed, offsetof(Options, wants_help));
    ok = ok && (options->wants_help || gather_and_apply(options, &typed, &all, error));
    free(typed.items);
    free(all.items);
    return ok;
}
