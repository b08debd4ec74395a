/* The flags in words: --help, the man page and docs/flags.md. */
#include "common/options/flags.h"
#include "common/options_shell.h"
#include "common/roff.h"

enum {
    HELP_COLUMNS = 100,
    HELP_INDENT = 6,
};

static const char manual_introduction[] =
    "# Flags\n"
    "\n"
    "<!-- Generated from common/options/ by `sluice manual > docs/flags.md`. -->\n"
    "\n"
    "    sluice serve [MODEL] [FLAGS]\n"
    "\n"
    "The flags are SGLang's. `--flag value` and `--flag=value` both work, the last repeat wins, and any unambiguous\n"
    "prefix stands for a flag. A new flag can make a prefix ambiguous, so scripts should use names and aliases.\n"
    "An integer may end in `k`, `M`, `Ki` or `Mi`. A size with no default is worked out from the model and the "
    "device.\n"
    "\n"
    "`--config FILE` reads flags from YAML. A switch is `true` or `false`, a map stands for a JSON object, and `null`\n"
    "leaves the default:\n"
    "\n"
    "```yaml\n"
    "model-path: Qwen/Qwen3-8B\n"
    "tensor-parallel-size: 2\n"
    "enable-metrics: true\n"
    "default-chat-template-kwargs:\n"
    "  enable_thinking: false\n"
    "```\n";

static const char *placeholder(const Flag *flag)
{
    static const char *const placeholders[] = {
        [FLAG_SWITCH] = "",  [FLAG_STRING] = " TEXT", [FLAG_JSON] = " JSON",    [FLAG_INT32] = " N",
        [FLAG_INT64] = " N", [FLAG_REAL] = " NUMBER", [FLAG_LIST] = " WORD...",
    };
    return flag->choices ? " NAME" : placeholders[flag->type];
}

static void write_meaning(TextBuffer *out, const Flag *flag, const char *quote)
{
    text_buffer_append_string(out, flag->help);
    if (flag->choices) {
        text_buffer_append_string(out, " One of ");
        words_join(out, flag->choices, quote, quote);
        text_buffer_append_byte(out, '.');
    }
}

static const char *plain_meaning(const Flag *flag, TextBuffer *scratch)
{
    text_buffer_truncate(scratch, 0);
    write_meaning(scratch, flag, "");
    if (flag->initial)
        text_buffer_format(scratch, " Default: %s.", flag->initial);
    return scratch->bytes;
}

static void write_wrapped(TextBuffer *out, const char *words)
{
    size_t column = HELP_COLUMNS;
    for (Text word = {0}; words_next(words, &word);) {
        if (column + 1 + word.length > HELP_COLUMNS) {
            text_buffer_format(out, "\n%*s", HELP_INDENT - 1, "");
            column = HELP_INDENT - 1;
        }
        text_buffer_format(out, " %.*s", TEXT_ARGUMENTS(word));
        column += 1 + word.length;
    }
    text_buffer_append_byte(out, '\n');
}

void options_write_help(TextBuffer *out)
{
    text_buffer_append_string(out, "Usage: sluice serve [MODEL] [FLAGS]\n");
    TextBuffer meaning = {0};
    for (const FlagGroup *group = stored_flag_groups; group->title; group++) {
        text_buffer_format(out, "\n%s:\n", group->title);
        for (const Flag *flag = group->flags; flag->names; flag++) {
            text_buffer_append_string(out, "  ");
            words_join(out, flag->names, "--", "");
            text_buffer_append_string(out, placeholder(flag));
            write_wrapped(out, plain_meaning(flag, &meaning));
        }
    }
    text_buffer_release(&meaning);
    text_buffer_append_string(out, "\ndocs/flags.md says which of SGLang's other flags are accepted.\n");
}

void options_write_roff(TextBuffer *out)
{
    TextBuffer line = {0};
    for (const FlagGroup *group = stored_flag_groups; group->title; group++) {
        text_buffer_format(out, ".SS %s\n", group->title);
        for (const Flag *flag = group->flags; flag->names; flag++) {
            text_buffer_truncate(&line, 0);
            words_join(&line, flag->names, "--", "");
            text_buffer_append_string(&line, placeholder(flag));
            text_buffer_append_string(out, ".TP\n.B ");
            roff_append_line(out, line.bytes);
            roff_append_line(out, plain_meaning(flag, &line));
        }
    }
    text_buffer_release(&line);
}

static void write_stored_group(TextBuffer *out, const FlagGroup *group)
{
    text_buffer_format(out, "\n## %s\n\n| Flag | Default | Meaning |\n|---|---|---|\n", group->title);
    for (const Flag *flag = group->flags; flag->names; flag++) {
        text_buffer_append_string(out, "| ");
        words_join(out, flag->names, "`--", "`");
        text_buffer_format(out, "%s | ", placeholder(flag));
        if (flag->initial)
            text_buffer_format(out, "`%s` ", flag->initial);
        text_buffer_append_string(out, "| ");
        write_meaning(out, flag, "`");
        if (flag->highest > 0 && flag->highest < 1e9)
            text_buffer_format(out, " From %.10g to %.10g.", flag->lowest, flag->highest);
        if (flag->hints) {
            text_buffer_append_string(out, " These give the default, with a notice: ");
            words_join(out, flag->hints, "`", "`");
            text_buffer_append_byte(out, '.');
        }
        text_buffer_append_string(out, " |\n");
    }
}

static void write_names(TextBuffer *out, const FlagGroup *group)
{
    for (const Flag *flag = group->flags; flag->names; flag++) {
        text_buffer_append_string(out, flag == group->flags ? "" : ", ");
        words_join(out, flag->names, "`--", "`");
        if (flag->choices)
            text_buffer_format(out, " (but for `%s`)", flag->choices);
    }
}

static void write_groups(TextBuffer *out, FlagTreatment treatment, const char *introduction)
{
    text_buffer_append_string(out, introduction);
    for (const FlagGroup *group = sglang_flag_groups; group->title; group++) {
        if (group->treatment != treatment)
            continue;
        text_buffer_format(out, "| %s | ", group->title);
        write_names(out, group);
        text_buffer_append_string(out, " |\n");
    }
}

void options_write_manual(TextBuffer *out)
{
    text_buffer_append_string(out, manual_introduction);
    for (const FlagGroup *group = stored_flag_groups; group->title; group++)
        write_stored_group(out, group);
    write_groups(out, FLAG_SILENT,
                 "\n## SGLang's other flags\n\nThese are accepted silently.\n\n| Why | Flags |\n|---|---|\n");
    write_groups(out, FLAG_IGNORED,
                 "\nThese tune SGLang's internals. They are accepted, and one notice lists those that were given.\n\n"
                 "| Area | Flags |\n|---|---|\n");
    write_groups(
        out, FLAG_REFUSED,
        "\nThese would change results, security or topology, so they stop start-up. So does an unknown flag.\n\n"
        "| Sluice does not support | Flags |\n|---|---|\n");
}
