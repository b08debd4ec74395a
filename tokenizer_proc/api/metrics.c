/* /metrics: Prometheus's text format, under SGLang's names and labels. */
#include <math.h>

#include "common/utf8.h"
#include "tokenizer_proc/api/endpoints.h"

typedef struct {
    Call *call;
    const char *common_labels;
    const char *name; /* of the family being written */
} Page;

static const char whole_label[] = ",is_streaming=\"false\"", streamed_label[] = ",is_streaming=\"true\"";

static const char *make_common_labels(Call *call)
{
    TextBuffer labels = {0};
    const Options *options = call->model->options;
    text_buffer_format(&labels, "engine_type=\"%s\",model_name=\"",
                       options_is_disaggregated(options) ? options->disaggregation_mode : "unified");
    Text name = text_of(options->served_model_name);
    for (size_t at = 0; at < name.length;) {
        int32_t code_point;
        at += utf8_decode(name.bytes + at, name.length - at, &code_point);
        if (code_point == '\\' || code_point == '"' || code_point == '\n')
            text_buffer_append_byte(&labels, '\\');
        utf8_append(&labels, code_point == '\n' ? 'n' : code_point < 0 ? UTF8_REPLACEMENT : code_point);
    }
    const char *copy = arena_format(&call->arena, "%s\"", labels.bytes);
    text_buffer_release(&labels);
    return copy;
}

static void begin_family(Page *page, const char *name, const char *type, const char *help)
{
    page->name = name;
    text_buffer_format(&page->call->out, "# HELP sglang:%s %s\n# TYPE sglang:%s %s\n", name, help, name, type);
}

/* `labels` is empty or starts with a comma. */
static void write_sample(const Page *page, const char *suffix, const char *labels, double value)
{
    TextBuffer *out = &page->call->out;
    text_buffer_format(out, "sglang:%s%s{%s%s} ", page->name, suffix, page->common_labels, labels);
    text_buffer_append_real(out, value);
    text_buffer_append_byte(out, '\n');
}

static void write_histogram(const Page *page, const char *labels, const Histogram *histogram)
{
    TextBuffer bucket_labels = {0};
    uint64_t count = 0;
    for (size_t i = 0; i == 0 || isfinite(histogram->bounds[i - 1]); i++) {
        count += histogram->counts[i];
        text_buffer_truncate(&bucket_labels, 0);
        text_buffer_format(&bucket_labels, "%s,le=\"", labels);
        if (isfinite(histogram->bounds[i]))
            text_buffer_append_real(&bucket_labels, histogram->bounds[i]);
        else
            text_buffer_append_string(&bucket_labels, "+Inf");
        text_buffer_append_byte(&bucket_labels, '"');
        write_sample(page, "_bucket", bucket_labels.bytes, (double)count);
    }
    write_sample(page, "_sum", labels, histogram->sum);
    write_sample(page, "_count", labels, (double)count);
    text_buffer_release(&bucket_labels);
}

static void write_split_counter(Page *page, const char *name, const char *help, uint64_t whole, uint64_t streamed)
{
    begin_family(page, name, "counter", help);
    write_sample(page, "", whole_label, (double)whole);
    write_sample(page, "", streamed_label, (double)streamed);
}

static void write_counter(Page *page, const char *name, const char *help, const char *labels, uint64_t value)
{
    begin_family(page, name, "counter", help);
    write_sample(page, "", labels, (double)value);
}

static void write_split_histogram(Page *page, const char *name, const char *help, const Histogram *whole,
                                  const Histogram *streamed)
{
    begin_family(page, name, "histogram", help);
    write_histogram(page, whole_label, whole);
    write_histogram(page, streamed_label, streamed);
}

static void write_plain_histogram(Page *page, const char *name, const char *help, const Histogram *histogram)
{
    begin_family(page, name, "histogram", help);
    write_histogram(page, "", histogram);
}

static void write_request_metrics(Page *page, const Statistics *all)
{
    const DeliveryStatistics *whole = &all->whole, *streamed = &all->streamed;
    write_split_counter(page, "num_requests_total", "Finished sequences.", whole->requests, streamed->requests);
    write_split_counter(page, "prompt_tokens_total", "Prompt tokens of finished sequences.", whole->prompt_tokens,
                        streamed->prompt_tokens);
    write_split_counter(page, "generation_tokens_total", "Generated tokens.", whole->generated_tokens,
                        streamed->generated_tokens);
    write_counter(page, "cached_tokens_total", "Prompt tokens found in the prefix cache.", ",cache_source=\"device\"",
                  all->cached_tokens);
    write_counter(page, "num_aborted_requests_total", "Sequences that were aborted, abandoned or refused a place.", "",
                  all->aborted_requests);
    write_counter(page, "num_so_requests_total", "Finished sequences that had a grammar.", "", all->grammar_requests);

    write_split_histogram(page, "time_to_first_token_seconds", "From a request's arrival to its first token.",
                          &whole->first_token_seconds, &streamed->first_token_seconds);
    write_split_histogram(page, "e2e_request_latency_seconds", "From a request's arrival to its end.",
                          &whole->request_seconds, &streamed->request_seconds);
    write_plain_histogram(page, "inter_token_latency_seconds", "Between a sequence's tokens.",
                          &all->between_tokens_seconds);
    write_plain_histogram(page, "queue_time_seconds", "Spent waiting for a place in the batch.", &all->queued_seconds);
    write_plain_histogram(page, "prompt_tokens_histogram", "Lengths of prompts.", &all->prompt_tokens);
    write_plain_histogram(page, "generation_tokens_histogram", "Lengths of outputs.", &all->generated_tokens);
}

