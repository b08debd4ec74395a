"""Trains a small EAGLE3 head by distillation from a chat model's own replies. See docs/speculation.md."""

import argparse
import collections
import random
from pathlib import Path
from typing import Any

import torch
import transformers
from head import Head
from prompts import default_prompts
from torch import Tensor
from torch.nn import functional

# n + 1 "tokens", and for the first n their "features" (the tapped layers) and "final" hidden states.
Transcript = dict[str, Tensor]
GENERATION_BATCH = 192
GENERATION_TEMPERATURE = 0.6
LIKELY_TOKENS = 8


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the head goes; the model's replies are kept there for reuse")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama-like chat model")
    parser.add_argument("--prompts", type=Path, help="a file with a prompt on each line, in place of the built-in ones")
    parser.add_argument("--prompt-count", type=int, default=384, help="the most to use, commonest lengths first")
    parser.add_argument("--reply-tokens", type=int, default=128, help="the most tokens in a reply")
    parser.add_argument("--draft-vocabulary", type=int, default=4096, help="how many tokens the head can guess")
    parser.add_argument("--depth", type=int, default=1, help="levels of guesses to train")
    parser.add_argument("--epochs", type=int, default=2, help="passes over the replies")
    parser.add_argument("--batch", type=int, default=2, help="replies in a step")
    parser.add_argument("--learning-rate", type=float, default=2e-3, help="at its peak")
    return parser.parse_args()


