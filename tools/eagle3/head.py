"""An EAGLE3 head for a Llama-like model, with its parameters named as published heads name theirs."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

KeysAndValues = list[tuple[Tensor, Tensor]]


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Attention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.width: int = config.head_dim
        self.q_proj = linear(2 * config.hidden_size, config.num_attention_heads * self.width)
        self.k_proj = linear(2 * config.hidden_size, config.num_key_value_heads * self.width)
        self.v_proj = linear(2 * config.hidden_size, config.num_key_value_heads * self.width)
        self.o_proj = linear(config.num_attention_heads * self.width, config.hidden_size)
        self.frequencies: Tensor = config.rope_parameters["rope_theta"] ** -(
            torch.arange(0, self.width, 2) / self.width
        )

    def split_heads(self, rows: Tensor) -> Tensor:
        return rows.view(*rows.shape[:-1], -1, self.width).transpose(1, 2)

    def rotate(self, heads: Tensor, first_position: int) -> Tensor:
        angles = torch.outer(first_position + torch.arange(heads.shape[2]), self.frequencies).to(heads.device)
        low, high = heads.chunk(2, -1)
        return torch.cat([low * angles.cos() - high * angles.sin(), high * angles.cos() + low * angles.sin()], -1)

    def forward(self, rows: Tensor, levels: KeysAndValues) -> Tensor:
        """Row i of a level continues row i of the level before. It sees the first level up to i, and its own chain."""
        queries = self.rotate(self.split_heads(self.q_proj(rows)), len(levels))
        levels.append(
            (self.rotate(self.split_heads(self.k_proj(rows)), len(levels)), self.split_heads(self.v_proj(rows)))
        )
        own = torch.eye(rows.shape[1], dtype=torch.bool, device=rows.device)
        mask = torch.cat([torch.ones_like(own).tril()] + [own] * (len(levels) - 1), 1)
        keys, values = (torch.cat(parts, 2) for parts in zip(*levels, strict=True))
        mixed = functional.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True)
        out: Tensor = self.o_proj(mixed.transpose(1, 2).flatten(2))
        return out


class Mlp(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.gate_proj = linear(config.hidden_size, config.intermediate_size)
        self.up_proj = linear(config.hidden_size, config.intermediate_size)
        self.down_proj = linear(config.intermediate_size, config.hidden_size)

    def forward(self, rows: Tensor) -> Tensor:
        out: Tensor = self.down_proj(functional.silu(self.gate_proj(rows)) * self.up_proj(rows))
        return out


class Layer(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.hidden_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.mlp = Mlp(config)

    def forward(self, embeddings: Tensor, hidden: Tensor, levels: KeysAndValues) -> Tensor:
        both = torch.cat([self.input_layernorm(embeddings), self.hidden_norm(hidden)], -1)
        hidden = hidden + self.self_attn(both, levels)
        out: Tensor = hidden + self.mlp(self.post_attention_layernorm(hidden))
        return out


class Head(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.fc = linear(3 * config.hidden_size, config.hidden_size)
        self.midlayer = Layer(config)
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, features: Tensor, embeddings: Tensor, depth: int) -> list[Tensor]:
        """The normed output of each level. Row i of level l reads token i + l + 1, and guesses the one after it."""
        hidden, outputs = self.fc(features).float(), []
        levels: KeysAndValues = []
        for level in range(depth):
            hidden = self.midlayer(embeddings[:, level + 1 : level + 1 + features.shape[1]], hidden, levels)
            outputs.append(self.norm(hidden))
        return outputs

    def save(self, folder: Path, taps: list[int], tokens: Tensor, lm_head: Tensor) -> None:
        """`taps` are the layers whose outputs it reads, and `tokens` ascend with the rows of `lm_head`."""
        config = self.config
        tensors = {name: value.bfloat16() for name, value in (self.state_dict() | {"lm_head.weight": lm_head}).items()}
        tensors["d2t"] = tokens - torch.arange(len(tokens))
        tensors["t2d"] = torch.isin(torch.arange(config.vocab_size), tokens)
        kept = ["hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"]
        kept += ["vocab_size", "rms_norm_eps", "max_position_embeddings"]
        description = {key: getattr(config, key) for key in kept} | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            "rope_theta": config.rope_parameters["rope_theta"],
            "draft_vocab_size": len(tokens),
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": taps},
        }
        folder.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file(
            {name: value.cpu() for name, value in tensors.items()}, folder / "model.safetensors"
        )
        (folder / "config.json").write_text(json.dumps(description, indent=2) + "\n")
