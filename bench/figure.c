#include "bench/figure.h"

#include <errno.h>
#include <libgen.h>
#include <math.h>
#include <stdio.h>
#include <strings.h>
#include <unistd.h>

#include "bench/axis.h"
#include "common/file.h"
#include "common/utf8.h"

/* In pixels. A font's own widths are not known here, so text is given room by its length. */
enum {
    WIDTH = 1080,
    MARGIN = 28,
    PANELS_LEFT = 84,
    PANEL_GAP = 52,
    PANEL_HEIGHT = 320,
    LEGEND_TOP = 88,
    LINE_HEIGHT = 22,
    CHARACTER_WIDTH = 8,
    TAG_CHARACTER_WIDTH = 7,
    TAG_HEIGHT = 11,
    MARKER_RADIUS = 5,
};

#define LATENCY_MIN_MS 1e-6

static const char *const titles[LATENCY_COUNT] = {[LATENCY_FIRST_TOKEN] = "Time to the first token",
                                                  [LATENCY_LATER_TOKEN] = "Time per later token",
                                                  [LATENCY_REQUEST] = "Time for the whole request"};

/* Shapes tell curves apart where colours cannot. The two counts have no common factor, so 28 curves all differ. */
static const char *const colours[] = {"#0a7682", "#c45a00", "#6b4fbb", "#b8255f", "#4d7c0f", "#1d5fc2", "#5b6470"};
static const char *const markers[] = {"m-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0z", "m-3.6-3.6h7.2v7.2h-7.2z",
                                      "m0-5l5 5l-5 5l-5-5z", "m0-5l4.7 8.5h-9.4z"};

typedef struct {
    double left, top, width, height;
} Box;

typedef struct {
    TextBuffer *out;
    const Curves *curves;
    Latency latency;
    Box box;
    Axis x, y;
    ARRAY(Box) taken; /* by markers and tags */
} Panel;

typedef struct {
    char text[64];
} Words;

/* Text */

static void append_escaped(TextBuffer *out, Text text)
{
    for (size_t at = 0; at < text.length;) {
        int32_t code_point;
        at += utf8_decode(text.bytes + at, text.length - at, &code_point);
        if (code_point == '<' || code_point == '>' || code_point == '&')
            text_buffer_format(out, "&#%d;", code_point);
        else /* XML has no way to write these */
            utf8_append(out, code_point < ' ' || (code_point | 1) == 0xffff ? UTF8_REPLACEMENT : code_point);
    }
}

static void draw_text(TextBuffer *out, double x, double y, const char *attributes, Text text)
{
    text_buffer_format(out, "<text x='%.1f' y='%.1f' %s>", x, y, attributes);
    append_escaped(out, text);
    text_buffer_append_string(out, "</text>\n");
}

static Words duration_words(double ms)
{
    Words words;
    snprintf(words.text, sizeof words.text, ms < 1000 ? "%.4g ms" : "%.4g s", ms < 1000 ? ms : ms / 1000);
    return words;
}

static Words load_words(const CurvePoint *point)
{
    Words words = {"all"};
    if (!isnan(point->rate_limit) && !isnan(point->concurrency_limit))
        snprintf(words.text, sizeof words.text, "%g at %g/s", point->concurrency_limit, point->rate_limit);
    else if (!isnan(point->rate_limit))
        snprintf(words.text, sizeof words.text, "%g/s", point->rate_limit);
    else if (!isnan(point->concurrency_limit))
        snprintf(words.text, sizeof words.text, "%g", point->concurrency_limit);
    return words;
}

/* Panels */

static const char *colour_of(size_t curve)
{
    return colours[curve % COUNT_OF(colours)];
}

/* Leaves the element open. */
static void begin_marker(TextBuffer *out, size_t curve, double x, double y, bool is_hollow)
{
    text_buffer_format(out, "<path d='M%.1f %.1f%s' stroke='%s' stroke-width='1.5' fill='%s'", x, y,
                       markers[curve % COUNT_OF(markers)], colour_of(curve), is_hollow ? "#fff" : colour_of(curve));
}

