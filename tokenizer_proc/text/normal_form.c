#include "tokenizer_proc/text/normal_form.h"

#include <utf8proc.h>

#include "common/error.h"
#include "common/memory.h"
#include "common/utf8.h"

enum {
    DECOMPOSITION_MAX = 18, /* U+FDFA */
    CHARACTER_BITS = 21,
    CLASS_SHIFT = 56,
};

typedef struct {
    utf8proc_option_t options;
    ARRAY(int32_t) characters;
    ARRAY(uint64_t) marks; /* combining class, position and character, so that sorting them is stable */
} Workspace;

static uint64_t combining_class(int32_t character)
{
    return (uint64_t)utf8proc_get_property(character)->combining_class;
}

static int compare_marks(const void *a, const void *b)
{
    uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

/* utf8proc orders marks by swapping neighbours, which takes quadratic time on a long run. */
static void flush_marks(Workspace *work)
{
    if (work->marks.count > 1)
        qsort(work->marks.items, work->marks.count, sizeof *work->marks.items, compare_marks);
    for (size_t i = 0; i < work->marks.count; i++)
        array_push(&work->characters, (int32_t)(work->marks.items[i] & ((1 << CHARACTER_BITS) - 1)));
    work->marks.count = 0;
}

static void decompose(Workspace *work, int32_t character)
{
    int32_t parts[DECOMPOSITION_MAX];
    utf8proc_ssize_t count = utf8proc_decompose_char(character, parts, DECOMPOSITION_MAX, work->options, NULL);
    CHECK(count >= 0 && count <= DECOMPOSITION_MAX);
    for (utf8proc_ssize_t i = 0; i < count; i++) {
        uint64_t class = combining_class(parts[i]);
        if (class) {
            uint64_t mark = class << CLASS_SHIFT | (uint64_t)work->marks.count << CHARACTER_BITS | (uint64_t)parts[i];
            array_push(&work->marks, mark);
        } else {
            flush_marks(work);
            array_push(&work->characters, parts[i]);
        }
    }
}

static void append_run(Workspace *work, Text run, TextBuffer *out)
{
    work->characters.count = 0;
    for (size_t at = 0; at < run.length;) {
        int32_t character;
        at += utf8_decode(run.bytes + at, run.length - at, &character);
        decompose(work, character);
    }
    flush_marks(work);
    utf8proc_ssize_t count =
        utf8proc_normalize_utf32(work->characters.items, (utf8proc_ssize_t)work->characters.count, work->options);
    for (size_t i = 0; i < work->characters.count && (utf8proc_ssize_t)i < count; i++)
        utf8_append(out, work->characters.items[i]);
}

static size_t skip_while(Text text, size_t at, bool is_ascii)
{
    while (at < text.length && ((unsigned char)text.bytes[at] < 0x80) == is_ascii)
        at++;
    return at;
}

void normal_form_append(NormalForm form, Text text, TextBuffer *out)
{
    Workspace work = {.options = UTF8PROC_STABLE | (form.composes ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                                 (form.is_compatible ? UTF8PROC_COMPAT : 0)};
    for (size_t at = 0; at < text.length;) {
        /* ASCII is the same in every form, except that its last letter may take the marks that follow. */
        size_t ascii_end = skip_while(text, at, true);
        size_t end = skip_while(text, ascii_end, false);
        size_t start = ascii_end > at && end > ascii_end ? ascii_end - 1 : ascii_end;
        text_buffer_append(out, text_slice(text, at, start));
        if (start < end)
            append_run(&work, text_slice(text, start, end), out);
        at = end;
    }
    free(work.characters.items);
    free(work.marks.items);
}
