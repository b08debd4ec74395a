#include "kernels/program.h"

#include "common/arena.h"
#include "common/arithmetic.h"
#include "common/error.h"
#include "common/memory.h"
#include "kernels/buffer_plan.h"
#include "kernels/op_activations.h"

#define NEVER SIZE_MAX

enum {
    ALIGNED_ROWS = TENSOR_ALIGNMENT / 2, /* so many rows of any activation end on an aligned address */
};

typedef struct {
    Tensor tensor; /* first, so that an op's pointer leads back here */
    size_t buffer; /* in Program.buffers; NEVER unless this is an activation */
    int32_t shard_count;

    /* In a half, a tensor that the head reads is some of the rows of the whole program's. */
    const Tensor *whole;
    int32_t first_row;
} RecordedTensor;

struct Program {
    Arena arena;
    ARRAY(Op) ops;
    ARRAY(RecordedTensor *) activations;
    ARRAY(PlannedBuffer) buffers; /* one for each activation */
    size_t first_head_op;
    int32_t rows; /* of one shard, in the part that is being recorded */
    int32_t forward_rows;
    int32_t shard_count;

    Program *halves[HALF_COUNT];
    size_t half_buffers[HALF_COUNT]; /* in `buffers`: the block that each half's activations take */
};

Program *program_create(int32_t rows)
{
    Program *program = NEW(Program);
    program->first_head_op = NEVER;
    program->rows = rows;
    program->shard_count = 1;
    return program;
}

void program_destroy(Program *program)
{
    if (!program)
        return;
    for (int32_t half = 0; half < HALF_COUNT; half++)
        program_destroy(program->halves[half]);
    arena_release(&program->arena);
    free(program->ops.items);
    free(program->activations.items);
    free(program->buffers.items);
    free(program);
}

static RecordedTensor *record_tensor(Program *program, DType dtype, int32_t rows, int32_t columns)
{
    RecordedTensor *recorded = ARENA_NEW(&program->arena, RecordedTensor);
    *recorded = (RecordedTensor){{.dtype = dtype, .rows = rows, .columns = columns}, .buffer = NEVER};
    return recorded;
}

Tensor *program_tensor(Program *program, DType dtype, int32_t rows, int32_t columns)
{
    return &record_tensor(program, dtype, rows, columns)->tensor;
}

const Tensor *program_activation(Program *program, DType dtype, int32_t columns)
{
    RecordedTensor *recorded = record_tensor(program, dtype, program->rows * program->shard_count, columns);
    recorded->buffer = program->buffers.count;
    recorded->shard_count = program->shard_count;
    array_push(&program->activations, recorded);
    array_push(&program->buffers, (PlannedBuffer){.bytes = tensor_bytes(&recorded->tensor), .first_op = NEVER});
    return &recorded->tensor;
}

static PlannedBuffer *buffer_of(Program *program, const Tensor *tensor)
{
    size_t index = tensor ? ((const RecordedTensor *)tensor)->buffer : NEVER;
    return index == NEVER ? NULL : &program->buffers.items[index];
}

/* Marks a tensor as alive during the op that is being added. */
static const Tensor *use(void *context, const Tensor *tensor)
{
    Program *program = context;
    PlannedBuffer *buffer = buffer_of(program, tensor);
    if (!buffer)
        return tensor;
    size_t op = program->ops.count;
    buffer->first_op = MIN(buffer->first_op, op);
    /* What the head reads of the forward pass must still be there for its next run. */
    bool feeds_head = buffer->first_op < program->first_head_op && op >= program->first_head_op;
    buffer->last_op = feeds_head ? NEVER : MAX(buffer->last_op, op);
    return tensor;
}

static void append(Program *program, Op op)
{
    op_visit_activations(&op, (ActivationVisitor){use, program});
    array_push(&program->ops, op);
}

void program_add(Program *program, Op op)
{
    op.label = arena_text(&program->arena, text_of(op.label)).bytes;
    op.spans_shards = program->shard_count > 1;
    append(program, op);
}

void program_span_shards(Program *program, int32_t shard_count)
{
    program->shard_count = shard_count;
}

void program_begin_head(Program *program, int32_t rows)
{
    CHECK(program->first_head_op == NEVER && program->shard_count == 1);
    program->forward_rows = program->rows;
    program->first_head_op = program->ops.count;
    program->rows = rows;
}

