#include "common/completion.h"

#include <stdio.h>

#define REQUEST TEXT("--list-completions=")
#define DASHES TEXT("--")

bool completion_read(int count, char *const *arguments, Completion *completion)
{
    if (count < 1 || !text_starts_with(text_of(arguments[count - 1]), REQUEST))
        return false;
    Text word = text_of(arguments[count - 1] + REQUEST.length);
    Text previous = text_of(count > 1 ? arguments[count - 2] : "");
    size_t equals = text_find(word, TEXT("="), 0);

    *completion = (Completion){.flag = TEXT(""), .lead = TEXT(""), .typed = word};
    if (text_starts_with(word, DASHES) && equals != TEXT_NOT_FOUND) {
        completion->flag = text_slice(word, DASHES.length, equals);
        completion->lead = text_slice(word, 0, equals + 1);
        completion->typed = text_slice(word, equals + 1, word.length);
    } else if (text_starts_with(previous, DASHES) && !text_starts_with(word, TEXT("-"))) {
        completion->flag = text_slice(previous, DASHES.length, previous.length);
    }
    return true;
}

void completion_offer(const Completion *completion, Text word, const char *meaning)
{
    if (text_starts_with(word, completion->typed))
        printf("%.*s%.*s\t%s\n", TEXT_ARGUMENTS(completion->lead), TEXT_ARGUMENTS(word), meaning);
}

void completion_offer_flag(const Completion *completion, Text name, const char *meaning)
{
    if (completion->lead.length || !completion->typed.length)
        return;
    TextBuffer word = {0};
    text_buffer_format(&word, "--%.*s", TEXT_ARGUMENTS(name));
    completion_offer(completion, text_buffer_view(&word), meaning);
    text_buffer_release(&word);
}
