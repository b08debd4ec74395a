/* The flags that Sluice acts on. A short form that scripts rely on is an alias, so that no new flag can make it
 * ambiguous. */
#include "common/limits.h"
#include "common/mask_rules.h"
#include "common/options/flags.h"

#define FIELD(flag_type, field, flag_names) \
    .names = (flag_names), .type = (flag_type), .offset = offsetof(Options, field)
#define SWITCH(field, flag_names) FIELD(FLAG_SWITCH, field, flag_names)
#define STRING(field, flag_names) FIELD(FLAG_STRING, field, flag_names)
#define LIST(field, flag_names) FIELD(FLAG_LIST, field, flag_names)
#define OBJECT(field, flag_names) FIELD(FLAG_JSON, field, flag_names)
#define NUMBER(flag_type, field, flag_names, low, high) \
    FIELD(flag_type, field, flag_names), .lowest = (low), .highest = (high)
#define INTEGER(field, flag_names, low, high) NUMBER(FLAG_INT32, field, flag_names, low, high)
#define COUNT(field, flag_names) INTEGER(field, flag_names, 1, INT32_MAX)
#define SECONDS(field, flag_names) NUMBER(FLAG_REAL, field, flag_names, 0.001, 1e9)

static const Flag model_flags[] = {
    {STRING(model_path, "model-path model"), .initial = "HuggingFaceTB/SmolLM2-135M-Instruct",
     .help = "A model folder or a Hugging Face repository. It may also be given without the flag."},
    {STRING(tokenizer_path, "tokenizer-path"), .help = "The tokenizer's folder or repository, if not the model's."},
    {STRING(served_model_name, "served-model-name"), .help = "The model's name in the API, if not its path."},
    {STRING(revision, "revision"), .shared = true, .help = "The repository's branch, tag or commit."},
    {STRING(download_dir, "download-dir"), .help = "Where downloads go, if not to the Hugging Face cache."},
    {STRING(load_format, "load-format"), .initial = "auto", .choices = "auto safetensors dummy", .shared = true,
     .help = "Where the weights come from. dummy makes random ones and reads no weight files."},
    {STRING(dtype, "dtype"), .initial = "auto", .choices = "auto half float16 bfloat16 float float32", .shared = true,
     .help = "The type of the weights and the activations."},
    {STRING(kv_cache_dtype, "kv-cache-dtype"), .initial = "auto", .choices = "auto bf16 bfloat16 fp8_e4m3 fp8_e5m2",
     .shared = true,
     .help = "The KV cache's type. auto is the model's, and bfloat16 is only for a model of that type."},
    {STRING(quantization, "quantization"), .shared = true,
     .choices = "fp8 w8a8_fp8 w8a8_int8 compressed-tensors awq awq_marlin gptq gptq_marlin mxfp4", .hints = "moe_wna16",
     .help = "fp8, w8a8_fp8 and w8a8_int8 quantize the weights at load. A quantized checkpoint needs no flag."},
    {STRING(torchao_config, "torchao-config"), .shared = true,
     .choices = "int8wo int8dq int4wo-32 int4wo-64 int4wo-128 int4wo-256 fp8wo fp8dq-per_tensor fp8dq-per_row",
     .help = "Quantize the weights at load."},
    {SWITCH(quantize_lm_head, "quantize-lm-head"), .shared = true,
     .help = "Quantize the output layer to int8 at load, and with it an embedding that is tied to it."},
    {OBJECT(json_model_override_args, "json-model-override-args"), .shared = true,
     .help = "Members to lay over those of config.json."},
    {STRING(weight_version, "weight-version"), .initial = "default", .help = "A label that replies report."},
    {COUNT(context_length, "context-length"), .shared = true,
     .help = "The most tokens in a prompt and its reply together, if not the model's own limit."},
    {SWITCH(skip_tokenizer_init, "skip-tokenizer-init"), .help = "Load no tokenizer: token ids in, token ids out."},
    {SWITCH(is_embedding, "is-embedding"), .shared = true,
     .help = "Serve a decoder's embeddings in place of its text. An embedding model is known without it."},
    {SWITCH(enable_multimodal, "enable-multimodal"),
     .help = "Insist on a model that takes images or audio. Such a model takes them without it."},
    {STRING(allowed_media_domains, "allowed-media-domains"),
     .help = "The hosts, separated by commas, from which a request may have images and audio downloaded."},
    {STRING(allowed_local_media_path, "allowed-local-media-path"),
     .help = "The folder from which a request may have images and audio read."},
    {INTEGER(max_image_pixels, "max-image-pixels", 1, 1 << 30), .initial = "67108864",
     .help = "The most pixels in an image, before it is resized."},
    {0},
};

