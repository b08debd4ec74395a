#include "tokenizer_proc/parsers/harmony.h"

#include "common/memory.h"

enum {
    CUT_HEADER_BYTES_MAX = 160, /* anything longer is taken for text that the model failed to mark */
};

static const char *const END_MARKS[] = {HARMONY_END, "<|call|>", "<|return|>"};

/* The word after `label`, or nothing. */
static Text word_after(Text header, const char *label)
{
    size_t at = text_find(header, text_of(label), 0);
    if (at == TEXT_NOT_FOUND)
        return TEXT("");
    size_t start = at + strlen(label), end = start;
    while (end < header.length && !strchr(" \n<", header.bytes[end]))
        end++;
    return text_slice(header, start, end);
}

bool harmony_take_header(Scanner *scanner, HarmonyHeader *header)
{
    size_t start = scanner->position;
    if (!scanner_take_token(scanner, "<|start|>") && !scanner_take_token(scanner, HARMONY_CHANNEL) &&
        !scanner_take(scanner, " to="))
        return false;
    scanner->position = start;
    Text text = text_slice(scanner->text, start, scanner->text.length);
    if (!scanner_take_through(scanner, HARMONY_MESSAGE, &text)) {
        if (text.length > CUT_HEADER_BYTES_MAX)
            return false;
        scanner->position = scanner->text.length;
    }
    *header = (HarmonyHeader){text_is(word_after(text, HARMONY_CHANNEL), "analysis"), word_after(text, " to=")};
    return true;
}

bool harmony_take_end_mark(Scanner *scanner)
{
    for (size_t i = 0; i < COUNT_OF(END_MARKS); i++)
        if (scanner_take(scanner, END_MARKS[i]))
            return true;
    return false;
}

bool harmony_take_call(Scanner *scanner, Text recipient, ToolCall *call)
{
    Text space = TEXT("functions.");
    if (!text_starts_with(recipient, space))
        return false;
    call->function = tools_find_function(call->tools, text_slice(recipient, space.length, recipient.length));
    if (!call->function || !call_take_arguments(scanner, call))
        return false;
    scanner_skip_space(scanner);
    return harmony_take_end_mark(scanner) || scanner_take_end(scanner);
}

void harmony_skip_body(Scanner *scanner)
{
    scanner->position++;
    scanner_seek(scanner, "<|");
}

bool harmony_is_mark(Text token)
{
    Scanner scanner = {.text = token};
    return harmony_take_end_mark(&scanner) || text_is(token, "<|start|>") || text_is(token, "<|constrain|>") ||
           text_is(token, HARMONY_CHANNEL) || text_is(token, HARMONY_MESSAGE);
}
