/* `sluice chat`: where its messages come from, and the commands among them. */
#include <signal.h>
#include <unistd.h>

#include "client/extra_body.h"
#include "common/utf8.h"
#include "terminal/chat/answer.h"
#include "terminal/chat/conversation.h"
#include "terminal/chat/editor.h"
#include "terminal/interrupt.h"
#include "terminal/line_reader.h"
#include "terminal/screen.h"
#include "terminal/target.h"
#include "terminal/terminal.h"

#define BLOCK_MARK "\"\"\""

enum {
    MESSAGE_MIB_MAX = 64, /* as much as a server takes */
};

static const char usage[] = "Usage: sluice chat [MODEL] [FLAGS]\n\n"
                            "Chats with a running server. Given a model, or any flag of `sluice serve`, it starts\n"
                            "a server of its own. Piped input is one message.";

static const char command_help[] =
    "  /clear           forget the conversation\n"
    "  /undo            forget the last message and its reply\n"
    "  /retry           replace the last reply\n"
    "  /system [TEXT]   set the system prompt, or remove it\n"
    "  /set NAME VALUE  change a sampling flag, as in /set temperature 0.2\n"
    "  /exit            leave, as Ctrl-D does\n"
    "  " BLOCK_MARK "              on a line of its own, begins and ends a message of several lines\n"
    "Ctrl-C stops a reply, and what came of it stays in the conversation.\n";

typedef struct {
    Target target;
    Conversation conversation;
    bool takes_lines;
    bool is_over;
} Chat;

/* The new turn replaces those after the first `turn_count`, unless it fails or is stopped before any text. */
static bool ask(Chat *chat, size_t turn_count, Text question, Error *error)
{
    Turn turn = {0};
    TextBuffer request = {0};
    text_buffer_append(&turn.question, question);
    conversation_write_request(&chat->conversation, turn_count, chat->target.model, question, &request);
    AnswerEnd end = answer_stream(chat->target.client, text_buffer_view(&request), &turn.answer, error);
    text_buffer_release(&request);
    if (end == ANSWER_CUT_OFF || end == ANSWER_INTERRUPTED)
        fputs(end == ANSWER_CUT_OFF ? "[Cut off at the limit on tokens.]\n" : "[Stopped.]\n", stderr);
    if (end == ANSWER_FAILED || (end == ANSWER_INTERRUPTED && !turn.answer.length)) {
        turn_release(&turn);
    } else {
        conversation_truncate(&chat->conversation, turn_count);
        conversation_add(&chat->conversation, turn);
    }
    return end != ANSWER_FAILED;
}

static bool ask_next(Chat *chat, Text question, Error *error)
{
    return ask(chat, chat->conversation.turns.count, question, error);
}

/* Returns the first word, and leaves in `*text` what follows it and its spaces. */
static Text take_word(Text *text)
{
    size_t end = text_find(*text, TEXT(" "), 0);
    Text word = text_slice(*text, 0, end == TEXT_NOT_FOUND ? text->length : end);
    size_t next = word.length;
    while (next < text->length && text->bytes[next] == ' ')
        next++;
    *text = text_slice(*text, next, text->length);
    return word;
}

static bool set_sampling(Chat *chat, Text setting, Error *error)
{
    Text name = take_word(&setting), value = take_word(&setting);
    if (!value.length || setting.length)
        return error_set(error, ERROR_BAD_REQUEST, "/set takes a name and a value, as in /set temperature 0.2.");
    char *argument = string_format("--%.*s=%.*s", TEXT_ARGUMENTS(name), TEXT_ARGUMENTS(value));
    for (char *underscore; (underscore = memchr(argument + 2, '_', name.length));)
        *underscore = '-';
    CommandFlags flags = {0};
    sampling_add_flags(&chat->conversation.sampling, &flags);
    bool ok = command_flags_read(&flags, 1, &argument, NULL, error);
    if (!ok && text_starts_with(text_of(error->message), TEXT("Unknown"))) {
        TextBuffer names = {0};
        for (size_t i = 0; i < flags.count; i++)
            text_buffer_format(&names, "%s, ", flags.items[i].name);
        error_write(error, ERROR_BAD_REQUEST, "/set takes one of %snot %.*s.", names.bytes, TEXT_ARGUMENTS(name));
        text_buffer_release(&names);
    }
    free(flags.items);
    free(argument);
    return ok;
}