static const Flag http_flags[] = {
    {STRING(host, "host"), .initial = "127.0.0.1", .help = "The address to listen on."},
    {INTEGER(port, "port", 0, 65535), .initial = "30000", .help = "The port to listen on."},
    {STRING(api_key, "api-key"), .secret = true, .help = "The bearer token that requests must carry."},
    {STRING(admin_api_key, "admin-api-key"), .secret = true, .help = "The bearer token for administrative routes."},
    {STRING(sampling_defaults, "sampling-defaults"), .initial = "model", .choices = "model openai",
     .help = "Whether chat's sampling defaults come from generation_config.json or are OpenAI's."},
    {OBJECT(preferred_sampling_params, "preferred-sampling-params"),
     .help = "Sampling parameters for the requests that leave them out."},
    {COUNT(stream_interval, "stream-interval"), .initial = "1", .help = "Tokens between the events of a stream."},
    {SWITCH(incremental_streaming_output, "incremental-streaming-output stream-output"),
     .help = "Each event of /generate carries only what is new."},
    {SWITCH(stream_response_default_include_usage, "stream-response-default-include-usage"),
     .help = "Streams end with their usage without being asked."},
    {SWITCH(enable_cache_report, "enable-cache-report"), .help = "Usage reports the prompt tokens that were cached."},
    {SWITCH(allow_auto_truncate, "allow-auto-truncate"), .help = "Cut a prompt that is too long; do not refuse it."},
    {SWITCH(enable_return_hidden_states, "enable-return-hidden-states"), .shared = true,
     .help = "Let requests ask for hidden states."},
    {SWITCH(skip_server_warmup, "skip-server-warmup"), .help = "Report ready without running a first request."},
    {0},
};

static const Flag chat_flags[] = {
    {STRING(chat_template, "chat-template"), .help = "A file to use in place of the model's chat template."},
    {STRING(hf_chat_template_name, "hf-chat-template-name"), .help = "Which of the model's named templates to use."},
    {OBJECT(default_chat_template_kwargs, "default-chat-template-kwargs"),
     .help = "Template variables, which a request's chat_template_kwargs override."},
    {STRING(tool_call_parser, "tool-call-parser"), .initial = "auto",
     .choices = "auto none qwen qwen25 hermes qwen3_coder llama3 mistral deepseekv3 deepseekv31 deepseekv32 "
                "pythonic gpt-oss",
     .help = "How the model writes tool calls. auto tells from the chat template."},
    {STRING(reasoning_parser, "reasoning-parser"), .initial = "auto",
     .choices =
         "auto none qwen3 qwen3-thinking deepseek-r1 deepseek-v3 glm45 kimi kimi_k2 minimax mistral step3 gpt-oss",
     .help = "How the model marks its reasoning. auto tells from the chat template."},
    {STRING(grammar_backend, "grammar-backend"), .initial = "xgrammar", .choices = "xgrammar none",
     .hints = "outlines llguidance", .shared = true, .help = "none refuses requests for structured output."},
    {SWITCH(constrained_json_disable_any_whitespace, "constrained-json-disable-any-whitespace"), .shared = true,
     .help = "JSON made under a schema has no optional white space."},
    {0},
};

