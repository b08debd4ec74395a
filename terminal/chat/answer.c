#include "terminal/chat/answer.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "client/event_stream.h"
#include "client/refusal.h"
#include "terminal/interrupt.h"
#include "terminal/screen.h"

typedef struct {
    EventStream stream;
    Screen screen;
    Screen aside; /* for reasoning */
    TextBuffer *text;
    bool has_finish_reason;
    bool is_cut_off;
    bool has_ended;
    bool has_failed;
    Error *error;
} Answer;

static void fail(Answer *answer, const char *what, Text detail)
{
    if (!answer->has_failed)
        error_write(answer->error, ERROR_UNAVAILABLE, "%s%.*s", what, TEXT_ARGUMENTS(detail));
    answer->has_failed = true;
}

static void show_reasoning(Answer *answer, Text text)
{
    const char *terminal = getenv("TERM"), *no_color = getenv("NO_COLOR");
    bool is_dimmed = isatty(STDERR_FILENO) && terminal && strcmp(terminal, "dumb") != 0 && !(no_color && *no_color);
    fputs(is_dimmed ? "\033[2m" : "", stderr);
    screen_write(&answer->aside, text);
    fputs(is_dimmed ? "\033[0m" : "", stderr);
}

static void show_text(Answer *answer, Text text)
{
    screen_end_line(&answer->aside);
    screen_write(&answer->screen, text);
    if (ferror(stdout))
        fail(answer, "Cannot write the reply: ", text_of(strerror(errno)));
    text_buffer_append(answer->text, text);
}

static void read_choice(Answer *answer, const Json *choice)
{
    const Json *delta = json_get(choice, "delta");
    Text reasoning = json_text(json_get(delta, json_get(delta, "reasoning") ? "reasoning" : "reasoning_content"));
    Text text = json_text(json_get(delta, "content")), reason = json_text(json_get(choice, "finish_reason"));
    if (reasoning.length)
        show_reasoning(answer, reasoning);
    if (text.length)
        show_text(answer, text);
    answer->has_finish_reason |= reason.length > 0;
    answer->is_cut_off |= text_is(reason, "length");
    if (text_is(reason, "abort"))
        fail(answer, "The server aborted the reply.", TEXT(""));
}

static void read_event(void *context, Text data)
{
    Answer *answer = context;
    Json *event;
    Error error;
    const Json *choice = NULL;
    if (!json_parse(data, &event, &error))
        fail(answer, "The server's reply cannot be read. ", text_of(error.message));
    else if (json_get(event, "error"))
        fail(answer, "", refusal_message(event, data));
    else
        choice = json_at(json_get(event, "choices"), 0);
    if (json_integer(json_get(choice, "index")) == 0)
        read_choice(answer, choice);
    json_release(event);
}

static void receive(void *request, Text bytes)
{
    event_stream_receive(&((Answer *)request)->stream, bytes);
}

static void finish(void *request, const ClientOutcome *outcome)
{
    Answer *answer = request;
    answer->has_ended = true;
    event_stream_finish(&answer->stream, !outcome->failure);
    if (outcome->failure && outcome->status) {
        Json *body;
        json_parse(outcome->refusal, &body, &(Error){0});
        fail(answer, "", refusal_message(body, text_of(outcome->failure)));
        json_release(body);
    } else if (outcome->failure) {
        fail(answer, "The connection failed: ", text_of(outcome->failure));
    } else if (!answer->has_finish_reason) {
        fail(answer, "The reply ended without a finish reason.", TEXT(""));
    }
}

AnswerEnd answer_stream(Client *client, Text request, TextBuffer *text, Error *error)
{
    static const ClientEvents events = {receive, finish};
    Answer answer = {.stream = {.take = read_event, .context = &answer},
                     .screen.file = stdout,
                     .aside.file = stderr,
                     .text = text,
                     .error = error};
    client_send(client, "/v1/chat/completions", &request, &events, &answer);
    while (!answer.has_ended && !answer.has_failed && !interrupt_pending())
        client_wait(client, INT64_MAX);
    bool is_interrupted = !answer.has_ended && interrupt_pending();
    client_abandon(client);
    screen_end_line(&answer.aside);
    screen_end_line(&answer.screen);
    if (is_interrupted) {
        clearerr(stdout); /* the signal may have broken off a write */
        return ANSWER_INTERRUPTED;
    }
    return answer.has_failed ? ANSWER_FAILED : answer.is_cut_off ? ANSWER_CUT_OFF : ANSWER_WHOLE;
}
