/* Each place in a reply has a step, which reads from the held text and either moves on or waits for more. */
#include "tokenizer_proc/parsers/reply_parser.h"

#include "common/memory.h"
#include "tokenizer_proc/parsers/harmony.h"

enum {
    /* A step that waits starts over, so a long call is retried only when it has grown by a fraction. */
    EAGER_BYTES_MAX = 2048,
    RETRY_FRACTION = 16,
    /* What turns out to be no call is read again as content. Without a limit, that could take quadratic time. */
    LONG_MISS_BYTES = 1024,
    LONG_MISSES_MAX = 64,
};

typedef enum {
    PLACE_START,
    PLACE_REASONING_START,
    PLACE_REASONING,
    PLACE_AFTER_REASONING,
    PLACE_ANSWER_START,
    PLACE_CONTENT,
    PLACE_INSIDE_RUN, /* of tool calls, just after one */
    PLACE_AFTER_RUN,

    /* In a reply made of messages. */
    PLACE_HEADER,
    PLACE_ANALYSIS_BODY,
    PLACE_ANSWER_BODY,
} Place;

struct ReplyParser {
    const ReasoningFormat *reasoning_format;
    bool starts_in_reasoning;
    const ToolFormat *tool_format;
    Json *tools;
    ReplySink *sink;
    void *context;

    Place place;
    TextBuffer held;
    size_t retry_length;
    ToolCall call;
    int32_t call_count;
    int32_t long_misses;
};

/* What a step concluded. It counts only if the scanner was not starved, or if the reply has ended. */
typedef struct {
    Place next;
    ReplyPart part;
    Text text; /* to deliver, if not empty */
} Step;

ReplyParser *reply_parser_create(const ReplyParserSetup *setup)
{
    ReplyParser *parser = NEW(ReplyParser);
    parser->reasoning_format = setup->reasoning_format;
    parser->starts_in_reasoning = setup->starts_in_reasoning;
    parser->sink = setup->sink;
    parser->context = setup->context;
    if (json_count(setup->tools))
        parser->tool_format = setup->tools_forced ? &forced_tool_format : setup->tool_format;
    if (parser->tool_format)
        parser->call.tools = parser->tools = json_retain(setup->tools);
    return parser;
}

void reply_parser_destroy(ReplyParser *parser)
{
    if (!parser)
        return;
    json_release(parser->tools);
    text_buffer_release(&parser->held);
    text_buffer_release(&parser->call.arguments);
    free(parser);
}

static Step go_to(Place next)
{
    return (Step){.next = next};
}

static bool is_forced(const ReplyParser *parser)
{
    return parser->tool_format == &forced_tool_format;
}

static Step step_start(const ReplyParser *parser, Scanner *scanner)
{
    const ReasoningFormat *format = parser->reasoning_format;
    if ((format && format->is_harmony) || (parser->tool_format && parser->tool_format->is_harmony)) {
        if (parser->starts_in_reasoning)
            return go_to(PLACE_ANALYSIS_BODY);
        return go_to(is_forced(parser) ? PLACE_ANSWER_START : PLACE_HEADER);
    }
    bool reasons = format && (scanner_take_token(scanner, format->opener) || parser->starts_in_reasoning);
    return go_to(reasons ? PLACE_REASONING_START : PLACE_ANSWER_START);
}

/* The newlines next to a mark of reasoning belong to the mark. */
static Step step_newlines(Scanner *scanner, Place next)
{
    scanner_take_run_of(scanner, "\n");
    return go_to(next);
}

static Step step_reasoning(const ReplyParser *parser, Scanner *scanner)
{
    const char *closer = parser->reasoning_format->closer;
    scanner_seek(scanner, closer);
    size_t mark = scanner->position;
    while (scanner->position && scanner->text.bytes[scanner->position - 1] == '\n')
        scanner->position--;
    if (!scanner->position) {
        scanner->position = mark;
        if (scanner_take(scanner, closer))
            return go_to(PLACE_AFTER_REASONING);
        scanner->position = scanner->text.length;
    }
    return (Step){PLACE_REASONING, REPLY_REASONING, scanner_since(scanner, 0)};
}

static bool has_given_up(const ReplyParser *parser)
{
    return parser->long_misses >= LONG_MISSES_MAX;
}

static bool take_call(ReplyParser *parser, Scanner *scanner)
{
    text_buffer_truncate(&parser->call.arguments, 0);
    return !has_given_up(parser) && parser->tool_format->read_call(scanner, &parser->call);
}

static bool take_first_call(ReplyParser *parser, Scanner *scanner, bool may_be_bare)
{
    const ToolFormat *format = parser->tool_format;
    if (!scanner_take_token(scanner, format->opener) && !may_be_bare)
        return false;
    if (format->bracket)
        scanner_take_token(scanner, format->bracket);
    return take_call(parser, scanner);
}

static Step found_call(const ReplyParser *parser)
{
    return (Step){PLACE_INSIDE_RUN, REPLY_TOOL_CALL, text_buffer_view(&parser->call.arguments)};
}

