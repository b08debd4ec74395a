"""Tiny random drafts in the published layouts, each with a reference made of Transformers' layers.

A reference keeps no cache: it runs the whole sequence again for each guess, with its own outputs appended.
"""

import shutil

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import linear, rms_norm

from models.checkpoints import SHAPE, VOCABULARY, edit_config, write_checkpoint
from models.reference import load_reference

WIDTH = SHAPE["hidden_size"]
TARGET_LAYERS = 8  # So that EAGLE3's three layers differ.
DRAFT_TOKENS = torch.tensor([token for token in range(VOCABULARY) if token % 7 != 3])


def random_weights(*shape):
    values = torch.randn(shape)
    return (1 + values / 4 if len(shape) == 1 else values / shape[-1] ** 0.5).bfloat16()


def save(folder, tensors):
    save_file(tensors, folder / "edited", {"format": "pt"})
    (folder / "edited").replace(folder / "model.safetensors")


class Draft:
    """`folder` is None for a layer that comes with the target. `tokens` are those of the logits."""

    tokens = torch.arange(VOCABULARY)

    def __init__(self, algorithm, target_folder, folder, *more_flags):
        self.target_folder, self.folder, self.target = target_folder, folder, load_reference(target_folder)
        path = ("--speculative-draft-model-path", folder) if folder else ()
        self.flags = ("--speculative-algorithm", algorithm, *path, *more_flags)


class Cousin(Draft):
    """A whole model: the target with noise in its weights, so that it is right only some of the time."""

    def __init__(self, target_folder, folder):
        shutil.copytree(target_folder, folder, dirs_exist_ok=True)
        tensors = load_file(folder / "model.safetensors")
        for tensor in tensors.values():
            tensor *= 1 + 0.05 * torch.randn(tensor.shape)
        save(folder, tensors)
        super().__init__("STANDALONE", target_folder, folder)
        self.model = load_reference(folder)

    @torch.no_grad()
    def logits(self, tokens, path):
        return self.model(torch.tensor([tokens + path])).logits[0, -1]


class Head(Draft):
    """Its row i reads the target's hidden state i and token i + 1. `model` lends it layers, and `own` has the rest."""

    def keep(self, model, own):
        self.model, self.own = model, {name: tensor.float() for name, tensor in own.items()}

    def norm(self, rows, name):
        return rms_norm(rows, (WIDTH,), self.own[f"{name}.weight"], self.model.config.rms_norm_eps)

    def context(self, rows):
        count = rows.shape[1]
        return {
            "position_embeddings": self.model.model.rotary_emb(rows, torch.arange(count)[None]),
            "attention_mask": torch.full((1, 1, count, count), -torch.inf).triu(1),
        }

    def features(self, outputs):
        return outputs.last_hidden_state

    def head(self, state):
        return self.target.lm_head(state)[self.tokens]

    @torch.no_grad()
    def logits(self, tokens, path):
        hidden = self.features(self.target.model(torch.tensor([tokens[:-1]]), output_hidden_states=True))
        embeddings = self.target.model.embed_tokens(torch.tensor([tokens[1:] + path]))
        for _ in range(len(path) + 1):
            hidden = torch.cat([hidden, self.layers(embeddings[:, : hidden.shape[1]], hidden)[:, -1:]], 1)
        return self.head(hidden[0, -1])


def layer_tensors(folder, prefix):
    stored = load_file(folder / "model.safetensors")
    return {name.replace("model.layers.0.", prefix): value for name, value in stored.items() if "layers.0." in name}


class Eagle(Head):
    """With `mapped`, it guesses only the tokens of a --speculative-token-map, and its names begin with "model."."""

    def __init__(self, target_folder, folder, mapped=False):
        write_checkpoint(folder, "llama", num_hidden_layers=1, rope_theta=3000.0)
        own = {"fc.weight": random_weights(WIDTH, 2 * WIDTH), "fc.bias": random_weights(WIDTH) - 1}
        self.keep(load_reference(folder), own)
        self.model.model.layers[0].input_layernorm = torch.nn.Identity()
        tensors = layer_tensors(folder, "layers.0.") | own | {"embed_tokens.weight": random_weights(VOCABULARY, WIDTH)}
        del tensors["layers.0.input_layernorm.weight"]
        save(folder, {("model." if mapped else "") + name: value for name, value in tensors.items()})
        edit_config(folder, architectures=["LlamaForCausalLMEagle"])
        if mapped:
            self.tokens = DRAFT_TOKENS
            torch.save(DRAFT_TOKENS.flip(0).tolist(), folder / "map.pt")
        super().__init__("EAGLE", target_folder, folder, *(("--speculative-token-map", folder / "map.pt") * mapped))

    def layers(self, embeddings, hidden):
        rows = linear(torch.cat([embeddings, hidden], -1), self.own["fc.weight"], self.own["fc.bias"])
        return self.model.model.layers[0](rows, **self.context(rows))


