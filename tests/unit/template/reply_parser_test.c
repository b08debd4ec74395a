#include "tests/unit/expect.h"

#include "common/options/flags.h"
#include "common/utf8.h"
#include "tokenizer_proc/parsers/reply_parser.h"

static const char tools_text[] =
    "[{\"type\": \"function\", \"function\": {\"name\": \"f\"}},"
    " {\"type\": \"function\", \"function\": {\"name\": \"find\", \"parameters\": {\"properties\": {"
    "   \"s\": {\"type\": \"string\"}, \"n\": {\"type\": \"integer\"}, \"o\": {\"type\": \"object\"},"
    "   \"m\": {\"anyOf\": [{\"type\": \"string\"}, {\"type\": \"null\"}]}, \"b\": {\"type\": \"boolean\"}}}}}]";

#define ARGUMENTS "{\"n\": 123456789012345678901234, \"s\": \"é \\\"}</tool_call>\"}"
#define EMPTY_CALL "{\"name\": \"f\", \"arguments\": {}}"
#define FULL_CALL "{\"arguments\": " ARGUMENTS ", \"name\": \"find\"}"
#define BOTH_CALLS "‹0 f {}›‹1 find " ARGUMENTS "›"
#define DEEPSEEK(call) "<｜tool▁call▁begin｜>" call "<｜tool▁call▁end｜>"
#define DSML_RUN(calls) "<｜DSML｜function_calls>\n" calls "</｜DSML｜function_calls>"
#define INVOKE(name, body) "<｜DSML｜invoke name=\"" name "\">\n" body "\n</｜DSML｜invoke>\n"
#define PARAMETER(key, is_string, value) \
    "<｜DSML｜parameter name=\"" key "\" string=\"" #is_string "\">" value "</｜DSML｜parameter>"
#define ANALYSIS(text) "<|channel|>analysis<|message|>" text "<|end|><|start|>assistant"

/* The result is written with «reasoning» and ‹index name arguments›. NULL means that the reply is all content. */
typedef struct {
    const char *reasoning; /* a parser's name */
    const char *tools;     /* a parser's name, or "forced" */
    const char *reply;
    const char *expected;
} Case;