static bool is_measured(const CurvePoint *point, Latency latency)
{
    return point->median_ms[latency] >= LATENCY_MIN_MS;
}

static double tail_ms(const CurvePoint *point, Latency latency)
{
    return fmax(point->median_ms[latency], point->p99_ms[latency]);
}

static double x_of(const Panel *panel, double ms)
{
    return panel->box.left + panel->box.width * axis_share(&panel->x, ms);
}

static double y_of(const Panel *panel, double tokens_per_second)
{
    return panel->box.top + panel->box.height * (1 - axis_share(&panel->y, tokens_per_second));
}

static void draw_axes(const Panel *panel, bool is_first)
{
    TextBuffer *out = panel->out;
    const Box *box = &panel->box;
    double bottom = box->top + box->height;
    for (size_t i = 0; i < panel->x.tick_count; i++) {
        double x = x_of(panel, panel->x.ticks[i]);
        text_buffer_format(out, "<path d='M%.1f %.1fV%.1f' stroke='#e3e9eb'/>\n", x, box->top, bottom);
        draw_text(out, x, bottom + 18, "class='x-tick' font-size='10' text-anchor='middle'",
                  text_of(duration_words(panel->x.ticks[i]).text));
    }
    for (size_t i = 0; i < panel->y.tick_count; i++) {
        double y = y_of(panel, panel->y.ticks[i]);
        text_buffer_format(out, "<path d='M%.1f %.1fh%.1f' stroke='%s'/>\n", box->left, y, box->width,
                           i ? "#e3e9eb" : "#8fa1a8");
        if (is_first)
            text_buffer_format(out,
                               "<text x='%.1f' y='%.1f' dy='4' class='y-tick' font-size='10' text-anchor='end'>"
                               "%.10g</text>\n",
                               box->left - 8, y, panel->y.ticks[i]);
    }
    draw_text(out, box->left + box->width / 2, bottom + 42, "fill='#15242a' text-anchor='middle'",
              text_of(titles[panel->latency]));
}

static void draw_line(const Panel *panel, size_t number)
{
    const Curve *curve = &panel->curves->all.items[number];
    text_buffer_format(panel->out,
                       "<polyline fill='none' stroke='%s' stroke-width='2' stroke-linejoin='round' points='",
                       colour_of(number));
    for (size_t i = 0; i < curve->points.count; i++) {
        const CurvePoint *point = &curve->points.items[i];
        if (is_measured(point, panel->latency))
            text_buffer_format(panel->out, "%.1f,%.1f ", x_of(panel, point->median_ms[panel->latency]),
                               y_of(panel, point->tokens_per_second));
    }
    text_buffer_append_string(panel->out, "'/>\n");
}

static void draw_point(Panel *panel, size_t number, const CurvePoint *point)
{
    TextBuffer *out = panel->out;
    double median = point->median_ms[panel->latency], tail = tail_ms(point, panel->latency);
    double x = x_of(panel, median), y = y_of(panel, point->tokens_per_second);
    text_buffer_format(out, "<path class='tail' d='M%.1f %.1fH%.1fm0-3v6' stroke='%s' stroke-opacity='.45'/>\n", x, y,
                       x_of(panel, tail), colour_of(number));
    begin_marker(out, number, x, y, point->failed > 0);
    text_buffer_append_string(out, " class='run'><title>");
    append_escaped(out, panel->curves->all.items[number].label);
    text_buffer_format(out, ", load %s: %.1f tokens/s, median %s, p99 %s, %.0f failed</title></path>\n",
                       load_words(point).text, point->tokens_per_second, duration_words(median).text,
                       duration_words(tail).text, point->failed);
    array_push(&panel->taken, (Box){x - MARKER_RADIUS, y - MARKER_RADIUS, 2 * MARKER_RADIUS, 2 * MARKER_RADIUS});
}