class Eagle3(Head):
    tokens = DRAFT_TOKENS

    def __init__(self, target_folder, folder):
        write_checkpoint(folder, "llama", num_hidden_layers=1, rope_theta=3000.0)
        own = {
            "fc.weight": random_weights(WIDTH, 3 * WIDTH),
            "midlayer.hidden_norm.weight": random_weights(WIDTH),
            "norm.weight": random_weights(WIDTH),
            "lm_head.weight": random_weights(len(DRAFT_TOKENS), WIDTH),
        }
        self.keep(load_reference(folder), own)
        tensors = layer_tensors(folder, "midlayer.") | own
        for name in ("q_proj", "k_proj", "v_proj"):
            projection = getattr(self.model.model.layers[0].self_attn, name)
            tensors[f"midlayer.self_attn.{name}.weight"] = weight = random_weights(projection.out_features, 2 * WIDTH)
            projection.weight = torch.nn.Parameter(weight.float())
        tensors["d2t"] = DRAFT_TOKENS - torch.arange(len(DRAFT_TOKENS))
        tensors["t2d"] = torch.isin(torch.arange(VOCABULARY), DRAFT_TOKENS)
        save(folder, tensors)
        edit_config(folder, architectures=["LlamaForCausalLMEagle3"], draft_vocab_size=len(DRAFT_TOKENS))
        super().__init__("EAGLE3", target_folder, folder)

    def features(self, outputs):
        inputs = [outputs.hidden_states[layer] for layer in (2, TARGET_LAYERS // 2, TARGET_LAYERS - 3)]
        return linear(torch.cat(inputs, -1), self.own["fc.weight"])

    def layers(self, embeddings, hidden):
        layer = self.model.model.layers[0]
        both = torch.cat([layer.input_layernorm(embeddings), self.norm(hidden, "midlayer.hidden_norm")], -1)
        hidden = hidden + layer.self_attn(both, **self.context(hidden))[0]
        return hidden + layer.mlp(layer.post_attention_layernorm(hidden))

    def head(self, state):
        return linear(self.norm(state, "norm"), self.own["lm_head.weight"])


class Mtp(Head):
    """A DeepSeek-V3 of two layers, whose checkpoint has a third."""

    def __init__(self, folder):
        write_checkpoint(folder, "deepseek-v3", num_hidden_layers=3)
        own = {f"{name}.weight": random_weights(WIDTH) for name in ("enorm", "hnorm", "shared_head.norm")}
        own["eh_proj.weight"] = random_weights(WIDTH, 2 * WIDTH)
        self.keep(load_reference(folder), own)
        tensors = load_file(folder / "model.safetensors")
        own["shared_head.head.weight"] = tensors["lm_head.weight"].clone()
        save(folder, tensors | {f"model.layers.2.{name}": value for name, value in own.items()})
        edit_config(folder, num_hidden_layers=2, num_nextn_predict_layers=1)
        super().__init__("NEXTN", folder, None)

    def layers(self, embeddings, hidden):
        both = torch.cat([self.norm(embeddings, "enorm"), self.norm(hidden, "hnorm")], -1)
        rows = linear(both, self.own["eh_proj.weight"])
        return self.norm(self.model.model.layers[2](rows, **self.context(rows)), "shared_head.norm")


def make_draft(kind, checkpoint, new_folder):
    """`kind` is eagle, eagle-mapped, eagle3, nextn, or a family for a cousin."""
    torch.manual_seed(0)
    if kind == "nextn":
        return Mtp(new_folder())
    if kind == "eagle3":
        return Eagle3(write_checkpoint(new_folder(), "llama", num_hidden_layers=TARGET_LAYERS), new_folder())
    if kind.startswith("eagle"):
        return Eagle(checkpoint("llama"), new_folder(), mapped=kind == "eagle-mapped")
    return Cousin(checkpoint(kind), new_folder())
