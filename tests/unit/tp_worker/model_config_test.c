#include "common/model_config.h"

#include "common/memory.h"
#include "tests/unit/tp_worker/scratch.h"

/* `members` are laid over a small model's. */
static bool load(Scratch *scratch, const char *family, const char *members, Options options, ModelConfig *config,
                 Error *error)
{
    scratch_write_json(scratch, "config.json",
                       "{'architectures': ['%sForCausalLM'], 'vocab_size': 100, 'hidden_size': 256, "
                       "'num_hidden_layers': 2, 'num_attention_heads': 32%s%s}",
                       family, *members ? ", " : "", members);
    return model_config_load(config, scratch->folder, &options, error);
}

static ModelConfig loaded_with(Scratch *scratch, const char *family, const char *members, Options options)
{
    ModelConfig config;
    Error error;
    assert_succeeds(load(scratch, family, members, options, &config, &error), &error);
    return config;
}

static ModelConfig loaded(Scratch *scratch, const char *family, const char *members)
{
    return loaded_with(scratch, family, members, (Options){0});
}

static void assert_refused(Scratch *scratch, const char *family, const char *members, Options options,
                           const char *cause)
{
    ModelConfig config;
    Error error;
    assert_false(load(scratch, family, members, options, &config, &error));
    assert_mentions(&error, cause);
}

static void each_family_has_its_own_defaults(void **state)
{
    ModelConfig llama = loaded(*state, "Llama", "");
    assert_int_equal(llama.kv_heads, 32);
    assert_int_equal(llama.head_width, 8);
    assert_int_equal(llama.context_tokens, 2048);
    assert_false(llama.has_qkv_bias || llama.has_head_norms || llama.ties_embeddings);

    assert_int_equal(loaded(*state, "Mistral", "").kv_heads, 8);
    assert_int_equal(loaded(*state, "Mistral", "'num_key_value_heads': null").kv_heads, 32);

    ModelConfig qwen2 = loaded(*state, "Qwen2", "");
    assert_true(qwen2.has_qkv_bias && !qwen2.has_output_bias);
    assert_int_equal(qwen2.eos_token_count, 0);

    ModelConfig qwen3 = loaded(*state, "Qwen3", "");
    assert_true(qwen3.has_head_norms && !qwen3.has_qkv_bias);
    assert_int_equal(qwen3.head_width, 128);
}

static void both_rope_layouts_read_alike(void **state)
{
    RopeConfig layouts[] = {
        loaded(*state, "Llama", "'rope_theta': 5e5, 'rope_scaling': {'type': 'linear', 'factor': 4}").rope,
        loaded(*state, "Llama", "'rope_parameters': {'rope_type': 'linear', 'factor': 4.0, 'rope_theta': 500000}").rope,
        loaded(*state, "Llama",
               "'rope_parameters': {'rope_theta': 500000}, 'rope_scaling': {'rope_type': 'linear', 'factor': 4}")
            .rope,
    };
    for (size_t i = 0; i < COUNT_OF(layouts); i++) {
        assert_int_equal(layouts[i].kind, ROPE_LINEAR);
        assert_true(layouts[i].theta == 500000 && layouts[i].factor == 4);
    }
}

static void scaling_sets_the_context_length(void **state)
{
    const char *yarn = "'rope_scaling': {'type': 'yarn', 'factor': 4, 'original_max_position_embeddings': 1024}";
    assert_int_equal(loaded(*state, "Llama", "'rope_scaling': {'type': 'linear', 'factor': 4}").context_tokens, 8192);
    assert_int_equal(loaded(*state, "Llama", yarn).context_tokens, 2048);
    assert_int_equal(loaded_with(*state, "Llama", yarn, (Options){.context_length = 4096}).context_tokens, 4096);
    assert_refused(*state, "Llama", yarn, (Options){.context_length = 4097}, "(4096 tokens)");
    assert_int_equal(loaded(*state, "Llama", "'max_seq_len': 77").context_tokens, 77);

    assert_int_equal(setenv("SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN", "1", true), 0);
    assert_int_equal(loaded_with(*state, "Llama", yarn, (Options){.context_length = 4097}).context_tokens, 4097);
    assert_int_equal(unsetenv("SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"), 0);
}

