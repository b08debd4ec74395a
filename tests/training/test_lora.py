"""LoRA adapters against PEFT, and their life in a running server."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from models.checkpoints import write_checkpoint
from models.reference import random_prompt
from models.test_shards import OVERLAP
from recovery.workload import metric
from support.server import wait_until
from training.client import FLAGS, Endless, in_background, meta, order, scores, scores_of, update
from training.peft_adapters import RECIPES, ask, assert_matches_peft, write_adapter


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("base"), "llama-biased", max_position_embeddings=32768)


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, base):
    return {name: write_adapter(tmp_path_factory.mktemp(name), base, **recipe) for name, recipe in RECIPES.items()}


def lora_paths(adapters):
    return ("--lora-paths", *(f"{name}={folder}" for name, folder in adapters.items()))


def load_adapter(server, name, folder, **fields):
    return server.post("/load_lora_adapter", {"lora_name": name, "lora_path": str(folder), **fields})


@pytest.mark.parametrize(
    ("tp", "flags"),
    [(1, ()), (2, ()), (2, ("--enable-two-batch-overlap", "--two-batch-min-tokens", 2, "--chunked-prefill-size", 48))],
)
def test_adapters_give_the_logprobs_of_peft(start, base, adapters, dtype, tp, flags):
    server = start(base, "--dtype", dtype, *lora_paths(adapters), *flags, tp=tp)
    mixed = ask(server, [None, *adapters])
    for name, sequences in mixed.items():
        assert_matches_peft(sequences, base, adapters.get(name), dtype)
        assert ask(server, [name])[name] == sequences


@pytest.mark.parametrize(("tp", "flags"), [(2, ()), (4, OVERLAP)])
def test_shards_run_different_adapters_in_one_step(start, base, adapters, dtype, tp, flags):
    flags = ("--enable-dp-attention", "--chunked-prefill-size", 96, "--max-loras-per-batch", 3, *flags)
    server = start(base, "--dtype", dtype, *lora_paths(adapters), *flags, tp=tp, dp=2)
    mixed = ask(server, [None, *adapters])
    for name, sequences in mixed.items():
        assert_matches_peft(sequences, base, adapters.get(name), dtype)

    alone = [scores(server, lora_path=name, data_parallel_rank=1) for name in ("patterned", None)]
    stream = Endless(server, lora_path="all", data_parallel_rank=0)
    assert [scores(server, lora_path=name, data_parallel_rank=1) for name in ("patterned", None)] == alone
    stream.abort()


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gemma3", RECIPES["all"]["target_modules"]),
        ("deepseek-v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
    ],
)
def test_other_families(start, tmp_path, dtype, family, targets):
    model = write_checkpoint(tmp_path / "base", family)
    adapter = write_adapter(tmp_path / "adapter", model, target_modules=targets)
    server = start(model, "--dtype", dtype, "--lora-paths", f"mine={adapter}", tp=2)
    assert_matches_peft(ask(server, ["mine", None])["mine"], model, adapter, dtype)


def test_more_adapters_than_slots(start, base, adapters):
    pinned = json.dumps({"lora_name": "all", "lora_path": str(adapters["all"]), "pinned": True})
    others = lora_paths({name: folder for name, folder in adapters.items() if name != "all"})
    roomy, tight = start(base, *lora_paths(adapters)), start(base, *others, pinned, "--max-loras-per-batch", 2)
    names = [*adapters, None]
    assert ask(tight, names) == ask(roomy, names)

    # With one slot pinned and the other busy, a third adapter waits, and holds up neither those nor the base model.
    stream = Endless(tight, lora_path="narrow")
    waiting = in_background(scores, tight, lora_path="stabilized")
    wait_until(lambda: tight.get("/get_load").json()[0]["num_waiting_reqs"] == 1, "the request to wait")
    assert all(scores(tight, lora_path=name) == scores(roomy, lora_path=name) for name in ("all", None))
    assert not waiting.done()
    stream.abort()
    assert waiting.result() == scores(roomy, lora_path="stabilized")
    assert "leave none of the 2 slots" in load_adapter(tight, "second", adapters["narrow"], pinned=True).text


@pytest.mark.sanitized
def test_no_prefix_is_shared_between_adapters(start, base, adapters):
    server = start(base, "--enable-lora", "--max-loaded-loras", 2)
    prompt = random_prompt(200)

    def first_use(name):
        first, again = (meta(server, input_ids=prompt, lora_path=name) for _ in range(2))
        assert first["cached_tokens"] == 0 < again["cached_tokens"] and scores_of(first) == scores_of(again)
        return tuple(scores_of(first))

    assert load_adapter(server, "a", adapters["all"]).json()["loaded_adapters"] == {"a": str(adapters["all"])}
    assert load_adapter(server, "b", adapters["narrow"]).json()["success"]
    answers = [first_use(name) for name in ("a", "b", None)]
    assert len(set(answers)) == 3
    assert "already loaded" in load_adapter(server, "a", adapters["narrow"]).json()["error_message"]
    base_name = server.get("/v1/models").json()["data"][0]["id"]
    assert "served model" in load_adapter(server, base_name, adapters["narrow"]).json()["error_message"]
    assert "--max-loaded-loras" in load_adapter(server, "c", adapters["narrow"]).json()["error_message"]

    # A request keeps the weights that it began with, even when their name passes to others.
    stream = Endless(server, lora_path="a", input_ids=prompt)
    assert list(order(server, "/unload_lora_adapter", lora_name="a")["loaded_adapters"]) == ["b"]
    assert server.post("/unload_lora_adapter", {"lora_name": "a"}).status_code == 400
    refusal = server.post("/generate", {"input_ids": prompt, "lora_path": "a"})
    assert refusal.status_code == 400 and "No adapter named" in refusal.text
    assert load_adapter(server, "a", adapters["narrow"]).json()["success"]
    assert first_use("a") == answers[1]
    count = len(stream.scores) + 12
    stream.wait_for(count)
    stream.abort()
    order(server, "/unload_lora_adapter", lora_name="b")
    assert load_adapter(server, "old", adapters["all"]).json()["success"]
    assert stream.scores[:count] == scores(server, count, input_ids=prompt, lora_path="old")


def test_the_model_field_picks_an_adapter(start, base, adapters):
    server = start(base, "--served-model-name", "tiny:1b", *lora_paths(adapters))

    def complete(**fields):
        body = {"prompt": "abc", "max_tokens": 4, "temperature": 0, "logprobs": 0, **fields}
        return order(server, "/v1/completions", **body)["choices"][0]["logprobs"]["token_logprobs"]

    plain, adapted = complete(), complete(lora_path="all")
    assert plain != adapted
    assert complete(model="tiny:1b") == complete(model="default") == plain
    assert complete(model="tiny:1b:all", lora_path="narrow") == complete(model="x:all") == adapted
    assert complete(model="all") == adapted
    assert server.post("/v1/completions", {"prompt": "a", "model": "tiny:1b:none"}).status_code == 400
    order(server, "/update_weight_version", new_version="v1")
    assert order(server, "/v1/completions", prompt="abc", max_tokens=1)["metadata"]["weight_version"] == "v1"
    cards = server.get("/v1/models").json()["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [("tiny:1b", None), *((n, "tiny:1b") for n in adapters)]
    assert server.get("/v1/models/narrow").json()["root"] == str(adapters["narrow"])


def variant(source, folder, config=None, tensors=lambda all: all):
    shutil.copytree(source, folder)
    path = folder / "adapter_config.json"
    path.write_text("\ufeff" + json.dumps(json.loads(path.read_text()) | (config or {})))
    save_file(tensors(load_file(source / "adapter_model.safetensors")), folder / "adapter_model.safetensors")
    return folder


@pytest.mark.sanitized
def test_variants_load_or_are_refused_by_name(start, base, adapters, tmp_path):
    server = start(base, "--enable-lora", "--max-lora-rank", 16, "--lora-target-modules", "qkv_proj", "o_proj")
    good, prefix = adapters["narrow"], "base_model.model.model."
    factor = prefix + "layers.0.self_attn.q_proj.lora_A.weight"
    changes = {
        "use_dora": {"config": {"use_dora": True}},
        "peft_type is IA3": {"config": {"peft_type": "IA3"}},
        "train the model's biases": {"config": {"bias": "all"}},
        "pissa_niter_4": {"config": {"init_lora_weights": "pissa_niter_4"}},
        "call for [5, 256]": {"config": {"r": 5}},
        "not a regular expression": {"config": {"alpha_pattern": {"(": 1}}},
        "has no lora_A": {"tensors": lambda all: {name: all[name] for name in all if name != factor}},
        "no tensors": {"tensors": lambda all: {}},
        "stored as I32": {"tensors": lambda all: all | {factor: all[factor].int()}},
        "modules_to_save": {"tensors": lambda all: all | {prefix + "norm.weight": torch.ones(256)}},
        "changes lm_head": {
            "tensors": lambda all: all | {"base_model.model.lm_head.lora_A.weight": torch.ones(3, 256)}
        },
    }
    cases = {cause: variant(good, tmp_path / f"bad-{i}", **change) for i, (cause, change) in enumerate(changes.items())}
    pickled = variant(good, tmp_path / "pickled")
    (pickled / "adapter_model.safetensors").rename(pickled / "adapter_model.bin")
    cases |= {
        "Python pickle": pickled,
        "--lora-target-modules": adapters["all"],
        "--max-lora-rank": write_adapter(tmp_path / "wide", base, r=17, target_modules=["k_proj"]),
        "not a local folder": tmp_path / "nowhere",
    }
    for cause, folder in cases.items():
        reply = load_adapter(server, "mine", folder)
        assert reply.status_code == 400 and cause in reply.json()["error_message"], reply.text
        assert reply.json()["loaded_adapters"] == {}

    def rename(all):
        return {name.removeprefix("base_model.model.").replace(".weight", ".default.weight"): all[name] for name in all}

    loadable = {
        "rounded": lambda all: {name: tensor.bfloat16().float() for name, tensor in all.items()},
        "renamed": lambda all: rename({name: tensor.bfloat16() for name, tensor in all.items()}),
    }
    for name, change in loadable.items():
        assert load_adapter(server, name, variant(good, tmp_path / name, tensors=change)).json()["success"]
    assert scores(server, lora_path="renamed") == scores(server, lora_path="rounded") != scores(server)


def test_a_bad_adapter_stops_start_up(deploy, base, adapters):
    server = deploy(base).add(*lora_paths(adapters), "--max-lora-rank", 8)
    assert server.wait() == 1 and "--max-lora-rank" in server.log


def test_adapters_outlast_an_update_and_a_restart(deploy, start, base, adapters, tmp_path):
    new_base = shutil.copytree(base, tmp_path / "new")
    tensors = load_file(new_base / "model.safetensors")
    save_file({name: tensor.flip(0) for name, tensor in tensors.items()}, new_base / "model.safetensors")
    expected = scores(start(new_base, *lora_paths(adapters)), lora_path="patterned")

    deployment = deploy(base).start("local", tp=1, flags=(*FLAGS, "--enable-lora", "--enable-metrics"))
    server = deployment.front
    assert load_adapter(server, "mine", adapters["patterned"]).json()["success"]
    assert scores(server, lora_path="mine") != expected
    assert update(server, new_base).json()["success"]
    assert scores(server, lora_path="mine") == expected
    stream = Endless(server, lora_path="mine")
    deployment.find("worker-0").kill()
    wait_until(lambda: metric(server, "num_restarts_total") == 1, "the restart")
    count = len(stream.scores) + 12
    stream.wait_for(count)
    stream.abort()
    assert stream.scores[:12] == expected and stream.scores[:count] == scores(server, count, lora_path="mine")
