"""Small tokenizers, trained on the spot, with the pipelines of real model families."""

import json

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from text.corpus import SAMPLES, prose

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_WORDS = LLAMA3_WORDS.replace("{1,3}", "")
TEKKEN_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def train(tokenizer, **options):
    """Trains it and returns its "model" as JSON."""
    lines = [*prose().splitlines(keepends=True), *SAMPLES * 20]
    trainer = trainers.BpeTrainer(vocab_size=1500, show_progress=False, **options)
    tokenizer.train_from_iterator([line.replace("\0", "") for line in lines], trainer)
    return json.loads(tokenizer.to_str())["model"]


def start_with(tokenizer, token):
    return processors.TemplateProcessing(single=f"{token} $A", special_tokens=[(token, tokenizer.token_to_id(token))])


def byte_level(words, normalizer=None, whole_words=()):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(words), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    model = train(tokenizer, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate(dict.fromkeys([*model["vocab"], *whole_words]))}
    tokenizer.model = models.BPE(vocabulary, list(map(tuple, model["merges"])), ignore_merges=bool(whole_words))
    return tokenizer


def llama3():
    # No merge leads to these words, so only ignore_merges finds them.
    tokenizer = byte_level(LLAMA3_WORDS, whole_words=["Ġleading", "Ġsquar", "xtu", "Ġwor"])
    tokenizer.add_special_tokens(["<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>"])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), start_with(tokenizer, "<|begin_of_text|>")])
    return tokenizer


def qwen():
    tokenizer = byte_level(QWEN_WORDS, normalizers.NFC())
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ("<think>", "</think>", "<｜a b｜>")])
    tokenizer.post_processor = processors.ByteLevel()
    return tokenizer


def tekken():
    tokenizer = byte_level(TEKKEN_WORDS)
    tokenizer.add_special_tokens(["<s>", "</s>", "[INST]"])
    tokenizer.post_processor = start_with(tokenizer, "<s>")
    return tokenizer


def mistral():
    tokenizer = Tokenizer(models.BPE())
    # Not splitting while training gives some merges that reach across a space.
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    model = train(tokenizer, limit_alphabet=150)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    tokenizer.model = models.BPE(
        {token: index for index, token in enumerate(dict.fromkeys(tokens))},
        list(map(tuple, model["merges"])),
        unk_token="<unk>",
        fuse_unk=True,
        byte_fallback=True,
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", "[INST]", "[/INST]"])
    tokenizer.post_processor = start_with(tokenizer, "<s>")
    return tokenizer


def llama2():
    """Mistral's pipeline as older files write it, which also puts a space after every special token."""
    tokenizer = mistral()
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return tokenizer


FAMILIES = {family.__name__: family for family in (llama3, qwen, tekken, mistral, llama2)}
