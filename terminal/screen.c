#include "terminal/screen.h"

#include "common/utf8.h"

static bool is_control(int32_t code_point)
{
    return (code_point < ' ' && code_point != '\t') || (code_point >= 0x7f && code_point <= 0x9f);
}

void screen_write(Screen *screen, Text text)
{
    TextBuffer shown = {0};
    for (size_t at = 0; at < text.length;) {
        int32_t code_point;
        at += utf8_decode(text.bytes + at, text.length - at, &code_point);
        if (code_point == '\r' || code_point == '\n')
            text_buffer_append_string(&shown, code_point == '\n' && screen->last == '\r' ? "" : "\n");
        else if (code_point < 0)
            utf8_append(&shown, UTF8_REPLACEMENT);
        else if (is_control(code_point))
            text_buffer_format(&shown, "\\x%02x", (unsigned)code_point);
        else
            utf8_append(&shown, code_point);
        screen->last = code_point ? code_point : '0';
    }
    fputs(text_buffer_view(&shown).bytes, screen->file);
    fflush(screen->file);
    text_buffer_release(&shown);
}

void screen_end_line(Screen *screen)
{
    if (screen->last && screen->last != '\n' && screen->last != '\r')
        screen_write(screen, TEXT("\n"));
    screen->last = 0;
}
