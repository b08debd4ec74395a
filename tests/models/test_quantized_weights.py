"""Quantized weights give the logprobs of Transformers on their dequantized values."""

import functools
import json
import re
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from models import packers
from models.checkpoints import edit_config, write_checkpoint
from models.reference import assert_matches, generate, random_prompt

LENGTHS = (1, 17, 80)
WIDTHS = {
    "llama": {"intermediate_size": 512},
    "llama-biased": {"intermediate_size": 384},
    "qwen2": {},  # Its last groups are short.
    "gpt-oss": {"intermediate_size": 128},
    "mixtral": {"intermediate_size": 128, "num_local_experts": 4},
    "deepseek-v3": {"intermediate_size": 256, "moe_intermediate_size": 128, "q_lora_rank": 128, "n_routed_experts": 8},
}


def scheme(name):
    return partial(packers.compressed_tensors, scheme=name)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return functools.cache(lambda family: write_checkpoint(tmp_path_factory.mktemp(family), family, **WIDTHS[family]))


@pytest.fixture
def start(serve, finest_dtype):
    return lambda folder, *flags, **options: serve(
        "--dtype", finest_dtype, "--gpu-id-step", 0, *flags, model=folder, **options
    )


def check(server, twin):
    assert_matches(server, twin, LENGTHS)


def check_packed(start, folders, flags):
    packed, twin = folders
    server = start(packed, *flags)
    check(server, twin)
    assert "held dequantized" not in server.log


def assert_refused(server, cause):
    assert server.wait() != 0
    assert cause in server.log


def case(name, family, packer, *flags, sanitized=False):
    return pytest.param(family, packer, flags, id=name, marks=[pytest.mark.sanitized] * sanitized)


PUBLISHED = [
    case("fp8 by tensor", "llama", packers.fp8, "--quantization", "fp8"),
    case("fp8 in blocks", "deepseek-v3", partial(packers.fp8, block=[128, 128]), "--tp", 2, "--ep", 2),
    case("fp8 with exponent scales", "llama", partial(packers.fp8, block=[128, 128], scale_fmt="ue8m0"), "--tp", 2),
    case("compressed fp8, static", "llama-biased", scheme("FP8"), "--tp", 2),
    case("compressed fp8, by channel", "mixtral", scheme("FP8_DYNAMIC"), "--tp", 2),
    case("compressed fp8, in short blocks", "qwen2", scheme("FP8_BLOCK"), sanitized=True),
    case("compressed w8a8", "qwen2", scheme("W8A8"), "--tp", 2, "--quantization", "w8a8_int8"),
    case("compressed w8a16", "llama", scheme("W8A16")),
    case("compressed w4a16", "mixtral", scheme("W4A16"), "--quantization", "compressed-tensors"),
    case("compressed w4a16, asymmetric", "llama", scheme("W4A16_ASYM"), "--tp", 2),
    case("compressed mxfp4", "mixtral", scheme("MXFP4A16"), "--tp", 2),
    case("awq", "llama-biased", packers.awq, "--tp", 2, "--quantization", "awq_marlin", sanitized=True),
    case("awq experts", "mixtral", partial(packers.awq, group_size=32), "--tp", 4, "--ep", 2),
    case("gptq", "llama", partial(packers.gptq, sym=False), "--tp", 2),
    case("gptq, 8 bits by channel", "llama-biased", partial(packers.gptq, bits=8, group_size=-1), "--tp", 2),
    case("gptq, desc_act", "mixtral", partial(packers.gptq, desc_act=True), sanitized=True),
]


@pytest.mark.parametrize(("family", "packer", "flags"), PUBLISHED)
def test_published_format(start, plain, tmp_path, family, packer, flags):
    check_packed(start, packers.write_packed(plain(family), tmp_path, packer), flags)


@pytest.mark.parametrize("flags", [(), pytest.param(("--tp", 2, "--ep", 2), marks=pytest.mark.sanitized), ("--tp", 2)])
def test_the_experts_of_gpt_oss(start, plain, tmp_path, flags):
    check_packed(start, packers.write_mxfp4_experts(plain("gpt-oss"), tmp_path), flags)


def test_split_desc_act_groups_are_dequantized(start, plain, tmp_path):
    packed, twin = packers.write_packed(plain("llama"), tmp_path, partial(packers.gptq, desc_act=True))
    server = start(packed, "--tp", 2)
    check(server, twin)
    assert "4 quantized weights are held dequantized" in server.log


def test_the_second_gptq_format_stores_zeros_as_they_are(start, plain, tmp_path):
    packed, twin = packers.write_packed(plain("llama"), tmp_path, packers.gptq)
    edit_tensors(packed, lambda tensors: {name: t + 0x11111111 for name, t in tensors.items() if "qzeros" in name})
    edit_quantization(packed, checkpoint_format="gptq_v2")
    check(start(packed), twin)


def test_layers_left_unquantized(start, plain, tmp_path):
    ignored = ("0.mlp.down_proj", "1.self_attn.k_proj")
    packed, twin = packers.write_packed(plain("llama"), tmp_path, scheme("W4A16"), ignored)
    server = start(packed)
    check(server, twin)
    assert "1 quantized weights are held dequantized" in server.log


def round_int8(weight):
    scale = weight.abs().amax(1, keepdim=True) / 127
    return (weight / scale).round() * scale


