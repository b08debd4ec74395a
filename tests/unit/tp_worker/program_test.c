#include "kernels/program.h"

#include "kernels/buffer_plan.h"
#include "kernels/sampling.h"
#include "tests/unit/tp_worker/scratch.h"
#include "tp_worker/models/model.h"

static void buffers_that_live_together_never_overlap(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 200; seed++) {
        PlannedBuffer buffers[40];
        size_t unshared_bytes = 0;
        for (size_t i = 0; i < COUNT_OF(buffers); i++) {
            uint64_t bits = sampling_stream(seed, (int32_t)i);
            size_t first = bits % 30;
            buffers[i] = (PlannedBuffer){1 + (bits >> 8) % 5000, first, .last_op = first + (bits >> 32) % 6};
            unshared_bytes += buffers[i].bytes;
        }
        size_t total_bytes = buffer_plan(buffers, COUNT_OF(buffers));
        assert_true(total_bytes < unshared_bytes);
        for (const PlannedBuffer *a = buffers; a < buffers + COUNT_OF(buffers); a++) {
            assert_int_equal(a->offset % TENSOR_ALIGNMENT, 0);
            assert_true(a->offset + a->bytes <= total_bytes);
            for (const PlannedBuffer *b = buffers; b < a; b++)
                assert_true(a->last_op < b->first_op || b->last_op < a->first_op || a->offset + a->bytes <= b->offset ||
                            b->offset + b->bytes <= a->offset);
        }
    }
}

static const Tensor *add_step(Program *program, const Tensor *in)
{
    const Tensor *out = program_activation(program, DTYPE_F32, 64);
    program_add(program, (Op){OP_ALL_GATHER, "step", .all_gather = {in, out}});
    return out;
}

static void a_chain_needs_two_buffers(void **state)
{
    (void)state;
    Program *program = program_create(4);
    const Tensor *link = program_tensor(program, DTYPE_F32, 4, 64);
    for (int i = 0; i < 10; i++)
        link = add_step(program, link);
    assert_int_equal(program_plan(program), 2 * tensor_bytes(link));
    program_destroy(program);
}

static void the_head_can_run_again_and_be_read(void **state)
{
    (void)state;
    Program *program = program_create(4);
    const Tensor *stream = add_step(program, program_tensor(program, DTYPE_F32, 4, 64));
    program_begin_head(program, 2);
    const Tensor *kept = add_step(program, stream);
    program_keep(program, kept);
    const Tensor *middle = add_step(program, kept);
    const Tensor *last = add_step(program, middle);

    assert_int_equal(program_forward(program).count, 1);
    assert_int_equal(program_head(program).count, 3);
    assert_int_equal(last->rows, 2);
    assert_int_equal(program_plan(program), tensor_bytes(stream) + 3 * tensor_bytes(last));
    program_destroy(program);
}

static ModelConfig decoder_config(int32_t layer_count)
{
    return (ModelConfig){.dtype = DTYPE_BF16,
                         .vocabulary_size = 1003,
                         .context_tokens = 64,
                         .layer_count = layer_count,
                         .hidden_width = 64,
                         .mlp_width = 100,
                         .query_heads = 12,
                         .kv_heads = 2,
                         .head_width = 16,
                         .rope = {.theta = 10000, .amplitude = 1}};
}

static Model record(int32_t layer_count, int32_t rank, int32_t rank_count)
{
    ModelConfig config = decoder_config(layer_count);
    Model model;
    BatchLimits limits = {.rows = 32, .slots = 4, .logit_rows = 4, .page_tokens = 16, .pages_per_slot = 4};
    model_record(&model, &config, &(ModelPlacement){rank, rank_count, DTYPE_BF16, limits, .shard_count = 1});
    return model;
}

static void a_layer_is_five_ops_and_no_more_memory(void **state)
{
    (void)state;
    Model shallow = record(3, 0, 1), deep = record(13, 0, 1);
    assert_int_equal(program_forward(deep.program).count - program_forward(shallow.program).count, 50);
    assert_int_equal(program_plan(deep.program), program_plan(shallow.program));
    model_release(&shallow);
    model_release(&deep);
}

/* Ranks that differed in either would hang in a collective, or exchange the wrong memory. */
static void ranks_record_the_same_ops_and_memory(void **state)
{
    (void)state;
    Model first = record(2, 0, 4), last = record(2, 3, 4);
    OpList first_ops = program_forward(first.program), last_ops = program_forward(last.program);
    assert_int_equal(first_ops.count, last_ops.count);
    for (size_t i = 0; i < first_ops.count; i++)
        assert_int_equal(first_ops.items[i].kind, last_ops.items[i].kind);
    assert_int_equal(program_plan(first.program), program_plan(last.program));
    assert_int_equal(manifest_bytes(&first.manifest), manifest_bytes(&last.manifest));
    assert_int_equal(manifest_digest(&first.manifest), manifest_digest(&last.manifest));
    model_release(&first);
    model_release(&last);
}

static void an_impossible_split_lists_the_possible_ones(void **state)
{
    (void)state;
    ModelConfig config = decoder_config(1);
    Error error;
    assert_true(model_check_split(&config, 6, 1, &error));
    assert_false(model_check_split(&config, 3, 1, &error));
    assert_mentions(&error, ": 1, 2, 4, 6, 12.");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(buffers_that_live_together_never_overlap),
        cmocka_unit_test(a_chain_needs_two_buffers),
        cmocka_unit_test(the_head_can_run_again_and_be_read),
        cmocka_unit_test(a_layer_is_five_ops_and_no_more_memory),
        cmocka_unit_test(ranks_record_the_same_ops_and_memory),
        cmocka_unit_test(an_impossible_split_lists_the_possible_ones),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