static const Flag scheduling_flags[] = {
    {NUMBER(FLAG_REAL, mem_fraction_static, "mem-fraction-static mem-frac", 0.001, 1), .shared = true,
     .help = "The share of the device's memory for the weights and the KV pool."},
    {COUNT(max_running_requests, "max-running-requests"), .shared = true,
     .help = "The most requests that run at once."},
    {COUNT(max_queued_requests, "max-queued-requests"),
     .help =
         "The most requests that wait; more are answered with 503. Without it, only the limit on open requests holds."},
    {INTEGER(max_open_bodies_mib, "max-open-bodies-mib", 1, 1 << 20), .initial = "2048",
     .help = "Room for the bodies over 64 KiB that are arriving or being served. Beyond it, one is answered with 503."},
    {COUNT(max_total_tokens, "max-total-tokens"), .shared = true, .help = "The most tokens in the KV pool."},
    {NUMBER(FLAG_REAL, swa_full_tokens_ratio, "swa-full-tokens-ratio", 0.001, 1), .initial = "0.8", .shared = true,
     .help = "The most tokens that sliding-window layers hold, as a share of the KV pool's."},
    {SWITCH(disable_hybrid_swa_memory, "disable-hybrid-swa-memory"), .shared = true,
     .help = "Keep the KV of sliding-window layers as long as any other layer's."},
    {INTEGER(chunked_prefill_size, "chunked-prefill-size", -1, INT32_MAX), .shared = true,
     .help = "The most tokens in one step. -1 means --max-prefill-tokens."},
    {COUNT(max_prefill_tokens, "max-prefill-tokens"), .initial = "16384", .shared = true,
     .help = "The most tokens in one step under --chunked-prefill-size -1."},
    {INTEGER(page_size, "page-size", 1, 1024), .shared = true,
     .help = "Tokens in a page of the KV pool; a power of two."},
    {STRING(schedule_policy, "schedule-policy"), .initial = "fcfs", .choices = "fcfs lpm",
     .hints = "dfs-weight lof random routing-key", .shared = true,
     .help = "Which waiting request runs next: the oldest, or the one with the longest cached prefix."},
    {SWITCH(enable_priority_scheduling, "enable-priority-scheduling"), .shared = true,
     .help = "Requests with a higher priority run first."},
    {SWITCH(schedule_low_priority_values_first, "schedule-low-priority-values-first"), .shared = true,
     .help = "With priority scheduling, lower values run first."},
    {SWITCH(disable_radix_cache, "disable-radix-cache disable-radix"), .shared = true,
     .help = "Do not reuse the KV of prefixes."},
    {SWITCH(disable_overlap_schedule, "disable-overlap-schedule"), .shared = true,
     .help = "Keep one step in flight, not two."},
    {0},
};

static const Flag speculation_flags[] = {
    {STRING(speculative_algorithm, "speculative-algorithm speculative-algo"),
     .choices = "none NGRAM STANDALONE EAGLE EAGLE3 NEXTN", .shared = true,
     .help = "How to guess the next tokens, so that a step can yield several."},
    {STRING(speculative_draft_model_path, "speculative-draft-model-path speculative-draft-model"),
     .help = "The draft's folder or repository. Without it, EAGLE and NEXTN take the model's own MTP layer."},
    {STRING(speculative_draft_model_revision, "speculative-draft-model-revision"), .shared = true,
     .help = "That repository's branch, tag or commit."},
    {STRING(speculative_draft_load_format, "speculative-draft-load-format"), .choices = "auto safetensors dummy",
     .hints = "pt npcache sharded_state gguf bitsandbytes layered remote", .shared = true,
     .help = "Replaces --load-format for the draft."},
    {INTEGER(speculative_num_steps, "speculative-num-steps", 0, INT32_MAX), .shared = true,
     .help = "The greatest depth of the guesses: 3, unless --speculative-num-draft-tokens sets a chain's."},
    {INTEGER(speculative_eagle_topk, "speculative-eagle-topk", 0, INT32_MAX), .shared = true,
     .help = "Branches at each depth. Above 1, the guesses form a tree."},
    {INTEGER(speculative_num_draft_tokens, "speculative-num-draft-tokens", 0, INT32_MAX), .shared = true,
     .help = "The most tokens verified at once, with the last one drawn: 8 for a tree, and 12 for NGRAM."},
    {SWITCH(speculative_fixed_depth, "speculative-fixed-depth"),
     .help = "Always guess at the greatest depth, even where that is measured not to pay."},
    {STRING(speculative_token_map, "speculative-token-map"),
     .help = "A file of token ids from torch.save. An EAGLE or NEXTN draft guesses only those."},
    {COUNT(speculative_ngram_max_match_window_size, "speculative-ngram-max-match-window-size"), .initial = "12",
     .shared = true, .help = "The most of the latest tokens that NGRAM compares with earlier ones."},
    {0},
};