static void assert_slides(ModelConfig config, int32_t tokens, const char *layers)
{
    assert_int_equal(config.window.tokens, tokens);
    for (int32_t layer = 0; layers[layer]; layer++)
        assert_int_equal(config.window.is_in_layer[layer], layers[layer] == 'w');
}

static void each_family_names_its_sliding_layers(void **state)
{
    assert_slides(loaded(*state, "Mistral", ""), 4096, "ww");
    assert_int_equal(loaded(*state, "Mistral", "").context_tokens, 131072);
    assert_slides(loaded(*state, "Mistral", "'sliding_window': null"), 0, "");
    assert_slides(loaded_with(*state, "Mistral", "", (Options){.context_length = 4096}), 0, "");
    assert_slides(loaded(*state, "Mixtral", ""), 0, "");

    assert_slides(loaded(*state, "Qwen2", "'sliding_window': 64, 'max_window_layers': 1"), 0, "---");
    assert_slides(loaded(*state, "Qwen2", "'sliding_window': 64, 'use_sliding_window': true"), 0, "---");
    assert_slides(loaded(*state, "Qwen2", "'sliding_window': 64, 'use_sliding_window': true, 'max_window_layers': 1"),
                  64, "-w");

    assert_slides(loaded(*state, "Gemma2", "'num_hidden_layers': 4"), 4096, "w-w-");
    assert_slides(loaded(*state, "Gemma3", "'num_hidden_layers': 7"), 4096, "wwwww-w");
    assert_slides(
        loaded(*state, "GptOss", "'num_hidden_layers': 2, 'layer_types': ['full_attention', 'sliding_attention']"), 128,
        "-w");
    assert_refused(*state, "Gemma2", "'num_hidden_layers': 1, 'layer_types': ['chunked_attention']", (Options){0},
                   "chunked_attention");
    assert_refused(*state, "Gemma2", "'layer_types': []", (Options){0}, "layer_types");
}

static void end_tokens_and_sampling_come_from_both_files(void **state)
{
    assert_true(loaded(*state, "Llama", "").sampling.temperature == 1);
    scratch_write_json(*state, "generation_config.json",
                       "{'eos_token_id': [9, 7, 100], 'temperature': 0.6, 'top_k': 20, 'do_sample': true}");
    ModelConfig config = loaded(*state, "Llama", "'eos_token_id': 7");
    assert_int_equal(config.eos_token_count, 2);
    assert_memory_equal(config.eos_tokens, ((int32_t[]){7, 9}), 2 * sizeof(int32_t));
    assert_true(config.sampling.temperature == 0.6 && config.sampling.top_k == 20 && config.sampling.top_p == 1);

    scratch_write_json(*state, "generation_config.json", "{'top_p': 2}");
    assert_refused(*state, "Llama", "", (Options){0}, "generation_config.json: top_p");
}

static void flags_win_over_the_file(void **state)
{
    assert_int_equal(loaded(*state, "Llama", "'torch_dtype': 'float16'").dtype, DTYPE_F16);
    assert_int_equal(loaded(*state, "Llama", "'dtype': 'float32'").dtype, DTYPE_F32);
    Options options = {.dtype = "half", .json_model_override_args = "{\"num_hidden_layers\": 5}"};
    ModelConfig config = loaded_with(*state, "Llama", "'dtype': 'float32'", options);
    assert_int_equal(config.dtype, DTYPE_F16);
    assert_int_equal(config.layer_count, 5);
    assert_refused(*state, "Llama", "", (Options){.json_model_override_args = "[1]"}, "--json-model-override-args");
}