static const Case cases[] = {
    {"none", "none", " <think>a</think><tool_call>" EMPTY_CALL "\n", NULL},
    {"qwen3", "none", "\n<think>\na\n\n</b\n</think>\n\n  c</think>\n", "«a\n\n</b»  c</think>\n"},
    {"qwen3", "none", "<think>\n\n</think>\n\nc", "c"},
    {"qwen3", "none", "<think>cut\n</thi", "«cut\n</thi»"},
    {"qwen3", "none", " <thin <think>a</think>", NULL},
    {"deepseek-r1", "none", "a</think>b", "«a»b"},
    {"deepseek-r1", "none", "<think>\na</think>b", "«a»b"},
    {"kimi", "none", "◁think▷◁a◁/think▷b", "«◁a»b"},
    {"mistral", "mistral", "[THINK]a[/THINK][TOOL_CALLS]f[ARGS]{}", "«a»‹0 f {}›"},
    {"qwen3", "qwen", "<think><tool_call>" EMPTY_CALL "</think>\n<tool_call>" EMPTY_CALL "</tool_call>",
     "«<tool_call>" EMPTY_CALL "»‹0 f {}›"},

    {"none", "hermes", "Let < me.\n<tool_call>\n" EMPTY_CALL "\n</tool_call>\n<tool_call>" FULL_CALL "</tool_call>\n",
     "Let < me.\n" BOTH_CALLS},
    {"none", "qwen", "\n<tool_call>{\"name\": \"f\"}</tool_call> Done.", "‹0 f {}› Done."},
    {"none", "qwen", "<tool_call>{\"name\": \"\\u0066\", \"arguments\": \"{\\\"a\\\": 1}\"}\n", "‹0 f {\"a\": 1}›"},
    {"none", "qwen", "<tool_call>{oops}</tool_call><tool_call>" EMPTY_CALL "</tool_call>",
     "<tool_call>{oops}</tool_call>‹0 f {}›"},
    {"none", "qwen", " <tool_call>{\"name\": \"unknown\", \"arguments\": {}}</tool_call>", NULL},
    {"none", "qwen", "<tool_call>{\"name\": \"f\", \"arguments\": [1]}</tool_call>", NULL},
    {"none", "qwen", "<tool_call>{\"name\": \"f\", \"args\": {\"a\": 1}}</tool_call>", NULL},
    {"none", "qwen", "<tool_call>{\"name\": \"f\", \"arguments\": {\"a\": 01}}</tool_call>", NULL},
    {"none", "qwen", "<tool_call>{\"name\": \"f\", \"arguments\": {\"a\": \"cut", NULL},

    {"none", "qwen3_coder",
     "Hi\n<tool_call>\n<function=f>\n</function>\n</tool_call>\n<tool_call>\n<function=find>\n<parameter=s>\n12\n</"
     "parameter>\n"
     "<parameter=n>\n12\n</parameter><parameter=o>{\"a\": [1]}</parameter><parameter=m>None</parameter>"
     "<parameter=b>True</parameter><parameter=x>\n\n<\"é\n\n</parameter>\n</function>\n</tool_call>",
     "Hi\n‹0 f {}›‹1 find {\"s\":\"12\",\"n\":12,\"o\":{\"a\": [1]},\"m\":null,\"b\":true,\"x\":\"\\n<\\\"é\\n\"}›"},
    {"none", "qwen3_coder", "<tool_call><function=find><parameter=n>1 or 2</parameter></function></tool_call>",
     "‹0 find {\"n\":\"1 or 2\"}›"},
    {"none", "qwen3_coder", "<tool_call><function=finder></function></tool_call>", NULL},
    {"none", "qwen3_coder", "<tool_call><function=find><parameter=s>cut", NULL},

    {"none", "llama3", " {\"name\": \"f\", \"parameters\": {}}; " FULL_CALL ";", BOTH_CALLS},
    {"none", "llama3", "Sure.<|python_tag|>" EMPTY_CALL "; and more", "Sure.‹0 f {}›; and more"},
    {"none", "llama3", "{\"name\": \"Ada\", \"age\": 36}", NULL},
    {"none", "llama3", "Write " EMPTY_CALL, NULL},

    {"none", "mistral", "[a] [TOOL_CALLS] [" EMPTY_CALL ", " FULL_CALL "]", "[a] " BOTH_CALLS},
    {"none", "mistral", "[TOOL_CALLS]f[ARGS]{}[TOOL_CALLS]find[CALL_ID]123[ARGS]" ARGUMENTS, BOTH_CALLS},
    {"none", "mistral", "[TOOL_CALLS][" EMPTY_CALL ", {bad}]", "‹0 f {}›, {bad}]"},

    {"none", "deepseekv3",
     "Hi<｜tool▁calls▁begin｜>" DEEPSEEK("function<｜tool▁sep｜>f\n```json\n{}\n```") "\n" DEEPSEEK(
         "function<｜tool▁sep｜>find\n```json\n" ARGUMENTS "\n```") "<｜tool▁calls▁end｜>",
     "Hi" BOTH_CALLS},
    {"none", "deepseekv31",
     "<｜tool▁calls▁begin｜>" DEEPSEEK("f<｜tool▁sep｜>{}")
         DEEPSEEK("find<｜tool▁sep｜>" ARGUMENTS) "<｜tool▁calls▁end｜>Bye",
     BOTH_CALLS "Bye"},
    {"none", "deepseekv31", "<｜tool▁calls▁begin｜>" DEEPSEEK("f<｜tool▁sep｜>{") "<｜tool▁calls▁end｜>", NULL},

    {"deepseek-r1", "deepseekv32", "a</think>Hi\n\n" DSML_RUN(INVOKE("f", "") INVOKE("find", ARGUMENTS)) "Bye",
     "«a»Hi\n\n" BOTH_CALLS "Bye"},
    {"none", "deepseekv32",
     "\n\n" DSML_RUN(INVOKE("find", PARAMETER("s", true, "12") "\n" PARAMETER("n", false, "12"))),
     "‹0 find {\"s\":\"12\",\"n\":12}›"},
    {"none", "deepseekv32", DSML_RUN(INVOKE("f", PARAMETER("s", true, " <\"é\n") PARAMETER("o", false, "[1, {}]"))),
     "‹0 f {\"s\":\" <\\\"é\\n\",\"o\":[1, {}]}›"},
    {"none", "deepseekv32", DSML_RUN(INVOKE("f", PARAMETER("n", false, "1 or 2"))), "‹0 f {\"n\":\"1 or 2\"}›"},
    {"none", "deepseekv32", DSML_RUN(INVOKE("finder", "")), NULL},
    {"none", "deepseekv32", DSML_RUN(INVOKE("f", PARAMETER("n", maybe, "1"))), NULL},
    {"none", "deepseekv32", "<｜DSML｜function_calls><｜DSML｜invoke name=\"f\">" PARAMETER("n", false, "1"), NULL},

    {"none", "pythonic", "See [1]. [f(), find(s='a\\'\\u00e9)]', n=-1.5e3, o={\"k\": (True, None,)}, m='''x\n''')]",
     "See [1]. ‹0 f {}›‹1 find {\"s\":\"a'é)]\",\"n\":-1.5e3,\"o\":{\"k\":[true,null]},\"m\":\"x\\n\"}›"},
    {"none", "pythonic", "[find(1)] [find(s=x)] [find(n=1 2)] [other()] [f", NULL},

    {"gpt-oss", "none", ANALYSIS("é <|a") "<|channel|>final<|message|>é<b<|return|>", "«é <|a»é<b"},
    {"gpt-oss", "gpt-oss",
     ANALYSIS("a") "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant to=functions.f<|channel|>commentary "
                   "json<|message|>{}<|call|><|start|>assistant<|channel|>commentary to=functions.find "
                   "<|constrain|>json<|message|>" ARGUMENTS,
     "«a»Wait." BOTH_CALLS},
    {"none", "gpt-oss", " to=functions.f<|channel|>commentary<|message|>{}", "‹0 f {}›"},
    {"none", "gpt-oss", ANALYSIS("a") "<|channel|>final<|message|>b", "ab"},
    {"gpt-oss", "gpt-oss", "<|channel|>commentary to=functions.finder<|message|>{}", NULL},
    {"gpt-oss", "gpt-oss", "<|channel|>analysis to=python<|message|>print(1)", NULL},
    {"gpt-oss", "gpt-oss", "<|channel|>commentary to=functions.f<|message|>{\"a\": \"cut", NULL},
    {"gpt-oss", "none", ANALYSIS("a") "<|channel|>fin", "«a»"},
    {"gpt-oss", "gpt-oss", "the rest of an answer", NULL},

    {"none", "forced", "[ " EMPTY_CALL ",\n" FULL_CALL " ]", BOTH_CALLS},
    {"deepseek-r1", "forced", "a</think>[" EMPTY_CALL ", {\"name\": \"fi", "«a»‹0 f {}›, {\"name\": \"fi"},
};

