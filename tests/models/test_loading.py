"""Ordinary variants of a checkpoint load as the clean one does. Anything else stops start-up, and is named."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from models.checkpoints import edit_config, write_checkpoint
from models.reference import assert_matches, generate, random_prompt

pytestmark = pytest.mark.sanitized

INDEX = "model.safetensors.index.json"
NORM = "model.norm.weight"


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "edited", {"format": "pt"})
    (folder / "edited").replace(folder / "model.safetensors")


def shard(folder):
    (folder / "model.safetensors").unlink()
    write_checkpoint(folder, "qwen2", max_shard_size="500KB")
    return sorted(folder.glob("model-*.safetensors"))


def add_consolidated(folder):
    """Mistral's repositories hold a second copy of the weights, under other names."""
    shard(folder)
    save_file({"norm.weight": torch.ones(256)}, folder / "consolidated.safetensors")


def add_unused_tensors(tensors):
    tensors["lm_head.weight"] = torch.zeros_like(tensors["model.embed_tokens.weight"])
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(32)


def store_only_the_head(tensors):
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")


def widen(tensors):
    tensors.update({name: tensor.float() for name, tensor in tensors.items()})


def logprobs(server):
    [meta] = generate(server, [random_prompt(20)], logprob_start_len=0)
    return meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("qwen2"), tmp_path / "a model [1]")


@pytest.fixture(scope="module")
def clean(serve_for_module, checkpoint):
    return logprobs(serve_for_module(model=checkpoint("qwen2")))


VARIANTS = {
    "sharded": add_consolidated,
    "sharded-without-index": lambda folder: (add_consolidated(folder), (folder / INDEX).unlink()),
    "unused-tensors": lambda folder: edit_tensors(folder, add_unused_tensors),
    "tied-under-the-head": lambda folder: edit_tensors(folder, store_only_the_head),
    "stored-wider": lambda folder: edit_tensors(folder, widen),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant(serve, folder, clean, variant):
    VARIANTS[variant](folder)
    assert logprobs(serve(model=folder)) == clean


def test_float16_checkpoint(serve, tmp_path, finest_dtype):
    folder = write_checkpoint(tmp_path, "llama", dtype=torch.float16)
    assert_matches(serve("--dtype", finest_dtype, model=folder), folder)


def test_a_tensor_of_many_pieces(serve, tmp_path, finest_dtype):
    """Each rank's half of an MLP weight is more than a loading thread reads at once."""
    folder = write_checkpoint(tmp_path, "llama", num_hidden_layers=1, intermediate_size=34000)
    assert_matches(serve("--dtype", finest_dtype, "--tp", 2, "--gpu-id-step", 0, model=folder), folder, (5,))


def test_dummy_weights_need_no_file(serve, folder, clean):
    (folder / "model.safetensors").unlink()
    entries = logprobs(serve("--load-format", "dummy", model=folder))
    assert entries != clean
    assert all(math.isfinite(entry[0]) for entry in entries)
    assert len({entry[0] for entry in entries}) > 1


def truncate(path):
    path.write_bytes(path.read_bytes()[:-2])


def point_outside(folder):
    (folder / INDEX).write_text(json.dumps({"weight_map": {NORM: "../model.safetensors"}}))


def duplicate_a_shard(folder):
    shutil.copy(shard(folder)[0], folder / "model-copy.safetensors")
    (folder / INDEX).unlink()


DAMAGE = {
    "no-weights": (lambda folder: (folder / "model.safetensors").unlink(), "holds no .safetensors file"),
    "missing-shard": (lambda folder: shard(folder)[1].unlink(), "model-00002-of"),
    "truncated": (lambda folder: truncate(folder / "model.safetensors"), "truncated"),
    "duplicate": (duplicate_a_shard, "is in both"),
    "index-outside": (point_outside, "not a file of that folder"),
    "layer-too-many": (
        lambda folder: edit_config(folder, ["layer_types"], num_hidden_layers=3),
        "lack the tensor model.layers.2.",
    ),
    "layer-too-few": (
        lambda folder: edit_config(folder, ["layer_types"], num_hidden_layers=1),
        "model.layers.1.input_layernorm.weight has no place",
    ),
    "untied": (lambda folder: edit_config(folder, tie_word_embeddings=False), "lack the tensor lm_head.weight"),
    "shape": (
        lambda folder: edit_config(folder, vocab_size=1000),
        "[1003, 256], but config.json calls for [1000, 256]",
    ),
    "integers": (
        lambda folder: edit_tensors(folder, lambda tensors: tensors.update({NORM: tensors[NORM].to(torch.int8)})),
        f"{NORM} is stored as I8",
    ),
    "quantized": (lambda folder: edit_config(folder, quantization_config={"quant_method": "hqq"}), "hqq"),
    "architecture": (lambda folder: edit_config(folder, architectures=["MambaForCausalLM"]), "MambaForCausalLM"),
}


def assert_refused(server, cause):
    assert server.wait() != 0
    assert cause in server.log


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage(serve, folder, damage):
    spoil, cause = DAMAGE[damage]
    spoil(folder)
    assert_refused(serve(model=folder, wait=False), cause)


def test_an_impossible_split(serve, folder):
    assert_refused(serve("--tp", 3, model=folder, wait=False), "The sizes that work: 1, 2, 4.")
