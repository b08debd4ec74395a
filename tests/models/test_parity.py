"""Every family, RoPE kind and split gives Transformers' logprobs, at every position."""

import pytest
import torch

from models.checkpoints import FAMILIES, VOCABULARY, edit_config, write_checkpoint
from models.reference import (
    FLOAT32_TOLERANCE,
    NEW_TOKENS,
    all_logprobs,
    assert_matches,
    generate,
    load_reference,
    random_prompt,
)

ORIGINAL = {"original_max_position_embeddings": 128}
LONGROPE = {
    "type": "longrope",
    "short_factor": [1 + pair / 16 for pair in range(32)],
    "long_factor": [2 + pair / 4 for pair in range(32)],
    **ORIGINAL,
}
SCALINGS = {
    "linear": {"type": "linear", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    "yarn": {"rope_type": "yarn", "factor": 4.0, **ORIGINAL},
    "yarn-tuned": {
        "rope_type": "yarn",
        "factor": 4.0,
        "beta_fast": 8.0,
        "beta_slow": 2.0,
        "mscale": 1.5,
        "mscale_all_dim": 0.5,
        "truncate": False,
        **ORIGINAL,
    },
}


@pytest.mark.parametrize("family", FAMILIES)
def test_family(serve, checkpoint, finest_dtype, family):
    folder = checkpoint(family)
    assert_matches(serve("--dtype", finest_dtype, "--chunked-prefill-size", 96, model=folder), folder)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_types(serve, checkpoint, dtype):
    assert_matches(serve("--dtype", dtype, model=checkpoint("qwen3")), checkpoint("qwen3"))


@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("family", "tp", "dp"), [("llama-biased", 2, 1), ("llama-biased", 4, 1), ("qwen2", 2, 2), ("qwen3", 4, 1)]
)
def test_split(serve, checkpoint, finest_dtype, family, tp, dp):
    folder = checkpoint(family)
    flags = ("--tp", tp, "--dp", dp, "--gpu-id-step", 0, "--dtype", finest_dtype)
    assert_matches(serve(*flags, model=folder), folder)


def test_padding_of_the_vocabulary_is_never_drawn(serve, checkpoint):
    """Padding has a logit of 0, which would win here."""
    server = serve("--tp", 4, "--gpu-id-step", 0, model=checkpoint("llama"))
    sampling = {"temperature": 1, "logit_bias": {str(token): -100 for token in range(VOCABULARY)}}
    [meta] = generate(server, [random_prompt(5)], sampling, top_logprobs_num=20)
    named = meta["output_token_logprobs"] + [entry for top in meta["output_top_logprobs"] for entry in top]
    assert len(named) == 21 * NEW_TOKENS
    assert max(entry[1] for entry in named) < VOCABULARY


def assert_scaling_matches(serve, folder, dtype, scaling, lengths, flags=(), **config):
    write_checkpoint(folder, "llama")
    unscaled = load_reference(folder)
    edit_config(folder, remove=["rope_parameters"], rope_theta=500000.0, rope_scaling=scaling, **config)
    transcript = assert_matches(serve("--dtype", dtype, *flags, model=folder), folder, lengths)
    assert transcript.errors(unscaled).max() > 0.3, "The scaling should matter."


@pytest.mark.parametrize("kind", SCALINGS)
def test_rope_scaling(serve, tmp_path, finest_dtype, kind):
    assert_scaling_matches(serve, tmp_path, finest_dtype, SCALINGS[kind], (17, 300))


@pytest.mark.parametrize(("context", "length"), [(128, 100), (512, 200)])
def test_longrope_takes_the_factors_for_the_context_length(serve, tmp_path, finest_dtype, context, length):
    assert_scaling_matches(serve, tmp_path, finest_dtype, LONGROPE, (length,), ("--context-length", context))


def test_dynamic_rope_takes_the_base_for_the_context_length(serve, tmp_path, finest_dtype):
    scaling, lengths = {"type": "dynamic", "factor": 4.0}, (256 - NEW_TOKENS,)
    assert_scaling_matches(serve, tmp_path, finest_dtype, scaling, lengths, max_position_embeddings=64)


class TestWhatElseIsReported:
    """The prompt takes two steps, and several passes of the head."""

    PROMPT = random_prompt(200)

    @pytest.fixture(scope="class")
    @staticmethod
    def server(serve_for_module, checkpoint, finest_dtype):
        flags = ("--dtype", finest_dtype, "--chunked-prefill-size", 160, "--max-running-requests", 4)
        return serve_for_module(*flags, "--enable-return-hidden-states", model=checkpoint("llama"))

    @pytest.fixture
    def tolerance(self, finest_dtype):
        return {"atol": FLOAT32_TOLERANCE if finest_dtype == "float32" else 0.05, "rtol": 0}

    @pytest.mark.sanitized
    def test_top_and_chosen_logprobs(self, server, checkpoint, tolerance):
        chosen = [5, VOCABULARY - 1]
        [meta] = generate(server, [self.PROMPT], logprob_start_len=0, top_logprobs_num=3, token_ids_logprob=chosen)
        tokens = self.PROMPT + [entry[1] for entry in meta["output_token_logprobs"]]
        expected = all_logprobs(load_reference(checkpoint("llama")), tokens)

        def column(name, index):
            rows = meta[f"input_{name}_logprobs"][1:] + meta[f"output_{name}_logprobs"]
            return torch.tensor([[entry[index] for entry in row] for row in rows])

        torch.testing.assert_close(column("top", 0), expected.topk(3).values, **tolerance)
        torch.testing.assert_close(column("top", 0), expected.gather(1, column("top", 1)), **tolerance)
        torch.testing.assert_close(column("token_ids", 0), expected[:, chosen], **tolerance)

    @pytest.mark.sanitized
    def test_hidden_states(self, server, checkpoint, tolerance):
        [meta] = generate(server, [self.PROMPT], return_hidden_states=True)
        tokens = self.PROMPT + [entry[1] for entry in meta["output_token_logprobs"]]
        with torch.no_grad():
            expected = load_reference(checkpoint("llama")).model(torch.tensor([tokens[:-1]])).last_hidden_state[0]
        states = torch.cat([torch.tensor(part).reshape(-1, expected.shape[1]) for part in meta["hidden_states"]])
        torch.testing.assert_close(states, expected, **tolerance)

    def test_penalties_follow_the_output(self, server, checkpoint, tolerance):
        bias = {"7": 6.0, "8": 5.0}  # So that tokens repeat.
        sampling = {"frequency_penalty": 0.5, "presence_penalty": 0.25, "repetition_penalty": 1.5, "logit_bias": bias}
        [meta] = generate(server, [self.PROMPT], sampling)
        output = [entry[1] for entry in meta["output_token_logprobs"]]
        assert len(set(output)) < len(output)
        with torch.no_grad():
            rows = load_reference(checkpoint("llama"))(torch.tensor([self.PROMPT + output])).logits[0]
        for i, (logprob, token, _) in enumerate(meta["output_token_logprobs"]):
            logits = rows[len(self.PROMPT) - 1 + i]
            counts = torch.bincount(torch.tensor(output[:i], dtype=torch.long), minlength=VOCABULARY)
            logits = torch.where(counts > 0, torch.where(logits > 0, logits / 1.5, logits * 1.5) - 0.25, logits)
            logits -= 0.5 * counts
            logits[[7, 8]] += torch.tensor(list(bias.values()))
            assert logprob == pytest.approx(logits.log_softmax(-1)[token].item(), abs=tolerance["atol"])