typedef struct {
    const char *name;
    const char *type;
    const char *help;
    double value;
} Reading;

typedef struct {
    Reading items[13];
} Readings;

static Readings read_replica(const ReplicaStatus *replica)
{
    const Pb__Load *load = &replica->load;
    return (Readings){{
        {"num_running_reqs", "gauge", "Sequences in the batch.", load->running_requests},
        {"num_queue_reqs", "gauge", "Sequences waiting for a place.", load->waiting_requests},
        {"gen_throughput", "gauge", "Tokens generated per second.", replica_throughput(replica)},
        {"cache_hit_rate", "gauge", "The part of all prompt tokens found cached.", replica_cache_hit_rate(replica)},
        {"token_usage", "gauge", "The part of the KV pool that sequences hold.", replica_token_usage(replica)},
        {"num_used_tokens", "gauge", "KV that sequences hold, in tokens.", (double)load->used_tokens},
        {"max_total_num_tokens", "gauge", "The size of the KV pool, in tokens.", (double)replica->kv_tokens},
        {"page_size", "gauge", "Tokens in a page of KV.", replica->capacity.page_tokens},
        {"context_len", "gauge", "The context length, in tokens.", replica->capacity.context_tokens},
        {"num_retracted_requests_total", "counter", "Preemptions for want of KV.", (double)load->preemptions},
        {"spec_accept_length", "gauge", "Tokens that a round of speculation yields.", replica_accept_length(replica)},
        {"spec_accept_rate", "gauge", "The part of all guesses that were right.", replica_accept_rate(replica)},
        {"num_restarts_total", "counter", "Restarts of the replica's instance.", replica->restarts},
    }};
}

static Readings read_transfers(const ReplicaStatus *replica)
{
    const Pb__Load *load = &replica->load;
    return (Readings){{
        {"num_disaggregation_peers", "gauge", "Instances of the other side that are in use.", load->peers},
        {"num_decode_transfer_queue_reqs", "gauge", "Sequences waiting for their KV.", load->fetching_requests},
        {"num_prefill_inflight_queue_reqs", "gauge", "Prompts being computed or held for decode servers.",
         load->supplying_requests},
        {"kv_transfers_total", "counter", "Prompts whose KV came from a prefill server.", (double)load->fetches},
        {"kv_transfer_tokens_total", "counter", "Their tokens, less those cached here.", (double)load->fetched_tokens},
        {"kv_transfer_seconds_total", "counter", "Their waits for KV, with its computing.", load->fetch_seconds},
        {"kv_transfer_bytes_total", "counter", "KV read from prefill servers, by all ranks.",
         (double)load->fetched_bytes},
        {"num_transfer_failed_reqs_total", "counter", "Tries at a prefill server that failed.",
         (double)load->fetch_failures},
        {"num_local_prefills_total", "counter", "Prompts computed here for want of a prefill server.",
         (double)load->local_prefills},
    }};
}

static void write_replica_metrics(Page *page, Readings (*read)(const ReplicaStatus *))
{
    Call *call = page->call;
    int32_t count = call->model->replica_count;
    Readings *readings = ARENA_ARRAY(&call->arena, Readings, count);
    for (int32_t i = 0; i < count; i++)
        readings[i] = read(engine_replica(call->service->engine, i));

    for (size_t family = 0; family < COUNT_OF(readings->items) && readings->items[family].name; family++) {
        const Reading *first = &readings->items[family];
        begin_family(page, first->name, first->type, first->help);
        for (int32_t i = 0; i < count; i++) {
            const char *dp_rank = count > 1 ? arena_format(&call->arena, ",dp_rank=\"%d\"", i) : "";
            write_sample(page, "",
                         arena_format(&call->arena, "%s,moe_ep_rank=\"0\",pp_rank=\"0\",tp_rank=\"0\"", dp_rank),
                         readings[i].items[family].value);
        }
    }
}

static void serve_metrics(Call *call)
{
    if (!call->model->options->enable_metrics) {
        Error error;
        error_write(&error, ERROR_NOT_FOUND, "/metrics needs a server started with --enable-metrics.");
        call_fail(call, &error);
        return;
    }
    Page page = {.call = call, .common_labels = make_common_labels(call)};
    write_request_metrics(&page, generator_statistics(call->service->generator));
    write_replica_metrics(&page, read_replica);
    if (options_is_disaggregated(call->model->options))
        write_replica_metrics(&page, read_transfers);
    call_reply(call, "text/plain; version=0.0.4; charset=utf-8");
}

const Endpoint metrics_endpoint = {.act = serve_metrics};
