#include "common/text.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/error.h"
#include "common/memory.h"

bool text_equal(Text a, Text b)
{
    return a.length == b.length && (a.length == 0 || memcmp(a.bytes, b.bytes, a.length) == 0);
}

bool text_is(Text text, const char *string)
{
    return text_equal(text, text_of(string));
}

bool text_starts_with(Text text, Text prefix)
{
    return text.length >= prefix.length && text_equal(text_slice(text, 0, prefix.length), prefix);
}

bool text_ends_with(Text text, Text suffix)
{
    return text.length >= suffix.length &&
           text_equal(text_slice(text, text.length - suffix.length, text.length), suffix);
}

size_t text_find(Text text, Text needle, size_t from)
{
    if (from > text.length || needle.length > text.length - from)
        return TEXT_NOT_FOUND;
    if (needle.length == 0)
        return from;
    const char *found = memmem(text.bytes + from, text.length - from, needle.bytes, needle.length);
    return found ? (size_t)(found - text.bytes) : TEXT_NOT_FOUND;
}

char *text_buffer_extend(TextBuffer *buffer, size_t count)
{
    size_t start = buffer->length;
    if (count >= buffer->capacity - start)
        buffer->bytes = array_grow(buffer->bytes, &buffer->capacity, start + count + 1, 1);
    buffer->length += count;
    buffer->bytes[buffer->length] = '\0';
    return buffer->bytes + start;
}

void text_buffer_append(TextBuffer *buffer, Text text)
{
    char *end = text_buffer_extend(buffer, text.length);
    if (text.length)
        memcpy(end, text.bytes, text.length);
}

void text_buffer_append_string(TextBuffer *buffer, const char *string)
{
    text_buffer_append(buffer, text_of(string));
}

void text_buffer_append_byte(TextBuffer *buffer, char byte)
{
    *text_buffer_extend(buffer, 1) = byte;
}

void text_buffer_format(TextBuffer *buffer, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    size_t length = (size_t)vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);

    va_start(arguments, format);
    vsnprintf(text_buffer_extend(buffer, length), length + 1, format, arguments);
    va_end(arguments);
}

void text_buffer_truncate(TextBuffer *buffer, size_t length)
{
    CHECK(length <= buffer->length);
    buffer->length = length;
    if (buffer->bytes)
        buffer->bytes[length] = '\0';
}

void text_buffer_release(TextBuffer *buffer)
{
    free(buffer->bytes);
    *buffer = (TextBuffer){0};
}
