"""What is particular to DeepSeek's checkpoints and to their cache. test_parity.py compares the families themselves."""

import re

import pytest
import safetensors.torch

from models.checkpoints import edit_config, write_checkpoint
from models.reference import assert_matches, generate, random_prompt


@pytest.mark.sanitized
@pytest.mark.parametrize("family", ["deepseek-v2", "deepseek-v3"])
def test_split(serve, checkpoint, finest_dtype, family):
    folder = checkpoint(family)
    assert_matches(serve("--tp", 2, "--gpu-id-step", 0, "--dtype", finest_dtype, model=folder), folder)


@pytest.mark.parametrize(
    "flags",
    [("--tp", 2), ("--tp", 2, "--dp", 2, "--enable-dp-attention", "--enable-two-batch-overlap")],
    ids=["tp", "shards"],
)
def test_every_position_of_a_long_prompt(serve, tmp_path, finest_dtype, flags):
    """Every token takes every expert, so rounding flips no choice. CUDA expands the latents of a prompt this long."""
    routing = {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}
    folder = write_checkpoint(tmp_path, "deepseek-v3", max_position_embeddings=1024, **routing)
    server = serve(*flags, "--gpu-id-step", 0, "--dtype", finest_dtype, model=folder)
    assert_matches(server, folder, lengths=(1, 17, 700))


@pytest.mark.parametrize("query_rank", [None, 40])
def test_biases_and_other_widths(serve, tmp_path, finest_dtype, query_rank):
    widths = {"kv_lora_rank": 72, "qk_nope_head_dim": 24, "qk_rope_head_dim": 16, "v_head_dim": 40, "head_dim": 16}
    folder = write_checkpoint(tmp_path, "deepseek-v3", attention_bias=True, q_lora_rank=query_rank, **widths)
    assert_matches(serve("--dtype", finest_dtype, model=folder), folder)


def test_the_prediction_layer_is_left_unread(serve, checkpoint, tmp_path):
    folder = write_checkpoint(tmp_path, "deepseek-v3")
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors["model.layers.2.enorm.weight"] = tensors["model.norm.weight"].clone()
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    edit_config(folder, num_nextn_predict_layers=1)
    servers = serve(model=folder), serve(model=checkpoint("deepseek-v3"))
    found, expected = (generate(server, [random_prompt(20)])[0]["output_token_logprobs"] for server in servers)
    assert found == expected


def test_a_hybrid_of_backends(serve, checkpoint, device):
    if device == "cpu":
        pytest.skip("The CPU has one backend.")
    folder = checkpoint("deepseek-v2")
    server = serve("--attention-backend", "flashmla", "--prefill-attention-backend", "reference", model=folder)
    assert server.get("/server_info").json()["attention_backend"].startswith("reference")
    assert_matches(server, folder)


def test_a_backend_names_what_it_lacks(serve, checkpoint, device):
    server = serve("--decode-attention-backend", "ampere", model=checkpoint("deepseek-v2"), wait=False)
    assert server.wait() != 0
    assert ("needs a GPU" if device == "cpu" else "lacks multi-head latent attention") in server.log


def test_only_the_latent_and_the_rotated_key_are_cached(serve, checkpoint):
    tokens, layers, entry_bytes = 1 << 18, 2, (512 + 64) * 2
    server = serve("--max-total-tokens", tokens, model=checkpoint("deepseek-v2"))
    gibibytes = float(re.search(r"KV cache ([\d.]+) GiB", server.log)[1])
    assert gibibytes == pytest.approx(tokens * layers * entry_bytes / 2**30, abs=0.01)
