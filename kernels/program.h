/* A recording of ops, and the tensors that they name.
 *
 * It has two parts: the forward pass, which runs once a step, and the head, which may then run several times.
 * Activations live in one block, where they share memory by lifetime. Every other tensor is given memory by whoever
 * asked for it. */
#pragma once

#include "kernels/ops.h"

typedef struct Program Program;

/* Activations of the forward pass have `rows` rows. */
Program *program_create(int32_t rows);
void program_destroy(Program *program);

Tensor *program_tensor(Program *program, DType dtype, int32_t rows, int32_t columns);
const Tensor *program_activation(Program *program, DType dtype, int32_t columns);

/* Every tensor of `op` must be this program's. The label is copied. */
void program_add(Program *program, Op op);
/* Later activations and ops have the rows of this many shards. With 1, they are the shard's own again. */
void program_span_shards(Program *program, int32_t shard_count);
/* Ends the forward pass. Later activations have `rows` rows. */
void program_begin_head(Program *program, int32_t rows);
/* Lets the host read an activation after the head has run. */
void program_keep(Program *program, const Tensor *activation);

/* Valid until the next op is added. */
OpList program_forward(const Program *program);
OpList program_head(const Program *program);
OpList program_ops(const Program *program); /* both */

/* Once all ops are added: copies the forward pass twice, for steps that are split in two. Each half takes up to half
 * of the rows, rounded up, and shares no activation's memory with the other. The head finds the second half's rows
 * from the one returned on. */
int32_t program_split(Program *program);
OpList program_half(const Program *program, int32_t half);

/* Once all ops are added: returns the size of the block that program_bind takes. */
size_t program_plan(Program *program);
void program_bind(Program *program, void *block);
