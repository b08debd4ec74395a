#include "tp_worker/models/builder.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/arithmetic.h"

void builder_begin_half(Builder *b, bool is_mlp)
{
    const ModelPlacement *placement = &b->placement;
    b->is_in_mlp = is_mlp;
    b->rank_count = is_mlp ? placement->rank_count : placement->rank_count / placement->shard_count;
    b->rank = placement->rank % b->rank_count;
    program_span_shards(b->model->program, is_mlp ? placement->shard_count : 1);
}

void builder_start(Builder *b)
{
    b->placement.shard_count = MAX(b->placement.shard_count, 1);
    builder_begin_half(b, false);
}

void builder_enter(Builder *b, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(b->scope, sizeof b->scope, format, arguments);
    va_end(arguments);
    CHECK(length < (int)sizeof b->scope);
}

void builder_leave(Builder *b)
{
    b->scope[0] = '\0';
}

const char *builder_name(Builder *b, const char *name, const char *suffix)
{
    return arena_format(&b->model->manifest.arena, "%s%s%s", b->scope, name, suffix);
}

void add_op(Builder *b, Op op)
{
    op.is_draft = b->placement.is_draft;
    program_add(b->model->program, op);
}

const Tensor *new_rows(Builder *b, int32_t width)
{
    return program_activation(b->model->program, b->placement.activation_dtype, width);
}

const Tensor *new_wide_rows(Builder *b, int32_t width)
{
    return program_activation(b->model->program, DTYPE_F32, width);
}