static bool run_command(Chat *chat, Text line, Error *error)
{
    Conversation *conversation = &chat->conversation;
    size_t turn_count = conversation->turns.count;
    Text name = take_word(&line);
    if (text_is(name, "/set"))
        return set_sampling(chat, line, error);
    if (!turn_count && (text_is(name, "/retry") || text_is(name, "/undo")))
        return error_set(error, ERROR_BAD_REQUEST, "The conversation is empty.");
    if (text_is(name, "/retry"))
        return ask(chat, turn_count - 1, text_buffer_view(&conversation->turns.items[turn_count - 1].question), error);

    if (text_is(name, "/undo") || text_is(name, "/clear")) {
        conversation_truncate(conversation, text_is(name, "/undo") ? turn_count - 1 : 0);
    } else if (text_is(name, "/system")) {
        text_buffer_truncate(&conversation->system, 0);
        text_buffer_append(&conversation->system, line);
    } else if (text_is(name, "/exit") || text_is(name, "/quit")) {
        chat->is_over = true;
    } else if (text_is(name, "/help")) {
        fputs(command_help, stderr);
    } else {
        return error_set(error, ERROR_BAD_REQUEST,
                         "%.*s is not a command; /help lists them. To send it as a message, put a space before it.",
                         TEXT_ARGUMENTS(name));
    }
    return true;
}

static bool take_line(Chat *chat, Text line, Error *error)
{
    if (text_starts_with(line, TEXT("/")))
        return run_command(chat, line, error);
    return !line_trim(line).length || ask_next(chat, line, error);
}

static bool take_block(Chat *chat, Editor *editor, Error *error)
{
    TextBuffer block = {0};
    Text line;
    Typed typed;
    while ((typed = editor_read(editor, "... ", &line)) == TYPED_LINE && !text_is(line, BLOCK_MARK)) {
        text_buffer_append_string(&block, block.length ? "\n" : "");
        text_buffer_append(&block, line);
    }
    bool ok = typed == TYPED_INTERRUPT || !block.length || ask_next(chat, text_buffer_view(&block), error);
    text_buffer_release(&block);
    return ok;
}

static void greet(const Chat *chat)
{
    fputs("Chatting with ", stderr);
    screen_write(&(Screen){.file = stderr}, text_of(chat->target.model));
    fputs(". /help lists the commands, and Ctrl-D leaves.\n", stderr);
}

static void show_failure(const Error *error, const char *advice)
{
    fputs("Error: ", stderr);
    screen_write(&(Screen){.file = stderr}, text_of(error->message));
    fprintf(stderr, "%s\n", advice);
}

/* A failure costs only its own turn, unless no later one could do better. */
static bool chat_at_terminal(Chat *chat, Error *error)
{
    interrupt_catch(SIGINT);
    Editor *editor = editor_create();
    greet(chat);
    bool ok = true;
    for (Text line; ok && !chat->is_over;) {
        fputc('\n', stderr);
        Typed typed = editor_read(editor, ">>> ", &line);
        chat->is_over = typed == TYPED_END;
        if (typed != TYPED_LINE ||
            (text_is(line, BLOCK_MARK) ? take_block(chat, editor, error) : take_line(chat, line, error)))
            continue;
        ok = !ferror(stdout) && target_check(&chat->target, error);
        bool is_too_long = chat->conversation.turns.count && strstr(error->message, "context length");
        if (ok)
            show_failure(error, is_too_long ? " /clear and /undo make room." : "");
    }
    editor_destroy(editor);
    return ok;
}

