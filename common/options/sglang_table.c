/* SGLang's flags that Sluice does not act on. One that would change results, security or topology is refused. */
#include "common/options/flags.h"

// clang-format off
#define SWITCH(flag_names) {.names = (flag_names), .type = FLAG_SWITCH}
#define VALUE(flag_names) {.names = (flag_names), .type = FLAG_STRING}
#define LIST(flag_names) {.names = (flag_names), .type = FLAG_LIST}
#define UNLESS(flag_names, neutral) {.names = (flag_names), .type = FLAG_STRING, .choices = (neutral)}
// clang-format on

static const Flag needless_flags[] = {
    SWITCH("trust-remote-code trust-remote"),
    SWITCH("enable-mixed-chunk"),
    SWITCH("sleep-on-idle"),
    SWITCH("enable-metrics-for-all-schedulers"),
    SWITCH("enable-fp32-lm-head"),
    SWITCH("enable-dp-lm-head"),
    SWITCH("disaggregation-decode-enable-radix-cache"),
    SWITCH("speculative-adaptive"),
    SWITCH("enable-lora-overlap-loading"),
    SWITCH("lora-strict-loading"),
    {0},
};

/* parse.c acts on it. */
static const Flag whole_expert_flags[] = {
    SWITCH("enable-ep-moe"),
    {0},
};

static const Flag kernel_flags[] = {
    VALUE("lora-backend"),
    VALUE("max-lora-chunk-size"),
    SWITCH("enable-torch-compile"),
    VALUE("torch-compile-max-bs"),
    SWITCH("disable-flashinfer-autotune"),
    SWITCH("flashinfer-mla-disable-ragged"),
    SWITCH("disable-shared-experts-fusion"),
    SWITCH("enable-fused-qk-norm-rope"),
    SWITCH("triton-attention-reduce-in-fp32"),
    VALUE("triton-attention-num-kv-splits"),
    VALUE("mm-attention-backend"),
    VALUE("dsa-prefill-backend nsa-prefill-backend"),
    VALUE("dsa-decode-backend nsa-decode-backend"),
    VALUE("sampling-backend"),
    VALUE("moe-runner-backend"),
    VALUE("fp8-gemm-backend"),
    VALUE("fp4-gemm-backend"),
    VALUE("bf16-gemm-backend"),
    SWITCH("enable-nan-detection"),
    {0},
};

static const Flag graph_flags[] = {
    LIST("cuda-graph-bs cuda-graph-bs-decode"),
    LIST("cuda-graph-bs-prefill"),
    VALUE("cuda-graph-max-bs-prefill"),
    VALUE("cuda-graph-backend-decode"),
    VALUE("cuda-graph-backend-prefill"),
    VALUE("cuda-graph-config"),
    SWITCH("disable-prefill-cuda-graph"),
    SWITCH("disable-cuda-graph-padding"),
    SWITCH("enable-cudagraph-gc"),
    SWITCH("enable-piecewise-cuda-graph"),
    SWITCH("disable-piecewise-cuda-graph"),
    VALUE("piecewise-cuda-graph-max-tokens"),
    {0},
};

static const Flag communication_flags[] = {
    SWITCH("enable-p2p-check"),
    SWITCH("disable-custom-all-reduce"),
    SWITCH("enable-nccl-nvls"),
    SWITCH("enable-symm-mem"),
    SWITCH("enable-torch-symm-mem"),
    SWITCH("enable-mscclpp"),
    SWITCH("enable-flashinfer-allreduce-fusion"),
    VALUE("nccl-port"),
    SWITCH("pre-warm-nccl"),
    LIST("numa-node"),
    SWITCH("enable-single-batch-overlap"),
    VALUE("tbo-token-distribution-threshold"),
    {0},
};

static const Flag scheduler_flags[] = {
    VALUE("schedule-conservativeness"),     VALUE("prefill-max-requests"),
    VALUE("radix-eviction-policy"),         VALUE("priority-scheduling-preemption-threshold"),
    SWITCH("disable-chunked-prefix-cache"), VALUE("num-continuous-decode-steps"),
    VALUE("scheduler-recv-interval"),       SWITCH("prefill-round-robin-balance"),
    VALUE("load-watch-interval"),           {0},
};

static const Flag loading_flags[] = {
    VALUE("tokenizer-mode"),
    VALUE("tokenizer-worker-num"),
    VALUE("detokenizer-worker-num"),
    SWITCH("enable-tokenizer-batch-encode"),
    SWITCH("enable-dynamic-batch-tokenizer"),
    SWITCH("disable-tokenizer-batch-decode"),
    SWITCH("disable-fast-image-processor"),
    SWITCH("disable-outlines-disk-cache"),
    SWITCH("weight-loader-disable-mmap"),
    SWITCH("weight-loader-prefetch-checkpoints"),
    VALUE("weight-loader-prefetch-num-threads"),
    SWITCH("weight-loader-drop-cache-after-load"),
    VALUE("model-loader-extra-config"),
    VALUE("model-impl"),
    VALUE("file-storage-path"),
    {0},
};

static const Flag report_flags[] = {
    VALUE("log-level-http"),
    SWITCH("show-time-cost"),
    SWITCH("enable-request-time-stats-logging"),
    LIST("uvicorn-access-log-exclude-prefixes"),
    SWITCH("collect-tokens-histogram"),
    LIST("bucket-time-to-first-token"),
    LIST("bucket-inter-token-latency"),
    LIST("bucket-e2e-request-latency"),
    {0},
};

