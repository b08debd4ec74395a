/* /status: the model, the running totals, and each instance with its ranks and peers. The console draws it. */
#include "common/clock.h"
#include "tokenizer_proc/api/endpoints.h"

static const char *const health_names[] = {
    [HEALTH_LIVE] = "serving", [HEALTH_STALLED] = "stalled", [HEALTH_RESTARTING] = "restarting"};
static const char *const peer_state_names[] = {
    [PB__PEER__STATE__CONNECTING] = "connecting", [PB__PEER__STATE__UP] = "up", [PB__PEER__STATE__DOWN] = "down"};

static const char *server_state(const Service *service, int32_t instance_count)
{
    int32_t live_count = engine_live_count(service->engine);
    if (service->state == SERVICE_DRAINING)
        return "draining";
    if (!engine_check_health(service->engine, &(Error){0}))
        return live_count ? "stalled" : "restarting";
    if (!ledger_check_memory(&service->ledger, &(Error){0}))
        return "released";
    if (!ledger_is_open(&service->ledger))
        return "paused";
    return live_count < instance_count ? "degraded" : "serving";
}

static const char *model_task(const ServedModel *model)
{
    const EncoderConfig *encoder = &model->config.encoder;
    if (!model->tokenizer)
        return "token_ids";
    if (encoder->structure == STRUCTURE_WHISPER)
        return "transcription";
    if (encoder->pooling.label_count)
        return encoder->pooling.label_count == 1 ? "reranking" : "classification";
    if (encoder->pooling.pooling)
        return "embedding";
    return chat_template_check(model->chat_template, &(Error){0}) ? "chat" : "completion";
}

static void write_model(JsonWriter *writer, const ServedModel *model, const Ledger *ledger)
{
    json_begin_object(writer, "model");
    json_write_string(writer, "name", model->options->served_model_name);
    json_write_string(writer, "architecture", model->config.architecture);
    json_write_string(writer, "task", model_task(model));
    json_write_integer(writer, "context_tokens", model->config.context_tokens);
    json_write_bool(writer, "generates", !model->config.encoder.pooling.pooling);
    json_write_bool(writer, "keeps_kv", !encoder_is_bidirectional(&model->config.encoder));
    json_write_bool(writer, "reasons", model->reasoning_format != NULL);
    json_begin_array(writer, "adapters");
    for (size_t i = 0; i < ledger->adapters.count; i++)
        json_write_string(writer, NULL, ledger->adapters.items[i].name);
    json_end_array(writer);
    json_end_object(writer);
}

static void write_timing(JsonWriter *writer, const char *key, const Histogram *first, const Histogram *second)
{
    uint64_t count = 0;
    for (size_t i = 0; i < HISTOGRAM_BOUNDS_MAX; i++)
        count += first->counts[i] + second->counts[i];
    json_begin_object(writer, key);
    json_write_integer(writer, "count", (int64_t)count);
    json_write_real(writer, "seconds", first->sum + second->sum);
    json_end_object(writer);
}

static void write_totals(JsonWriter *writer, const Statistics *all)
{
    json_begin_object(writer, "totals");
    json_write_integer(writer, "generated_tokens",
                       (int64_t)(all->whole.generated_tokens + all->streamed.generated_tokens));
    write_timing(writer, "requests", &all->whole.request_seconds, &all->streamed.request_seconds);
    write_timing(writer, "first_tokens", &all->whole.first_token_seconds, &all->streamed.first_token_seconds);
    write_timing(writer, "later_tokens", &all->between_tokens_seconds, &(Histogram){0});
    json_end_object(writer);
}

static void write_rank(JsonWriter *writer, int32_t rank, const Pb__Place *place)
{
    json_begin_object(writer, NULL);
    json_write_integer(writer, "rank", rank);
    json_write_string(writer, "host", place->host);
    json_write_integer(writer, "pid", place->process);
    json_write_string(writer, "device_name", place->device_name);
    if (place->has_device_index)
        json_write_integer(writer, "gpu", place->device_index);
    else
        json_write_null(writer, "gpu");
    json_end_object(writer);
}

