#include "common/progress.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "common/arithmetic.h"
#include "common/clock.h"
#include "common/text.h"

#define ERASE_REST_OF_LINE "\033[K"

enum {
    REDRAW_MS = 100,
    BAR_COLUMNS_MAX = 30,
    DEFAULT_COLUMNS = 80,
};

void progress_start(Progress *progress, const char *label, ProgressUnit unit, int64_t done, int64_t total)
{
    const char *terminal = getenv("TERM");
    *progress = (Progress){
        .unit = unit,
        .total = total,
        .done_at_start = done,
        .start_ns = clock_now_ns(),
        .is_shown = total > 0 && isatty(STDERR_FILENO) && !(terminal && strcmp(terminal, "dumb") == 0),
    };
    /* A label may be a name that a server chose, which must not steer the terminal. */
    for (size_t i = 0; label[i] && i < sizeof progress->label - 1; i++)
        progress->label[i] = label[i] >= ' ' && label[i] <= '~' ? label[i] : '?';
    progress_update(progress, done);
}

static void append_figures(const Progress *progress, int64_t done, TextBuffer *line)
{
    double seconds = clock_seconds_since(progress->start_ns);
    double rate = seconds > 0 ? (double)(done - progress->done_at_start) / seconds : 0;
    text_buffer_format(line, " %3.0f%%  ", 100.0 * (double)done / (double)progress->total);
    if (progress->unit == PROGRESS_BYTES)
        text_buffer_format(line, "%.1f/%.1f MB  %.1f MB/s", (double)done / 1e6, (double)progress->total / 1e6,
                           rate / 1e6);
    else
        text_buffer_format(line, "%lld/%lld  %.1f/s", (long long)done, (long long)progress->total, rate);
    if (rate > 0) {
        long long left = (long long)((double)(progress->total - done) / rate);
        text_buffer_format(line, "  %lld:%02lld left", left / 60, left % 60);
    }
}

static int terminal_columns(void)
{
    struct winsize size;
    return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col : DEFAULT_COLUMNS;
}

void progress_update(Progress *progress, int64_t done)
{
    if (!progress->is_shown || clock_now_ns() < progress->next_draw_ns)
        return;
    progress->next_draw_ns = clock_now_ns() + REDRAW_MS * NS_PER_MS;
    done = MIN(done, progress->total);

    const int figure_columns = 52;
    int columns = terminal_columns() - 1; /* a line that wraps cannot be drawn over */
    int width = MIN(BAR_COLUMNS_MAX, columns - (int)strlen(progress->label) - figure_columns);
    TextBuffer line = {0};
    text_buffer_append_string(&line, progress->label);
    if (width > 0) {
        text_buffer_append_string(&line, " [");
        for (int i = 0; i < width; i++)
            text_buffer_append_byte(&line, i < width * done / progress->total ? '#' : '.');
        text_buffer_append_byte(&line, ']');
    }
    append_figures(progress, done, &line);
    fprintf(stderr, "\r%.*s" ERASE_REST_OF_LINE, columns, line.bytes);
    text_buffer_release(&line);
}

bool progress_is_shown(const Progress *progress)
{
    return progress->is_shown;
}

void progress_erase(Progress *progress)
{
    if (progress->is_shown)
        fputs("\r" ERASE_REST_OF_LINE, stderr);
    progress->next_draw_ns = 0;
}

void progress_finish(Progress *progress)
{
    progress_erase(progress);
    progress->is_shown = false;
}
