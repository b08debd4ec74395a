#include "terminal/batch/dispatch.h"

#include <inttypes.h>
#include <sys/queue.h>

#include "client/refusal.h"
#include "common/arithmetic.h"
#include "common/clock.h"
#include "terminal/interrupt.h"

#define RETRY_PAUSE_NS (250 * NS_PER_MS)

enum {
    HELD_BYTES_MAX = 256 << 20, /* of bodies; no more are read while this much is held */
};

typedef struct Dispatch Dispatch;

typedef struct Job {
    Dispatch *dispatch;
    BatchEntry *entry;
    Json *custom_id;
    const char *route;
    TextBuffer body;
    TextBuffer answer;
    STAILQ_ENTRY(Job) next;
} Job;

struct Dispatch {
    DispatchPlan plan;
    size_t next_entry;
    size_t held_bytes;
    STAILQ_HEAD(, Job) turned_away;

    /* A busy server narrows the window to what it has accepted, and each answer widens it by one. */
    int32_t in_flight;
    int32_t window;
    int64_t next_send_ns;
    int64_t trouble_start_ns; /* since when nothing has been in the server's hands; 0 after an answer */
    bool has_warned;

    bool has_failed;
    Error *error;
};

static void job_destroy(Job *job)
{
    job->dispatch->held_bytes -= job->body.length;
    json_release(job->custom_id);
    text_buffer_release(&job->body);
    text_buffer_release(&job->answer);
    free(job);
}

static void record(Dispatch *dispatch, BatchEntry *entry, BatchResult result)
{
    result.id = entry->id;
    result.line_number = entry->line_number;
    TextBuffer line = {0};
    batch_result_write(&result, &line);
    dispatch->has_failed = !batch_output_append(dispatch->plan.output, entry, text_buffer_view(&line), dispatch->error);
    if (!dispatch->has_failed)
        tally_add(dispatch->plan.tally, &result);
    text_buffer_release(&line);
}

static void record_answer(const Job *job, const ClientOutcome *outcome)
{
    Json *body;
    Error problem;
    bool is_json = json_parse(outcome->failure ? outcome->refusal : text_buffer_view(&job->answer), &body, &problem);
    BatchResult result = {.custom_id = job->custom_id, .status = outcome->status, .body = body};
    if (outcome->failure) {
        result.error_code = "request_failed";
        result.error_message = refusal_message(body, text_of(outcome->failure));
    } else if (!is_json) {
        error_write_prefix(&problem, "The server's answer cannot be read");
        result.error_code = "invalid_response";
        result.error_message = text_of(problem.message);
    }
    record(job->dispatch, job->entry, result);
    json_release(body);
}

/* Whether the outcome tells of the server's state, and nothing of the request. */
static bool is_passing(int32_t status)
{
    return status == 0 || status == 408 || status == 429 || (status >= 502 && status <= 504);
}

static void note_absence(Dispatch *dispatch, const Job *job, const char *failure)
{
    int64_t now_ns = clock_now_ns();
    dispatch->next_send_ns = now_ns + RETRY_PAUSE_NS;
    if (!dispatch->trouble_start_ns)
        dispatch->trouble_start_ns = now_ns;
    if (!target_check(dispatch->plan.target, dispatch->error)) {
        dispatch->has_failed = true;
    } else if (now_ns - dispatch->trouble_start_ns >= dispatch->plan.retry_seconds * NS_PER_SECOND) {
        dispatch->has_failed = true;
        error_write(dispatch->error, ERROR_UNAVAILABLE,
                    "The server has answered nothing for %d s (--retry-seconds). For line %" PRId64 ": %s",
                    dispatch->plan.retry_seconds, job->entry->line_number, failure);
    } else if (!dispatch->has_warned) {
        char *message = string_format("The server takes no requests, so trying again for up to %d s. %s",
                                      dispatch->plan.retry_seconds, failure);
        tally_warn(dispatch->plan.tally, message);
        free(message);
        dispatch->has_warned = true;
    }
}