def tapped_layers(model: Any) -> list[int]:
    """The last layer is closer to the answer than the usual third from last, which matters with so little data."""
    count = model.config.num_hidden_layers
    return [1, count // 2 - 1, count - 1]


@torch.no_grad()
def reply(model: Any, prompts: Tensor, reply_tokens: int) -> list[Transcript]:
    """The prompts are of one length. The hidden states are kept as the replies are written."""
    tapped: list[Tensor] = []
    layers = [model.model.layers[index] for index in tapped_layers(model)]
    hooks = [layer.register_forward_hook(lambda _, __, output: tapped.append(output)) for layer in layers]
    tokens, features, finals, cache = [prompts], [], [], None
    for _ in range(reply_tokens):
        output = model.model(tokens[-1], past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        features.append(torch.cat(tapped, -1))
        finals.append(output.last_hidden_state)
        tapped.clear()
        likely = model.lm_head(finals[-1][:, -1]).topk(LIKELY_TOKENS)
        odds = (likely.values.float() / GENERATION_TEMPERATURE).softmax(-1)
        tokens.append(likely.indices.gather(1, odds.multinomial(1)))
    for hook in hooks:
        hook.remove()

    transcripts = []
    for own, feature, final in zip(*(torch.cat(parts, 1) for parts in (tokens, features, finals)), strict=True):
        ends = torch.isin(own[prompts.shape[1] :], torch.tensor(model.generation_config.eos_token_id)).nonzero()
        rows = prompts.shape[1] + int(ends[0]) if len(ends) else len(own) - 1
        transcripts.append(
            {
                "tokens": own[: rows + 1],
                "features": feature[:rows],
                "final": final[:rows],
                "prompt_tokens": torch.tensor(prompts.shape[1]),
            }
        )
    return transcripts


def write_transcripts(model: Any, arguments: argparse.Namespace) -> list[Transcript]:
    lines = arguments.prompts.read_text(encoding="utf-8-sig").splitlines() if arguments.prompts else default_prompts()
    texts = [line for line in lines if line.strip()]
    if not texts:
        raise SystemExit(f"{arguments.prompts} holds no prompts.")
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(arguments.model)
    by_length = collections.defaultdict(list)
    for text in random.sample(texts, len(texts)):
        chat = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        by_length[len(chat["input_ids"])].append(chat["input_ids"])
    transcripts: list[Transcript] = []
    for group in sorted(by_length.values(), key=len, reverse=True):
        prompts = group[: arguments.prompt_count - len(transcripts)]
        for start in range(0, len(prompts), GENERATION_BATCH):
            transcripts += reply(model, torch.tensor(prompts[start : start + GENERATION_BATCH]), arguments.reply_tokens)
            print(f"{len(transcripts)} replies", flush=True)
    return transcripts


def commonest_tokens(transcripts: list[Transcript], vocabulary_size: int, count: int) -> Tensor:
    """Ties go to the lower id, which in a BPE vocabulary is the commoner token."""
    uses = torch.cat([transcript["tokens"] for transcript in transcripts]).bincount(minlength=vocabulary_size)
    return uses.argsort(descending=True, stable=True)[:count].sort().values


def feature_scales(transcripts: list[Transcript]) -> Tensor:
    """The first token is left out, since its hidden states are thousands of times the others'."""
    sample = torch.cat([transcript["features"][1:] for transcript in transcripts[::8]]).float()
    return sample.square().mean(0).rsqrt()


class Trainer:
    """The embeddings and the rows of the head are the model's own, and stay as they are."""

    def __init__(self, model: Any, transcripts: list[Transcript], arguments: argparse.Namespace) -> None:
        self.depth: int = arguments.depth
        self.embeddings: Tensor = model.model.embed_tokens.weight.detach()
        self.tokens = commonest_tokens(transcripts, model.config.vocab_size, arguments.draft_vocabulary)
        self.lm_head: Tensor = model.lm_head.weight.detach()[self.tokens]
        self.scales = feature_scales(transcripts)
        self.head = Head(model.config)
        self.head.norm.weight.data.copy_(model.model.norm.weight)

    def losses(self, batch: list[Transcript]) -> tuple[Tensor, Tensor]:
        """The cross-entropy with the model's distribution, and how often the first level has its likeliest token."""

        def stack(key: str) -> Tensor:
            return torch.nn.utils.rnn.pad_sequence([transcript[key] for transcript in batch], batch_first=True)

        features = stack("features") * self.scales
        outputs = self.head(
            features, self.embeddings[functional.pad(stack("tokens"), (0, self.depth))].float(), self.depth
        )
        position = torch.arange(features.shape[1])
        is_reply = torch.stack([(position >= one["prompt_tokens"]) & (position < len(one["final"])) for one in batch])
        wanted = (stack("final")[is_reply] @ self.lm_head.T).float().softmax(-1)

        losses, hits = [], []
        for level, output in enumerate(outputs):
            logits = (output.roll(level + 1, 1)[is_reply] @ self.lm_head.T).float()
            losses.append(functional.cross_entropy(logits, wanted) * 0.5**level)
            hits.append((logits.argmax(-1) == wanted.argmax(-1)).float().mean())
        return torch.stack(losses).sum(), hits[0]

    def train(self, transcripts: list[Transcript], arguments: argparse.Namespace) -> None:
        starts = range(0, len(transcripts), arguments.batch)
        optimizer = torch.optim.AdamW(self.head.parameters(), betas=(0.9, 0.98), weight_decay=0.1, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer,
            arguments.learning_rate,
            total_steps=arguments.epochs * len(starts),
            pct_start=0.05,
            anneal_strategy="linear",
            cycle_momentum=False,
        )
        for epoch in range(arguments.epochs):
            random.shuffle(transcripts)
            hit_rate = 0.0
            for start in starts:
                with torch.autocast("cpu", torch.bfloat16):
                    loss, hits = self.losses(transcripts[start : start + arguments.batch])
                torch.autograd.backward(loss)
                torch.nn.utils.clip_grad_norm_(self.head.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                hit_rate += float(hits) / len(starts)
            print(f"Epoch {epoch + 1}: {hit_rate:.0%} of first guesses were right", flush=True)


def main() -> None:
    arguments = parse_arguments()
    random.seed(0)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    kept = arguments.folder / "transcripts.pt"
    if not kept.exists():
        arguments.folder.mkdir(parents=True, exist_ok=True)
        torch.save(write_transcripts(model, arguments), kept)
    transcripts = [one for one in torch.load(kept, weights_only=True) if len(one["final"]) > one["prompt_tokens"]]

    trainer = Trainer(model, transcripts, arguments)
    trainer.train(transcripts, arguments)
    trainer.head.fc.weight.data *= trainer.scales
    trainer.head.save(arguments.folder, tapped_layers(model), trainer.tokens, trainer.lm_head)
    print(f"Wrote the head to {arguments.folder}")


if __name__ == "__main__":
    main()