def round_fp8(weight, dimensions=1):
    scale = weight.abs().amax(dimensions, keepdim=True) / 448
    return (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def round_int4(weight, group):
    def round_group(values):
        lowest, highest = values.amin(1, keepdim=True).clamp(max=0), values.amax(1, keepdim=True).clamp(min=0)
        scale = (highest - lowest) / 15
        zero = (-lowest / scale).round()
        return (values / scale).round().clamp(-zero, 15 - zero) * scale

    return torch.cat([round_group(values) for values in weight.split(group, 1)], 1)


AT_LOAD = [
    case("fp8", "deepseek-v3", round_fp8, "--quantization=fp8", "--tp=2", "--dp=2", "--enable-dp-attention"),
    case("w8a8_int8", "llama-biased", round_int8, "--quantization=w8a8_int8", "--tp=2"),
    case("int8wo", "qwen2", round_int8, "--torchao-config=int8wo", "--quantize-lm-head", "--tp=2", sanitized=True),
    case("per tensor", "qwen2", partial(round_fp8, dimensions=(0, 1)), "--torchao-config=fp8dq-per_tensor", "--tp=2"),
    case("int4wo-128", "qwen2", partial(round_int4, group=128), "--torchao-config=int4wo-128"),
    case("int4wo-32", "mixtral", partial(round_int4, group=32), "--torchao-config=int4wo-32", "--tp=2"),
]


@pytest.mark.parametrize(("family", "rounding", "flags"), AT_LOAD)
def test_quantizing_at_load(start, plain, tmp_path, family, rounding, flags):
    tensors = load_file(plain(family) / "model.safetensors")
    for name, weight in packers.layer_matrices(tensors, ["kv_b_proj"]).items():
        tensors[f"{name}.weight"] = rounding(weight.float())
    if "--quantize-lm-head" in flags:
        tensors["model.embed_tokens.weight"] = round_int8(tensors["model.embed_tokens.weight"].float())
    check(start(plain(family), *flags), packers.copy_with(plain(family), tmp_path / "twin", tensors))


def test_stacked_experts_are_quantized_at_load(start, plain, tmp_path):
    tensors = load_file(plain("gpt-oss") / "model.safetensors")
    for name, weight in packers.layer_matrices(tensors, ["router", "_bias"]).items():
        tensors[f"{name}.weight"] = round_fp8(weight.float())
    tensors |= {name: round_fp8(stack.float()) for name, stack in tensors.items() if stack.ndim == 3}
    server = start(plain("gpt-oss"), "--quantization", "fp8", "--tp", 2)
    check(server, packers.copy_with(plain("gpt-oss"), tmp_path / "twin", tensors))


def test_random_weights_take_the_room_of_quantized_ones(serve, plain):
    shape = json.dumps({"hidden_size": 1024, "intermediate_size": 8192})
    flags = ("--load-format", "dummy", "--json-model-override-args", shape, "--torchao-config", "int4wo-128")
    server = serve(*flags, model=plain("llama"))
    [meta] = generate(server, [random_prompt(3)])
    assert all(-20 < entry[0] < 0 for entry in meta["output_token_logprobs"])
    layers = 2 * 1024 * (3 * 8192 + 768)
    gib = float(re.search(r"weights (\S+) GiB \(int4\)", server.log)[1])
    assert gib == pytest.approx((layers * (4 + 40 / 128) / 8 + 2 * 1008 * 1024 * 2) / 2**30, abs=0.006)


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: t.clone() for name, t in (tensors | changes(tensors)).items() if t is not None}
    save_file(tensors, folder / "model.safetensors")


def edit_quantization(folder, **changes):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config=config | changes)


@pytest.fixture(scope="module")
def gptq_folder(plain, tmp_path_factory):
    return packers.write_packed(plain("llama"), tmp_path_factory.mktemp("gptq"), partial(packers.gptq, group_size=128))[
        0
    ]


DOWN = "model.layers.1.mlp.down_proj"
DAMAGE = {
    "scales": (lambda t: None, f"has no {DOWN}.scales beside it"),
    "qweight": (lambda t: t[:-1], f"{DOWN}.qweight does not have the shape [64, 256]"),
    "qzeros": (lambda t: t.long(), f"{DOWN}.qzeros is stored as I64, and should be I32"),
    "g_idx": (lambda t: t + 1, f"{DOWN}.g_idx names group 4, and there are 4"),
}


@pytest.mark.sanitized
@pytest.mark.parametrize("part", DAMAGE)
def test_a_damaged_tensor(start, gptq_folder, tmp_path, part):
    spoil, cause = DAMAGE[part]
    folder = packers.copy_with(gptq_folder, tmp_path / "damaged", load_file(gptq_folder / "model.safetensors"))
    edit_tensors(folder, lambda tensors: {f"{DOWN}.{part}": spoil(tensors[f"{DOWN}.{part}"])})
    assert_refused(start(folder, wait=False), cause)


def override(**changes):
    return ("--json-model-override-args", json.dumps({"quantization_config": changes}))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--tp", 4), "has a group size of 128, and its 256 inputs are split in shares of 64"),
        (("--quantization", "fp8"), "--quantization fp8 does not agree with the checkpoint"),
        (("--quantization", "awq"), "--quantization awq does not agree with the checkpoint"),
        (override(bits=3), "gptq: Symmetric weights of 3 bits are not supported"),
        (override(group_size=16), "A group size of 16 is not supported"),
        (override(checkpoint_format="marlin"), 'The checkpoint_format "marlin" is not supported'),
        (override(quant_method="awq", version="GEMV"), 'The version "GEMV" is not supported'),
        (override(quant_method="compressed-tensors", format="nvfp4-pack-quantized"), '"nvfp4-pack-quantized" is not'),
    ],
)
def test_refusal(start, gptq_folder, flags, cause):
    assert_refused(start(gptq_folder, *flags, wait=False), cause)


def test_a_packed_format_cannot_be_made_at_load(start, plain):
    assert_refused(start(plain("llama"), "--quantization", "awq", wait=False), "needs a checkpoint in that format")
