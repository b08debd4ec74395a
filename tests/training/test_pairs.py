"""Adapters and updates, together with quantization, speculation, embedders and images."""

import shutil
from functools import partial

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from encoders import tiny
from encoders.support import assert_close, data_url, noise_picture, picture_file, score
from models import packers
from models.checkpoints import write_checkpoint
from models.reference import random_prompt
from training.client import meta, order, scores, scores_of, update
from training.peft_adapters import RECIPES, ask, assert_matches_peft, write_adapter


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("base"), "llama", intermediate_size=512)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, base):
    return write_adapter(tmp_path_factory.mktemp("adapter"), base, **RECIPES["all"])


@pytest.mark.parametrize(("packer", "tp"), [(packers.awq, 2), (partial(packers.gptq, desc_act=True), 1)])
def test_an_adapter_on_a_quantized_base(start, base, adapter, dtype, tmp_path, packer, tp):
    packed, twin = packers.write_packed(base, tmp_path, packer)
    server = start(packed, "--dtype", dtype, "--lora-paths", f"mine={adapter}", tp=tp)
    assert_matches_peft(ask(server, ["mine", None])["mine"], twin, adapter, dtype)


@torch.no_grad()
def test_an_adapter_trained_on_an_embedder_without_its_head(start, base, dtype, tmp_path):
    """Its modules are named layers.0... rather than model.layers.0..., in its tensors and in its patterns."""
    torch.manual_seed(0)
    body = transformers.AutoModel.from_pretrained(base, dtype=torch.float32)
    recipe = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], rank_pattern={"^layers.1.mlp.down_proj": 9})
    model = peft.get_peft_model(body, recipe)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.normal_(0.0, 0.1)
    model.save_pretrained(tmp_path)
    prompt = random_prompt(17)
    expected = torch.nn.functional.normalize(model(torch.tensor([prompt])).last_hidden_state[0, -1], dim=0)

    server = start(base, "--is-embedding", "--dtype", dtype, "--lora-paths", f"mine={tmp_path}")
    adapted, plain = (
        order(server, "/encode", input_ids=prompt, lora_path=name)["embedding"] for name in ("mine", None)
    )
    assert_close(adapted, expected, 1e-5 if dtype == "float32" else 2e-3)
    assert (torch.tensor(plain) - expected).abs().max() > 0.02


def test_an_update_is_quantized_as_at_start_up(start, weights, fresh):
    flags = ("--quantization", "fp8")
    server = start(weights(0), *flags)
    assert update(server, weights(1)).json()["success"]
    assert scores(server) == fresh(1, *flags) != fresh(1)


def test_a_quantized_checkpoint_takes_only_one_of_its_own_format(start, weights, tmp_path):
    old, new, other = (
        packers.write_packed(weights(seed), tmp_path / name, packer)[0]
        for name, seed, packer in [("old", 0, packers.awq), ("new", 1, packers.awq), ("other", 1, packers.fp8)]
    )
    server = start(old)
    before = scores(server)
    assert update(server, other).status_code == 400 and scores(server) == before
    assert update(server, new).json()["success"]
    assert scores(server) == scores(start(new)) != before


def test_speculation_with_adapters(start, base, adapter, device):
    if device != "cpu":
        pytest.skip("Only the CPU has one order of summation.")
    lora = ("--lora-paths", f"mine={adapter}")
    draft = ("--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", base)
    speculating = start(base, *lora, *draft, "--speculative-fixed-depth")
    assert ask(speculating, ["mine", None]) == ask(start(base, *lora), ["mine", None])


def test_speculation_outlasts_a_release_and_an_update(start, weights, fresh, device):
    draft = ("--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", weights(1))
    server = start(weights(0), *draft, "--speculative-fixed-depth", "--enable-memory-saver")
    order(server, "/release_memory_occupation")
    order(server, "/resume_memory_occupation")
    assert update(server, weights(1)).json()["success"]
    reply = meta(server)
    assert reply["spec_verify_ct"] < 6, "The draft now has the target's weights, so it should be right."
    assert device != "cpu" or scores_of(reply) == fresh(1)


def test_an_update_reaches_the_vision_tower_in_every_shard(start, tmp_path):
    old = tmp_path / "old"
    old.mkdir()
    tiny.write_idefics3(old)
    new = shutil.copytree(old, tmp_path / "new")
    tensors = load_file(new / "model.safetensors")
    save_file({name: t.flip(0) if "vision" in name else t for name, t in tensors.items()}, new / "model.safetensors")
    picture = data_url(picture_file(noise_picture(20, 20)))

    def look(server):
        return [score(server, text="a <image>", image_data=picture, data_parallel_rank=rank)[1] for rank in range(2)]

    server, expected = (start(folder, "--enable-dp-attention", tp=2, dp=2) for folder in (old, new))
    before = look(server)
    assert update(server, new).json()["success"]
    assert look(server) == look(expected) != before
