#include "terminal/chat/editor.h"

#include <histedit.h>
#include <langinfo.h>
#include <locale.h>

#include "common/error.h"
#include "common/memory.h"
#include "terminal/interrupt.h"

enum {
    HISTORY_LINES = 1000,
};

struct Editor {
    EditLine *edit;
    History *history;
    const char *prompt;
};

static const char *current_prompt(EditLine *edit)
{
    Editor *editor = NULL;
    el_get(edit, EL_CLIENTDATA, &editor);
    return editor->prompt;
}

/* In the C locale, which a container has, libedit drops every character beyond ASCII. */
static void choose_utf8(void)
{
    if (!setlocale(LC_CTYPE, "") || strcmp(nl_langinfo(CODESET), "UTF-8") != 0)
        setlocale(LC_CTYPE, "C.UTF-8");
}

Editor *editor_create(void)
{
    choose_utf8();
    Editor *editor = NEW(Editor);
    editor->edit = el_init("sluice", stdin, stderr, stderr);
    editor->history = history_init();
    CHECK(editor->edit && editor->history);
    HistEvent event;
    history(editor->history, &event, H_SETSIZE, HISTORY_LINES);
    history(editor->history, &event, H_SETUNIQUE, 1);
    el_set(editor->edit, EL_CLIENTDATA, editor);
    el_set(editor->edit, EL_PROMPT, current_prompt);
    el_set(editor->edit, EL_EDITOR, "emacs");
    el_set(editor->edit, EL_SIGNAL, 1); /* so that it puts the terminal right before a signal ends the process */
    el_set(editor->edit, EL_HIST, history, editor->history);
    el_set(editor->edit, EL_BIND, "^I", "ed-insert", NULL);
    el_set(editor->edit, EL_BIND, "^R", "em-inc-search-prev", NULL);
    el_set(editor->edit, EL_BIND, "^W", "ed-delete-prev-word", NULL);
    el_set(editor->edit, EL_BIND, "\\e[3~", "ed-delete-next-char", NULL);
    el_source(editor->edit, NULL);
    return editor;
}

void editor_destroy(Editor *editor)
{
    if (!editor)
        return;
    el_end(editor->edit);
    history_end(editor->history);
    free(editor);
}

Typed editor_read(Editor *editor, const char *prompt, Text *line)
{
    editor->prompt = prompt;
    interrupt_clear();
    int count;
    const char *typed = el_gets(editor->edit, &count);
    if (!typed || count <= 0) {
        fputc('\n', stderr);
        return interrupt_pending() ? TYPED_INTERRUPT : TYPED_END;
    }
    *line = text_of(typed);
    line->length -= text_ends_with(*line, TEXT("\n"));
    if (line->length)
        history(editor->history, &(HistEvent){0}, H_ENTER, typed);
    return TYPED_LINE;
}
