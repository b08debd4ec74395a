/* The routes that describe the model, the server and its load. */
#include "common/arithmetic.h"
#include "common/clock.h"
#include "tokenizer_proc/api/endpoints.h"

#define BYTES_PER_GIB 0x1p30

static JsonWriter begin_reply(Call *call)
{
    JsonWriter writer = {.out = &call->out};
    json_begin_object(&writer, NULL);
    return writer;
}

static void end_reply(JsonWriter *writer, Call *call)
{
    json_end_object(writer);
    call_reply_json(call);
}

static void serve_root(Call *call)
{
    text_buffer_append_string(&call->out, "\"Sluice is running\"");
    call_reply_json(call);
}

const Endpoint root_endpoint = {.act = serve_root};

/* With no adapter, the base model's. */
static void write_model_card(JsonWriter *writer, const Call *call, const LoadedAdapter *adapter)
{
    const char *name = call->model->options->served_model_name;
    json_write_string(writer, "id", adapter ? adapter->name : name);
    json_write_string(writer, "object", "model");
    json_write_integer(writer, "created", call->service->started_unix_seconds);
    json_write_string(writer, "owned_by", "sluice");
    json_write_string(writer, "root", adapter ? adapter->folder : name);
    json_write_string(writer, "parent", adapter ? name : NULL);
    json_write_integer(writer, "max_model_len", call->model->config.context_tokens);
}

static void serve_models(Call *call)
{
    JsonWriter writer = begin_reply(call);
    json_write_string(&writer, "object", "list");
    json_begin_array(&writer, "data");
    const Ledger *ledger = &call->service->ledger;
    for (size_t i = 0; i <= ledger->adapters.count; i++) {
        json_begin_object(&writer, NULL);
        write_model_card(&writer, call, i ? &ledger->adapters.items[i - 1] : NULL);
        json_end_object(&writer);
    }
    json_end_array(&writer);
    end_reply(&writer, call);
}

const Endpoint models_endpoint = {.dialect = DIALECT_OPENAI, .act = serve_models};

static void serve_model(Call *call)
{
    Text name = text_slice(call->path, strlen(MODEL_PATH_PREFIX), call->path.length);
    const char *served = call->model->options->served_model_name;
    const LoadedAdapter *adapter = text_is(name, served) ? NULL : ledger_find_adapter(&call->service->ledger, name);
    if (!adapter && !text_is(name, served)) {
        Error error;
        error_write(&error, ERROR_NOT_FOUND, "This server has the model \"%s\", not \"%.*s\".", served,
                    TEXT_ARGUMENTS(name));
        call_fail(call, &error);
        return;
    }
    JsonWriter writer = begin_reply(call);
    write_model_card(&writer, call, adapter);
    end_reply(&writer, call);
}

const Endpoint model_endpoint = {.dialect = DIALECT_OPENAI, .act = serve_model};

/* The flags, with what updates have changed. */
static Options current_options(const Call *call)
{
    const Ledger *ledger = &call->service->ledger;
    Options options = *call->model->options;
    options.weight_version = ledger->weight_version;
    if (ledger->weights_folder)
        options.model_path = ledger->weights_folder;
    return options;
}

static void serve_model_info(Call *call)
{
    const ServedModel *model = call->model;
    const Options current = current_options(call), *options = &current;
    JsonWriter writer = begin_reply(call);
    json_write_string(&writer, "model_path", options->model_path);
    json_write_string(&writer, "served_model_name", options->served_model_name);
    json_write_string(&writer, "tokenizer_path", options->tokenizer_path);
    json_write_bool(&writer, "is_generation", !call->model->config.encoder.pooling.pooling);
    json_write_value(&writer, "preferred_sampling_params", model->preferred_sampling);
    json_write_string(&writer, "weight_version", options->weight_version);
    json_write_string(&writer, "load_format", options->load_format);
    json_write_string(&writer, "reasoning_parser",
                      model->reasoning_format ? reasoning_format_name(model->reasoning_format) : NULL);
    json_write_string(&writer, "tool_call_parser", model->tool_format ? tool_format_name(model->tool_format) : NULL);
    json_write_bool(&writer, "has_image_understanding", encoder_reads_images(&call->model->config.encoder));
    json_write_bool(&writer, "has_audio_understanding", call->model->config.encoder.tower_kind == TOWER_WHISPER);
    json_write_string(&writer, "model_type", model->config.model_type);
    json_begin_array(&writer, "architectures");
    json_write_string(&writer, NULL, model->config.architecture);
    json_end_array(&writer);
    end_reply(&writer, call);
}

const Endpoint model_info_endpoint = {.act = serve_model_info};

/* The flags, with what the replica has worked out in place of those that were left to it. */
static void write_settings(JsonWriter *writer, const Call *call, const ReplicaStatus *replica)
{
    Options settings = current_options(call);
    settings.device = replica->capacity.device;
    settings.dtype = replica->capacity.dtype;
    settings.attention_backend = replica->capacity.attention_backend;
    settings.context_length = replica->capacity.context_tokens;
    settings.page_size = replica->capacity.page_tokens;
    settings.max_running_requests = replica->capacity.slot_count * options_shard_count(&settings);
    if (!settings.chunked_prefill_size)
        settings.chunked_prefill_size = replica->capacity.step_tokens * options_shard_count(&settings);
    options_write_json(&settings, writer);
}

