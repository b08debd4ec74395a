/* Shows text that someone else wrote, so that it cannot steer the terminal. Tabs and line ends pass, a CR or a CRLF is
 * a newline, and every other control character is spelled out, as \x1b. */
#pragma once

#include <stdio.h>

#include "common/text.h"

/* Screen screen = {.file = stdout}; */
typedef struct {
    FILE *file;
    int last; /* the character written last, or 0 */
} Screen;

/* `text` is whole characters; broken ones become U+FFFD. Flushes. A failure is left in the file's error flag. */
void screen_write(Screen *screen, Text text);
/* Writes a newline, unless the line is empty. */
void screen_end_line(Screen *screen);
