#include "tokenizer_proc/parsers/formats.h"

#include "common/memory.h"
#include "tokenizer_proc/parsers/harmony.h"

#define DEEPSEEK_CALLS_BEGIN "<｜tool▁calls▁begin｜>"

#define HERMES_FORMAT .opener = "<tool_call>", .read_call = call_read_hermes, .inner_marks = {"</tool_call>"}
#define DEEPSEEK_FORMAT                                                                \
    .opener = DEEPSEEK_CALLS_BEGIN, .separator = "", .closer = "<｜tool▁calls▁end｜>", \
    .inner_marks = {DEEPSEEK_CALL_BEGIN, DEEPSEEK_SEPARATOR, DEEPSEEK_CALL_END}

static const ReasoningFormat reasoning_formats[] = {
    {"qwen3", "<think>", "</think>", .always_reasons = false},
    {"qwen3-thinking", "<think>", "</think>", .always_reasons = true},
    {"deepseek-r1", "<think>", "</think>", .always_reasons = true},
    {"deepseek-v3", "<think>", "</think>", .always_reasons = false},
    {"glm45", "<think>", "</think>", .always_reasons = false},
    {"kimi", "◁think▷", "◁/think▷", .always_reasons = false},
    {"kimi_k2", "<think>", "</think>", .always_reasons = false},
    {"minimax", "<think>", "</think>", .always_reasons = true},
    {"mistral", "[THINK]", "[/THINK]", .always_reasons = false},
    {"step3", "<think>", "</think>", .always_reasons = true},
    {HARMONY_NAME, HARMONY_CHANNEL "analysis" HARMONY_MESSAGE, HARMONY_END, .is_harmony = true},
};

static const ToolFormat tool_formats[] = {
    {"qwen", HERMES_FORMAT},
    {"qwen25", HERMES_FORMAT},
    {"hermes", HERMES_FORMAT},
    {"qwen3_coder", .opener = "<tool_call>", .read_call = call_read_qwen3_coder, .inner_marks = {"</tool_call>"}},
    {"llama3", .opener = "<|python_tag|>", .may_start_bare = true, .separator = ";", .read_call = call_read_json},
    {"mistral", .opener = "[TOOL_CALLS]", .bracket = "[", .separator = ",", .closer = "]",
     .read_call = call_read_mistral, .inner_marks = {"[CALL_ID]", "[ARGS]"}},
    {"deepseekv3", DEEPSEEK_FORMAT, .read_call = call_read_deepseek_v3},
    {"deepseekv31", DEEPSEEK_FORMAT, .read_call = call_read_deepseek_v31},
    {"deepseekv32", .opener = "<" DSML "function_calls>", .separator = "", .closer = "</" DSML "function_calls>",
     .read_call = call_read_deepseek_v32, .inner_marks = {DSML}},
    {"pythonic", .opener = "[", .separator = ",", .closer = "]", .read_call = call_read_python},
    {HARMONY_NAME, .is_harmony = true},
};

const ToolFormat forced_tool_format = {"forced", .opener = "[", .separator = ",", .closer = "]",
                                       .read_call = call_read_json};

static bool mentions(Text chat_template, const char *mark)
{
    return text_find(chat_template, text_of(mark), 0) != TEXT_NOT_FOUND;
}

static const char *detect_reasoning(Text chat_template)
{
    for (size_t i = 0; i < COUNT_OF(reasoning_formats); i++)
        if ((!reasoning_formats[i].is_harmony && mentions(chat_template, reasoning_formats[i].closer)) ||
            mentions(chat_template, reasoning_formats[i].opener))
            return reasoning_formats[i].name;
    return "none";
}