/* Before any content and after a run, white space that leads to a call is not content. */
static Step step_boundary(ReplyParser *parser, Scanner *scanner, bool is_start)
{
    if (parser->tool_format && take_first_call(parser, scanner, is_start && parser->tool_format->may_start_bare))
        return found_call(parser);
    scanner->position = 0;
    if (!is_start)
        scanner_take_end(scanner);
    return go_to(PLACE_CONTENT);
}

static Step step_content(ReplyParser *parser, Scanner *scanner)
{
    if (parser->tool_format)
        scanner_seek(scanner, parser->tool_format->opener);
    else
        scanner->position = scanner->text.length;
    if (!scanner->position) {
        if (take_first_call(parser, scanner, false))
            return found_call(parser);
        /* Every opener begins with a character of one byte. */
        scanner->position = 1;
    }
    return (Step){PLACE_CONTENT, REPLY_CONTENT, scanner_since(scanner, 0)};
}

static Step step_inside_run(ReplyParser *parser, Scanner *scanner)
{
    const ToolFormat *format = parser->tool_format;
    if (format->separator && scanner_take_token(scanner, format->separator)) {
        size_t after_separator = scanner->position;
        if (take_call(parser, scanner))
            return found_call(parser);
        scanner->position = after_separator;
    }
    if (!(format->closer && scanner_take_token(scanner, format->closer)) && !scanner_take_end(scanner))
        scanner->position = 0;
    return go_to(PLACE_AFTER_RUN);
}

static Step step_header(ReplyParser *parser, Scanner *scanner)
{
    HarmonyHeader header;
    if (has_given_up(parser) || !harmony_take_header(scanner, &header))
        return go_to(PLACE_ANSWER_BODY);
    /* The prompt opens the reasoning only for a grammar, which has bound this message whatever its header says. */
    if (parser->starts_in_reasoning)
        return go_to(is_forced(parser) ? PLACE_ANSWER_START : PLACE_ANSWER_BODY);
    if (!header.recipient.length)
        return go_to(header.is_analysis && parser->reasoning_format ? PLACE_ANALYSIS_BODY : PLACE_ANSWER_BODY);
    text_buffer_truncate(&parser->call.arguments, 0);
    if (harmony_take_call(scanner, header.recipient, &parser->call))
        return (Step){PLACE_HEADER, REPLY_TOOL_CALL, text_buffer_view(&parser->call.arguments)};
    scanner->position = 0;
    return go_to(PLACE_ANSWER_BODY);
}

static Step step_body(const ReplyParser *parser, Scanner *scanner)
{
    if (harmony_take_end_mark(scanner))
        return go_to(PLACE_HEADER);
    harmony_skip_body(scanner);
    return (Step){parser->place, parser->place == PLACE_ANALYSIS_BODY ? REPLY_REASONING : REPLY_CONTENT,
                  scanner_since(scanner, 0)};
}

static Step take_step(ReplyParser *parser, Scanner *scanner)
{
    switch (parser->place) {
    case PLACE_START:
        return step_start(parser, scanner);
    case PLACE_REASONING_START:
        return step_newlines(scanner, PLACE_REASONING);
    case PLACE_REASONING:
        return step_reasoning(parser, scanner);
    case PLACE_AFTER_REASONING:
        return step_newlines(scanner, PLACE_ANSWER_START);
    case PLACE_CONTENT:
        return step_content(parser, scanner);
    case PLACE_INSIDE_RUN:
        return step_inside_run(parser, scanner);
    case PLACE_HEADER:
        return step_header(parser, scanner);
    case PLACE_ANALYSIS_BODY:
    case PLACE_ANSWER_BODY:
        return step_body(parser, scanner);
    default:
        return step_boundary(parser, scanner, parser->place == PLACE_ANSWER_START);
    }
}

static void deliver(ReplyParser *parser, Step step)
{
    ReplyDelta delta = {.part = step.part, .text = step.text};
    if (step.part == REPLY_TOOL_CALL) {
        delta.tool_name = function_name(parser->call.function);
        delta.tool_index = parser->call_count++;
    }
    parser->sink(parser->context, &delta);
}

static void advance(ReplyParser *parser, bool has_ended)
{
    Text rest = text_buffer_view(&parser->held);
    while (rest.length) {
        Scanner scanner = {.text = rest};
        Step step = take_step(parser, &scanner);
        if (scanner.starved && !has_ended)
            break;
        if (step.text.length)
            deliver(parser, step);
        parser->long_misses += scanner.furthest > scanner.position + LONG_MISS_BYTES;
        parser->place = step.next;
        rest = text_slice(rest, scanner.position, rest.length);
    }
    if (rest.length)
        memmove(parser->held.bytes, rest.bytes, rest.length);
    text_buffer_truncate(&parser->held, rest.length);
    parser->retry_length = rest.length > EAGER_BYTES_MAX ? rest.length + rest.length / RETRY_FRACTION : 0;
}

void reply_parser_feed(ReplyParser *parser, Text piece)
{
    text_buffer_append(&parser->held, piece);
    if (parser->held.length >= parser->retry_length)
        advance(parser, false);
}

void reply_parser_finish(ReplyParser *parser)
{
    advance(parser, true);
}
