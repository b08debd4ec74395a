/* What a format is made of, and the readers of single calls. Private to this folder. */
#pragma once

#include "common/json.h"
#include "tokenizer_proc/parsers/formats.h"
#include "tokenizer_proc/parsers/scanner.h"

enum {
    FORMAT_MARKS_MAX = 3,
};

struct ReasoningFormat {
    const char *name;
    const char *opener;
    const char *closer;
    bool always_reasons; /* even when neither the prompt nor the reply has the opener */
    bool is_harmony;
};

typedef struct {
    const Json *tools;    /* those on offer */
    const Json *function; /* the one that is called */
    TextBuffer arguments;
} ToolCall;

/* Reads one call into `call`, whose arguments are empty. On failure the scanner may be anywhere. */
typedef bool CallReader(Scanner *scanner, ToolCall *call);

/* Calls come in runs: opener, [bracket], call, {separator, call}, [closer]. */
struct ToolFormat {
    const char *name;
    const char *opener;
    bool may_start_bare; /* a run at the very start of the reply needs no opener */
    const char *bracket;
    const char *separator; /* NULL if a run is one call */
    const char *closer;
    CallReader *read_call;
    const char *inner_marks[FORMAT_MARKS_MAX]; /* that read_call looks for, and that may be special tokens */
    bool is_harmony;                           /* then it has only a name: see harmony.h */
};

#define DEEPSEEK_CALL_BEGIN "<｜tool▁call▁begin｜>"
#define DEEPSEEK_SEPARATOR "<｜tool▁sep｜>"
#define DEEPSEEK_CALL_END "<｜tool▁call▁end｜>"
#define DSML "｜DSML｜" /* one token, which begins the name of every tag */

/* What tool_choice_write_schema's schema admits. */
extern const ToolFormat forced_tool_format;

CallReader call_read_json;
CallReader call_read_hermes;
CallReader call_read_mistral;
CallReader call_read_deepseek_v3;
CallReader call_read_deepseek_v31;
CallReader call_read_deepseek_v32;
CallReader call_read_qwen3_coder;
CallReader call_read_python;

/* Steps over white space and the name of an offered tool, and sets the call's function. */
bool call_take_name(Scanner *scanner, ToolCall *call);
bool call_take_arguments(Scanner *scanner, ToolCall *call); /* a JSON object */
/* Models often stop just short of a call's closing mark, so the end of the reply stands for it. */
bool call_take_closer(Scanner *scanner, const char *closer);

const Json *tool_function(const Json *tool);
Text function_name(const Json *function);
/* NULL if there is none of that name. */
const Json *tools_find_function(const Json *tools, Text name);