static const char *detect_tools(Text chat_template)
{
    /* The first row whose marks are all there decides. */
    static const struct {
        const char *name;
        const char *marks[2];
    } signs[] = {
        {HARMONY_NAME, {HARMONY_CHANNEL, HARMONY_MESSAGE}},
        {"deepseekv32", {DSML, "function_calls>"}},
        {"deepseekv3", {DEEPSEEK_CALLS_BEGIN, "```json"}},
        {"deepseekv31", {DEEPSEEK_CALLS_BEGIN, DEEPSEEK_SEPARATOR}},
        {"qwen3_coder", {"<tool_call>", "<parameter="}},
        {"none", {"<tool_call>", "<arg_key>"}}, /* GLM's, which has no parser */
        {"none", {"<tool_call>", "<invoke"}},   /* MiniMax's, likewise */
        {"qwen", {"<tool_call>", "arguments"}},
        {"mistral", {"[TOOL_CALLS]", "tool_calls"}},
        {"pythonic", {"<|python_start|>", "<|python_end|>"}},
        {"pythonic", {"<|tool_call_start|>", "<|tool_call_end|>"}},
        {"llama3", {"<|start_header_id|>", "ipython"}},
    };
    for (size_t i = 0; i < COUNT_OF(signs); i++)
        if (mentions(chat_template, signs[i].marks[0]) && mentions(chat_template, signs[i].marks[1]))
            return signs[i].name;
    return "none";
}

bool reasoning_format_choose(const char *name, Text chat_template, const ReasoningFormat **format, Error *error)
{
    name = strcmp(name, "auto") == 0 ? detect_reasoning(chat_template) : name;
    *format = NULL;
    for (size_t i = 0; i < COUNT_OF(reasoning_formats); i++)
        if (strcmp(name, reasoning_formats[i].name) == 0)
            *format = &reasoning_formats[i];
    return *format || strcmp(name, "none") == 0 ||
           error_set(error, ERROR_UNSUPPORTED, "There is no reasoning parser named \"%s\".", name);
}

bool tool_format_choose(const char *name, Text chat_template, const ToolFormat **format, Error *error)
{
    name = strcmp(name, "auto") == 0 ? detect_tools(chat_template) : name;
    *format = NULL;
    for (size_t i = 0; i < COUNT_OF(tool_formats); i++)
        if (strcmp(name, tool_formats[i].name) == 0)
            *format = &tool_formats[i];
    return *format || strcmp(name, "none") == 0 ||
           error_set(error, ERROR_UNSUPPORTED, "There is no tool-call parser named \"%s\".", name);
}

const char *reasoning_format_name(const ReasoningFormat *format)
{
    return format ? format->name : "none";
}

const char *tool_format_name(const ToolFormat *format)
{
    return format ? format->name : "none";
}

bool reasoning_format_starts_inside(const ReasoningFormat *format, Text prompt)
{
    if (!format)
        return false;
    /* Only the prompt's end is looked at, because a mark before it may be a user's text. */
    while (text_ends_with(prompt, TEXT("\n")) || text_ends_with(prompt, TEXT(" ")))
        prompt.length--;
    return text_ends_with(prompt, text_of(format->opener)) ||
           (format->always_reasons && !text_ends_with(prompt, text_of(format->closer)));
}

Text reasoning_format_end_mark(const ReasoningFormat *format)
{
    return text_of(format->closer);
}

Text reasoning_format_answer_mark(const ReasoningFormat *format)
{
    return text_of(format->is_harmony ? HARMONY_MESSAGE : format->closer);
}

void reasoning_format_prepare_for_grammar(const ReasoningFormat *format, TextBuffer *prompt)
{
    if (format && format->is_harmony && text_ends_with(text_buffer_view(prompt), TEXT(HARMONY_TURN)))
        text_buffer_append_string(prompt, format->opener);
}

static bool is_mark(Text token, const char *mark)
{
    return mark && text_is(token, mark);
}

bool formats_need_token(const ReasoningFormat *reasoning, const ToolFormat *tools, Text token)
{
    if (((reasoning && reasoning->is_harmony) || (tools && tools->is_harmony)) && harmony_is_mark(token))
        return true;
    if (reasoning && (is_mark(token, reasoning->opener) || is_mark(token, reasoning->closer)))
        return true;
    for (size_t i = 0; tools && i < FORMAT_MARKS_MAX; i++)
        if (is_mark(token, tools->inner_marks[i]))
            return true;
    return tools && (is_mark(token, tools->opener) || is_mark(token, tools->closer));
}
