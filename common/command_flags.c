#include "common/command_flags.h"

#include <math.h>
#include <stdio.h>

#include "common/log.h"
#include "common/options_shell.h"
#include "common/text.h"

void command_flags_add(CommandFlags *flags, const CommandFlag *table, size_t count)
{
    for (size_t i = 0; i < count; i++)
        array_push(flags, table[i]);
}

static bool is_among(Text word, const char *words)
{
    for (size_t length;; words += length + 1) {
        length = strcspn(words, "|");
        if (text_equal(word, (Text){words, length}))
            return true;
        if (!words[length])
            return false;
    }
}

static void print_flag(const CommandFlag *flag)
{
    printf("  --");
    for (const char *at = flag->name; *at; at++)
        printf(*at == '|' ? ", --" : "%c", *at);
    if (!flag->is_on)
        printf(" %s", flag->choices ? flag->choices : flag->string ? "TEXT" : "N");
    printf("\n      %s", flag->help);
    if (flag->integer && *flag->integer)
        printf(" Default: %d.", *flag->integer);
    if (flag->real && *flag->real != 0 && !isnan(*flag->real))
        printf(" Default: %g.", *flag->real);
    if (flag->string && *flag->string)
        printf(" Default: %s.", *flag->string);
    printf("\n");
}

static bool store_number(const CommandFlag *flag, Text name, const char *value, Error *error)
{
    char *end;
    double number = strtod(value, &end);
    double highest = flag->highest != 0 ? flag->highest : flag->integer ? INT32_MAX : INFINITY;
    if (end == value || *end || !(number >= flag->lowest && number <= highest) ||
        (flag->integer && number != floor(number)))
        return error_set(error, ERROR_BAD_REQUEST, "--%.*s must be %s from %.10g to %.10g, got \"%s\".",
                         TEXT_ARGUMENTS(name), flag->integer ? "an integer" : "a number", flag->lowest, highest, value);
    if (flag->integer)
        *flag->integer = (int32_t)number;
    else
        *flag->real = number;
    return true;
}

static bool store(const CommandFlag *flag, Text name, const char *value, Error *error)
{
    if (flag->is_on) {
        *flag->is_on = true;
        return !value || error_set(error, ERROR_BAD_REQUEST, "--%.*s takes no value.", TEXT_ARGUMENTS(name));
    }
    if (!value)
        return error_set(error, ERROR_BAD_REQUEST, "--%.*s needs a value.", TEXT_ARGUMENTS(name));
    if (!flag->string)
        return store_number(flag, name, value, error);
    *flag->string = value;
    return !flag->choices || is_among(text_of(value), flag->choices) ||
           error_set(error, ERROR_BAD_REQUEST, "--%.*s must be one of %s, got \"%s\".", TEXT_ARGUMENTS(name),
                     flag->choices, value);
}

static bool is_flag(const char *argument)
{
    return strncmp(argument, "--", 2) == 0;
}

static const CommandFlag *find_flag(const CommandFlags *flags, Text name)
{
    for (size_t i = 0; i < flags->count; i++)
        if (is_among(name, flags->items[i].name))
            return &flags->items[i];
    return NULL;
}

bool command_flags_read(const CommandFlags *flags, int count, char **arguments, Arguments *others, Error *error)
{
    for (int i = 0; i < count; i++) {
        char *argument = arguments[i];
        Text name = is_flag(argument) ? (Text){argument + 2, strcspn(argument + 2, "=")} : TEXT("");
        const CommandFlag *flag = find_flag(flags, name);
        if (!flag && !others)
            return error_set(error, ERROR_BAD_REQUEST, "Unknown argument %.*s. --help lists the flags.",
                             (int)strcspn(argument, "="), argument);
        if (!flag) {
            array_push(others, argument);
            continue;
        }
        const char *value = name.bytes[name.length] ? name.bytes + name.length + 1 : NULL;
        if (!value && !flag->is_on && i + 1 < count && !is_flag(arguments[i + 1]))
            value = arguments[++i];
        if (!store(flag, name, value, error))
            return false;
    }
    return true;
}

static void offer_each(const Completion *completion, const char *words, const char *meaning,
                       void (*offer)(const Completion *, Text, const char *))
{
    for (size_t length; words; words = words[length] ? words + length + 1 : NULL) {
        length = strcspn(words, "|");
        offer(completion, (Text){words, length}, meaning);
    }
}

static void complete(const CommandFlags *flags, const Completion *completion, bool takes_serve_flags)
{
    const CommandFlag *named = find_flag(flags, completion->flag);
    if (named)
        offer_each(completion, named->choices, "", completion_offer);
    for (size_t i = 0; i < flags->count; i++)
        offer_each(completion, flags->items[i].name, flags->items[i].help, completion_offer_flag);
    if (takes_serve_flags && !named)
        options_complete(completion);
    else
        completion_offer_flag(completion, TEXT("help"), "List the flags and exit.");
}

bool command_flags_parse(CommandFlags *flags, const char *usage, int count, char **arguments, Arguments *others,
                         int *status)
{
    bool wants_help = false;
    for (int i = 0; i < count; i++)
        wants_help |= is_among(text_of(arguments[i]), "--help|-h");
    Error error;
    Completion completion;
    bool wants_completions = completion_read(count, arguments, &completion);
    bool should_run = !wants_help && !wants_completions && command_flags_read(flags, count, arguments, others, &error);
    if (wants_completions) {
        complete(flags, &completion, others != NULL);
    } else if (wants_help) {
        printf("%s\n\n", usage);
        for (size_t i = 0; i < flags->count; i++)
            print_flag(&flags->items[i]);
    } else if (!should_run) {
        log_error("%s", error.message);
    }
    *status = wants_help || wants_completions || should_run ? EXIT_SUCCESS : EXIT_USAGE;
    free(flags->items);
    *flags = (CommandFlags){0};
    return should_run;
}
