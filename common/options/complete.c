/* The flags and their choices, for the shell. SGLang's flags that have no effect are not offered. */
#include "common/options/flags.h"
#include "common/options_shell.h"

void options_complete(const Completion *completion)
{
    FlagEntry named;
    Error error;
    if (flags_find(completion->flag, &named, &error))
        for (Text choice = {0}; words_next(named.flag->choices, &choice);)
            completion_offer(completion, choice, "");

    for (const FlagGroup *group = stored_flag_groups; group->title; group++)
        for (const Flag *flag = group->flags; flag->names; flag++)
            for (Text name = {0}; words_next(flag->names, &name);)
                completion_offer_flag(completion, name, flag->help);
}