static const char ATTENTION_BACKENDS[] = "hopper ampere flex_attention reference cpu";
#define MASK_CHOICE(constant, name, function, looks_ahead) " " name
static const char SGLANG_ATTENTION_BACKENDS[] =
    "fa3 fa4 flashinfer triton torch_native flashmla cutlass_mla cutedsl_mla tokenspeed_mla "
    "trtllm_mla trtllm_mha dsa nsa dsv4 compressed dual_chunk_flash_attn hpc_ops aiter wave ascend intel_amx "
    "intel_xpu";

static const Flag device_flags[] = {
    {STRING(device, "device"), .initial = "auto", .choices = "auto cuda cpu", .shared = true,
     .help = "Where the model runs. auto takes a GPU if there is one."},
    {STRING(attention_backend, "attention-backend"), .choices = ATTENTION_BACKENDS, .hints = SGLANG_ATTENTION_BACKENDS,
     .shared = true, .help = "The attention kernels, if not the fastest that can serve the model."},
    {STRING(prefill_attention_backend, "prefill-attention-backend"), .choices = ATTENTION_BACKENDS,
     .hints = SGLANG_ATTENTION_BACKENDS, .shared = true,
     .help = "Replaces --attention-backend for requests with several tokens in a step."},
    {STRING(decode_attention_backend, "decode-attention-backend"), .choices = ATTENTION_BACKENDS,
     .hints = SGLANG_ATTENTION_BACKENDS, .shared = true,
     .help = "Replaces --attention-backend for requests with one token in a step."},
    {STRING(attention_mask, "attention-mask"), .initial = "causal", .choices = "causal" MASK_RULES(MASK_CHOICE),
     .shared = true, .help = "The rule for which tokens attend to which."},
    {INTEGER(attention_mask_token, "attention-mask-token", -1, INT32_MAX), .initial = "-1", .shared = true,
     .help = "The id of the token that ends a document, the prefix or a span, and that opens a span."},
    {INTEGER(cpu_threads, "cpu-threads", 1, 1024), .help = "Threads for each rank on the CPU."},
    {COUNT(cuda_graph_max_bs, "cuda-graph-max-bs cuda-graph-max-bs-decode"), .shared = true,
     .help = "The largest batch that runs as a CUDA graph."},
    {SWITCH(disable_cuda_graph, "disable-cuda-graph disable-decode-cuda-graph"), .shared = true,
     .help = "Launch kernels one by one."},
    {SWITCH(enable_deterministic_inference, "enable-deterministic-inference"), .shared = true,
     .help = "Make a request's results independent of the batch that it runs in."},
    {NUMBER(FLAG_INT64, random_seed, "random-seed", -1, (double)INT64_MAX), .initial = "-1", .shared = true,
     .help = "The seed for requests that bring none. -1 draws one at start."},
    {0},
};

