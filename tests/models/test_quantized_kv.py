"""An 8-bit KV cache gives the logprobs of Transformers with a cache that rounds in the same way."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from models.packers import copy_with
from models.reference import Transcript, load_reference

TYPES = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
LENGTHS = (1, 17, 150)


class RoundingCache(transformers.DynamicCache):
    def __init__(self, dtype, scales):
        super().__init__()
        self.rounding, self.scales = dtype, scales

    def update(self, keys, values, layer, *arguments):
        largest = torch.finfo(self.rounding).max
        rounded = (
            (states / scale).clamp(-largest, largest).to(self.rounding).float() * scale
            for states, scale in zip((keys, values), self.scales[layer], strict=True)
        )
        return super().update(*rounded, layer, *arguments)


def with_scales(source, folder, scales):
    tensors = {f"model.layers.{name}": torch.tensor(scale) for name, scale in scales.items()}
    return copy_with(source, folder, load_file(source / "model.safetensors") | tensors)


ONES = [(1, 1), (1, 1)]
# The smallest scale puts a few values beyond the type's range.
STORED = {"0.self_attn.k_scale": 0.3, "0.self_attn.v_proj.v_scale": [0.005], "1.self_attn.kv_scale": 0.07}


@pytest.mark.parametrize(
    ("family", "kind", "tp", "stored", "scales"),
    [
        ("llama", "fp8_e5m2", 1, {}, ONES),
        ("gpt-oss", "fp8_e4m3", 1, {}, ONES),
        pytest.param("qwen3", "fp8_e4m3", 2, STORED, [(0.3, 0.005), (0.07, 0.07)], marks=pytest.mark.sanitized),
        ("deepseek-v3", "fp8_e4m3", 2, STORED, [(0.3, 0.3), (0.07, 0.07)]),
        ("deepseek-v3", "fp8_e5m2", 1, {}, ONES),
    ],
)
def test_parity(serve, checkpoint, finest_dtype, tmp_path, family, kind, tp, stored, scales):
    folder = with_scales(checkpoint(family), tmp_path / "scaled", stored)
    flags = ("--dtype", finest_dtype, "--kv-cache-dtype", kind, "--tp", tp, "--gpu-id-step", 0)
    transcript = Transcript(serve(*flags, "--chunked-prefill-size", 96, model=folder), LENGTHS)
    model = load_reference(checkpoint(family))
    errors = transcript.errors(lambda tokens: model(tokens, past_key_values=RoundingCache(TYPES[kind], scales)))
    # A value next to a tie may round the other way, so the measure is the effect of rounding as a whole.
    assert errors.median() < (0.01 if finest_dtype == "float32" else 0.7) * transcript.errors(model).median()


def test_scales_are_ignored_by_a_wider_cache(serve, checkpoint, tmp_path):
    folders = (checkpoint("llama"), with_scales(checkpoint("llama"), tmp_path / "scaled", STORED))
    plain, scaled = (Transcript(serve(model=folder), [17]).logprobs for folder in folders)
    assert torch.equal(plain, scaled)


@pytest.mark.parametrize("scale", [0.0, [1.0, 1.0]])
def test_an_unusable_scale(serve, checkpoint, tmp_path, scale):
    folder = with_scales(checkpoint("llama"), tmp_path / "scaled", {"1.self_attn.v_scale": scale})
    server = serve("--kv-cache-dtype", "fp8_e4m3", model=folder, wait=False)
    assert server.wait() != 0
    assert "model.layers.1.self_attn.v_scale is not one positive number" in server.log