typedef struct {
    TextBuffer text;
    bool wants_whole_characters;
} Transcript;

static void record(void *context, const ReplyDelta *delta)
{
    Transcript *transcript = context;
    TextBuffer *out = &transcript->text;
    assert_true(delta->text.length > 0);
    assert_true(!transcript->wants_whole_characters || utf8_is_valid(delta->text));
    if (delta->part == REPLY_TOOL_CALL) {
        text_buffer_format(out, "‹%d %.*s %.*s›", delta->tool_index, TEXT_ARGUMENTS(delta->tool_name),
                           TEXT_ARGUMENTS(delta->text));
    } else if (delta->part == REPLY_CONTENT) {
        text_buffer_append(out, delta->text);
    } else {
        if (text_ends_with(text_buffer_view(out), TEXT("»")))
            text_buffer_truncate(out, out->length - strlen("»"));
        else
            text_buffer_append_string(out, "«");
        text_buffer_format(out, "%.*s»", TEXT_ARGUMENTS(delta->text));
    }
}

static ReplyParser *create(const char *reasoning, const char *tool_parser, Transcript *transcript)
{
    Error error;
    Json *tools;
    assert_true(json_parse(text_of(tools_text), &tools, &error));
    ReplyParserSetup setup = {
        .tools = tools, .tools_forced = strcmp(tool_parser, "forced") == 0, .sink = record, .context = transcript};
    assert_true(reasoning_format_choose(reasoning, TEXT(""), &setup.reasoning_format, &error));
    assert_true(setup.tools_forced || tool_format_choose(tool_parser, TEXT(""), &setup.tool_format, &error));
    setup.starts_in_reasoning = reasoning_format_starts_inside(setup.reasoning_format, TEXT("Assistant:"));
    ReplyParser *parser = reply_parser_create(&setup);
    json_release(tools);
    return parser;
}