static const Flag parallelism_flags[] = {
    {INTEGER(tp_size, "tp-size tensor-parallel-size tp", 1, RANKS_MAX), .initial = "1", .shared = true,
     .help = "Ranks in one replica, counted over all nodes."},
    {INTEGER(dp_size, "dp-size data-parallel-size dp", 1, 1024), .initial = "1", .shared = true,
     .help = "Replicas behind the one port; with --enable-dp-attention, the shards that the ranks form."},
    {SWITCH(enable_dp_attention, "enable-dp-attention"), .shared = true,
     .help = "Give each of --dp shards its own requests and KV cache. The MLP spans all --tp ranks."},
    {SWITCH(enable_two_batch_overlap, "enable-two-batch-overlap"), .shared = true,
     .help = "Split large steps in two, so that one half computes while the other communicates."},
    {INTEGER(two_batch_min_tokens, "two-batch-min-tokens", 2, 1 << 20), .initial = "128", .shared = true,
     .help = "The tokens that a step's busiest shard needs for the step to be split."},
    {INTEGER(ep_size, "ep-size expert-parallel-size ep", 1, RANKS_MAX), .initial = "1", .shared = true,
     .help = "Spread whole experts over this many runs of ranks. It must divide --tp."},
    {STRING(load_balance_method, "load-balance-method"), .initial = "auto",
     .choices = "auto round_robin total_requests total_tokens", .hints = "follow_bootstrap_room",
     .help = "How a request's replica is chosen. auto weighs cached prefixes, then load."},
    {INTEGER(base_gpu_id, "base-gpu-id", 0, 1023), .initial = "0", .help = "The first GPU to use on this node."},
    {INTEGER(gpu_id_step, "gpu-id-step", 0, 1023), .initial = "1",
     .help = "The distance between the GPUs used. 0 puts every rank on one GPU, for testing."},
    {INTEGER(nnodes, "nnodes", 1, 4096), .initial = "1", .shared = true, .help = "Nodes in the deployment."},
    {INTEGER(node_rank, "node-rank", 0, 4095), .initial = "0", .help = "This node's index. Node 0 serves the API."},
    {STRING(dist_init_addr, "dist-init-addr nccl-init-addr"), .help = "HOST:PORT of node 0, where the nodes meet."},
    {SECONDS(dist_timeout, "dist-timeout"), .initial = "600", .help = "Seconds to wait for the other nodes."},
    {SECONDS(watchdog_timeout, "watchdog-timeout"), .initial = "300",
     .help = "Seconds that one step may take before its instance counts as crashed."},
    {INTEGER(max_restarts, "max-restarts", 0, 1000000), .initial = "5", .shared = true,
     .help = "Restarts of one instance before the server gives up; 10 minutes of serving start the count afresh. With "
             "0, a crash ends the server."},
    {0},
};

static const Flag training_flags[] = {
    {SWITCH(enable_lora, "enable-lora"), .shared = true, .help = "Serve LoRA adapters. --lora-paths implies it."},
    {LIST(lora_paths, "lora-paths"), .shared = true,
     .help = "Adapters to load at the start: each PATH, NAME=PATH, or JSON with lora_name, lora_path and pinned."},
    {INTEGER(max_loras_per_batch, "max-loras-per-batch", 1, 1024), .initial = "8", .shared = true,
     .help = "Slots for adapters on the device. The base model needs none."},
    {COUNT(max_loaded_loras, "max-loaded-loras"), .help = "The most adapters in host memory, if there is a limit."},
    {INTEGER(max_lora_rank, "max-lora-rank", 1, 1024), .shared = true,
     .help = "The rank that a slot has room for, if not the largest in --lora-paths, or 64 without them."},
    {LIST(lora_target_modules, "lora-target-modules"), .shared = true,
     .help = "The projections that adapters may change, such as q_proj or gate_up_proj, if not all."},
    {STRING(lora_eviction_policy, "lora-eviction-policy"), .initial = "lru", .choices = "lru fifo",
     .help = "Which idle adapter gives up its slot."},
    {SWITCH(enable_memory_saver, "enable-memory-saver"), .shared = true,
     .help = "Let /release_memory_occupation give back the memory of the weights and the KV cache."},
    {SWITCH(enable_weights_cpu_backup, "enable-weights-cpu-backup"), .shared = true,
     .help = "Keep released weights in host memory, rather than read their files again."},
    {0},
};

