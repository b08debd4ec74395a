"""Sliding windows, sparse attention and mask rules: against Transformers, and through the cache and small pools."""

import re
import shutil

import pytest
import torch
import transformers

from models.checkpoints import FAMILIES, SHAPE, WINDOW, edit_config, randomize, write_checkpoint, write_tokenizer
from models.reference import (
    FLOAT32_TOLERANCE,
    NEW_TOKENS,
    assert_matches,
    generate,
    load_reference,
    random_prompt,
)

PAGE = 8
MARKER = 0  # Random prompts never hold it.


@pytest.fixture(scope="module")
def tolerance(finest_dtype):
    return {"atol": FLOAT32_TOLERANCE if finest_dtype == "float32" else 0.1, "rtol": 0}


@torch.no_grad()
def assert_outputs_match(model, prompt, meta, tolerance, mask_of=None):
    tokens = prompt + [entry[1] for entry in meta["output_token_logprobs"]]
    masks = {} if mask_of is None else {"attention_mask": mask_of(torch.tensor(tokens), len(prompt))}
    rows = model(torch.tensor([tokens]), **masks).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    expected = rows.gather(1, torch.tensor(tokens[len(prompt) :])[:, None])[:, 0]
    torch.testing.assert_close(torch.tensor([e[0] for e in meta["output_token_logprobs"]]), expected, **tolerance)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("gemma2", ()),
        pytest.param("gemma3", ("--dp", 2, "--enable-dp-attention"), marks=pytest.mark.sanitized),
        pytest.param(
            "gpt-oss", ("--enable-two-batch-overlap", "--two-batch-min-tokens", 2), marks=pytest.mark.sanitized
        ),
        ("gpt-oss", ("--ep", 2, "--disable-hybrid-swa-memory")),
        ("deepseek-v32", ()),
        pytest.param("deepseek-v32", ("--dp", 2, "--enable-dp-attention"), marks=pytest.mark.sanitized),
    ],
)
def test_two_ranks(serve, checkpoint, finest_dtype, family, flags):
    folder = checkpoint(family)
    ranks = ("--tp", 2, "--gpu-id-step", 0, "--context-length", 512, "--chunked-prefill-size", 96)
    assert_matches(serve(*ranks, *flags, "--dtype", finest_dtype, model=folder), folder, (2, 17, 130))


def test_gemma3_reads_the_old_layout_of_its_two_ropes(serve, checkpoint, finest_dtype, tmp_path):
    folder = shutil.copytree(checkpoint("gemma3"), tmp_path / "old")
    old = {"rope_theta": 2e5, "rope_local_base_freq": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}
    edit_config(folder, remove=["rope_parameters", "layer_types"], sliding_window_pattern=2, **old)
    transcript = assert_matches(serve("--dtype", finest_dtype, model=folder), folder, (100,))
    assert transcript.errors(load_reference(checkpoint("gemma3"))).max() > 0.3, "The settings should matter."


def test_gemma3_with_an_image_tower_serves_its_text(serve, finest_dtype, tmp_path):
    text = {key: value for key, value in (SHAPE | FAMILIES["gemma3"]).items() if key != "model_type"}
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.Gemma3ForConditionalGeneration(
        transformers.Gemma3Config(text_config=text, vision_config=tower)
    )
    randomize(model)
    model.save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    assert_matches(serve("--dtype", finest_dtype, model=tmp_path), tmp_path, (100,))


@pytest.mark.parametrize("family", ["gemma3", "deepseek-v32"])
def test_prefix_hits_at_the_edges_of_the_window(serve, checkpoint, finest_dtype, tolerance, family):
    server = serve("--dtype", finest_dtype, "--page-size", PAGE, "--chunked-prefill-size", 64, model=checkpoint(family))
    model, trunk = load_reference(checkpoint(family)), random_prompt(4 * WINDOW)
    generate(server, [trunk])
    for shared in (WINDOW - 1, WINDOW, WINDOW + 1, 2 * WINDOW, len(trunk)):
        prompt = trunk[:shared] + random_prompt(3, seed=shared)
        [meta] = generate(server, [prompt])
        assert_outputs_match(model, prompt, meta, tolerance)
    assert meta["cached_tokens"] > 3 * WINDOW


