#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bench/bench.h"
#include "common/log.h"
#include "common/options.h"
#include "launch/child.h"
#include "launch/draft_folder.h"
#include "launch/hub/hub.h"
#include "launch/role.h"
#include "launch/serve.h"
#include "tp_worker/dry_run.h"

static const char usage[] = "Sluice serves large language models over SGLang's and OpenAI's HTTP APIs.\n"
                            "\n"
                            "Usage:\n"
                            "  sluice serve [MODEL] [FLAGS]  serve a model folder or a Hugging Face model\n"
                            "  sluice bench NAME [FLAGS]     run a benchmark\n"
                            "  sluice manual                 print the manual of serve's flags, in Markdown\n"
                            "  sluice --version\n"
                            "\n"
                            "`sluice serve --help` and `sluice bench --help` say more.\n";

static int print(const char *text)
{
    return fputs(text, stdout) >= 0 && fflush(stdout) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

static int print_page(void (*write_page)(TextBuffer *))
{
    TextBuffer page = {0};
    write_page(&page);
    int status = print(page.bytes);
    text_buffer_release(&page);
    return status;
}

/* A socket would otherwise take a closed stream's number, and be written to as the log or replaced in a child. */
static void open_missing_streams(void)
{
    int descriptor = open("/dev/null", O_RDWR);
    while (descriptor >= 0 && descriptor <= STDERR_FILENO)
        descriptor = dup(descriptor);
    if (descriptor >= 0)
        close(descriptor);
}

static int dry_run(const Options *options)
{
    log_start("sluice", options_log_level(options));
    Error error;
    TextBuffer plan = {0};
    char *folder = hub_resolve(
        &(HubRequest){options->model_path, options->revision, options->download_dir, .needs_weights = false}, &error);
    char *draft_folder = NULL;
    int status = EXIT_FAILURE;
    if (folder && draft_folder_resolve(options, &draft_folder, &error) &&
        dry_run_write(options, folder, draft_folder, &plan, &error))
        status = print(plan.bytes);
    else
        log_error("%s", error.message);
    text_buffer_release(&plan);
    free(folder);
    free(draft_folder);
    return status;
}

static int serve_command(int count, char **arguments)
{
    open_missing_streams();
    Options options;
    Error error;
    int status = EXIT_USAGE;
    if (!options_parse(&options, count, arguments, &error))
        log_error("%s", error.message);
    else if (options.wants_help)
        status = print_page(options_write_help);
    else if (options.dry_run)
        status = dry_run(&options);
    else
        status = serve(&options, count, arguments);
    options_release(&options);
    return status;
}

int main(int count, char **arguments)
{
    if (count > 0 && text_starts_with(text_of(arguments[0]), TEXT(CHILD_TITLE_PREFIX)))
        return role_main(arguments[0] + strlen(CHILD_TITLE_PREFIX));
    if (count < 2) {
        fputs(usage, stderr);
        return EXIT_USAGE;
    }

    Text command = text_of(arguments[1]);
    if (text_is(command, "serve"))
        return serve_command(count - 2, arguments + 2);
    if (text_is(command, "bench"))
        return bench_main(count - 2, arguments + 2);
    if (text_is(command, "manual"))
        return print_page(options_write_manual);
    if (text_is(command, "--version") || text_is(command, "version"))
        return print("sluice " SLUICE_VERSION "\n");
    if (text_is(command, "--help") || text_is(command, "-h") || text_is(command, "help"))
        return print(usage);
    log_error("'%s' is not a command. The commands are serve, bench and manual; see `sluice --help`.", command.bytes);
    return EXIT_USAGE;
}