void program_keep(Program *program, const Tensor *activation)
{
    PlannedBuffer *buffer = buffer_of(program, activation);
    CHECK(buffer);
    buffer->last_op = NEVER;
}

OpList program_ops(const Program *program)
{
    return (OpList){program->ops.items, program->ops.count};
}

OpList program_forward(const Program *program)
{
    return (OpList){program->ops.items, MIN(program->first_head_op, program->ops.count)};
}

OpList program_head(const Program *program)
{
    size_t first = program_forward(program).count;
    return (OpList){program->ops.items + first, program->ops.count - first};
}

typedef struct {
    Program *whole;
    Program *half;
    int32_t first_row;
    const Tensor **copies; /* of the whole's activations, as far as they have been met */
} Copier;

static const Tensor *copy_activation(const Copier *copier, const RecordedTensor *original)
{
    const Tensor *tensor = &original->tensor;
    Program *half = copier->half;
    PlannedBuffer *buffer = buffer_of(copier->whole, tensor);
    if (buffer->last_op != NEVER) {
        program_span_shards(half, original->shard_count);
        return program_activation(half, tensor->dtype, tensor->columns);
    }
    buffer->bytes = MAX(buffer->bytes, (copier->first_row + half->rows) * tensor_row_bytes(tensor));
    RecordedTensor *part = record_tensor(half, tensor->dtype, half->rows, tensor->columns);
    part->whole = tensor;
    part->first_row = copier->first_row;
    array_push(&half->activations, part);
    return &part->tensor;
}

static const Tensor *find_copy(void *context, const Tensor *tensor)
{
    const Copier *copier = context;
    const RecordedTensor *original = (const RecordedTensor *)tensor;
    if (original->buffer == NEVER)
        return tensor;
    if (!copier->copies[original->buffer])
        copier->copies[original->buffer] = copy_activation(copier, original);
    return copier->copies[original->buffer];
}

static Program *copy_forward(Program *whole, int32_t half, int32_t rows, int32_t first_row)
{
    Copier copier = {whole, program_create(rows), first_row, NEW_ARRAY(const Tensor *, whole->buffers.count)};
    for (size_t i = 0; i < whole->first_head_op; i++) {
        Op op = whole->ops.items[i];
        op.half = (uint8_t)half;
        op_visit_activations(&op, (ActivationVisitor){find_copy, &copier});
        append(copier.half, op);
    }
    free(copier.copies);
    return copier.half;
}

int32_t program_split(Program *program)
{
    CHECK(program->first_head_op != NEVER && !program->halves[0]);
    int32_t rows = DIVIDE_UP(program->forward_rows, HALF_COUNT), stride = ROUND_UP(rows, ALIGNED_ROWS);
    for (int32_t half = 0; half < HALF_COUNT; half++) {
        program->halves[half] = copy_forward(program, half, rows, half * stride);
        /* A step is either split or not, so a half's block need only stay clear of what the head reads. */
        program->half_buffers[half] = program->buffers.count;
        array_push(&program->buffers, (PlannedBuffer){program_plan(program->halves[half]), program->first_head_op,
                                                      .last_op = program->first_head_op});
    }
    return stride;
}

OpList program_half(const Program *program, int32_t half)
{
    return program_forward(program->halves[half]);
}

size_t program_plan(Program *program)
{
    for (size_t i = 0; i < program->buffers.count; i++)
        CHECK(program->buffers.items[i].first_op != NEVER);
    return buffer_plan(program->buffers.items, program->buffers.count);
}

static void bind_activations(const Program *program, char *block)
{
    for (size_t i = 0; i < program->activations.count; i++) {
        RecordedTensor *recorded = program->activations.items[i];
        const Tensor *whole = recorded->whole;
        recorded->tensor.data = whole ? (char *)whole->data + recorded->first_row * tensor_row_bytes(whole)
                                      : block + program->buffers.items[recorded->buffer].offset;
    }
}

void program_bind(Program *program, void *block)
{
    bind_activations(program, block);
    for (int32_t half = 0; half < HALF_COUNT && program->halves[half]; half++)
        bind_activations(program->halves[half],
                         (char *)block + program->buffers.items[program->half_buffers[half]].offset);
}
