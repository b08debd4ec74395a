"""Servers in which every two features meet at least once. On the CPU, each must answer as a plain one does, to the bit.

`pytest tests/training/check_pairs.py` runs them all. SLUICE_SEED deals the features out differently.
"""

import contextlib
import functools
import itertools
import os
import random
import shutil

import pytest
from safetensors.torch import load_file, save_file

from disaggregation.cluster import Cluster, metric, processes_of, wait_for_peers
from encoders import tiny
from encoders.support import data_url, noise_picture, picture_file, score, sound_file
from encoders.test_whisper import SPAN, sound
from models.conftest import checkpoint, draft
from models.reference import generate
from models.test_drafts import CHAIN, TREE
from models.test_invariance import OUTPUT_FIELDS, assert_same
from models.test_shards import OVERLAP, shards
from models.test_speculation import ALL_PROMPTS, ALL_SAMPLING, CRAMPED, FIXED, NGRAM
from support.server import wait_until
from training.client import in_background, order, update
from training.peft_adapters import ALL, write_adapter

__all__ = ["checkpoint", "draft"]

LATENT_TARGETS = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
TARGETS = {
    "qwen3": ALL,
    "gemma2": ALL,
    "mistral-window": ALL,
    "gpt-oss": ALL[:4],
    "qwen3-moe": ALL[:4],
    "deepseek-v3": LATENT_TARGETS,
    "deepseek-v32": LATENT_TARGETS,
}
# These change the numbers, so the plain server has them too.
ARITHMETIC = {
    "layout": {"alone": (), "tp": ("--tp", 2), "shards": shards(2, 2), "wide-shards": shards(4, 2)},
    "weights": {
        "bf16": (),
        "fp8": ("--quantization", "fp8"),
        "int8": ("--torchao-config", "int8wo", "--quantize-lm-head"),
    },
    "kv": {"kv16": (), "kv8": ("--kv-cache-dtype", "fp8_e4m3")},
    "mask": {"causal": (), "document": ("--attention-mask", "document", "--attention-mask-token", 7)},
}
FEATURES = {name: list(choices) for name, choices in ARITHMETIC.items()} | {
    "family": list(TARGETS),
    "guesses": ["plain", "ngram", "chain", "tree", "head"],
    **{name: ["", name] for name in ("adapters", "overlap", "cramped", "split", "update", "release", "crash")},
}
REFUSED = [
    {"overlap", "alone"},
    {"split", "release"},
    {"deepseek-v32", "document"},
    *({"deepseek-v32", kind} for kind in ("tree", "head")),
    *({"document", kind} for kind in FEATURES["guesses"][1:]),
]


def deal_cases(seed):
    """Of some random cases, it takes the one with the most pairs that have not met, until all have."""
    chance, met, cases = random.Random(seed), set(), []
    pool = [{name: chance.choice(choices) for name, choices in FEATURES.items()} for _ in range(4000)]
    pool = [case for case in pool if not any(pair <= set(case.values()) for pair in REFUSED)]
    pairs = [set(itertools.combinations(case.items(), 2)) for case in pool]
    while pairs[best := max(range(len(pool)), key=lambda i: len(pairs[i] - met))] - met:
        met |= pairs[best]
        cases.append(pytest.param(pool[best], id="-".join(filter(None, pool[best].values()))))
    return cases


@pytest.fixture(scope="module")
def adapters(checkpoint, tmp_path_factory):
    @functools.cache
    def flags(family):
        folders = [tmp_path_factory.mktemp("adapter") for _ in "ab"]
        for seed, folder in enumerate(folders):
            write_adapter(folder, checkpoint(family), seed, target_modules=TARGETS[family])
        return ("--lora-paths", f"a={folders[0]}", f"b={folders[1]}")

    return flags


def guess_flags(case, draft):
    if case["guesses"] in ("plain", "ngram"):
        return (*NGRAM, FIXED) if case["guesses"] == "ngram" else ()
    kind = "eagle-mapped" if case["guesses"] == "head" else case["family"]
    return (*draft(kind).flags, FIXED, *(CHAIN if case["guesses"] == "chain" else TREE))


