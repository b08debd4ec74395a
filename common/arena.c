#include "common/arena.h"

#include <sanitizer/asan_interface.h>
#include <stdalign.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "common/arithmetic.h"
#include "common/error.h"
#include "common/memory.h"

enum {
    BLOCK_BYTES_MIN = 4 << 10,
    BLOCK_GROWTH_BYTES_MAX = 4 << 20,
};

struct ArenaBlock {
    ArenaBlock *older;
    size_t capacity;
    size_t used;
    alignas(max_align_t) char bytes[];
};

static ArenaBlock *add_block(Arena *arena, size_t needed)
{
    size_t grown = arena->newest ? MIN(2 * arena->newest->capacity, BLOCK_GROWTH_BYTES_MAX) : BLOCK_BYTES_MIN;
    size_t capacity = MAX(grown, needed);
    ArenaBlock *block = memory_resize(NULL, 1, sizeof *block + capacity);
    *block = (ArenaBlock){.older = arena->newest, .capacity = capacity};
    ASAN_POISON_MEMORY_REGION(block->bytes, capacity);
    return arena->newest = block;
}

void *arena_allocate(Arena *arena, size_t count, size_t size)
{
    size_t bytes;
    CHECK(!__builtin_mul_overflow(count, size, &bytes) && bytes < SIZE_MAX / 2);
    size_t padded = ROUND_UP(bytes, alignof(max_align_t));
    ArenaBlock *block = arena->newest;
    if (!block || block->capacity - block->used < padded)
        block = add_block(arena, padded);

    char *memory = block->bytes + block->used;
    block->used += padded;
    arena->used_bytes += padded;
    ASAN_UNPOISON_MEMORY_REGION(memory, bytes);
    return memset(memory, 0, bytes);
}

void *arena_copy(Arena *arena, const void *source, size_t bytes)
{
    void *copy = arena_allocate(arena, bytes, 1);
    return bytes ? memcpy(copy, source, bytes) : copy;
}

Text arena_text(Arena *arena, Text text)
{
    char *copy = arena_allocate(arena, text.length + 1, 1);
    if (text.length)
        memcpy(copy, text.bytes, text.length);
    return (Text){copy, text.length};
}

char *arena_format(Arena *arena, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);

    char *string = arena_allocate(arena, size, 1);
    va_start(arguments, format);
    vsnprintf(string, size, format, arguments);
    va_end(arguments);
    return string;
}

static void free_blocks(ArenaBlock *block)
{
    while (block) {
        ArenaBlock *older = block->older;
        free(block);
        block = older;
    }
}

void arena_reset(Arena *arena)
{
    ArenaBlock *kept = arena->newest;
    if (!kept)
        return;
    free_blocks(kept->older);
    kept->older = NULL;
    kept->used = 0;
    ASAN_POISON_MEMORY_REGION(kept->bytes, kept->capacity);
    arena->used_bytes = 0;
}

void arena_release(Arena *arena)
{
    free_blocks(arena->newest);
    *arena = (Arena){0};
}