/* Feeds `first` bytes, and then `stride` at a time. The caller releases the result. */
static TextBuffer run(const Case *test, Text reply, size_t first, size_t stride)
{
    Transcript transcript = {.wants_whole_characters = true};
    ReplyParser *parser = create(test->reasoning, test->tools, &transcript);
    for (size_t start = 0, end = first; start < reply.length; start = end, end += stride) {
        Text piece = text_slice(reply, start, end < reply.length ? end : reply.length);
        transcript.wants_whole_characters &= utf8_is_valid(piece);
        reply_parser_feed(parser, piece);
    }
    reply_parser_finish(parser);
    reply_parser_destroy(parser);
    return transcript.text;
}

static void expect_run(const Case *test, Text reply, size_t first, size_t stride, Text expected)
{
    TextBuffer result = run(test, reply, first, stride);
    EXPECT(text_equal(text_buffer_view(&result), expected), "%.*s, cut at %zu and then every %zu, gives %s",
           TEXT_ARGUMENTS(reply), first, stride, text_buffer_view(&result).bytes);
    text_buffer_release(&result);
}

static void every_cut_gives_the_expected_result(void **state)
{
    (void)state;
    for (const Case *test = cases; test < cases + COUNT_OF(cases); test++) {
        Text reply = text_of(test->reply);
        const size_t strides[] = {1, 2, 3, 7, reply.length};
        for (size_t first = 0; first <= reply.length; first++)
            for (size_t i = 0; i < COUNT_OF(strides); i++)
                expect_run(test, reply, first, strides[i], test->expected ? text_of(test->expected) : reply);
    }
}

static void a_reply_that_ends_anywhere_streams_as_it_reads_whole(void **state)
{
    (void)state;
    for (const Case *test = cases; test < cases + COUNT_OF(cases); test++) {
        for (Text reply = text_of(test->reply); reply.length; reply.length--) {
            TextBuffer whole = run(test, reply, reply.length, 1);
            bool drops_marks = strcmp(test->reasoning, "none") != 0 || strcmp(test->tools, "gpt-oss") == 0;
            if (!drops_marks && !strstr(text_buffer_view(&whole).bytes, "‹"))
                EXPECT(text_equal(text_buffer_view(&whole), reply), "Part of %.*s is lost", TEXT_ARGUMENTS(reply));
            expect_run(test, reply, 1, 1, text_buffer_view(&whole));
            text_buffer_release(&whole);
        }
    }
}

static void text_is_held_no_longer_than_it_must_be(void **state)
{
    (void)state;
    static const char *const steps[][2] = {
        {"<think>a\n", "«a»"},
        {"</think>b <", "«a»b "},
        {"i <tool_call>" EMPTY_CALL, "«a»b <i "},
        {"</tool_call>", "«a»b <i ‹0 f {}›"},
    };
    Transcript transcript = {0};
    ReplyParser *parser = create("qwen3", "qwen", &transcript);
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        reply_parser_feed(parser, text_of(steps[i][0]));
        assert_string_equal(text_buffer_view(&transcript.text).bytes, steps[i][1]);
    }
    reply_parser_destroy(parser);
    text_buffer_release(&transcript.text);
}

