/* The bounds of one render, and its output. */
#include <stdarg.h>
#include <stdio.h>

#include "tokenizer_proc/template/jinja/value.h"

enum {
    STEPS_MAX = 30 * 1000 * 1000,
    BYTES_PER_STEP = 16,
    DEPTH_MAX = 1000,
    MEMORY_BYTES_MAX = 512 << 20,
    OUTPUT_BYTES_MAX = 128 << 20,
};

void render_fail(Render *render, const char *format, ...)
{
    char message[sizeof render->error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    error_write(render->error, ERROR_BAD_REQUEST, "%s (line %d of the template)", message, render->line);
    longjmp(render->failure, 1);
}

void render_spend(Render *render, size_t steps)
{
    render->steps += steps;
    if (render->steps > STEPS_MAX)
        render_fail(render, "Rendering takes more than %d steps.", STEPS_MAX);
}

void render_spend_bytes(Render *render, size_t bytes)
{
    render_spend(render, 1 + bytes / BYTES_PER_STEP);
}

void render_descend(Render *render)
{
    render_spend(render, 1);
    if (++render->depth > DEPTH_MAX)
        render_fail(render, "Rendering nests more than %d deep.", DEPTH_MAX);
}

void render_ascend(Render *render)
{
    render->depth--;
}

void *render_allocate(Render *render, size_t count, size_t size)
{
    if (count > MEMORY_BYTES_MAX / size || render->arena.used_bytes + count * size > MEMORY_BYTES_MAX)
        render_fail(render, "Rendering takes more than %d MiB of memory.", MEMORY_BYTES_MAX >> 20);
    return arena_allocate(&render->arena, count, size);
}

void render_write(Render *render, Text text)
{
    if (render->out->length + text.length > OUTPUT_BYTES_MAX)
        render_fail(render, "The rendered text is longer than %d MiB.", OUTPUT_BYTES_MAX >> 20);
    text_buffer_append(render->out, text);
}

void render_write_repeated(Render *render, Text text, int64_t count)
{
    for (int64_t i = 0; i < count && text.length; i++) {
        render_spend(render, 1);
        render_write(render, text);
    }
}

Value render_take(Render *render, size_t start)
{
    Text written = text_slice(text_buffer_view(render->out), start, render->out->length);
    char *bytes = render_allocate(render, written.length + 1, 1);
    memcpy(bytes, written.bytes, written.length);
    text_buffer_truncate(render->out, start);
    return value_string((Text){bytes, written.length});
}
