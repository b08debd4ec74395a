/* `sluice bench tokenizer`: one pass over a text on one thread. It is timed in CPU seconds, which a busy machine
 * hardly changes. */
#include <time.h>

#include "bench/bench.h"
#include "bench/report.h"
#include "common/file.h"
#include "common/log.h"
#include "tokenizer_proc/text/tokenizer.h"

static const char usage[] = "Usage: sluice bench tokenizer --model MODEL --text FILE [FLAGS]\n\n"
                            "Times loading a tokenizer, encoding a text and decoding it again.";

typedef struct {
    HubRequest model;
    const char *text_path;
    int32_t lines_per_prompt;
    const char *result_path;

    Report report;
    TextBuffer text;
    char *folder;
    Tokenizer *tokenizer;
    TokenIds ids;
} TokenizerBench;

static double cpu_seconds(void)
{
    return (double)clock() / CLOCKS_PER_SEC;
}

static bool encode_prompts(TokenizerBench *bench, Error *error)
{
    Text text = text_buffer_view(&bench->text);
    for (size_t start = 0, end = 0; start < text.length; start = end) {
        for (int32_t i = 0; i < bench->lines_per_prompt && end < text.length; i++) {
            size_t newline = text_find(text, TEXT("\n"), end);
            end = newline == TEXT_NOT_FOUND ? text.length : newline + 1;
        }
        if (!tokenizer_encode(bench->tokenizer, text_slice(text, start, end), false, &bench->ids, error))
            return error_prefix(error, "%s", bench->text_path);
    }
    return true;
}

static bool measure(TokenizerBench *bench, Error *error)
{
    double started = cpu_seconds();
    bench->tokenizer = tokenizer_load(bench->folder, error);
    double loaded = cpu_seconds();
    if (!bench->tokenizer || !encode_prompts(bench, error))
        return false;
    double encoded = cpu_seconds();
    TextBuffer out = {0};
    tokenizer_decode(bench->tokenizer, bench->ids.items, bench->ids.count, false, &out);
    double decoded = cpu_seconds(), megabytes = (double)bench->text.length / 1e6;
    text_buffer_release(&out);

    Report *report = &bench->report;
    report_begin(report);
    report_integer(report, "vocabulary_size", "Vocabulary", tokenizer_size(bench->tokenizer));
    report_integer(report, "bytes", "Bytes", (int64_t)bench->text.length);
    report_integer(report, "tokens", "Tokens", (int64_t)bench->ids.count);
    report_real(report, "load_ms", "Load, ms", (loaded - started) * 1e3);
    report_real(report, "encode_mb_per_second", "Encode, MB a second", megabytes / (encoded - loaded));
    report_real(report, "decode_mb_per_second", "Decode, MB a second", megabytes / (decoded - encoded));
    return report_end(report, error);
}

static int run(TokenizerBench *bench)
{
    if (!bench->model.name || !bench->text_path) {
        log_error("Both --model and --text are needed.");
        return EXIT_USAGE;
    }
    Error error;
    if (report_open(&bench->report, bench->result_path, &error) &&
        file_read_text(bench->text_path, &bench->text, &error))
        bench->folder = hub_resolve(&bench->model, &error);
    if (bench->folder && measure(bench, &error))
        return EXIT_SUCCESS;
    log_error("%s", error.message);
    return EXIT_FAILURE;
}

int bench_tokenizer_main(int count, char **arguments)
{
    TokenizerBench bench = {.lines_per_prompt = 100};
    const CommandFlag table[] = {
        {"model|tokenizer", "A folder or hub name.", .string = &bench.model.name},
        {"text", "A UTF-8 file; a few megabytes give steady figures.", .string = &bench.text_path},
        {"lines-per-prompt", "Lines encoded in each call.", .integer = &bench.lines_per_prompt, .lowest = 1},
        {"result-filename", "Append the result to this file, as a line of JSON.", .string = &bench.result_path},
    };
    CommandFlags flags = {0};
    command_flags_add(&flags, table, COUNT_OF(table));
    int status;
    if (command_flags_parse(&flags, usage, count, arguments, NULL, &status))
        status = run(&bench);
    free(bench.ids.items);
    tokenizer_destroy(bench.tokenizer);
    free(bench.folder);
    text_buffer_release(&bench.text);
    report_close(&bench.report);
    return status;
}