static const Flag speculation_flags[] = {
    VALUE("speculative-accept-threshold-single"),
    VALUE("speculative-accept-threshold-acc"),
    VALUE("speculative-attention-mode"),
    VALUE("speculative-draft-attention-backend"),
    VALUE("speculative-moe-runner-backend"),
    VALUE("speculative-ngram-max-trie-depth"),
    VALUE("speculative-ngram-min-match-window-size"),
    VALUE("speculative-ngram-min-bfs-breadth"),
    VALUE("speculative-ngram-max-bfs-breadth"),
    VALUE("speculative-ngram-match-type"),
    VALUE("speculative-ngram-branch-length"),
    VALUE("speculative-ngram-capacity"),
    SWITCH("enable-beta-spec"),
    {0},
};

static const Flag disaggregation_flags[] = {
    VALUE("disaggregation-ib-device"),
    VALUE("disaggregation-decode-polling-interval"),
    VALUE("disaggregation-decode-tp"),
    VALUE("disaggregation-decode-dp"),
    VALUE("disaggregation-prefill-pp"),
    VALUE("num-reserved-decode-tokens"),
    {0},
};

static const Flag dependent_flags[] = {
    VALUE("deepep-mode"),          VALUE("deepep-config"),      VALUE("hicache-ratio"),      VALUE("hicache-size"),
    VALUE("hicache-write-policy"), VALUE("hicache-io-backend"), VALUE("hicache-mem-layout"), {0},
};

static const Flag quantization_flags[] = {
    VALUE("quantization-param-path"),
    {0},
};

static const Flag dense_split_flags[] = {
    VALUE("moe-dense-tp-size"),
    {0},
};

static const Flag expert_flags[] = {
    UNLESS("moe-a2a-backend", "none"),
    UNLESS("ep-num-redundant-experts", "0"),
    SWITCH("enable-eplb"),
    SWITCH("enable-deepep-moe"),
    {0},
};

static const Flag routing_report_flags[] = {
    SWITCH("enable-return-routed-experts"),
    {0},
};

static const Flag context_split_flags[] = {
    UNLESS("attn-cp-size", "1"),
    UNLESS("dcp-size", "1"),
    SWITCH("enable-prefill-cp"),
    SWITCH("enable-prefill-context-parallel"),
    SWITCH("enable-dsa-prefill-context-parallel"),
    {0},
};

static const Flag tracing_flags[] = {
    SWITCH("enable-trace"),
    VALUE("otlp-traces-endpoint"),
    {0},
};

static const Flag pipeline_flags[] = {
    UNLESS("pp-size pipeline-parallel-size pp", "1"),
    {0},
};

static const Flag tls_flags[] = {
    VALUE("ssl-keyfile"), VALUE("ssl-certfile"), VALUE("ssl-ca-certs"), VALUE("ssl-keyfile-password"), {0},
};

static const Flag protocol_flags[] = {
    SWITCH("grpc-mode"),
    VALUE("kv-events-config"),
    {0},
};

static const Flag offload_flags[] = {
    UNLESS("cpu-offload-gb", "0"),
    SWITCH("enable-hierarchical-cache"),
    VALUE("hicache-storage-backend"),
    {0},
};

static const Flag logit_flags[] = {
    SWITCH("enable-custom-logit-processor"),
    VALUE("constrained-json-whitespace-pattern"),
    {0},
};

const FlagGroup sglang_flag_groups[] = {
    {"Always so, or not needed", FLAG_SILENT, needless_flags},
    {"It sets `--ep` to `--tp`", FLAG_SILENT, whole_expert_flags},
    {"Kernels", FLAG_IGNORED, kernel_flags},
    {"CUDA graphs", FLAG_IGNORED, graph_flags},
    {"Communication", FLAG_IGNORED, communication_flags},
    {"Scheduler", FLAG_IGNORED, scheduler_flags},
    {"Tokenizer and loading", FLAG_IGNORED, loading_flags},
    {"Logs and metrics", FLAG_IGNORED, report_flags},
    {"Speculation", FLAG_IGNORED, speculation_flags},
    {"Disaggregation", FLAG_IGNORED, disaggregation_flags},
    {"Tuning of features that are refused", FLAG_IGNORED, dependent_flags},
    {"KV scales from a separate file", FLAG_REFUSED, quantization_flags},
    {"a separate TP size for dense layers", FLAG_REFUSED, dense_split_flags},
    {"all-to-all dispatch or balancing of experts", FLAG_REFUSED, expert_flags},
    {"reporting the experts that tokens chose", FLAG_REFUSED, routing_report_flags},
    {"pipeline parallelism", FLAG_REFUSED, pipeline_flags},
    {"context parallelism", FLAG_REFUSED, context_split_flags},
    {"TLS", FLAG_REFUSED, tls_flags},
    {"gRPC or KV events", FLAG_REFUSED, protocol_flags},
    {"OpenTelemetry tracing", FLAG_REFUSED, tracing_flags},
    {"moving weights or KV off the device", FLAG_REFUSED, offload_flags},
    {"custom handling of logits", FLAG_REFUSED, logit_flags},
    {0},
};
