/* `sluice bench plot`: the figure of `bench serve --plot`, from saved results. */
#include "bench/bench.h"
#include "bench/figure.h"
#include "common/command_flags.h"
#include "common/log.h"

static const char usage[] = "Usage: sluice bench plot RESULTS... [FLAGS]\n\n"
                            "Draws throughput against latency from the files of `sluice bench serve --output-file`,\n"
                            "with one curve for each label.";

static bool check_files(const Arguments *files, Error *error)
{
    for (size_t i = 0; i < files->count; i++)
        if (text_starts_with(text_of(files->items[i]), TEXT("--")))
            return error_set(error, ERROR_BAD_REQUEST, "Unknown argument %s. --help lists the flags.", files->items[i]);
    return files->count ||
           error_set(error, ERROR_BAD_REQUEST, "Name a file of results from `sluice bench serve --output-file`.");
}

static int run(const Arguments *files, const char *path)
{
    Error error;
    if (!check_files(files, &error) || !figure_check_path(path, &error)) {
        log_error("%s", error.message);
        return EXIT_USAGE;
    }
    Curves curves = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < files->count; i++)
        ok = curves_add_file(&curves, files->items[i], &error);
    ok = ok && figure_write(&curves, path, &error);
    if (ok)
        log_info("The plot is in %s.", path);
    else
        log_error("%s", error.message);
    curves_release(&curves);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

int bench_plot_main(int count, char **arguments)
{
    const char *path = "sweep.svg";
    CommandFlags flags = {0};
    command_flags_add(&flags, &(CommandFlag){"plot", "The SVG file to write.", .string = &path}, 1);
    Arguments files = {0};
    int status;
    if (command_flags_parse(&flags, usage, count, arguments, &files, &status))
        status = run(&files, path);
    free(files.items);
    return status;
}
