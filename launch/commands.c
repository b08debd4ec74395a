#include "launch/commands.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "common/command_flags.h"
#include "common/options_shell.h"
#include "launch/draft_folder.h"
#include "launch/hub/hub.h"
#include "launch/serve.h"
#include "tp_worker/dry_run.h"

int command_print_text(const char *text)
{
    return fputs(text, stdout) >= 0 && fflush(stdout) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

int command_print(void (*write_page)(TextBuffer *))
{
    TextBuffer page = {0};
    write_page(&page);
    int status = command_print_text(page.bytes);
    text_buffer_release(&page);
    return status;
}

void command_open_missing_streams(void)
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
    for (size_t i = 0; i < options->notice_count; i++)
        log_warning("%s", options->notices[i]);
    Error error;
    TextBuffer plan = {0};
    char *folder = hub_resolve(
        &(HubRequest){options->model_path, options->revision, options->download_dir, .needs_weights = false}, &error);
    char *draft_folder = NULL;
    int status = EXIT_FAILURE;
    if (folder && draft_folder_resolve(options, &draft_folder, &error) &&
        dry_run_write(options, folder, draft_folder, &plan, &error))
        status = command_print_text(plan.bytes);
    else
        log_error("%s", error.message);
    text_buffer_release(&plan);
    free(folder);
    free(draft_folder);
    return status;
}

int serve_main(int count, char **arguments)
{
    Completion completion;
    if (completion_read(count, arguments, &completion)) {
        options_complete(&completion);
        return EXIT_SUCCESS;
    }
    Options options;
    Error error;
    int status = EXIT_USAGE;
    if (!options_parse(&options, count, arguments, &error))
        log_error("%s", error.message);
    else if (options.wants_help)
        status = command_print(options_write_help);
    else if (options.dry_run)
        status = dry_run(&options);
    else
        status = serve(&options, count, arguments);
    options_release(&options);
    return status;
}
