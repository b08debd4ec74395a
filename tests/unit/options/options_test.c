#include "tests/unit/expect.h"

#include <unistd.h>

#include "common/file.h"
#include "common/lora_options.h"
#include "common/options/flags.h"

/* `line` is split at spaces. `yaml`, if there is any, is given with --config. */
static bool parse(Options *options, const char *line, const char *yaml, Error *error)
{
    char path[] = "/tmp/sluice-options-XXXXXX";
    if (yaml) {
        close(mkstemp(path));
        assert_true(file_replace(path, text_of(yaml), error));
    }
    char *words = string_format("%s%s%s", line, yaml ? " --config " : "", yaml ? path : "");
    char *arguments[64];
    int count = 0;
    for (char *rest, *word = strtok_r(words, " ", &rest); word; word = strtok_r(NULL, " ", &rest))
        arguments[count++] = word;
    bool ok = options_parse(options, count, arguments, error);
    free(words);
    if (yaml)
        unlink(path);
    return ok;
}

static Options accepted(const char *line, const char *yaml)
{
    Options options;
    Error error;
    EXPECT(parse(&options, line, yaml, &error), "%s: %s", line, error.message);
    return options;
}

static void expect_refused(const char *line, const char *yaml, const char *cause)
{
    Options options;
    Error error;
    EXPECT(!parse(&options, line, yaml, &error), "%s was accepted", yaml ? yaml : line);
    EXPECT(strstr(error.message, cause), "\"%s\" lacks \"%s\"", error.message, cause);
    EXPECT(!strstr(error.message, "hunter2"), "\"%s\" shows a key", error.message);
    options_release(&options);
}

static void defaults(void **state)
{
    (void)state;
    Options options = accepted("org/model", NULL);
    assert_string_equal(options.tokenizer_path, "org/model");
    assert_string_equal(options.served_model_name, "org/model");
    assert_string_equal(options.host, "127.0.0.1");
    assert_int_equal(options.port, 30000);
    assert_int_equal(options.random_seed, -1);
    assert_int_equal(options.page_size, 0);
    assert_null(options.api_key);
    assert_int_equal(options.notice_count, 0);
    options_release(&options);

    options = accepted("", NULL);
    assert_int_equal(options.notice_count, 1);
    assert_non_null(strstr(options.notices[0], options.model_path));
    options_release(&options);
}

static void aliases_prefixes_and_repeats(void **state)
{
    (void)state;
    Options options = accepted("--model m --tp 8 --tensor-parallel-size=4 --dp 2 --mem-fr 0.5 --disable-radix "
                               "--chunked_prefill_size -1 --context-length 32Ki --log-level WARNING --trust-remote "
                               "--random-seed 9223372036854775807 --api-key=a=b",
                               NULL);
    assert_int_equal(options.tp_size, 4);
    assert_int_equal(options.dp_size, 2);
    assert_true(options.mem_fraction_static == 0.5 && options.disable_radix_cache);
    assert_int_equal(options.chunked_prefill_size, -1);
    assert_int_equal(options.context_length, 32768);
    assert_int_equal(options_log_level(&options), LOG_LEVEL_WARNING);
    assert_true(options.random_seed == INT64_MAX);
    assert_string_equal(options.api_key, "a=b");
    assert_int_equal(options.notice_count, 0);
    options_release(&options);
}

static void tuning_flags_give_one_notice(void **state)
{
    (void)state;
    Options options = accepted("m --enable-torch-compile --cuda-graph-bs 1 2 4 --attention-backend fa3 --pp-size 1 "
                               "--disaggregation-mode null --port 0",
                               NULL);
    assert_null(options.attention_backend);
    assert_int_equal(options.port, 0);
    assert_int_equal(options.notice_count, 1);
    assert_non_null(strstr(options.notices[0], ": --enable-torch-compile, --cuda-graph-bs, --attention-backend fa3."));
    options_release(&options);
}

static void old_expert_switch_gives_each_rank_whole_experts(void **state)
{
    (void)state;
    Options options = accepted("m --enable-ep-moe --tp 4 --enable-fp32-lm-head", NULL);
    assert_int_equal(options.ep_size, 4);
    assert_int_equal(options.notice_count, 0);
    options_release(&options);

    options = accepted("m --tp 4 --enable-ep-moe=false", "enable-ep-moe: true\n");
    assert_int_equal(options.ep_size, 1);
    options_release(&options);
}

static void mistakes_name_their_cause(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"--max-runing-requests 4", "Did you mean --max-running-requests?"},
        {"--api-kye=hunter2", "Did you mean --api-key?"},
        {"-api-key=hunter2", "two dashes"},
        {"--zzzzzzzzzzzz", "--help"},
        {"--max 4", "ambiguous"},
        {"--port", "--port needs a value"},
        {"--api-key --port 1", "--api-key needs a value"},
        {"--api-key=", "--api-key has an empty value"},
        {"--port 65536", "from 0 to 65535"},
        {"--tp 2x", "--tp-size must be an integer"},
        {"--max-total-tokens 9999999999999999M", "must be an integer"},
        {"--mem-fraction-static nan", "must be a number"},
        {"--dtype int8", "bfloat16"},
        {"--kv-cache-dtype nvfp4", "--kv-cache-dtype does not support"},
        {"--enable-metrics=2", "switch"},
        {"--json-model-override-args [1]", "JSON object"},
        {"--quantization bitsandbytes", "--quantization does not support"},
        {"--speculative-algo DFLASH", "EAGLE3"},
        {"--speculative-algo EAGLE3", "needs --speculative-draft-model-path"},
        {"--speculative-algo NGRAM --speculative-draft-model a", "needs --speculative-algorithm EAGLE"},
        {"--speculative-algo NGRAM --speculative-num-draft-tokens 65", "at most 64"},
        {"--speculative-algo NGRAM --speculative-num-draft-tokens 1", "at least 2"},
        {"--speculative-algo EAGLE --speculative-eagle-topk 16 --speculative-num-steps 6", "at most 5"},
        {"--lora-paths a =b", "--lora-paths: Entry 2"},
        {"--enable-lora --lora-target-modules q_proj lm_head", "\"lm_head\""},
        {"--pipeline-parallel 2", "set it to 1"},
        {"--ssl-keyfile-password hunter2", "TLS"},
        {"--moe-dense-tp-size=1", "dense layers"},
        {"--attn-cp-size 2", "context parallelism"},
        {"--enable-trace", "OpenTelemetry"},
        {"a b", "\"b\""},
        {"--model a --enable-metrics true", "\"true\""},
        {"--node-rank 1", "--nnodes"},
        {"--config /nonexistent.yaml", "/nonexistent.yaml"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        expect_refused(cases[i][0], NULL, cases[i][1]);
}

