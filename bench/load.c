#include "bench/load.h"

#include <math.h>

#include "common/arithmetic.h"
#include "common/clock.h"
#include "common/log.h"
#include "common/progress.h"

enum {
    SENDS_PER_TURN = 32, /* so that opening many connections does not keep replies waiting */
};

typedef struct {
    LoadResult *result;
    const Prompt *prompt;
    TextBuffer body;
    Reply reply;
    int64_t sent_ns;
    int64_t first_token_ns;
    int64_t last_token_ns;
    Samples gaps_ms;
} Request;

static double ms_between(int64_t start_ns, int64_t end_ns)
{
    return (double)(end_ns - start_ns) / NS_PER_MS;
}

static void receive(void *target, Text bytes)
{
    Request *request = target;
    int64_t now_ns = clock_now_ns();
    int32_t earlier_tokens = request->reply.streamed_tokens;
    reply_receive(&request->reply, bytes);
    int32_t new_tokens = MIN(request->reply.streamed_tokens, request->prompt->output_tokens) - earlier_tokens;
    if (new_tokens <= 0)
        return;
    if (request->first_token_ns) /* tokens that come together share the wait */
        for (int32_t i = 0; i < new_tokens; i++)
            array_push(&request->gaps_ms, ms_between(request->last_token_ns, now_ns) / new_tokens);
    else
        request->first_token_ns = now_ns;
    request->last_token_ns = now_ns;
}

static void record_success(const Request *request, int64_t end_ns)
{
    LoadResult *result = request->result;
    const Reply *reply = &request->reply;
    int32_t output_tokens = reply->has_counts ? reply->output_tokens : reply->streamed_tokens;
    result->completed++;
    result->uncounted += !reply->has_counts;
    result->input_tokens += reply->has_counts ? reply->input_tokens : request->prompt->input_tokens;
    result->output_tokens += output_tokens;
    result->cached_tokens += reply->cached_tokens;
    array_push(&result->end_to_end_ms, ms_between(request->sent_ns, end_ns));
    if (!request->first_token_ns)
        return;
    array_push(&result->first_token_ms, ms_between(request->sent_ns, request->first_token_ns));
    if (output_tokens > 1)
        array_push(&result->per_token_ms, ms_between(request->first_token_ns, end_ns) / (output_tokens - 1));
    for (size_t i = 0; i < request->gaps_ms.count; i++)
        array_push(&result->between_tokens_ms, request->gaps_ms.items[i]);
}

static void finish(void *target, const ClientOutcome *outcome)
{
    Request *request = target;
    int64_t end_ns = clock_now_ns();
    reply_finish(&request->reply, outcome->failure);
    if (!request->reply.failure)
        record_success(request, end_ns);
    else if (request->result->failed++ == 0)
        request->result->first_failure = string_copy(request->reply.failure);
    free(request->reply.failure);
    free(request->gaps_ms.items);
}

static void send_all(Client *client, const char *route, Request *requests, size_t count, const LoadPlan *plan,
                     LoadResult *result)
{
    static const ClientEvents events = {receive, finish};
    size_t limit = plan->concurrency_max ? (size_t)plan->concurrency_max : count;
    if (MIN(limit, count) > client_capacity(client)) {
        limit = client_capacity(client);
        log_warning("At most %zu requests can be in flight.", limit);
    }
    BenchRandom random = {plan->seed};
    Progress progress;
    progress_start(&progress, plan->label, PROGRESS_ITEMS, 0, (int64_t)count);
    int64_t start_ns = clock_now_ns(), due_ns = start_ns;
    for (size_t sent = 0, ended = 0; ended < count; ended = (size_t)(result->completed + result->failed)) {
        size_t allowed = MIN(count, ended + limit);
        for (int i = 0; i < SENDS_PER_TURN && sent < allowed && clock_now_ns() >= due_ns; i++) {
            Request *request = &requests[sent++];
            Text body = text_buffer_view(&request->body);
            request->sent_ns = clock_now_ns();
            client_send(client, route, &body, &events, request);
            due_ns += (int64_t)(-log1p(-bench_random_unit(&random)) / plan->requests_per_second * NS_PER_SECOND);
        }
        progress_update(&progress, (int64_t)ended);
        client_wait(client, sent < allowed ? due_ns : INT64_MAX);
    }
    result->seconds = clock_seconds_since(start_ns);
    progress_finish(&progress);
}

bool load_run(Client *client, const RequestShape *shape, const Workload *workload, const LoadPlan *plan,
              LoadResult *result, Error *error)
{
    size_t count = workload->prompts.count;
    Request *requests = NEW_ARRAY(Request, count);
    for (size_t i = 0; i < count; i++) {
        requests[i] = (Request){.result = result, .prompt = &workload->prompts.items[i], .reply.shape = shape};
        protocol_write_body(shape, requests[i].prompt, i, &requests[i].body);
    }
    bool ok = !plan->profiler || client_call(plan->profiler, "/start_profile", &TEXT("{}"), NULL, error);
    if (ok)
        send_all(client, protocol_route(shape), requests, count, plan, result);
    for (size_t i = 0; i < count; i++)
        text_buffer_release(&requests[i].body);
    free(requests);
    if (result->uncounted)
        log_warning("%lld replies had no token counts, so each chunk of text was counted as one token.",
                    (long long)result->uncounted);
    return ok && (!plan->profiler || client_call(plan->profiler, "/stop_profile", &TEXT("{}"), NULL, error));
}

bool load_result_check(const LoadResult *result, Error *error)
{
    return !result->failed ||
           error_set(error, ERROR_UNAVAILABLE, "%lld of %lld requests failed. The first: %s", (long long)result->failed,
                     (long long)(result->failed + result->completed), result->first_failure);
}

void load_result_release(LoadResult *result)
{
    free(result->first_failure);
    free(result->end_to_end_ms.items);
    free(result->first_token_ms.items);
    free(result->per_token_ms.items);
    free(result->between_tokens_ms.items);
    *result = (LoadResult){0};
}

bool load_warm_up(Client *client, const RequestShape *shape, Dataset *dataset, const Workload *measured, int32_t count,
                  Error *error)
{
    Workload workload = {0};
    LoadResult result = {0};
    LoadPlan plan = {.label = "Warming up", .requests_per_second = INFINITY};
    bool ok = dataset_draw_warm_up(dataset, measured, count, &workload, error) &&
              load_run(client, shape, &workload, &plan, &result, error) && load_result_check(&result, error);
    load_result_release(&result);
    workload_release(&workload);
    return ok || error_prefix(error, "Warm-up");
}
