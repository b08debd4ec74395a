"""A broken draft is only rejected, so its logits are compared with a reference's."""

import importlib
import json
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load_file

from models.checkpoints import edit_config
from models.drafts import DRAFT_TOKENS, save
from models.reference import FLOAT32_TOLERANCE
from support.programs import LIBEXEC, ROOT

CHAIN = ("--speculative-num-steps", 3)
TREE = (*CHAIN, "--speculative-eagle-topk", 3, "--speculative-num-draft-tokens", 10)
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
FLOAT16_TOLERANCE = 0.1  # The logits have a deviation of 1, and a wrong detail moves them by about that.


@pytest.fixture
def drive(device, finest_dtype):
    def run(draft, *flags):
        words = ("--model-path", draft.target_folder, "--device", device, "--dtype", finest_dtype, *draft.flags, *flags)
        return subprocess.run([LIBEXEC / "draft_driver", *map(str, words)], capture_output=True, text=True)

    return run


def lines_of(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize(
    ("kind", "shape"),
    [("eagle", CHAIN), ("eagle-mapped", TREE), ("eagle3", TREE), ("nextn", CHAIN), ("nextn", TREE), ("qwen3", TREE)],
)
def test_logits_match_the_reference(drive, draft, device, kind, shape):
    rows = [line for line in lines_of(drive(draft(kind), *shape)) if "logits" in line]
    assert {len(row["path"]) for row in rows} == {0, 1, 2}
    lengths = sorted({len(row["tokens"]) for row in rows if row["slot"] == 0})
    assert lengths[-1] - lengths[0] > len(lengths), "Too few guesses were accepted to test catching up."

    errors = torch.stack(
        [
            (torch.tensor(row["logits"]) - draft(kind).logits(row["tokens"], row["path"])).abs().max()
            for row in rows[::2]
        ]
    )
    if device == "cpu":
        assert errors.max() < FLOAT32_TOLERANCE
    else:  # Rounding may flip a near tie between experts.
        assert errors.quantile(0.9 if kind == "nextn" else 1.0) < FLOAT16_TOLERANCE


@torch.no_grad()
def test_the_trainer_writes_the_head_that_it_trains(drive, draft, device, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools" / "eagle3")
    target, taps = draft("eagle3").target, [0, 3, 6]
    torch.manual_seed(0)
    head = importlib.import_module("head").Head(target.config).bfloat16().float()
    lm_head = target.lm_head.weight[DRAFT_TOKENS]
    head.save(tmp_path, taps, DRAFT_TOKENS, lm_head)

    lines = lines_of(drive(draft("eagle3"), *CHAIN, "--speculative-draft-model-path", tmp_path))
    for row in [line for line in lines if "logits" in line][:5]:
        states = target.model(torch.tensor([row["tokens"][:-1]]), output_hidden_states=True).hidden_states
        embeddings = target.model.embed_tokens(torch.tensor([row["tokens"] + row["path"]]))
        levels = head(torch.cat([states[tap + 1] for tap in taps], -1), embeddings, len(row["path"]) + 1)
        error = (torch.tensor(row["logits"]) - lm_head @ levels[-1][0, -1]).abs().max()
        assert error < (FLOAT32_TOLERANCE if device == "cpu" else FLOAT16_TOLERANCE)


def best_paths(rows, tokens, branches, count):
    """From the rows of one round. The expanded nodes must be the likeliest of their level."""
    scores = {(): 0.0}
    for row in rows:
        path = tuple(row["path"])
        rivals = sorted((score for other, score in scores.items() if len(other) == len(path)), reverse=True)
        assert scores[path] in rivals[:branches]
        best = torch.tensor(row["logits"]).log_softmax(-1).topk(branches)
        for score, index in zip(best.values.tolist(), best.indices.tolist(), strict=True):
            scores[(*path, int(tokens[index]))] = scores[path] + score
    return set(sorted(scores, key=scores.get, reverse=True)[:count])


@pytest.mark.sanitized
def test_a_tree_holds_the_likeliest_paths(drive, draft):
    flags = ("--speculative-num-steps", 4, "--speculative-eagle-topk", 2, "--speculative-num-draft-tokens", 11)
    greedy = [line for line in lines_of(drive(draft("eagle-mapped"), *flags)) if line["slot"] == 1]
    trees = [line for line in greedy if "tree" in line]
    assert trees
    for line in trees:
        paths = [()]
        for token, parent in line["tree"][1:]:
            paths.append((*paths[parent], token))
        rows = [row for row in greedy if "logits" in row and row["tokens"] == line["tokens"]]
        assert line["tree"][0][0] == line["tokens"][-1]
        assert set(paths) == best_paths(rows, DRAFT_TOKENS, 2, len(paths))


@pytest.fixture
def copy_of(draft, tmp_path):
    """The flag that names a copy of a draft's folder, after `change(folder, tensors)`."""

    def copy(kind, change):
        folder = shutil.copytree(draft(kind).folder or draft(kind).target_folder, tmp_path / "a draft")
        tensors = load_file(folder / "model.safetensors")
        save(folder, change(folder, tensors) or tensors)
        return ("--speculative-draft-model-path", folder)

    return copy


def number_the_layer(folder, tensors):
    edit_config(folder, architectures=["Eagle3LlamaForCausalLM"], eagle_config={LAYER_IDS: [1, 3, 4]})
    tensors["d2t"] = tensors["d2t"].int()
    return {name.replace("midlayer.", "layers.0."): value for name, value in tensors.items()}


def export_the_layer(folder, tensors):
    edit_config(folder, architectures=["DeepseekV3ForCausalLMNextN"], num_hidden_layers=1)
    return {name.replace("layers.2.", "layers.0."): value for name, value in tensors.items() if "layers.2." in name}


@pytest.mark.parametrize(("kind", "change"), [("eagle3", number_the_layer), ("nextn", export_the_layer)])
def test_other_layouts_load_alike(drive, draft, copy_of, kind, change):
    assert lines_of(drive(draft(kind), *copy_of(kind, change))) == lines_of(drive(draft(kind)))


@pytest.mark.sanitized
def test_a_token_map_may_be_a_view_of_a_tensor(drive, draft, tmp_path):
    torch.save(torch.cat([torch.tensor([3, 10]), DRAFT_TOKENS])[2:], tmp_path / "view.pt")
    mapped = draft("eagle-mapped")
    assert lines_of(drive(mapped, "--speculative-token-map", tmp_path / "view.pt")) == lines_of(drive(mapped))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda _, tensors: tensors | {"d2t": tensors["d2t"] + 500}, "of d2t leads outside the vocabulary"),
        (lambda _, tensors: tensors | {"d2t": tensors["d2t"][1:].clone()}, "d2t must hold draft_vocab_size"),
        (lambda _, tensors: {n: v for n, v in tensors.items() if n != "d2t"}, "no tensor d2t"),
        (lambda _, tensors: {n: v for n, v in tensors.items() if n != "norm.weight"}, "lack the tensor norm.weight"),
        (lambda folder, _: edit_config(folder, vocab_size=32000), "vocab_size is 32000"),
        (lambda folder, _: edit_config(folder, hidden_size=512), "hidden_size is 512"),
        (lambda folder, _: edit_config(folder, eagle_config={LAYER_IDS: [1, 2, 8]}), "output of layer 8"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(drive, draft, copy_of, change, words):
    result = drive(draft("eagle3"), *copy_of("eagle3", change))
    assert result.returncode == 1 and "The draft model" in result.stderr and words in result.stderr


def test_the_wrong_algorithm_is_named(drive, draft):
    eagle, eagle3 = ("--speculative-algorithm", "EAGLE"), draft("eagle3")
    assert "holds a head for --speculative-algorithm EAGLE3" in drive(eagle3, *eagle).stderr
    assert "STANDALONE" in drive(draft("qwen3"), *eagle).stderr
    assert "num_nextn_predict_layers" in drive(draft("nextn"), "--model-path", eagle3.target_folder).stderr


@pytest.mark.sanitized
def test_a_bad_token_map_is_refused(drive, draft, tmp_path):
    mapped, path = draft("eagle-mapped"), tmp_path / "map.pt"
    whole = (mapped.folder / "map.pt").read_bytes()
    for contents in (b"", b"[1, 2]", whole[:300], whole[300:]):
        path.write_bytes(contents)
        assert "is not a list or vector of token ids" in drive(mapped, "--speculative-token-map", path).stderr
    for value, words in (([1, 70000], "token 70000"), ({"a": 1}, "is not a list"), (torch.ones(2, 2), "is not a list")):
        torch.save(value, path)
        assert words in drive(mapped, "--speculative-token-map", path).stderr