static bool refuse_length(Error *error)
{
    return error_set(error, ERROR_BAD_REQUEST, "A message can have at most %d MiB.", MESSAGE_MIB_MAX);
}

static bool next_piped_line(LineReader *input, const Line **line, Error *error)
{
    if (!line_reader_next(input, line, error))
        return false;
    if (*line && (*line)->is_too_long)
        return refuse_length(error);
    return !*line || utf8_is_valid((*line)->text) ||
           error_set(error, ERROR_BAD_REQUEST, "Line %lld of the input is not UTF-8.", (long long)(*line)->number);
}

static bool chat_by_lines(Chat *chat, LineReader *input, Error *error)
{
    for (const Line *line; !chat->is_over;) {
        if (!next_piped_line(input, &line, error))
            return false;
        if (!line)
            break;
        if (!take_line(chat, line->text, error))
            return error_prefix(error, "Line %lld", (long long)line->number);
    }
    return true;
}

static bool read_piped_message(LineReader *input, TextBuffer *message, Error *error)
{
    bool has_text = false;
    for (const Line *line; next_piped_line(input, &line, error);) {
        if (!line)
            return has_text || error_set(error, ERROR_BAD_REQUEST, "The input is empty, so there is nothing to ask.");
        if (message->length + line->text.length > input->line_bytes_max)
            return refuse_length(error);
        has_text |= line_trim(line->text).length > 0;
        text_buffer_append_string(message, line->number > 1 ? "\n" : "");
        text_buffer_append(message, line->text);
    }
    return false;
}

static bool run(Chat *chat, Error *error)
{
    if (isatty(STDIN_FILENO))
        return target_open(&chat->target, error) && chat_at_terminal(chat, error);
    LineReader input = {.descriptor = STDIN_FILENO, .name = "the input", .line_bytes_max = MESSAGE_MIB_MAX << 20};
    TextBuffer message = {0};
    bool ok = chat->takes_lines ? target_open(&chat->target, error) && chat_by_lines(chat, &input, error)
                                : read_piped_message(&input, &message, error) && target_open(&chat->target, error) &&
                                      ask_next(chat, text_buffer_view(&message), error);
    text_buffer_release(&message);
    line_reader_release(&input);
    return ok;
}

static bool read_flags(Chat *chat, int count, char **arguments, int *status)
{
    const char *system = NULL;
    const CommandFlag table[] = {
        {"system|system-prompt", "The system prompt.", .string = &system},
        {"lines", "Take each line of piped input as if it were typed.", .is_on = &chat->takes_lines},
        {"extra-request-body", "A JSON object of more fields for each request.",
         .string = &chat->conversation.extra_body},
    };
    CommandFlags flags = {0};
    target_add_flags(&chat->target, &flags);
    command_flags_add(&flags, table, COUNT_OF(table));
    sampling_add_flags(&chat->conversation.sampling, &flags);
    if (!command_flags_parse(&flags, usage, count, arguments, &chat->target.serve_flags, status))
        return false;
    text_buffer_append_string(&chat->conversation.system, system ? system : "");

    Error error;
    if (extra_body_check(chat->conversation.extra_body, &error) && target_settle(&chat->target, &error))
        return true;
    log_error("%s", error.message);
    *status = EXIT_USAGE;
    return false;
}

int chat_main(int count, char **arguments)
{
    log_start("chat", LOG_LEVEL_INFO);
    Chat chat = {.conversation = conversation_make()};
    int status;
    Error error;
    if (read_flags(&chat, count, arguments, &status) && !run(&chat, &error)) {
        log_error("%s", error.message);
        status = EXIT_FAILURE;
    }
    target_release(&chat.target);
    conversation_release(&chat.conversation);
    return status;
}