static bool is_free(const Panel *panel, Box box)
{
    for (size_t i = 0; i < panel->taken.count; i++) {
        Box other = panel->taken.items[i];
        if (box.left < other.left + other.width && other.left < box.left + box.width &&
            box.top < other.top + other.height && other.top < box.top + box.height)
            return false;
    }
    return box.left >= panel->box.left && box.left + box.width <= panel->box.left + panel->box.width + MARGIN;
}

/* Names the run's load at the first free corner of its marker, or nowhere. */
static void draw_tag(Panel *panel, size_t number, const CurvePoint *point)
{
    Words load = load_words(point);
    double x = x_of(panel, point->median_ms[panel->latency]), y = y_of(panel, point->tokens_per_second);
    double width = (double)strlen(load.text) * TAG_CHARACTER_WIDTH, gap = MARKER_RADIUS + 1;
    for (int corner = 0; corner < 4; corner++) {
        bool is_left = corner % 2 == 0, is_above = corner == 0 || corner == 3;
        Box box = {is_left ? x - gap - width : x + gap, is_above ? y - 2 - TAG_HEIGHT : y + 2, width, TAG_HEIGHT};
        if (!is_free(panel, box))
            continue;
        array_push(&panel->taken, box);
        text_buffer_format(panel->out, "<text x='%.1f' y='%.1f' font-size='11' text-anchor='%s' fill='%s'>%s</text>\n",
                           is_left ? box.left + width : box.left, box.top + TAG_HEIGHT - 1, is_left ? "end" : "start",
                           colour_of(number), load.text);
        return;
    }
}

static void draw_each_point(Panel *panel, void (*draw)(Panel *, size_t, const CurvePoint *))
{
    for (size_t number = 0; number < panel->curves->all.count; number++) {
        const Curve *curve = &panel->curves->all.items[number];
        for (size_t i = 0; i < curve->points.count; i++)
            if (is_measured(&curve->points.items[i], panel->latency))
                draw(panel, number, &curve->points.items[i]);
    }
}

static void draw_panel(Panel panel, bool is_first)
{
    text_buffer_append_string(panel.out, "<g class='panel'>\n");
    draw_axes(&panel, is_first);
    for (size_t number = 0; number < panel.curves->all.count; number++)
        draw_line(&panel, number);
    draw_each_point(&panel, draw_point);
    text_buffer_append_string(panel.out, "<g stroke='#fff' stroke-width='3' paint-order='stroke'>\n");
    draw_each_point(&panel, draw_tag);
    text_buffer_append_string(panel.out, "</g></g>\n");
    free(panel.taken.items);
}

/* The whole */

typedef struct {
    double lowest_ms[LATENCY_COUNT];
    double highest_ms[LATENCY_COUNT]; /* 0 if no run has that latency */
    int panel_count;
    double tokens_per_second_max;
    double completed, failed, input_tokens, output_tokens;
} Survey;

static void survey_point(Survey *survey, const CurvePoint *point)
{
    for (Latency latency = 0; latency < LATENCY_COUNT; latency++) {
        if (!is_measured(point, latency))
            continue;
        bool is_first = survey->highest_ms[latency] == 0;
        survey->panel_count += is_first;
        survey->lowest_ms[latency] = fmin(is_first ? INFINITY : survey->lowest_ms[latency], point->median_ms[latency]);
        survey->highest_ms[latency] = fmax(survey->highest_ms[latency], tail_ms(point, latency));
    }
    survey->tokens_per_second_max = fmax(survey->tokens_per_second_max, point->tokens_per_second);
    survey->completed += point->completed;
    survey->failed += point->failed;
    survey->input_tokens += point->input_tokens;
    survey->output_tokens += point->output_tokens;
}