def ask(server, case, **fields):
    if case["adapters"]:
        fields["lora_path"] = [["a", "b", None][i % 3] for i in range(len(ALL_PROMPTS))]
    return generate(server, ALL_PROMPTS, ALL_SAMPLING, top_logprobs_num=2, **fields)


def disturb(servers, case):
    """Whatever the requests have got to."""
    if case["release"]:
        order(servers[-1], "/pause_generation", mode="in_place")
        for route in ("/release_memory_occupation", "/resume_memory_occupation", "/continue_generation"):
            order(servers[-1], route)
    for server in servers if case["crash"] else ():
        next(process for process in processes_of(server) if process.cmdline() == ["sluice::worker-0"]).kill()


@pytest.mark.parametrize("case", deal_cases(os.environ.get("SLUICE_SEED", "0")))
def test_features_together(case, checkpoint, draft, adapters):
    final = checkpoint(case["family"])
    common = [flag for name, choices in ARITHMETIC.items() for flag in choices[case[name]]]
    common += adapters(case["family"]) if case["adapters"] else ()
    with contextlib.closing(Cluster(final, "cpu")) as cluster:
        plain = cluster.plain(*common, "--disable-radix-cache", "--disable-hybrid-swa-memory")
        expected = ask(plain.wait_ready(), case, logprob_start_len=0)

    flags = [*common, *guess_flags(case, draft), "--max-loras-per-batch", 1]
    for name, more in (("overlap", OVERLAP), ("cramped", CRAMPED), ("release", ["--enable-memory-saver"])):
        flags += more if case[name] else ()
    with contextlib.closing(Cluster(draft(case["family"]).folder if case["update"] else final, "cpu")) as cluster:
        servers = cluster.pair(flags, flags) if case["split"] else [cluster.plain(*flags).wait_ready()]
        front = servers[-1]
        if case["update"]:
            ask(front, case)
            assert all(update(server, final).json()["success"] for server in servers)
        scored = in_background(ask, front, case, logprob_start_len=0)
        wait_until(lambda: scored.done() or metric(front, "num_running_reqs"), "the requests to start")
        disturb(servers, case)
        assert_same(scored.result(), expected)

        if case["split"]:
            wait_for_peers(front, 1)
            assert front.post("/flush_cache").status_code == 200
        assert_same(ask(front, case), expected, OUTPUT_FIELDS)
        assert not case["split"] or metric(front, "kv_transfers_total") > 0
        wait_until(lambda: not any(metric(server, "num_used_tokens") for server in servers), "all pages to be free")


def write_bert(folder):
    tiny.write_text_encoder(folder, "bert")
    tiny.write_modules(folder, {"pooling_mode": "mean"})


PICTURE = data_url(picture_file(noise_picture(20, 20)))
SPEECH = {"input_ids": [tiny.FIRST_ADDED, 300], "audio_data": data_url(sound_file(sound(1))), "logprob_start_len": SPAN}
ENCODERS = {
    "bert": (write_bert, lambda server: order(server, "/encode", text="the sea")["embedding"]),
    "idefics3": (tiny.write_idefics3, lambda server: score(server, text="a <image>", image_data=PICTURE)[:2]),
    "whisper": (tiny.write_whisper, lambda server: score(server, **SPEECH)[:2]),
}


@pytest.mark.parametrize("kind", ENCODERS)
def test_an_encoder_outlasts_an_update_a_release_and_a_crash(kind, start, tmp_path):
    write, answer = ENCODERS[kind]
    new = tmp_path / "new"
    new.mkdir()
    write(new)
    old = shutil.copytree(new, tmp_path / "old")
    save_file({name: t.flip(0) for name, t in load_file(new / "model.safetensors").items()}, old / "model.safetensors")
    server, expected = start(old, "--enable-memory-saver"), answer(start(new))
    assert answer(server) != expected
    assert update(server, new).json()["success"]
    assert answer(server) == expected
    for case in ({"release": True, "crash": False}, {"release": False, "crash": True}):
        disturb([server], case)
        assert answer(server) == expected
