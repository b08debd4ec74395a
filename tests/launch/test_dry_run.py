"""--dry-run plans from config.json alone."""

import json
import math
import subprocess

import pytest

from support.programs import SLUICE

# The values of deepseek-ai/DeepSeek-V3's config.json.
DEEPSEEK_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "attention_bias": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "ep_size": 1,
    "first_k_dense_replace": 3,
    "hidden_act": "silu",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "kv_lora_rank": 512,
    "max_position_embeddings": 163840,
    "model_type": "deepseek_v3",
    "moe_intermediate_size": 2048,
    "moe_layer_freq": 1,
    "n_group": 8,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_attention_heads": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 61,
    "num_key_value_heads": 128,
    "num_nextn_predict_layers": 1,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "quantization_config": {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
    },
    "rms_norm_eps": 1e-06,
    "rope_scaling": {
        "beta_fast": 32,
        "beta_slow": 1,
        "factor": 40,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 4096,
        "type": "yarn",
    },
    "rope_theta": 10000,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "tie_word_embeddings": False,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "torch_dtype": "bfloat16",
    "v_head_dim": 128,
    "vocab_size": 129280,
}
SIXTEEN_SHARDS = ("--tp", 16, "--dp", 16, "--enable-dp-attention")


@pytest.fixture
def deepseek(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK_V3))
    return tmp_path


def sluice_serve(*flags):
    return subprocess.run([SLUICE, "serve", *map(str, flags)], capture_output=True, text=True, check=False)


def plan(*flags):
    """Returns the text, and each rank's row: rank, shard, weights, working, KV, bytes a token, tokens."""
    result = sluice_serve("--dry-run", *flags)
    assert result.returncode == 0, result.stderr
    rows = [line.split() for line in result.stdout.splitlines() if line.lstrip()[:1].isdigit()]
    return result.stdout, [[float(cell) for cell in row] for row in rows]


def test_deepseek_v3_fits_sixteen_large_gpus(deepseek):
    text, ranks = plan(deepseek, *SIXTEEN_SHARDS, "--dry-run-gpu-gib", 140)
    assert "fp8 weights" in text
    assert "It fits" in text
    assert [row[:2] for row in ranks] == [[rank, rank] for rank in range(16)]

    def fp8(rows, columns):
        alignment = 128 if columns >= 2048 else 16
        return rows * alignment * math.ceil((columns + 4 * columns / 128) / alignment)

    attention = fp8(1536 + 576, 7168) + fp8(128 * 192, 1536) + 2 * 512 * 128 * 256 + fp8(7168, 128 * 128)
    replicated = 61 * attention + 2 * (58 * 256 + 2 * 129280) * 7168
    divided = 3 * (fp8(2 * 1152, 7168) + fp8(7168, 1152)) + 58 * 257 * (fp8(2 * 128, 7168) + fp8(7168, 128))
    for _, _, weights, working, kv, token_bytes, _ in ranks:
        assert weights == pytest.approx((replicated + divided) / 2**30, abs=0.02)
        assert token_bytes == 61 * 576 * 2 + 4
        assert kv > 0
        assert weights + working + kv < 140


def test_ignored_flags_are_named(deepseek):
    assert "no effect: --enable-torch-compile." in sluice_serve(deepseek, "--dry-run", "--enable-torch-compile").stderr


def test_a_model_that_does_not_fit_is_said_not_to(deepseek):
    text, ranks = plan(deepseek, *SIXTEEN_SHARDS, "--dry-run-gpu-gib", 48)
    assert "It does not fit" in text
    assert [row[-1] for row in ranks] == [0] * 16


def test_a_cache_that_is_shorter_than_the_context_is_pointed_out(deepseek):
    flags = (deepseek, *SIXTEEN_SHARDS, "--dry-run-gpu-gib", 140, "--max-total-tokens", 4096)
    assert "only 4096 tokens, short of the model's context of 163840" in plan(*flags)[0]
    assert "short of" not in plan(*flags, "--context-length", 4096)[0]


def test_an_eight_bit_cache_halves_a_token(deepseek):
    _, ranks = plan(deepseek, *SIXTEEN_SHARDS, "--dry-run-gpu-gib", 140, "--kv-cache-dtype", "fp8_e4m3")
    assert {row[5] for row in ranks} == {61 * 576 + 4}


def test_a_split_that_cuts_a_group_is_refused(deepseek):
    result = sluice_serve(deepseek, "--dry-run", "--dry-run-gpu-gib", 80, "--tp", 32)
    assert result.returncode != 0
    assert "has a group size of 128" in result.stderr


def test_the_plan_is_what_a_start_then_does(serve, smollm2):
    flags = ("--tp", 2, "--dp", 2, "--enable-dp-attention", "--device", "cpu", "--max-running-requests", 2)
    _, ranks = plan(smollm2, *flags)
    states = serve(*flags, "--load-format", "dummy").get("/server_info").json()["internal_states"]
    for (_, _, weights, _, kv, _, tokens), state in zip(ranks, states, strict=True):
        usage = state["memory_usage"]
        assert (weights, kv, tokens) == (round(usage["weight"], 2), round(usage["kvcache"], 2), usage["token_capacity"])
