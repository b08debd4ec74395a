"""Routing variants, and the ways to split experts. test_parity.py compares the families themselves."""

import pytest

from models.checkpoints import write_checkpoint
from models.reference import assert_matches

VARIANTS = {
    "dense-layers": (
        "qwen3-moe",
        {"norm_topk_prob": False, "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "groups-by-best": (
        "deepseek-v2",
        {"topk_method": "group_limited_greedy", "num_experts_per_tok": 3, "routed_scaling_factor": 4.0},
    ),
    "shared-biases": ("deepseek-v2", {"mlp_bias": True}),
    "groups-by-two": ("deepseek-v3", {"n_routed_experts": 16, "num_experts_per_tok": 5, "norm_topk_prob": False}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_routing(serve, tmp_path, finest_dtype, variant):
    family, overrides = VARIANTS[variant]
    folder = write_checkpoint(tmp_path, family, **overrides)
    assert_matches(serve("--dtype", finest_dtype, model=folder), folder)


@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("family", "tp", "ep"), [("mixtral", 2, 1), ("mixtral", 2, 2), ("qwen3-moe", 4, 2), ("deepseek-v2", 2, 2)]
)
def test_split(serve, checkpoint, finest_dtype, family, tp, ep):
    folder = checkpoint(family)
    assert_matches(serve("--tp", tp, "--ep", ep, "--gpu-id-step", 0, "--dtype", finest_dtype, model=folder), folder)


def test_shared_experts_whose_shares_need_padding(serve, tmp_path, finest_dtype):
    folder = write_checkpoint(tmp_path, "deepseek-v2", moe_intermediate_size=40, n_shared_experts=3)
    assert_matches(serve("--tp", 2, "--gpu-id-step", 0, "--dtype", finest_dtype, model=folder), folder)


@pytest.mark.parametrize(
    ("family", "tp", "ep", "message"),
    [
        ("mixtral", 2, 3, "--ep 3 must divide both --tp (2) and the model's 6 experts"),
        ("mixtral", 4, 4, "--ep 4 must divide both --tp (4) and the model's 6 experts"),
        ("llama", 2, 2, "this model has none"),
    ],
)
def test_an_impossible_split_is_refused(serve, checkpoint, family, tp, ep, message):
    server = serve("--tp", tp, "--ep", ep, "--gpu-id-step", 0, model=checkpoint(family), wait=False)
    assert server.wait() != 0
    assert message in server.log