@pytest.mark.sanitized
@pytest.mark.parametrize("family", ["mistral-window", "gpt-oss"])
def test_requests_far_longer_than_the_window_pool(serve, checkpoint, finest_dtype, tolerance, family):
    pools = ("--max-total-tokens", 1024, "--swa-full-tokens-ratio", 0.1, "--page-size", PAGE, "--context-length", 512)
    server = serve("--dtype", finest_dtype, *pools, model=checkpoint(family))
    room = int(re.search(r"their own room, for (\d+) tokens", server.log)[1])
    model, trunk = load_reference(checkpoint(family)), random_prompt(300)
    assert 2 * room < len(trunk)

    [first], [again] = generate(server, [trunk]), generate(server, [trunk])
    assert again["cached_tokens"] >= len(trunk) - 64
    # The main pages of this prefix are cached, but its window has been given to later tokens.
    [early] = generate(server, [trunk[:100]])
    assert early["cached_tokens"] == 0
    crowd = [trunk[:150], random_prompt(20), random_prompt(21), random_prompt(22), random_prompt(90)]
    replies = [first, again, early, *generate(server, crowd, {"max_new_tokens": 5 * NEW_TOKENS})]
    for prompt, meta in zip([trunk, trunk, trunk[:100], *crowd], replies, strict=True):
        assert_outputs_match(model, prompt, meta, tolerance)


def additive_mask(rule):
    def mask_of(tokens, prompt_length):
        positions = torch.arange(len(tokens))
        queries, keys = positions[:, None], positions[None, :]
        segments = (tokens == MARKER).cumsum(0) - (tokens == MARKER).long()
        same = segments[:, None] == segments[None, :]
        ahead = (keys > queries) & (keys < prompt_length)
        sees = {
            "document": (keys <= queries) & same,
            "prefix-lm": (keys <= queries) | (ahead & (segments == 0)[None, :]),
            "spans": (keys <= queries) | (ahead & same & (segments % 2 == 1)[:, None]),
        }[rule]
        return torch.where(sees, 0.0, -torch.inf)[None, None]

    return mask_of


def marked_prompt(length, *markers):
    return [MARKER if position in markers else token for position, token in enumerate(random_prompt(length))]


@pytest.mark.sanitized
@pytest.mark.parametrize(("family", "rule"), [("llama", "document"), ("llama", "prefix-lm"), ("deepseek-v2", "spans")])
def test_mask_rule(serve, tmp_path, finest_dtype, tolerance, family, rule):
    """The pool is too small for all the requests to finish together, so some are preempted and computed again."""
    flags = ("--attention-backend", "flex_attention", "--attention-mask", rule, "--attention-mask-token", MARKER)
    sizes = ("--chunked-prefill-size", 224, "--max-total-tokens", 448, "--page-size", PAGE)
    # No layer has experts, as rounding can flip a near tie between them.
    folder = write_checkpoint(tmp_path, family, first_k_dense_replace=SHAPE["num_hidden_layers"])
    server = serve("--dtype", finest_dtype, *flags, *sizes, "--max-running-requests", 16, model=folder)
    model = load_reference(folder)
    prompts = [marked_prompt(200, 20, 63, 64, 190), marked_prompt(30), marked_prompt(70, 0, 66), marked_prompt(9, 4)]
    for _ in range(2):
        replies = generate(server, prompts, {"max_new_tokens": 60})
        for prompt, meta in zip(prompts, replies, strict=True):
            assert_outputs_match(model, prompt, meta, tolerance, additive_mask(rule))
    with pytest.raises(AssertionError):
        assert_outputs_match(model, prompts[0], replies[0], tolerance)

    too_long = server.post("/generate", {"input_ids": random_prompt(225), "sampling_params": {"max_new_tokens": 1}})
    assert too_long.status_code == (200 if rule == "document" else 400)
    assert rule == "document" or "--chunked-prefill-size" in too_long.text
