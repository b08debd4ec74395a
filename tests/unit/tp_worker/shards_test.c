/* The recorded programs under DP attention and two-batch overlap. */
#include "dp_attention/layout.h"
#include "kernels/op_activations.h"
#include "tests/unit/tp_worker/scratch.h"
#include "tp_worker/rank.h"

enum {
    RANKS = 4,
    LAYERS = 3,
};

typedef struct {
    Options options;
    Topology topologies[RANKS];
    Rank ranks[RANKS];
} Instance;

static const DeviceInfo GPU = {.kind = "cuda", .activation_dtype = DTYPE_BF16, .page_tokens = 64};

/* Latent attention, a dense layer, and then experts with a shared one. */
static Instance *record_instance(Scratch *scratch, int32_t shard_count, int32_t expert_parts)
{
    scratch_write_json(scratch, "config.json",
                       "{'model_type': 'deepseek_v3', 'vocab_size': 1003, 'hidden_size': 64, 'intermediate_size': 96, "
                       "'num_hidden_layers': %d, 'num_attention_heads': 4, 'max_position_embeddings': 256, "
                       "'q_lora_rank': 32, 'kv_lora_rank': 512, 'qk_nope_head_dim': 128, 'qk_rope_head_dim': 64, "
                       "'v_head_dim': 128, 'first_k_dense_replace': 1, 'n_routed_experts': 8, 'n_shared_experts': 1, "
                       "'num_experts_per_tok': 2, 'n_group': 4, 'topk_group': 2, 'moe_intermediate_size': 32}",
                       LAYERS);
    Instance *instance = NEW(Instance);
    Options *options = &instance->options;
    options_set_defaults(options);
    options->tp_size = RANKS;
    options->dp_size = shard_count;
    options->ep_size = expert_parts;
    options->chunked_prefill_size = 404;
    options->max_running_requests = 8;
    options->enable_dp_attention = options->enable_two_batch_overlap = true;
    for (int32_t i = 0; i < RANKS; i++) {
        Rank *rank = &instance->ranks[i];
        instance->topologies[i] = (Topology){.rank = i, .rank_count = RANKS};
        rank->policy = (MemoryPolicy){options, &instance->topologies[i], &rank->config, &GPU};
        Error error;
        assert_succeeds(rank_read_config(&rank->config, options, scratch->folder, &error) && rank_record(rank, &error),
                        &error);
    }
    return instance;
}

static void for_each_layout(Scratch *scratch, void (*check)(Instance *))
{
    for (int32_t shard_count = 1; shard_count <= RANKS; shard_count *= 2) {
        for (int32_t expert_parts = 1; expert_parts <= RANKS; expert_parts *= RANKS) {
            Instance *instance = record_instance(scratch, shard_count, expert_parts);
            check(instance);
            for (int32_t i = 0; i < RANKS; i++)
                rank_close(&instance->ranks[i]);
            free(instance);
        }
    }
}

static const Tensor *describe_tensor(void *text, const Tensor *tensor)
{
    text_buffer_format(text, " %s[%d][%d]", dtype_name(tensor->dtype), tensor->rows, tensor->columns);
    return tensor;
}

/* A line for each. Returns how many there are. */
static int32_t describe_collectives(OpList ops, TextBuffer *text)
{
    int32_t count = 0;
    for (size_t i = 0; i < ops.count; i++) {
        Op op = ops.items[i];
        if (!op_is_collective(&op))
            continue;
        text_buffer_format(text, "\n%s: kind %d, half %d, aside %d", op.label, op.kind, op.half, op.is_aside);
        op_visit_activations(&op, (ActivationVisitor){describe_tensor, text});
        count++;
    }
    return count;
}

static void check_collectives(Instance *instance)
{
    int32_t shard_count = instance->options.dp_size;
    /* With one shard: the embedding, and two sums a layer. Otherwise a gather and a scatter, after any sum in the
     * shard. */
    int32_t expected = shard_count == 1 ? 1 + 2 * LAYERS : (shard_count < RANKS ? 3 : 2) * LAYERS;
    TextBuffer texts[RANKS] = {0};
    for (int32_t i = 0; i < RANKS; i++) {
        const Model *model = &instance->ranks[i].model;
        assert_int_equal(describe_collectives(program_forward(model->program), &texts[i]), expected);
        assert_int_equal(describe_collectives(model->split_ops, &texts[i]), HALF_COUNT * expected);
        /* Shards run their heads at times of their own. */
        assert_int_equal(describe_collectives(program_head(model->program), &texts[i]), shard_count == 1);
        assert_string_equal(texts[i].bytes, texts[0].bytes);
        assert_int_equal(instance->ranks[i].activation_bytes, instance->ranks[0].activation_bytes);
    }
    for (int32_t i = 0; i < RANKS; i++)
        text_buffer_release(&texts[i]);
}

