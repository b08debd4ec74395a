#include "launch/manual.h"

#include "common/command_flags.h"
#include "common/options.h"
#include "common/options_shell.h"
#include "common/roff.h"

static const char usage[] = "Usage: sluice manual [FLAGS]\n\nPrints the manual of the flags of `sluice serve`.";

static const char man_opening[] =
    ".TH SLUICE 1 \"\" \"Sluice " SLUICE_VERSION "\"\n"
    ".nh\n"
    ".ad l\n"
    ".SH NAME\n"
    "sluice \\- serve large language models\n"
    ".SH SYNOPSIS\n"
    ".B sluice\n"
    ".I COMMAND\n"
    ".RI [ FLAGS ]\n"
    ".br\n"
    ".B sluice \\-\\-version\n"
    ".SH DESCRIPTION\n"
    "Sluice serves a model over SGLang's, OpenAI's and Anthropic's HTTP APIs, on NVIDIA GPUs or on the CPU.\n"
    "This page has the flags of\n"
    ".BR \"sluice serve\" .\n"
    "Each other command lists its own with\n"
    ".BR \\-\\-help .\n"
    ".SH COMMANDS\n";

static const char man_closing[] = ".SH ENVIRONMENT\n"
                                  ".TP\n"
                                  ".B HF_HOME\n"
                                  "Where downloaded models are kept, if not in\n"
                                  ".IR \\(ti/.cache/huggingface .\n"
                                  ".TP\n"
                                  ".B HF_TOKEN\n"
                                  "The Hugging Face token, for private and gated models.\n"
                                  ".TP\n"
                                  ".B SLUICE_CLUSTER_KEY\n"
                                  "The secret with which nodes, and prefill and decode servers, admit each other.\n"
                                  ".SH EXIT STATUS\n"
                                  "0 after a clean stop, 1 after a failure, and 2 for a wrong command line.\n"
                                  ".SH SEE ALSO\n"
                                  "The manual, which begins at\n"
                                  ".I share/doc/sluice/README.md\n"
                                  "under the same prefix as the program.\n";

static void write_man_page(TextBuffer *out, const Command *commands, size_t command_count)
{
    text_buffer_append_string(out, man_opening);
    for (const Command *command = commands; command < commands + command_count; command++) {
        text_buffer_format(out, ".TP\n\\fBsluice %s\\fR ", command->name);
        roff_append_line(out, command->arguments);
        roff_append_line(out, command->summary);
    }
    text_buffer_append_string(out, ".SH OPTIONS\n");
    options_write_roff(out);
    text_buffer_append_string(out, man_closing);
}

int manual_run(const Command *commands, size_t command_count, int count, char **arguments)
{
    const char *format = "markdown";
    const CommandFlag table[] = {
        {"format", "man is for man(1), and also lists the commands.", .string = &format, .choices = "markdown|man"},
    };
    CommandFlags flags = {0};
    command_flags_add(&flags, table, COUNT_OF(table));
    int status;
    if (!command_flags_parse(&flags, usage, count, arguments, NULL, &status))
        return status;
    if (strcmp(format, "markdown") == 0)
        return command_print(options_write_manual);

    TextBuffer page = {0};
    write_man_page(&page, commands, command_count);
    status = command_print_text(page.bytes);
    text_buffer_release(&page);
    return status;
}