static void write_load(JsonWriter *writer, const ReplicaStatus *replica)
{
    const Pb__Load *load = &replica->load;
    json_write_integer(writer, "running_requests", load->running_requests);
    json_write_integer(writer, "waiting_requests", load->waiting_requests);
    json_write_integer(writer, "kv_tokens", replica->kv_tokens);
    json_write_integer(writer, "kv_tokens_held", load->used_tokens);
    json_write_integer(writer, "kv_tokens_cached", load->cached_tokens);
    json_write_integer(writer, "prompt_tokens_computed", (int64_t)load->prompt_tokens_computed);
    json_write_integer(writer, "prompt_tokens_cached", (int64_t)load->prompt_tokens_cached);
    json_write_integer(writer, "prompt_tokens_fetched", (int64_t)load->fetched_tokens);
}

/* Each shard has an equal stretch of the instance's ranks. */
static void write_replicas(JsonWriter *writer, const Service *service, int32_t instance, const Pb__Ready *ready)
{
    int32_t shard_count = options_shard_count(service->options), shard_ranks = (int32_t)ready->n_places / shard_count;
    json_begin_array(writer, "replicas");
    for (int32_t shard = 0; shard < shard_count; shard++) {
        int32_t replica = instance * shard_count + shard;
        json_begin_object(writer, NULL);
        json_write_integer(writer, "dp_rank", replica);
        write_load(writer, engine_replica(service->engine, replica));
        json_begin_array(writer, "ranks");
        for (int32_t rank = shard * shard_ranks; rank < (shard + 1) * shard_ranks; rank++)
            write_rank(writer, rank, ready->places[rank]);
        json_end_array(writer);
        json_end_object(writer);
    }
    json_end_array(writer);
}

static void write_peers(JsonWriter *writer, const Pb__PeerList *list)
{
    json_begin_array(writer, "peers");
    for (size_t i = 0; list && i < list->n_peers; i++) {
        const Pb__Peer *peer = list->peers[i];
        json_begin_object(writer, NULL);
        json_write_string(writer, "name", peer->name);
        json_write_string(writer, "state",
                          (size_t)peer->state < COUNT_OF(peer_state_names) ? peer_state_names[peer->state] : NULL);
        json_write_string(writer, "reason", peer->reason);
        json_end_object(writer);
    }
    json_end_array(writer);
}

static void write_instance(JsonWriter *writer, const Service *service, int32_t number)
{
    InstanceStatus instance = engine_instance(service->engine, number);
    json_begin_object(writer, NULL);
    json_write_string(writer, "state", health_names[instance.health]);
    json_write_integer(writer, "restarts", instance.restarts);
    json_write_string(writer, "last_fault", instance.last_fault);
    write_replicas(writer, service, number, instance.ready);
    write_peers(writer, instance.peer_list);
    json_end_object(writer);
}

static void serve_status(Call *call)
{
    const Service *service = call->service;
    const Options *options = service->options;
    int32_t instance_count = call->model->replica_count / options_shard_count(options);
    JsonWriter writer = {.out = &call->out};
    json_begin_object(&writer, NULL);
    json_write_string(&writer, "state", server_state(service, instance_count));
    json_write_string(&writer, "version", SLUICE_VERSION);
    json_write_string(&writer, "role", options_is_disaggregated(options) ? options->disaggregation_mode : "unified");
    json_write_integer(&writer, "started", service->started_unix_seconds);
    json_write_real(&writer, "clock_seconds", clock_seconds_since(0));
    write_model(&writer, call->model, &service->ledger);
    write_totals(&writer, generator_statistics(service->generator));
    json_begin_array(&writer, "instances");
    for (int32_t i = 0; i < instance_count; i++)
        write_instance(&writer, service, i);
    json_end_array(&writer);
    json_end_object(&writer);
    http_set_header(call->exchange, "Cache-Control", "no-store");
    call_reply_json(call);
}

const Endpoint status_endpoint = {.act = serve_status};
