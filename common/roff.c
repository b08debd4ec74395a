#include "common/roff.h"

void roff_append_line(TextBuffer *out, const char *text)
{
    static const char *const escapes[128] = {
        ['\\'] = "\\e",  ['-'] = "\\-",   ['\''] = "\\(aq", ['`'] = "\\(ga",
        ['~'] = "\\(ti", ['^'] = "\\(ha", ['\n'] = " ",
    };
    text_buffer_append_string(out, "\\&");
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        if (*at < 128 && escapes[*at])
            text_buffer_append_string(out, escapes[*at]);
        else
            text_buffer_append_byte(out, (char)*at);
    }
    text_buffer_append_byte(out, '\n');
}
