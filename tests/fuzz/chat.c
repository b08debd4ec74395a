/* Chat templates, and what reads or binds the model's writing. */
#include "common/arena.h"
#include "common/arithmetic.h"
#include "common/memory.h"
#include "tests/fuzz/fuzz.h"
#include "tokenizer_proc/parsers/reply_parser.h"
#include "tokenizer_proc/template/jinja/jinja.h"
#include "tp_worker/grammar/structural_tag.h"

/* Parts: a template, and its variables. */
void fuzz_template(Text input)
{
    Error error;
    Jinja *jinja = jinja_compile(fuzz_take_part(&input), &error);
    if (!jinja)
        return;
    Json *variables;
    TextBuffer out = {0};
    if (json_parse(input, &variables, &error) && json_kind(variables) == JSON_OBJECT)
        CHECK(jinja_render(jinja, variables, &out, &error) || out.length == 0);
    text_buffer_release(&out);
    json_release(variables);
    jinja_destroy(jinja);
}

typedef struct {
    TextBuffer parts[REPLY_TOOL_CALL + 1];
} Transcript;

static void record(void *context, const ReplyDelta *delta)
{
    Transcript *transcript = context;
    CHECK(delta->text.length > 0);
    text_buffer_append(&transcript->parts[delta->part], delta->text);
    if (delta->part == REPLY_TOOL_CALL) {
        text_buffer_append(&transcript->parts[delta->part], delta->tool_name);
        CHECK(delta->text.bytes[0] == '{');
    }
}

static Transcript parse_in_pieces(ReplyParserSetup setup, Text reply, size_t piece_bytes)
{
    Transcript transcript = {0};
    setup.sink = record;
    setup.context = &transcript;
    ReplyParser *parser = reply_parser_create(&setup);
    for (size_t at = 0; at < reply.length; at += piece_bytes)
        reply_parser_feed(parser, text_slice(reply, at, MIN(at + piece_bytes, reply.length)));
    reply_parser_finish(parser);
    reply_parser_destroy(parser);
    return transcript;
}

static void check_that_cuts_change_nothing(ReplyParserSetup setup, Text reply)
{
    Transcript whole = parse_in_pieces(setup, reply, reply.length);
    Transcript cut = parse_in_pieces(setup, reply, 1 + reply.length % 3);
    for (size_t i = 0; i < COUNT_OF(whole.parts); i++) {
        CHECK(text_equal(text_buffer_view(&whole.parts[i]), text_buffer_view(&cut.parts[i])));
        text_buffer_release(&whole.parts[i]);
        text_buffer_release(&cut.parts[i]);
    }
}

/* Parts: the reasoning parser, the tool parser or "forced", the tools, and the reply. */
void fuzz_reply(Text input)
{
    Arena arena = {0};
    Error error;
    Json *tools;
    const char *reasoning = arena_text(&arena, fuzz_take_part(&input)).bytes;
    const char *calls = arena_text(&arena, fuzz_take_part(&input)).bytes;
    ReplyParserSetup setup = {.tools_forced = strcmp(calls, "forced") == 0};
    if (json_parse(fuzz_take_part(&input), &tools, &error) && json_kind(tools) == JSON_ARRAY &&
        reasoning_format_choose(reasoning, TEXT(""), &setup.reasoning_format, &error) &&
        (setup.tools_forced || tool_format_choose(calls, TEXT(""), &setup.tool_format, &error))) {
        setup.tools = tools;
        setup.starts_in_reasoning = reasoning_format_starts_inside(setup.reasoning_format, TEXT(""));
        check_that_cuts_change_nothing(setup, input);
    }
    json_release(tools);
    arena_release(&arena);
}

void fuzz_structural_tag(Text input)
{
    TextBuffer normal = {0};
    if (structural_tag_normalize(input, &normal, &(Error){0}))
        fuzz_check_json(text_buffer_view(&normal));
    text_buffer_release(&normal);
}