static void every_rank_issues_the_same_collectives_in_the_same_order(void **state)
{
    for_each_layout(*state, check_collectives);
}

/* What the main stream is given between a collective and the next op of the same half, which must wait for it. */
static int32_t count_beside(OpList ops, size_t collective, bool only_products)
{
    int32_t count = 0, half = ops.items[collective].half;
    for (const Op *op = &ops.items[collective]; op->is_aside || op->half != half; op++) {
        assert_true(op + 1 < ops.items + ops.count);
        count += !op->is_aside && (!only_products || op->kind == OP_LINEAR || op->kind == OP_EXPERTS);
    }
    return count;
}

static void check_cover(Instance *instance)
{
    OpList ops = instance->ranks[0].model.split_ops;
    int32_t thinly_covered = 0;
    for (size_t i = 0; i < ops.count; i++) {
        if (!op_is_collective(&ops.items[i]))
            continue;
        assert_true(ops.items[i].is_aside);
        assert_true(count_beside(ops, i, false) > 0);
        thinly_covered += count_beside(ops, i, true) == 0;
    }
    /* Only the ends of the pass lack a matrix product: the very last exchange, and the first embedding's sum. */
    assert_int_equal(thinly_covered, instance->options.dp_size == 1 ? 2 : 1);
}

static void each_collective_has_the_other_halfs_computation_beside_it(void **state)
{
    for_each_layout(*state, check_cover);
}

typedef struct {
    const char *block;
    size_t block_bytes;
    uint8_t *users; /* for each byte of the block, a bit for each half */
    uint8_t half;
} Usage;

static const Tensor *mark_used(void *context, const Tensor *tensor)
{
    const Usage *usage = context;
    size_t start = (size_t)((const char *)tensor->data - usage->block);
    assert_true(start % TENSOR_ALIGNMENT == 0 && start + tensor_bytes(tensor) <= usage->block_bytes);
    for (size_t i = start; i < start + tensor_bytes(tensor); i++)
        usage->users[i] |= 1 << usage->half;
    return tensor;
}

static void check_memory(Instance *instance)
{
    Rank *rank = &instance->ranks[0];
    char *block = NEW_ARRAY(char, rank->activation_bytes);
    program_bind(rank->model.program, block);
    Usage usage = {block, rank->activation_bytes, .users = NEW_ARRAY(uint8_t, rank->activation_bytes)};
    for (size_t i = 0; i < rank->model.split_ops.count; i++) {
        Op op = rank->model.split_ops.items[i];
        usage.half = op.half;
        op_visit_activations(&op, (ActivationVisitor){mark_used, &usage});
    }
    assert_non_null(memchr(usage.users, 1, usage.block_bytes));
    assert_non_null(memchr(usage.users, 2, usage.block_bytes));
    assert_null(memchr(usage.users, 1 | 2, usage.block_bytes));
    free(usage.users);
    free(block);
}

static void the_halves_share_no_activations(void **state)
{
    for_each_layout(*state, check_memory);
}

static void expect_sizes(const Layout *layout, const int32_t *rows, bool has_long, bool is_captured,
                         const int32_t *expected, int32_t count)
{
    int32_t sizes[4];
    StepSize size = layout_size_step(layout, rows, has_long, sizes);
    assert_int_equal(size.is_captured, is_captured);
    assert_int_equal(size.size_count, count);
    assert_memory_equal(sizes, expected, count * sizeof *sizes);
}

#define ROWS(...) ((const int32_t[]){__VA_ARGS__})

static void small_steps_are_padded_alike_and_large_ones_split(void **state)
{
    (void)state;
    Options options = {
        .dp_size = 2, .enable_dp_attention = true, .enable_two_batch_overlap = true, .two_batch_min_tokens = 128};
    Layout layout = layout_make(&options, RANKS, 200, 4096);
    expect_sizes(&layout, ROWS(0, 3), false, true, ROWS(4, 4), 2);
    expect_sizes(&layout, ROWS(127, 1), false, true, ROWS(128, 128), 2);
    expect_sizes(&layout, ROWS(5, 1), true, true, ROWS(64, 64), 2);
    expect_sizes(&layout, ROWS(129, 0), false, true, ROWS(80, 80, 80, 80), 4);
    expect_sizes(&layout, ROWS(200, 0), false, true, ROWS(100, 100, 100, 100), 4);
    expect_sizes(&layout, ROWS(201, 0), false, false, ROWS(101, 0, 100, 0), 4);
    expect_sizes(&layout, ROWS(1, 4001), true, false, ROWS(1, 2001, 0, 2000), 4);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(every_rank_issues_the_same_collectives_in_the_same_order),
        SCRATCH_TEST(each_collective_has_the_other_halfs_computation_beside_it),
        SCRATCH_TEST(the_halves_share_no_activations),
        cmocka_unit_test(small_steps_are_padded_alike_and_large_ones_split),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
