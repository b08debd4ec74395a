/* The program's commands. Its child processes enter here too. */
#include <stdio.h>

#include "bench/bench.h"
#include "common/command_flags.h"
#include "common/completion.h"
#include "common/options.h"
#include "launch/child.h"
#include "launch/commands.h"
#include "launch/doctor/doctor.h"
#include "launch/manual.h"
#include "launch/role.h"
#include "terminal/terminal.h"

static int manual_main(int count, char **arguments);

static const Command commands[] = {
    {"serve", "[MODEL] [FLAGS]", "serve a model folder or a Hugging Face model", serve_main},
    {"chat", "[MODEL] [FLAGS]", "chat with a running server, or start one", chat_main},
    {"batch", "IN OUT [MODEL] [FLAGS]", "answer a file of requests in OpenAI's batch format", batch_main},
    {"doctor", "[FLAGS]", "check this host, and say how to mend what is wrong", doctor_main},
    {"bench", "NAME [FLAGS]", "run a benchmark", bench_main},
    {"manual", "[FLAGS]", "print the manual of serve's flags, in Markdown or for man", manual_main},
};

static int manual_main(int count, char **arguments)
{
    return manual_run(commands, COUNT_OF(commands), count, arguments);
}

static void write_usage(TextBuffer *out)
{
    const int synopsis_columns = 28;
    text_buffer_append_string(out,
                              "Sluice serves large language models over SGLang's and OpenAI's HTTP APIs.\n\nUsage:\n");
    for (const Command *command = commands; command < commands + COUNT_OF(commands); command++)
        text_buffer_format(out, "  sluice %s %-*s %s\n", command->name, synopsis_columns - (int)strlen(command->name),
                           command->arguments, command->summary);
    text_buffer_append_string(out, "  sluice --version\n\n`sluice COMMAND --help` says more.\n");
}

static void write_version(TextBuffer *out)
{
    text_buffer_append_string(out, "sluice " SLUICE_VERSION "\n");
}

static int complete(const Completion *completion)
{
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        completion_offer(completion, text_of(commands[i].name), commands[i].summary);
    completion_offer_flag(completion, TEXT("help"), "list the commands");
    completion_offer_flag(completion, TEXT("version"), "print the version");
    return EXIT_SUCCESS;
}

static int refuse(const char *name)
{
    if (name)
        log_error("'%s' is not a command.", name);
    TextBuffer usage = {0};
    write_usage(&usage);
    fputs(usage.bytes, stderr);
    text_buffer_release(&usage);
    return EXIT_USAGE;
}

int main(int count, char **arguments)
{
    if (count > 0 && text_starts_with(text_of(arguments[0]), TEXT(CHILD_TITLE_PREFIX)))
        return role_main(arguments[0] + strlen(CHILD_TITLE_PREFIX));
    if (count < 2)
        return refuse(NULL);

    command_open_missing_streams();
    Text name = text_of(arguments[1]);
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (text_is(name, commands[i].name))
            return commands[i].run(count - 2, arguments + 2);
    Completion completion;
    if (completion_read(count - 1, arguments + 1, &completion))
        return count == 2 ? complete(&completion) : EXIT_SUCCESS;
    if (text_is(name, "--version") || text_is(name, "version"))
        return command_print(write_version);
    if (text_is(name, "--help") || text_is(name, "-h") || text_is(name, "help"))
        return command_print(write_usage);
    return refuse(name.bytes);
}
