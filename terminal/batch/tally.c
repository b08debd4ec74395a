#include "terminal/batch/tally.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/clock.h"
#include "common/log.h"
#include "common/memory.h"

#define LOG_INTERVAL_NS (30 * NS_PER_SECOND)

enum {
    LOGGED_FAILURES_MAX = 10,
};

void tally_start(Tally *tally, int64_t resumed, int64_t total)
{
    *tally = (Tally){.total = total, .resumed = resumed, .start_ns = clock_now_ns()};
    tally->next_log_ns = tally->start_ns + LOG_INTERVAL_NS;
    progress_start(&tally->progress, "Requests", PROGRESS_ITEMS, resumed, total);
}

int64_t tally_done(const Tally *tally)
{
    return tally->resumed + tally->succeeded + tally->failed;
}

void tally_warn(Tally *tally, const char *message)
{
    progress_erase(&tally->progress);
    log_warning("%s", message);
}

/* Each API has its own names for the two counts. */
static void count_tokens(Tally *tally, const Json *body)
{
    const Json *usage = json_get(body, json_has(body, "usage") ? "usage" : "meta_info");
    bool is_prompt = json_has(usage, "prompt_tokens");
    tally->input_tokens += (int32_t)json_integer(json_get(usage, is_prompt ? "prompt_tokens" : "input_tokens"));
    tally->output_tokens += (int32_t)json_integer(json_get(usage, is_prompt ? "completion_tokens" : "output_tokens"));
}

void tally_add(Tally *tally, const BatchResult *result)
{
    if (!result->error_code) {
        tally->succeeded++;
        count_tokens(tally, result->body);
        for (size_t i = 0; json_at(result->body, i); i++) /* /generate answers several prompts with an array */
            count_tokens(tally, json_at(result->body, i));
    } else if (++tally->failed <= LOGGED_FAILURES_MAX) {
        char *message =
            string_format("Line %" PRId64 ": %.*s", result->line_number, TEXT_ARGUMENTS(result->error_message));
        tally_warn(tally, message);
        free(message);
    } else if (tally->failed == LOGGED_FAILURES_MAX + 1) {
        tally_warn(tally, "More lines have failed. Only the output lists them.");
    }
}

void tally_show(Tally *tally)
{
    progress_update(&tally->progress, tally_done(tally));
    if (progress_is_shown(&tally->progress) || clock_now_ns() < tally->next_log_ns)
        return;
    tally->next_log_ns = clock_now_ns() + LOG_INTERVAL_NS;
    log_info("%" PRId64 " of %" PRId64 " requests are done.", tally_done(tally), tally->total);
}

void tally_finish(Tally *tally)
{
    progress_finish(&tally->progress);
    if (!tally->succeeded)
        return;
    double seconds = clock_seconds_since(tally->start_ns);
    log_info("Answered %" PRId64 " request%s in %.1f s: %" PRId64 " tokens in, %" PRId64 " out (%.0f a second).",
             tally->succeeded, tally->succeeded == 1 ? "" : "s", seconds, tally->input_tokens, tally->output_tokens,
             (double)tally->output_tokens / seconds);
}
