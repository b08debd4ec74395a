"""Tiny random checkpoints. Transformers writes them, so names and layouts are its own."""

import itertools
import json
import string

import tokenizers
import torch
import transformers

VOCABULARY = 1003  # No rank count divides it.
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 344,  # A quarter of it needs padding.
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": 0,
}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "rms_norm_eps": 0.01,  # The norms inside attention must not take it.
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 64,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 4.0,
        "mscale": 0.5,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 128,
    },
}
WINDOW = 40
GEMMA = {"sliding_window": WINDOW, "query_pre_attn_scalar": 144}
FAMILIES = {
    "deepseek-v2": DEEPSEEK | {"model_type": "deepseek_v2", "q_lora_rank": None},
    "deepseek-v3": DEEPSEEK | {"model_type": "deepseek_v3", "q_lora_rank": 96},
    "deepseek-v32": DEEPSEEK | {"model_type": "deepseek_v32", "q_lora_rank": 96, "index_n_heads": 32, "index_topk": 40},
    "gemma2": GEMMA | {"model_type": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3": GEMMA
    | {
        "model_type": "gemma3_text",
        "head_dim": 256,
        "sliding_window_pattern": 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gpt-oss": {
        "model_type": "gpt_oss",
        "sliding_window": WINDOW,
        "num_local_experts": 6,
        "intermediate_size": 96,
        "max_position_embeddings": 131072,
    },
    "llama": {"model_type": "llama", "rope_theta": 500000.0},
    "llama-biased": {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    "mistral": {"model_type": "mistral", "head_dim": 128, "sliding_window": None, "rms_norm_eps": 0.01},
    "mistral-window": {"model_type": "mistral", "sliding_window": WINDOW},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True, "num_key_value_heads": 1},
    "qwen3": {"model_type": "qwen3", "head_dim": 128, "rope_theta": 1e6},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 88},
    "qwen3-moe": {
        "model_type": "qwen3_moe",
        "num_experts": 12,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 72,
        "norm_topk_prob": True,
    },
}


@torch.no_grad()
def randomize(model):
    """Keeps activations near unit size and attention sharp, so that a wrong detail moves the logits."""
    generator = torch.Generator().manual_seed(0)
    is_gemma = model.config.model_type.startswith("gemma")  # Its norms add 1 to their weights.
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.normal_(0.0 if name.endswith("bias") or is_gemma else 1.0, 0.25, generator=generator)
        elif name.endswith("gate_up_proj_bias"):
            parameter.normal_(0.0, 4.0, generator=generator)  # So that gpt-oss's clamps act.
        else:
            gain = 2.0 if "q_proj" in name else 1.0
            parameter.normal_(0.0, gain / parameter.shape[-1] ** 0.5, generator=generator)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0.0, 0.1, generator=generator)


def write_tokenizer(folder):
    pairs = list(itertools.product(string.ascii_lowercase, repeat=2))
    names = ["<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, pairs)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({name: i for i, name in enumerate(names)}, pairs))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))


def write_checkpoint(folder, family, dtype=torch.bfloat16, max_shard_size="1GB", **overrides):
    config = transformers.AutoConfig.for_model(**(SHAPE | FAMILIES[family] | overrides))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    randomize(model)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    write_tokenizer(folder)
    return folder


def edit_config(folder, remove=(), **changes):
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if key not in remove}))