static const Flag disaggregation_flags[] = {
    {STRING(disaggregation_mode, "disaggregation-mode"), .initial = "null", .choices = "null prefill decode",
     .shared = true, .help = "prefill computes prompts for decode servers, and decode has prefill servers do that."},
    {FIELD(FLAG_LIST, prefill_servers, "prefill-servers"), .shared = true,
     .help = "For a decode server: HOST:PORT of each prefill server that it may use, with its bootstrap port."},
    {INTEGER(disaggregation_bootstrap_port, "disaggregation-bootstrap-port", 1, 65535), .initial = "8998",
     .shared = true, .help = "Where a prefill server listens for decode servers. --dp replicas take the next ports."},
    {STRING(disaggregation_transfer_backend, "disaggregation-transfer-backend"), .initial = "auto",
     .choices = "auto ipc ucx zmq", .hints = "mooncake mooncake_tcp nixl mori ascend", .shared = true,
     .help = "How KV travels. auto takes CUDA IPC within a host, UCX where there is RDMA, and otherwise ZeroMQ."},
    {COUNT(disaggregation_min_tokens, "disaggregation-min-tokens"), .initial = "1", .shared = true,
     .help = "A decode server computes a prompt itself if fewer of its tokens than this are not cached."},
    {NUMBER(FLAG_REAL, disaggregation_timeout, "disaggregation-timeout", 0.1, 86400), .initial = "5", .shared = true,
     .help = "Seconds that a prefill or decode peer may be silent before it is given up."},
    {0},
};

static const Flag log_flags[] = {
    {STRING(log_level, "log-level"), .initial = "info", .choices = "debug info warning warn error critical",
     .help = "The least severe lines to log."},
    {SWITCH(log_requests, "log-requests"), .help = "Log each request."},
    {INTEGER(log_requests_level, "log-requests-level", 0, 3), .initial = "2",
     .help = "What is logged: sizes (0), parameters (1), the first 128 tokens (2) or the first 2,048 (3)."},
    {COUNT(decode_log_interval, "decode-log-interval"), .initial = "40", .help = "Steps between throughput lines."},
    {SWITCH(enable_metrics, "enable-metrics"), .help = "Serve Prometheus metrics at /metrics."},
    {0},
};

static const Flag command_flags[] = {
    {STRING(config, "config"), .help = "A YAML file of flags. The command line overrides it."},
    {SWITCH(dry_run, "dry-run"), .help = "Print how each rank would spend its memory, load nothing, and exit."},
    {INTEGER(dry_run_gpu_gib, "dry-run-gpu-gib", 1, 1 << 20),
     .help = "Plan --dry-run for GPUs with this much memory, in place of this host's device."},
    {SWITCH(wants_help, "help"), .help = "List the flags and exit."},
    {0},
};

const FlagGroup stored_flag_groups[] = {
    {"Model", FLAG_STORED, model_flags},
    {"HTTP", FLAG_STORED, http_flags},
    {"Chat and structured output", FLAG_STORED, chat_flags},
    {"Memory and scheduling", FLAG_STORED, scheduling_flags},
    {"Speculative decoding", FLAG_STORED, speculation_flags},
    {"Adapters and training", FLAG_STORED, training_flags},
    {"Device", FLAG_STORED, device_flags},
    {"Parallelism", FLAG_STORED, parallelism_flags},
    {"Prefill/decode disaggregation", FLAG_STORED, disaggregation_flags},
    {"Logs and metrics", FLAG_STORED, log_flags},
    {"Command", FLAG_STORED, command_flags},
    {0},
};
