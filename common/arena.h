/* Memory that is released all at once: one arena for a request, one for a step. Empty when zeroed. */
#pragma once

#include <stddef.h>

#include "common/text.h"

typedef struct ArenaBlock ArenaBlock;

typedef struct {
    ArenaBlock *newest;
    size_t used_bytes; /* handed out since the last reset */
} Arena;

/* Zeroed, aligned for any type, never NULL. */
void *arena_allocate(Arena *arena, size_t count, size_t size) __attribute__((returns_nonnull));
void *arena_copy(Arena *arena, const void *source, size_t bytes) __attribute__((returns_nonnull));

/* The copy is followed by a NUL. */
Text arena_text(Arena *arena, Text text);
char *arena_format(Arena *arena, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Forgets every allocation but keeps the newest block, so a steady loop stops calling malloc. */
void arena_reset(Arena *arena);
void arena_release(Arena *arena);

#define ARENA_NEW(arena, Type) ((Type *)arena_allocate(arena, 1, sizeof(Type)))
#define ARENA_ARRAY(arena, Type, count) ((Type *)arena_allocate(arena, count, sizeof(Type)))
