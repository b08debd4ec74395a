/* `sluice batch`: its flags, the order of its steps, and how it ends. */
#include <inttypes.h>
#include <signal.h>

#include "terminal/batch/dispatch.h"
#include "terminal/interrupt.h"
#include "terminal/terminal.h"

enum {
    EXIT_SOME_FAILED = 3,
};

static const char usage[] = "Usage: sluice batch IN.jsonl OUT.jsonl [MODEL] [FLAGS]\n\n"
                            "Answers a file of requests in OpenAI's batch format, with a running server. Given a\n"
                            "model, or any flag of `sluice serve`, it starts a server of its own. Run again, it\n"
                            "keeps the answers that OUT.jsonl has and sends the rest.";

typedef struct {
    const char *input_path;
    const char *output_path;
    Target target;
    Tally tally;
    DispatchPlan plan;
} Batch;

static bool take_paths(Batch *batch, Error *error)
{
    Arguments *words = &batch->target.serve_flags;
    if (words->count < 2 || words->items[0][0] == '-' || words->items[1][0] == '-')
        return error_set(error, ERROR_BAD_REQUEST,
                         "Name the two files first: sluice batch IN.jsonl OUT.jsonl [MODEL].");
    batch->input_path = words->items[0];
    batch->output_path = words->items[1];
    words->count -= 2;
    memmove(words->items, words->items + 2, words->count * sizeof *words->items);
    return true;
}

static bool read_flags(Batch *batch, int count, char **arguments, int *status)
{
    const CommandFlag table[] = {
        {"max-concurrency", "The most requests in flight.", .integer = &batch->plan.concurrency, .lowest = 1},
        {"retry-seconds", "Stop once the server has been away or busy for this long.",
         .integer = &batch->plan.retry_seconds},
    };
    CommandFlags flags = {0};
    target_add_flags(&batch->target, &flags);
    command_flags_add(&flags, table, COUNT_OF(table));
    if (!command_flags_parse(&flags, usage, count, arguments, &batch->target.serve_flags, status))
        return false;

    Error error;
    if (take_paths(batch, &error) && target_settle(&batch->target, &error))
        return true;
    log_error("%s", error.message);
    *status = EXIT_USAGE;
    return false;
}

/* Both files are checked before a model is loaded, and none is loaded if nothing is left to ask. */
static bool prepare(Batch *batch, Error *error)
{
    DispatchPlan *plan = &batch->plan;
    if (!(plan->input = batch_input_open(batch->input_path, error)) ||
        !(plan->output = batch_output_open(batch->output_path, plan->input, error)))
        return false;
    int64_t total = (int64_t)plan->input->entries.count, resumed = 0;
    bool needs_server = false;
    for (const BatchEntry *entry = plan->input->entries.items; entry < plan->input->entries.items + total; entry++) {
        resumed += entry->result_bytes > 0;
        needs_server |= !entry->result_bytes && !entry->is_bad;
    }
    if (resumed)
        log_info("%s already answers %" PRId64 " of %" PRId64 ".", batch->output_path, resumed, total);
    if ((needs_server && !target_open(&batch->target, error)) || !batch_output_prepare(plan->output, error))
        return false;
    tally_start(&batch->tally, resumed, total);
    return true;
}

static int run(Batch *batch)
{
    Error error;
    signal(SIGXFSZ, SIG_IGN); /* so that a limit on file sizes is an error like a full disk */
    if (!prepare(batch, &error)) {
        log_error("%s", error.message);
        return EXIT_FAILURE;
    }
    interrupt_catch(SIGINT);
    interrupt_catch(SIGTERM);
    const Tally *tally = &batch->tally;
    bool is_whole = dispatch_run(&batch->plan, &error);
    tally_finish(&batch->tally);
    if (!is_whole || !batch_output_flush(batch->plan.output, &error)) {
        log_error("%s", error.message);
        log_info("%s has %" PRId64 " of %" PRId64 " results. The same command resumes.", batch->output_path,
                 tally_done(tally), tally->total);
        return EXIT_FAILURE;
    }
    if (!batch_output_sort(batch->plan.output, &error))
        log_warning("The results stay in the order in which they came. %s", error.message);
    if (!tally->failed) {
        log_info("%s is complete.", batch->output_path);
        return EXIT_SUCCESS;
    }
    log_warning("%s is complete, with errors for %" PRId64 " of %" PRId64 ". Another run tries only those again.",
                batch->output_path, tally->failed, tally->total);
    return EXIT_SOME_FAILED;
}

int batch_main(int count, char **arguments)
{
    log_start("batch", LOG_LEVEL_INFO);
    Batch batch = {.plan = {&batch.target, .tally = &batch.tally, .concurrency = 1024, .retry_seconds = 120}};
    int status;
    if (read_flags(&batch, count, arguments, &status))
        status = run(&batch);
    batch_output_close(batch.plan.output);
    batch_input_close(batch.plan.input);
    target_release(&batch.target);
    interrupt_deliver();
    return status;
}
