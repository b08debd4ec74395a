/* Counted strings. Users' text may hold NUL, so it travels as Text and never as a C string. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

/* Borrowed bytes. Print one with "%.*s" and TEXT_ARGUMENTS. */
typedef struct {
    const char *bytes;
    size_t length;
} Text;

#define TEXT(literal) ((Text){"" literal, sizeof(literal) - 1})
#define TEXT_ARGUMENTS(text) (int)(text).length, (text).bytes
#define TEXT_NOT_FOUND ((size_t)-1)

static inline Text text_of(const char *string)
{
    return (Text){string, strlen(string)};
}

static inline Text text_slice(Text text, size_t start, size_t end)
{
    return (Text){start ? text.bytes + start : text.bytes, end - start};
}

bool text_equal(Text a, Text b);
bool text_is(Text text, const char *string);
bool text_starts_with(Text text, Text prefix);
bool text_ends_with(Text text, Text suffix);

/* The offset of the first `needle` at or after `from`, or TEXT_NOT_FOUND. */
size_t text_find(Text text, Text needle, size_t from);

/* Owned, growable bytes, empty when zeroed. Once anything has been appended, a NUL follows them. */
typedef struct {
    char *bytes;
    size_t length;
    size_t capacity;
} TextBuffer;

void text_buffer_append(TextBuffer *buffer, Text text);
void text_buffer_append_string(TextBuffer *buffer, const char *string);
void text_buffer_append_byte(TextBuffer *buffer, char byte);
void text_buffer_format(TextBuffer *buffer, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Lengthens the buffer by `count` bytes and returns them, for the caller to fill. */
char *text_buffer_extend(TextBuffer *buffer, size_t count);
void text_buffer_truncate(TextBuffer *buffer, size_t length);
void text_buffer_release(TextBuffer *buffer);

/* Valid until the buffer next changes. Its bytes are never NULL. */
static inline Text text_buffer_view(const TextBuffer *buffer)
{
    return (Text){buffer->bytes ? buffer->bytes : "", buffer->length};
}