static void write_internal_state(JsonWriter *writer, const Call *call, const ReplicaStatus *replica)
{
    const Pb__Capacity *capacity = &replica->capacity;
    json_begin_object(writer, NULL);
    write_settings(writer, call, replica);
    json_write_string(writer, "device_name", capacity->device_name);
    json_write_real(writer, "last_gen_throughput", replica->tokens_per_second);
    if (replica->load.rounds > 0)
        json_write_real(writer, "avg_spec_accept_length", replica_accept_length(replica));
    json_write_integer(writer, "effective_max_running_requests_per_dp", capacity->slot_count);
    json_begin_object(writer, "memory_usage");
    json_write_real(writer, "weight", (double)capacity->weight_bytes / BYTES_PER_GIB);
    json_write_real(writer, "kvcache",
                    ((double)capacity->page_bytes * capacity->page_count +
                     (double)capacity->window_page_bytes * capacity->window_page_count) /
                        BYTES_PER_GIB);
    json_write_real(writer, "working", (double)capacity->working_bytes / BYTES_PER_GIB);
    json_write_integer(writer, "token_capacity", replica->kv_tokens);
    json_end_object(writer);
    json_end_object(writer);
}

static void serve_server_info(Call *call)
{
    const Engine *engine = call->service->engine;
    JsonWriter writer = begin_reply(call);
    write_settings(&writer, call, engine_replica(engine, 0));
    json_write_string(&writer, "version", SLUICE_VERSION);
    json_write_string(&writer, "status", "ready");
    json_write_integer(&writer, "max_total_num_tokens", engine_replica(engine, 0)->kv_tokens);
    json_write_integer(&writer, "max_req_input_len", call->model->request_tokens_max - 1);
    json_begin_array(&writer, "internal_states");
    for (int32_t i = 0; i < call->model->replica_count; i++)
        write_internal_state(&writer, call, engine_replica(engine, i));
    json_end_array(&writer);
    end_reply(&writer, call);
}

const Endpoint server_info_endpoint = {.act = serve_server_info};

static void serve_load(Call *call)
{
    JsonWriter writer = {.out = &call->out};
    json_begin_array(&writer, NULL);
    for (int32_t i = 0; i < call->model->replica_count; i++) {
        const Pb__Load *load = &engine_replica(call->service->engine, i)->load;
        json_begin_object(&writer, NULL);
        json_write_integer(&writer, "dp_rank", i);
        json_write_integer(&writer, "num_reqs", load->running_requests + load->waiting_requests);
        json_write_integer(&writer, "num_waiting_reqs", load->waiting_requests);
        json_write_integer(&writer, "num_tokens", load->used_tokens + load->pending_tokens);
        json_write_integer(&writer, "num_pending_tokens", load->pending_tokens);
        json_write_real(&writer, "ts_tic", clock_seconds_since(0));
        json_end_object(&writer);
    }
    json_end_array(&writer);
    call_reply_json(call);
}

const Endpoint load_endpoint = {.act = serve_load};

static void write_replica_load(JsonWriter *writer, int32_t number, const ReplicaStatus *replica)
{
    const Pb__Load *load = &replica->load;
    json_begin_object(writer, NULL);
    json_write_integer(writer, "dp_rank", number);
    json_write_integer(writer, "num_running_reqs", load->running_requests);
    json_write_integer(writer, "num_waiting_reqs", load->waiting_requests);
    json_write_integer(writer, "num_used_tokens", load->used_tokens);
    json_write_integer(writer, "num_total_tokens", load->used_tokens + load->pending_tokens);
    json_write_integer(writer, "max_total_num_tokens", replica->kv_tokens);
    json_write_integer(writer, "max_running_requests", replica->capacity.slot_count);
    json_write_real(writer, "token_usage", replica_token_usage(replica));
    json_write_real(writer, "gen_throughput", replica_throughput(replica));
    json_write_real(writer, "cache_hit_rate", replica_cache_hit_rate(replica));
    json_write_real(writer, "utilization",
                    MAX(replica_token_usage(replica), (double)load->running_requests / replica->capacity.slot_count));
    json_end_object(writer);
}

static void write_timestamp(JsonWriter *writer, time_t seconds)
{
    char text[32];
    struct tm calendar;
    strftime(text, sizeof text, "%FT%T+00:00", gmtime_r(&seconds, &calendar));
    json_write_string(writer, "timestamp", text);
}

static void serve_loads(Call *call)
{
    const char *only = http_query(call->exchange, "dp_rank", &call->arena);
    int64_t total_tokens = 0;
    JsonWriter writer = begin_reply(call);
    write_timestamp(&writer, call->received_unix_seconds);
    json_write_string(&writer, "version", SLUICE_VERSION);
    json_begin_array(&writer, "loads");
    for (int32_t i = 0; i < call->model->replica_count; i++) {
        const ReplicaStatus *replica = engine_replica(call->service->engine, i);
        if (only && strcmp(only, arena_format(&call->arena, "%d", i)) != 0)
            continue;
        write_replica_load(&writer, i, replica);
        total_tokens += replica->load.used_tokens + replica->load.pending_tokens;
    }
    json_end_array(&writer);
    json_begin_object(&writer, "aggregate"); /* what SGLang's router reads */
    json_write_integer(&writer, "total_tokens", total_tokens);
    json_end_object(&writer);
    end_reply(&writer, call);
}

const Endpoint loads_endpoint = {.act = serve_loads};