/* Returns the y of its last line. */
static double draw_heading(TextBuffer *out, const Curves *curves, const Survey *survey)
{
    draw_text(out, MARGIN, 38, "font-size='18' font-weight='600' fill='#15242a'", TEXT("Throughput against latency"));
    text_buffer_format(out,
                       "<text x='%d' y='60'>The mean request has %.0f tokens in and %.0f out. Up and to the left is "
                       "better.</text>\n",
                       MARGIN, survey->input_tokens / survey->completed, survey->output_tokens / survey->completed);
    double x = MARGIN, y = LEGEND_TOP;
    for (size_t number = 0; number < curves->all.count; number++) {
        Text label = curves->all.items[number].label;
        double width = 48 + (double)utf8_count(label) * CHARACTER_WIDTH;
        if (x > MARGIN && x + width > WIDTH - MARGIN) {
            x = MARGIN;
            y += LINE_HEIGHT;
        }
        text_buffer_format(out, "<path d='M%.1f %.1fh22' stroke='%s' stroke-width='2'/>\n", x, y, colour_of(number));
        begin_marker(out, number, x + 11, y, false);
        text_buffer_append_string(out, "/>\n");
        draw_text(out, x + 29, y + 4.5, "class='legend' fill='#15242a'", label);
        x += width;
    }
    return y;
}

/* Returns the height. */
static double draw_figure(TextBuffer *out, const Curves *curves, const Survey *survey)
{
    int span = WIDTH - PANELS_LEFT - MARGIN - PANEL_GAP * (survey->panel_count - 1);
    Box box = {PANELS_LEFT, draw_heading(out, curves, survey) + 32, (double)span / survey->panel_count, PANEL_HEIGHT};
    text_buffer_format(out,
                       "<text transform='translate(%d %.1f) rotate(-90)' fill='#15242a' text-anchor='middle'>"
                       "Output tokens a second</text>\n",
                       MARGIN + 4, box.top + box.height / 2);
    for (Latency latency = 0; latency < LATENCY_COUNT; latency++) {
        if (survey->highest_ms[latency] == 0)
            continue;
        draw_panel((Panel){out, curves, latency, box,
                           .x = axis_logarithmic(survey->lowest_ms[latency], survey->highest_ms[latency]),
                           .y = axis_from_zero(survey->tokens_per_second_max)},
                   box.left == PANELS_LEFT);
        box.left += box.width + PANEL_GAP;
    }
    double y = box.top + box.height + 74;
    text_buffer_format(out,
                       "<text x='%d' y='%.1f' font-size='11'>A marker is a run's median, and its whisker ends at the "
                       "99th percentile. Beside it is the limit on requests in flight, or their rate.%s</text>\n",
                       MARGIN, y, survey->failed > 0 ? " Hollow: some requests failed." : "");
    return y + LINE_HEIGHT;
}

bool figure_check_path(const char *path, Error *error)
{
    const char *extension = strrchr(path, '.');
    if (!extension || strcasecmp(extension, ".svg") != 0)
        return error_set(error, ERROR_BAD_REQUEST, "--plot writes SVG, so its name must end in .svg, got \"%s\".",
                         path);
    char *copy = string_copy(path);
    bool ok = access(dirname(copy), W_OK) == 0 ||
              error_set(error, ERROR_SYSTEM, "Cannot write %s: %s.", path, strerror(errno));
    free(copy);
    return ok;
}

bool figure_write(const Curves *curves, const char *path, Error *error)
{
    Survey survey = {0};
    for (size_t number = 0; number < curves->all.count; number++)
        for (size_t i = 0; i < curves->all.items[number].points.count; i++)
            survey_point(&survey, &curves->all.items[number].points.items[i]);
    if (!survey.panel_count)
        return error_set(error, ERROR_BAD_REQUEST,
                         "There is nothing to plot: no run of `sluice bench serve` has a successful request.");
    TextBuffer body = {0}, file = {0};
    double height = draw_figure(&body, curves, &survey);
    text_buffer_format(&file,
                       "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%.0f' viewBox='0 0 %d %.0f' "
                       "font-family='Inter, Helvetica, Arial, sans-serif' font-size='13' fill='#566a72'>\n"
                       "<title>Throughput against latency</title>\n"
                       "<rect width='100%%' height='100%%' fill='#fff'/>\n%s</svg>\n",
                       WIDTH, height, WIDTH, height, body.bytes);
    bool ok = file_replace(path, text_buffer_view(&file), error);
    text_buffer_release(&body);
    text_buffer_release(&file);
    return ok;
}