static void a_long_call_arrives_whole(void **state)
{
    (void)state;
    char *reply = string_format("<tool_call>{\"name\": \"f\", \"arguments\": {\"a\": \"%500000s\"}}</tool_call>b", "");
    char *expected = string_format("‹0 f {\"a\": \"%500000s\"}›b", "");
    expect_run(&(Case){.reasoning = "none", .tools = "qwen"}, text_of(reply), 1, 3, text_of(expected));
    free(reply);
    free(expected);
}

/* Each false start is read as far as the "!". */
static void calls_are_given_up_after_many_long_false_starts(void **state)
{
    (void)state;
    for (int count = 63; count <= 64; count++) {
        TextBuffer reply = {0};
        for (int i = 0; i < count; i++)
            text_buffer_append_string(&reply, "a<tool_call><function=f><parameter=");
        text_buffer_format(&reply, "s>%2000s</parameter>!", "");
        char *with_call = string_format("%s‹0 f {}›", reply.bytes);
        text_buffer_append_string(&reply, "<tool_call><function=f></function></tool_call>");
        Text whole = text_buffer_view(&reply), expected = count < 64 ? text_of(with_call) : whole;
        const Case test = {.reasoning = "none", .tools = "qwen3_coder"};
        expect_run(&test, whole, whole.length, 1, expected);
        expect_run(&test, whole, 1, 7, expected);
        free(with_call);
        text_buffer_release(&reply);
    }
}

static void the_prompt_says_whether_reasoning_has_begun(void **state)
{
    (void)state;
    Error error;
    const ReasoningFormat *optional;
    const ReasoningFormat *always;
    assert_true(reasoning_format_choose("auto", TEXT("{{ '</think>' }}"), &optional, &error));
    assert_true(reasoning_format_choose("deepseek-r1", TEXT(""), &always, &error));
    assert_true(reasoning_format_starts_inside(optional, TEXT("assistant\n<think>\n")));
    assert_false(reasoning_format_starts_inside(optional, TEXT("user: what is <think>? assistant\n")));
    assert_false(reasoning_format_starts_inside(always, TEXT("<think>\n\n</think>\n\n")));
    assert_false(reasoning_format_starts_inside(NULL, TEXT("<think>")));

    const ToolFormat *mistral;
    assert_true(tool_format_choose("mistral", TEXT(""), &mistral, &error));
    assert_true(formats_need_token(always, NULL, TEXT("</think>")) &&
                formats_need_token(NULL, mistral, TEXT("[ARGS]")));
    const ToolFormat *dsml;
    assert_true(tool_format_choose("auto", TEXT("{{ '<' + '｜DSML｜' + 'function_calls>' }}"), &dsml, &error));
    assert_true(formats_need_token(NULL, dsml, TEXT("｜DSML｜")));
    assert_false(formats_need_token(always, mistral, TEXT("</s>")));
}

static void every_choice_of_the_flags_has_a_parser(void **state)
{
    (void)state;
    Error error;
    Arena arena = {0};
    FlagEntry entry;
    const ToolFormat *tools;
    const ReasoningFormat *reasoning;
    assert_true(flags_find(TEXT("tool-call-parser"), &entry, &error));
    for (Text name = {0}; words_next(entry.flag->choices, &name);)
        EXPECT(tool_format_choose(arena_text(&arena, name).bytes, TEXT(""), &tools, &error), "%s", error.message);
    assert_true(flags_find(TEXT("reasoning-parser"), &entry, &error));
    for (Text name = {0}; words_next(entry.flag->choices, &name);)
        EXPECT(reasoning_format_choose(arena_text(&arena, name).bytes, TEXT(""), &reasoning, &error), "%s",
               error.message);
    assert_false(tool_format_choose("other", TEXT(""), &tools, &error));
    arena_release(&arena);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_cut_gives_the_expected_result),
        cmocka_unit_test(a_reply_that_ends_anywhere_streams_as_it_reads_whole),
        cmocka_unit_test(text_is_held_no_longer_than_it_must_be),
        cmocka_unit_test(a_long_call_arrives_whole),
        cmocka_unit_test(calls_are_given_up_after_many_long_false_starts),
        cmocka_unit_test(the_prompt_says_whether_reasoning_has_begun),
        cmocka_unit_test(every_choice_of_the_flags_has_a_parser),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