static void config_files(void **state)
{
    (void)state;
    Options options =
        accepted("--port 2 --pp 1", "\xef\xbb\xbf---\r\n# Comment\r\nmodel-path: \"a b\"\r\nport: 1\r\npp-size: 2\r\n"
                                    "tensor_parallel_size: '2'\r\nenable-metrics: Yes\r\nenable-lora: false\r\n"
                                    "quantization: null\r\ncuda-graph-bs: [1, 2]\r\n"
                                    "default-chat-template-kwargs: {a: true, b: [1.5, '2', x, ~]}\r\n");
    assert_string_equal(options.model_path, "a b");
    assert_int_equal(options.port, 2);
    assert_int_equal(options.tp_size, 2);
    assert_true(options.enable_metrics);
    assert_string_equal(options.default_chat_template_kwargs, "{\"a\":true,\"b\":[1.5,\"2\",\"x\",null]}");
    options_release(&options);

    options = accepted("", "lora-paths: [a=b, {lora_name: c, lora_path: d, pinned: true}]\nlora-target-modules: all\n");
    LoraPaths paths = lora_options_paths(&options, &options.arena);
    assert_true(options.enable_lora && paths.count == 2 && !paths.items[0].is_pinned && paths.items[1].is_pinned);
    assert_string_equal(paths.items[0].folder, "b");
    assert_string_equal(paths.items[1].name, "c");
    options_release(&options);

    expect_refused("", "port: 1\nhots: x\n", "line 2: Unknown flag --hots. Did you mean --host?");
    expect_refused("", "\nport: many\n", "line 2: --port must be an integer");
    expect_refused("", "port: [1, 2]\n", "takes one value");
    expect_refused("", "api-key:\n", "empty value");
    expect_refused("", "- port\n", "flag: value");
    expect_refused("", "port: [1\n", "Invalid YAML");
    expect_refused("", "config: other.yaml\n", "another");
    expect_refused("", "json-model-override-args: &a {b: *a}\n", "too deeply nested");
}

static void help_checks_nothing_else(void **state)
{
    (void)state;
    Options options = accepted("--port x -h", NULL);
    assert_true(options.wants_help);
    options_release(&options);
    TextBuffer help = {0};
    options_write_help(&help);
    assert_non_null(strstr(help.bytes, "  --port N\n      The port to listen on. Default: 30000.\n"));
    text_buffer_release(&help);
}

static Json *report(const Options *options, void (*write)(const Options *, JsonWriter *))
{
    TextBuffer text = {0};
    JsonWriter writer = {.out = &text};
    json_begin_object(&writer, NULL);
    write(options, &writer);
    json_end_object(&writer);
    assert_null(strstr(text.bytes, "hunter2"));
    Json *json;
    Error error;
    assert_true(json_parse(text_buffer_view(&text), &json, &error));
    text_buffer_release(&text);
    return json;
}

static void reports_leave_out_secrets(void **state)
{
    (void)state;
    Options options = accepted("m --api-key hunter2 --admin-api-key hunter2 --tp 2", NULL);
    Json *all = report(&options, options_write_json);
    assert_true(json_has(all, "api_key") && json_has(all, "page_size") && !json_get(all, "page_size"));
    assert_string_equal(json_text(json_get(all, "model_path")).bytes, "m");
    assert_int_equal(json_kind(json_get(all, "node_rank")), JSON_INTEGER);
    Json *shared = report(&options, options_write_shared_json);
    assert_int_equal(json_integer(json_get(shared, "tp_size")), 2);
    assert_false(json_has(shared, "node_rank") || json_has(shared, "port"));
    json_release(all);
    json_release(shared);
    options_release(&options);
}

static void every_name_finds_its_own_flag(void **state)
{
    (void)state;
    for (FlagEntry entry = {0}; flags_next(&entry);) {
        for (Text name = {0}; words_next(entry.flag->names, &name);) {
            FlagEntry found;
            Error error;
            EXPECT(flags_find(name, &found, &error) && found.flag == entry.flag, "--%.*s", TEXT_ARGUMENTS(name));
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(defaults),
        cmocka_unit_test(aliases_prefixes_and_repeats),
        cmocka_unit_test(tuning_flags_give_one_notice),
        cmocka_unit_test(old_expert_switch_gives_each_rank_whole_experts),
        cmocka_unit_test(mistakes_name_their_cause),
        cmocka_unit_test(config_files),
        cmocka_unit_test(help_checks_nothing_else),
        cmocka_unit_test(reports_leave_out_secrets),
        cmocka_unit_test(every_name_finds_its_own_flag),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