static void receive(void *request, Text bytes)
{
    text_buffer_append(&((Job *)request)->answer, bytes);
}

static void finish(void *request, const ClientOutcome *outcome)
{
    Job *job = request;
    Dispatch *dispatch = job->dispatch;
    dispatch->in_flight--;
    if (dispatch->has_failed) {
        job_destroy(job);
    } else if (is_passing(outcome->status)) {
        text_buffer_release(&job->answer);
        STAILQ_INSERT_TAIL(&dispatch->turned_away, job, next);
        dispatch->window = MAX(dispatch->in_flight, 1);
        if (!dispatch->in_flight)
            note_absence(dispatch, job, outcome->failure);
    } else {
        dispatch->window = MIN(dispatch->window + 1, dispatch->plan.concurrency);
        dispatch->trouble_start_ns = 0;
        record_answer(job, outcome);
        job_destroy(job);
    }
}

/* Returns NULL for a bad line, which gets its result at once. */
static Job *read_job(Dispatch *dispatch, BatchEntry *entry)
{
    BatchRequest request;
    Error problem;
    Job *job = NULL;
    if (!batch_input_read(dispatch->plan.input, entry, &request, &problem, dispatch->error)) {
        dispatch->has_failed = true;
    } else if (entry->is_bad) {
        record(dispatch, entry,
               (BatchResult){.custom_id = request.custom_id,
                             .error_code = "invalid_line",
                             .error_message = text_of(problem.message)});
    } else {
        job = NEW(Job);
        *job = (Job){
            .dispatch = dispatch, .entry = entry, .custom_id = json_retain(request.custom_id), .route = request.route};
        batch_request_write_body(&request, dispatch->plan.target->model, &job->body);
        dispatch->held_bytes += job->body.length;
    }
    batch_request_release(&request);
    return job;
}

static Job *next_job(Dispatch *dispatch)
{
    Job *job = STAILQ_FIRST(&dispatch->turned_away);
    if (job)
        STAILQ_REMOVE_HEAD(&dispatch->turned_away, next);
    const BatchInput *input = dispatch->plan.input;
    while (!job && !dispatch->has_failed && dispatch->next_entry < input->entries.count &&
           dispatch->held_bytes < HELD_BYTES_MAX) {
        BatchEntry *entry = &input->entries.items[dispatch->next_entry++];
        job = entry->result_bytes ? NULL : read_job(dispatch, entry);
    }
    return job;
}

static void fill_window(Dispatch *dispatch)
{
    static const ClientEvents events = {receive, finish};
    if (clock_now_ns() < dispatch->next_send_ns)
        return;
    for (Job *job; dispatch->in_flight < dispatch->window && (job = next_job(dispatch)); dispatch->in_flight++) {
        Text body = text_buffer_view(&job->body);
        client_send(dispatch->plan.target->client, job->route, &body, &events, job);
    }
}

bool dispatch_run(const DispatchPlan *plan, Error *error)
{
    Client *client = plan->target->client;
    Dispatch dispatch = {.plan = *plan, .error = error};
    STAILQ_INIT(&dispatch.turned_away);
    if (client)
        dispatch.plan.concurrency = (int32_t)MIN((size_t)plan->concurrency, client_capacity(client));
    dispatch.window = dispatch.plan.concurrency;

    while (!dispatch.has_failed && tally_done(plan->tally) < plan->tally->total) {
        if (interrupt_pending()) {
            dispatch.has_failed = true;
            error_write(error, ERROR_UNAVAILABLE, "Interrupted.");
            break;
        }
        fill_window(&dispatch);
        if (!dispatch.has_failed && (dispatch.in_flight || !STAILQ_EMPTY(&dispatch.turned_away)))
            client_wait(client, dispatch.in_flight ? INT64_MAX : dispatch.next_send_ns);
        tally_show(plan->tally);
    }

    if (client)
        client_abandon(client);
    for (Job *job = STAILQ_FIRST(&dispatch.turned_away), *next; job; job = next) {
        next = STAILQ_NEXT(job, next);
        job_destroy(job);
    }
    return !dispatch.has_failed;
}
