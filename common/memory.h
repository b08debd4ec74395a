/* Heap memory and growable arrays. Sizes are bounded where input arrives, so running out of memory aborts. */
#pragma once

#include <stddef.h>
#include <stdlib.h>

/* Zeroed, and never NULL. Release with free(). */
void *memory_allocate(size_t count, size_t size) __attribute__((returns_nonnull));
void *memory_resize(void *memory, size_t count, size_t size) __attribute__((returns_nonnull));
void *memory_copy(const void *source, size_t bytes) __attribute__((returns_nonnull));
char *string_copy(const char *string) __attribute__((returns_nonnull));
char *string_format(const char *format, ...) __attribute__((format(printf, 1, 2), returns_nonnull));

#define NEW(Type) ((Type *)memory_allocate(1, sizeof(Type)))
#define NEW_ARRAY(Type, count) ((Type *)memory_allocate(count, sizeof(Type)))
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* A growable array, empty when zeroed: `ARRAY(int32_t) pages = {0};`. Release it with free(pages.items).
 * The macros take a pointer to it and evaluate that more than once. */
#define ARRAY(Type)      \
    struct {             \
        Type *items;     \
        size_t count;    \
        size_t capacity; \
    }

void *array_grow(void *items, size_t *capacity, size_t needed, size_t size) __attribute__((returns_nonnull));

#define array_reserve(array, needed)                 \
    ((array)->items && (needed) <= (array)->capacity \
         ? (void)0                                   \
         : (void)((array)->items = array_grow((array)->items, &(array)->capacity, needed, sizeof *(array)->items)))
#define array_push(array, ...) \
    (array_reserve(array, (array)->count + 1), (void)((array)->items[(array)->count++] = (__VA_ARGS__)))
