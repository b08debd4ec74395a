#include "common/memory.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/log.h"

static void *require(void *memory, size_t count, size_t size)
{
    if (memory)
        return memory;
    log_error("Out of host memory while allocating %zu items of %zu bytes.", count, size);
    abort();
}

void *memory_allocate(size_t count, size_t size)
{
    return require(calloc(count ? count : 1, size ? size : 1), count, size);
}

void *memory_resize(void *memory, size_t count, size_t size)
{
    return require(reallocarray(memory, count ? count : 1, size ? size : 1), count, size);
}

void *memory_copy(const void *source, size_t bytes)
{
    void *copy = memory_resize(NULL, bytes, 1);
    return bytes ? memcpy(copy, source, bytes) : copy;
}

char *string_copy(const char *string)
{
    return memory_copy(string, strlen(string) + 1);
}

char *string_format(const char *format, ...)
{
    char *string;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&string, format, arguments);
    va_end(arguments);
    return require(length < 0 ? NULL : string, strlen(format), 1);
}

void *array_grow(void *items, size_t *capacity, size_t needed, size_t size)
{
    size_t doubled = *capacity ? 2 * *capacity : 8;
    *capacity = doubled > needed ? doubled : needed;
    return memory_resize(items, *capacity, size);
}
