"""Adapters that PEFT itself makes and saves, and the logprobs that it gives with them."""

import peft
import torch

from models.reference import FLOAT32_TOLERANCE, NEW_TOKENS, all_logprobs, generate, load_reference, random_prompt

ALL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
RECIPES = {
    "all": {"r": 16, "lora_alpha": 32, "target_modules": ALL},
    "narrow": {"r": 3, "lora_alpha": 3, "target_modules": ["q_proj", "v_proj"]},
    "stabilized": {"r": 8, "lora_alpha": 4, "use_rslora": True, "target_modules": ["o_proj", "up_proj", "down_proj"]},
    "patterned": {
        "r": 4,
        "target_modules": ALL,
        "rank_pattern": {r"layers\.\d\.self_attn\.k_proj": 20, "^model.layers.1.mlp.gate_proj": 1, "down_proj": 7},
        "alpha_pattern": {"1.self_attn.v_proj": 2, "v_proj": 24},
        "exclude_modules": ["model.layers.0.mlp.up_proj"],
    },
}


@torch.no_grad()
def write_adapter(folder, base, seed=0, **recipe):
    """Its change is large enough that a wrong scale or a missing module moves the logprobs."""
    torch.manual_seed(seed)
    model = peft.get_peft_model(load_reference(base), peft.LoraConfig(**recipe))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.normal_(0.0, 0.2 / parameter.shape[-1] ** 0.5)
    model.save_pretrained(folder)
    return folder


def load_with_adapter(base, adapter, dtype=torch.float32):
    model = load_reference(base, dtype)
    return peft.PeftModel.from_pretrained(model, adapter, autocast_adapter_dtype=False) if adapter else model


def ask(server, names, lengths=(1, 17, 70)):
    """One batch, with each prompt under each adapter. Returns the tokens and their logprobs, by adapter."""
    pairs = [(name, random_prompt(length)) for length in lengths for name in names]
    replies = generate(server, [p for _, p in pairs], lora_path=[n for n, _ in pairs], logprob_start_len=0)
    found = {name: [] for name in names}
    for (name, prompt), reply in zip(pairs, replies, strict=True):
        entries = reply["input_token_logprobs"] + reply["output_token_logprobs"]
        assert len(entries) == len(prompt) + NEW_TOKENS
        found[name].append(([entry[1] for entry in entries], [entry[0] for entry in entries[1:]]))
    return found


def scores_by(model, sequences):
    rows = [all_logprobs(model, tokens).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0] for tokens, _ in sequences]
    return torch.cat(rows)


def assert_matches_peft(sequences, base, adapter, dtype):
    """In float32 it must agree outright, and in any other type about as well as PEFT does in that type."""
    found = torch.tensor([logprob for _, logprobs in sequences for logprob in logprobs])
    truth = scores_by(load_with_adapter(base, adapter), sequences)
    errors = (found - truth).abs()
    if dtype == "float32":
        assert errors.max() < FLOAT32_TOLERANCE
    else:
        noise = (scores_by(load_with_adapter(base, adapter, getattr(torch, dtype)), sequences) - truth).abs()
        assert errors.mean() < 1.5 * noise.mean() and errors.max() < 3 * noise.max()
    if adapter:
        assert (scores_by(load_reference(base), sequences) - truth).abs().mean() > 0.1, "It hardly changes the model."
