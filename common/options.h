/* The flags of `sluice serve`. One table (options/table.c) feeds the parser, --config files, --help, /server_info and
 * the manual. They are parsed once and passed as const.
 *
 * A string with no default is NULL until it is given. A number whose default depends on the device or the model is 0.
 */
#pragma once

#include <stdint.h>

#include "common/arena.h"
#include "common/error.h"
#include "common/json_writer.h"
#include "common/log.h"

typedef struct {
    /* Model */
    const char *model_path;
    const char *tokenizer_path;    /* defaults to model_path */
    const char *served_model_name; /* defaults to model_path */
    const char *revision;
    const char *download_dir;
    const char *load_format; /* auto, safetensors, dummy */
    const char *dtype;       /* auto, half, float16, bfloat16, float, float32 */
    const char
        *kv_cache_dtype; /* auto, fp8_e4m3, fp8_e5m2; or bf16 or bfloat16, which only a model of that type takes */
    const char *quantization;
    const char *torchao_config;
    bool quantize_lm_head;
    const char *json_model_override_args;
    const char *weight_version;
    int32_t context_length;
    bool skip_tokenizer_init;
    bool is_embedding;

    /* Images and audio */
    bool enable_multimodal;
    const char *allowed_media_domains;
    const char *allowed_local_media_path;
    int32_t max_image_pixels;

    /* HTTP */
    const char *host;
    int32_t port;
    const char *api_key;
    const char *admin_api_key;
    const char *chat_template; /* a file */
    const char *hf_chat_template_name;
    const char *default_chat_template_kwargs; /* a JSON object */
    const char *sampling_defaults;            /* model, openai */
    const char *preferred_sampling_params;    /* a JSON object */
    const char *tool_call_parser;             /* auto, none, or a parser's name */
    const char *reasoning_parser;             /* auto, none, or a parser's name */
    int32_t stream_interval;
    bool incremental_streaming_output;
    bool stream_response_default_include_usage;
    bool enable_cache_report;
    bool allow_auto_truncate;
    bool enable_return_hidden_states;
    bool skip_server_warmup;

    /* Structured output */
    const char *grammar_backend; /* "none" refuses grammars; every other name means XGrammar */
    bool constrained_json_disable_any_whitespace;

    /* Memory and scheduling */
    double mem_fraction_static;
    int32_t max_running_requests;
    int32_t max_queued_requests;
    int32_t max_open_bodies_mib;
    int32_t max_total_tokens;
    double swa_full_tokens_ratio;
    bool disable_hybrid_swa_memory;
    int32_t chunked_prefill_size; /* -1: as large as max_prefill_tokens */
    int32_t max_prefill_tokens;
    int32_t page_size;
    const char *schedule_policy; /* fcfs, lpm */
    bool enable_priority_scheduling;
    bool schedule_low_priority_values_first;
    bool disable_radix_cache;
    bool disable_overlap_schedule;

    /* Speculative decoding: see speculation.h */
    const char *speculative_algorithm; /* NULL, none, NGRAM, STANDALONE, EAGLE, EAGLE3, NEXTN */
    const char *speculative_draft_model_path;
    const char *speculative_draft_model_revision;
    const char *speculative_draft_load_format; /* NULL takes load_format */
    const char *speculative_token_map;         /* a file */
    int32_t speculative_num_steps;
    int32_t speculative_eagle_topk;
    int32_t speculative_num_draft_tokens;
    int32_t speculative_ngram_max_match_window_size;
    bool speculative_fixed_depth;

    /* Adapters and training. lora_options.h reads the two lists, which are JSON arrays. */
    bool enable_lora; /* also set by lora_paths */
    const char *lora_paths;
    const char *lora_target_modules;
    int32_t max_loras_per_batch;
    int32_t max_loaded_loras;
    int32_t max_lora_rank;
    const char *lora_eviction_policy; /* lru, fifo */
    bool enable_memory_saver;
    bool enable_weights_cpu_backup;

    /* Device */
    const char *device;                    /* auto, cuda, cpu */
    const char *attention_backend;         /* NULL picks the fastest that can serve the model */
    const char *prefill_attention_backend; /* NULL takes attention_backend, like the next */
    const char *decode_attention_backend;
    const char *attention_mask;
    int32_t attention_mask_token;
    int32_t cpu_threads; /* for each rank */
    int32_t cuda_graph_max_bs;
    bool disable_cuda_graph;
    bool enable_deterministic_inference;
    int64_t random_seed; /* -1 draws one at start */

    /* Parallelism */
    int32_t tp_size;
    int32_t dp_size;
    int32_t ep_size;
    bool enable_dp_attention; /* dp_size then counts the shards of one instance, not instances */
    bool enable_two_batch_overlap;
    int32_t two_batch_min_tokens;
    const char *load_balance_method; /* auto (cached prefix, then load), round_robin, total_requests, total_tokens */
    int32_t base_gpu_id;
    int32_t gpu_id_step;
    int32_t nnodes;
    int32_t node_rank;
    const char *dist_init_addr;
    double dist_timeout;     /* seconds */
    double watchdog_timeout; /* seconds */
    int32_t max_restarts;

    /* Disaggregation: see disaggregation.h */
    const char *disaggregation_mode; /* null, prefill, decode */
    const char *prefill_servers;
    int32_t disaggregation_bootstrap_port;
    const char *disaggregation_transfer_backend; /* auto, ipc, zmq, ucx */
    int32_t disaggregation_min_tokens;
    double disaggregation_timeout; /* seconds */

    /* Logs and metrics */
    const char *log_level;
    bool log_requests;
    int32_t log_requests_level;
    int32_t decode_log_interval;
    bool enable_metrics;

    /* Command */
    const char *config;
    bool dry_run;
    int32_t dry_run_gpu_gib;
    bool wants_help; /* nothing else was checked */

    /* Not flags */
    const char **notices; /* for the launcher to log, once: flags that were accepted and have no effect */
    size_t notice_count;
    Text config_text; /* what the --config file held */
    Arena arena;
} Options;

/* Allocates nothing. */
void options_set_defaults(Options *options);

/* Sets the defaults, then reads `arguments` (what follows the command's name) and any --config file.
 * Call options_release whether or not it succeeds. */
bool options_parse(Options *options, int count, char *const *arguments, Error *error);
/* The same, with the config_text of an earlier parse, as the file may have changed since. It is borrowed. */
bool options_parse_again(Options *options, int count, char *const *arguments, Text config_text, Error *error);
void options_release(Options *options);

static inline int32_t options_shard_count(const Options *options)
{
    return options->enable_dp_attention ? options->dp_size : 1;
}

static inline int32_t options_instance_count(const Options *options)
{
    return options->enable_dp_attention ? 1 : options->dp_size;
}

static inline bool options_is_disaggregated(const Options *options)
{
    return options->disaggregation_mode && strcmp(options->disaggregation_mode, "null") != 0;
}

LogLevel options_log_level(const Options *options);

/* Writes each flag as a snake_case member of the object that `writer` has open. Secrets are written as null. */
void options_write_json(const Options *options, JsonWriter *writer);
/* The same, for only the flags on which all nodes of a deployment must agree. */
void options_write_shared_json(const Options *options, JsonWriter *writer);

void options_write_help(TextBuffer *out);
void options_write_manual(TextBuffer *out); /* Markdown */