static void what_cannot_be_served_is_named(void **state)
{
    static const char *const CASES[][2] = {
        {"'quantization_config': {'quant_method': 'hqq'}", "hqq"},
        {"'hidden_act': 'gelu'", "gelu"},
        {"'num_key_value_heads': 5", "num_key_value_heads (5)"},
        {"'head_dim': 20", "head_dim"},
        {"'intermediate_size': 'wide'", "intermediate_size"},
        {"'intermediate_size': 4294967297", "intermediate_size"},
        {"'eos_token_id': ['</s>']", "eos_token_id"},
        {"'torch_dtype': 'int8'", "int8"},
        {"'rope_theta': 0", "rope_theta"},
        {"'partial_rotary_factor': 0.5", "partial_rotary_factor"},
        {"'rope_scaling': 'linear'", "rope_scaling"},
        {"'rope_scaling': {'type': 'mrope'}", "mrope"},
        {"'rope_scaling': {'type': 'linear'}", "needs factor"},
        {"'rope_scaling': {'type': 'llama3', 'factor': 8}", "low_freq_factor"},
        {"'rope_scaling': {'type': 'longrope', 'short_factor': [1, 1]}", "short_factor must be a list of 4"},
        {"'rope_parameters': {'full_attention': {}}", "full_attention"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        assert_refused(*state, "Llama", CASES[i][0], (Options){0}, CASES[i][1]);
    assert_refused(*state, "Mamba", "", (Options){0}, "MambaForCausalLM");
}

static void experts_take_their_family_s_defaults(void **state)
{
    ModelConfig mixtral = loaded(*state, "Mixtral", "'intermediate_size': 48");
    assert_true(mixtral.experts.routing.renormalizes && mixtral.experts.is_in_layer[0]);
    assert_int_equal(mixtral.experts.width, 48);
    assert_int_equal(mixtral.context_tokens, 131072);
    assert_true(mixtral.rope.theta == 1e6 && mixtral.norm_epsilon == 1e-5f);

    ExpertConfig v3 = loaded(*state, "DeepseekV3", "'num_hidden_layers': 5").experts;
    assert_true(v3.routing.uses_sigmoid && v3.routing.ranks_groups_by_two && v3.has_correction_bias);
    assert_true(!v3.is_in_layer[2] && v3.is_in_layer[3]);
    assert_int_equal(v3.routing.kept_groups, 4);
    assert_int_equal(loaded(*state, "DeepseekV3", "'n_shared_experts': null").experts.shared_count, 0);
}

static void a_routing_that_cannot_be_is_named(void **state)
{
    static const char *const CASES[][3] = {
        {"Mixtral", "'num_experts_per_tok': 9", "num_experts_per_tok (9)"},
        {"Qwen3Moe", "'num_experts': 513", "num_experts"},
        {"Qwen3Moe", "'mlp_only_layers': 1", "mlp_only_layers"},
        {"DeepseekV2", "", "num_experts_per_tok"},
        {"DeepseekV3", "'scoring_func': 'tanh'", "tanh"},
        {"DeepseekV3", "'topk_method': 'random'", "random"},
        {"DeepseekV3", "'n_group': 7", "n_group (7)"},
        {"DeepseekV3", "'topk_group': 9", "topk_group (9)"},
        {"DeepseekV3", "'n_routed_experts': 16, 'topk_group': 2", "the 4 experts"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        assert_refused(*state, CASES[i][0], CASES[i][1], (Options){0}, CASES[i][2]);
}

static void a_latent_is_one_kv_head(void **state)
{
    ModelConfig v3 = loaded(*state, "DeepseekV3", "'num_key_value_heads': 32, 'head_dim': 192");
    assert_int_equal(v3.kv_heads, 1);
    assert_int_equal(v3.head_width, 64);
    assert_int_equal(v3.latent.width, 512);
    assert_int_equal(v3.latent.query_rank, 1536);
    assert_int_equal(loaded(*state, "DeepseekV3", "'q_lora_rank': null").latent.query_rank, 0);

    assert_refused(*state, "DeepseekV3", "'kv_lora_rank': 100", (Options){0}, "kv_lora_rank must be a multiple of 8");
    assert_refused(*state, "DeepseekV3", "'v_head_dim': 0", (Options){0}, "v_head_dim");
    assert_refused(*state, "DeepseekV3", "'rope_interleave': false", (Options){0}, "rope_interleave");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(each_family_has_its_own_defaults),
        SCRATCH_TEST(both_rope_layouts_read_alike),
        SCRATCH_TEST(scaling_sets_the_context_length),
        SCRATCH_TEST(each_family_names_its_sliding_layers),
        SCRATCH_TEST(end_tokens_and_sampling_come_from_both_files),
        SCRATCH_TEST(flags_win_over_the_file),
        SCRATCH_TEST(what_cannot_be_served_is_named),
        SCRATCH_TEST(experts_take_their_family_s_defaults),
        SCRATCH_TEST(a_routing_that_cannot_be_is_named),
        SCRATCH_TEST(a_latent_is_one_kv_head),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
