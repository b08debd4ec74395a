"""Comparing a server with Transformers. It is fed the server's own tokens, so a near tie cannot end a comparison."""

import random

import torch
import transformers

from models.checkpoints import VOCABULARY

FLOAT32_TOLERANCE = 5e-4
NEW_TOKENS = 8
PROMPT_LENGTHS = (1, 2, 16, 17, 65, 200)


def random_prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(1, VOCABULARY), k=length)


def generate(server, prompts, sampling=None, **fields):
    """Returns each reply's meta_info. `sampling` is for all prompts, or a list with an entry for each."""
    defaults = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    parameters = [defaults | one for one in sampling] if isinstance(sampling, list) else defaults | (sampling or {})
    body = {"input_ids": prompts, "sampling_params": parameters, "return_logprob": True, **fields}
    response = server.post("/generate", body)
    assert response.status_code == 200, response.text
    return [reply["meta_info"] for reply in response.json()]


def load_reference(folder, dtype=torch.float32):
    torch.set_num_threads(1)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")


@torch.no_grad()
def all_logprobs(model, tokens):
    """Row i is the distribution of token i + 1."""
    return model(torch.tensor([tokens])).logits[0, :-1].float().log_softmax(-1)


class Transcript:
    """What a server said of each token of some prompts, and of its own greedy continuations."""

    def __init__(self, server, lengths=PROMPT_LENGTHS):
        prompts = [random_prompt(length) for length in lengths]
        self.sequences, logprobs, is_output = [], [], []
        for prompt, meta in zip(prompts, generate(server, prompts, logprob_start_len=0), strict=True):
            entries = meta["input_token_logprobs"] + meta["output_token_logprobs"]
            tokens = [entry[1] for entry in entries]
            assert tokens[:-NEW_TOKENS] == prompt
            self.sequences.append(tokens)
            logprobs += [entry[0] for entry in entries[1:]]
            is_output += [position >= len(prompt) for position in range(1, len(tokens))]
        self.logprobs, self.is_output = torch.tensor(logprobs), torch.tensor(is_output)

    def scores(self, model):
        """The model's logprob for each of the same tokens, and for its own best token there."""
        rows = torch.cat([all_logprobs(model, tokens) for tokens in self.sequences])
        followers = torch.tensor([token for tokens in self.sequences for token in tokens[1:]])
        return rows.gather(1, followers[:, None])[:, 0], rows.max(-1).values

    def errors(self, model):
        """How far each logprob is from the model's. A greedy token must also be as likely as the model's best."""
        expected, best = self.scores(model)
        return torch.maximum((self.logprobs - expected).abs(), (best - expected) * self.is_output)


def chooses_experts(model):
    """Whether a token takes only some of the experts. The first of a router's dimensions is their number."""
    routers = [weight for name, weight in model.named_parameters() if name.endswith((".gate.weight", ".router.weight"))]
    return any(model.config.num_experts_per_tok < len(router) for router in routers)


def assert_matches(server, folder, lengths=PROMPT_LENGTHS):
    """A float32 server must agree outright. Any other must be about as close as Transformers is in the same type."""
    dtype = getattr(torch, server.get("/server_info").json()["dtype"].replace("auto", "bfloat16"))
    transcript, truth = Transcript(server, lengths), load_reference(folder)
    errors = transcript.errors(truth)
    if dtype == torch.float32:
        assert errors.max() < FLOAT32_TOLERANCE
    else:
        noise = (transcript.scores(load_reference(folder, dtype))[0] - transcript.scores(truth)[0]).abs()
        if chooses_experts(truth):
            # Rounding flips a near tie between experts at a few tokens, and at other ones on each side.
            assert errors.median() < 1.5 * noise.median()
            assert errors.quantile(0.9) < 1.5 * noise.quantile(0.9)
        else:
            assert errors.mean() < 1.5 * noise.mean()
            assert errors.max() < 3 * noise.max()
    return transcript
