#include "kernels/program.h"

#include "common/arena.h"
#include "common/arithmetic.h"
#include "common/error.h"
#include "common/memory.h"
#include "kernels/buffer_plan.h"

#define NEVER SIZE_MAX

typedef struct {
    Tensor tensor; /* first, so that an op's pointer leads back here */
    size_t buffer; /* in Program.buffers; NEVER unless this is an activation */
} RecordedTensor;

struct Program {
    Arena arena;
    ARRAY(Op) ops;
    ARRAY(RecordedTensor *) activations;
    ARRAY(PlannedBuffer) buffers; /* one for each activation */
    size_t first_head_op;
    int32_t rows;
};

Program *program_create(int32_t rows)
{
    Program *program = NEW(Program);
    program->first_head_op = NEVER;
    program->rows = rows;
    return program;
}

void program_destroy(Program *program)
{
    if (!program)
        return;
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
    RecordedTensor *recorded = record_tensor(program, dtype, program->rows, columns);
    recorded->buffer = program->buffers.count;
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
static void use(Program *program, const Tensor *tensor)
{
    PlannedBuffer *buffer = buffer_of(program, tensor);
    if (!buffer)
        return;
    size_t op = program->ops.count;
    buffer->first_op = MIN(buffer->first_op, op);
    /* What the head reads of the forward pass must still be there for its next run. */
    bool feeds_head = buffer->first_op < program->first_head_op && op >= program->first_head_op;
    buffer->last_op = feeds_head ? NEVER : MAX(buffer->last_op, op);
}

static void use_normed(Program *program, const Normed *normed)
{
    use(program, normed->values);
    use(program, normed->squares);
}

static void use_update(Program *program, const ResidualUpdate *update)
{
    use(program, update->residual);
    use_normed(program, &update->out);
}

static void use_activations(Program *program, const Op *op)
{
    switch (op->kind) {
    case OP_ROPE_ANGLES:
        use(program, op->rope_angles.out);
        break;
    case OP_EMBED:
        use(program, op->embed.out);
        break;
    case OP_ADD_NORM:
        use(program, op->add_norm.addend);
        use_update(program, &op->add_norm.update);
        break;
    case OP_LINEAR:
        use_normed(program, &op->linear.in);
        use(program, op->linear.out);
        use_update(program, &op->linear.update);
        break;
    case OP_EXPERTS:
        use_normed(program, &op->experts.in);
        use(program, op->experts.logits);
        use(program, op->experts.addend);
        use(program, op->experts.out);
        use_update(program, &op->experts.update);
        break;
    case OP_ATTENTION:
        use(program, op->attention.qkv);
        use(program, op->attention.rope_angles);
        use(program, op->attention.out);
        break;
    case OP_SELECT_ROWS:
        use(program, op->select_rows.residual);
        use(program, op->select_rows.out);
        break;
    case OP_SAMPLE:
        use(program, op->sample.logits);
        break;
    case OP_ALL_REDUCE:
        use(program, op->all_reduce);
        break;
    case OP_ALL_GATHER:
        use(program, op->all_gather.in);
        use(program, op->all_gather.out);
        break;
    case OP_BEGIN_STEP:
    case OP_PLAN_ATTENTION:
    case OP_KIND_COUNT:
        break;
    }
}

void program_add(Program *program, Op op)
{
    op.label = arena_text(&program->arena, text_of(op.label)).bytes;
    use_activations(program, &op);
    array_push(&program->ops, op);
}

void program_begin_head(Program *program, int32_t rows)
{
    CHECK(program->first_head_op == NEVER);
    program->first_head_op = program->ops.count;
    program->rows = rows;
}

void program_keep(Program *program, const Tensor *activation)
{
    PlannedBuffer *buffer = buffer_of(program, activation);
    CHECK(buffer);
    buffer->last_op = NEVER;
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

size_t program_plan(Program *program)
{
    for (size_t i = 0; i < program->buffers.count; i++)
        CHECK(program->buffers.items[i].first_op != NEVER);
    return buffer_plan(program->buffers.items, program->buffers.count);
}

void program_bind(Program *program, void *block)
{
    for (size_t i = 0; i < program->activations.count; i++)
        program->activations.items[i]->tensor.data = (char *)block + program->buffers.items[i].offset;
}
