"""Whole tokenizers, against Hugging Face's `tokenizers`."""

import itertools
import random

import pytest
from tokenizers import Tokenizer

from text.corpus import SAMPLES, mixtures, prose
from text.driver import ask, assert_same_ids
from text.families import FAMILIES

pytestmark = pytest.mark.sanitized


@pytest.fixture(scope="module", params=["smollm2", "gpt2", *FAMILIES])
def folder(request, tokenizer_folder):
    return tokenizer_folder(request.param)


@pytest.fixture(scope="module")
def reference(folder):
    return Tokenizer.from_file(f"{folder}/tokenizer.json")


@pytest.fixture(scope="module")
def texts(reference):
    added = [token.content for token in reference.get_added_tokens_decoder().values()]
    return [*SAMPLES, *mixtures(1000, added)]


@pytest.mark.parametrize("special", [True, False])
def test_ids(folder, reference, texts, special):
    assert_same_ids(folder, reference, [*texts, prose()], special)


def test_long_runs(folder, reference):
    runs = ["a" * 50000, " " * 50000 + "x", "\n " * 10000, "7" * 10000, "語" * 10000, "e" + "\u0301\u0323" * 10000]
    assert_same_ids(folder, reference, runs)


def test_more_words_than_the_cache_holds(tokenizer_folder):
    rng = random.Random(2)
    text = " ".join("".join(rng.choices("etaoinxq", k=rng.randint(1, 60))) for _ in range(25000))
    folder = tokenizer_folder("qwen")
    assert_same_ids(folder, Tokenizer.from_file(f"{folder}/tokenizer.json"), [text, text[-5000:]])


@pytest.mark.parametrize("skip", [True, False])
def test_decoded_text(folder, reference, texts, skip):
    sequences = [reference.encode(text).ids for text in texts]
    expected = reference.decode_batch(sequences, skip_special_tokens=skip)
    assert ask(folder, [{"ids": ids, "skip": skip} for ids in sequences]) == expected


def test_every_token_decodes_alike(folder, reference):
    sequences = [[token] for token in range(reference.get_vocab_size())]
    expected = reference.decode_batch(sequences, skip_special_tokens=False)
    assert ask(folder, [{"ids": ids} for ids in sequences]) == expected


def test_streaming_equals_whole_decoding_at_every_cut(folder, reference):
    rng = random.Random(1)
    sequences = [reference.encode(text).ids for text in SAMPLES]
    sequences += [rng.choices(range(300), k=12) for _ in range(100)]  # mostly single bytes, so mostly broken UTF-8
    cuts = [ids[:end] for ids in sequences for end in range(len(ids) + 1)]
    streams = ask(folder, [{"ids": ids, "prompt": []} for ids in cuts])
    assert ["".join(chunks) for chunks in streams] == ask(folder, [{"ids": ids} for ids in cuts])


def test_streaming_never_splits_a_character(folder, reference):
    text = "김치찌개 🧑‍🚀🦩🦩 𠮷"
    [chunks] = ask(folder, [{"ids": reference.encode(text).ids, "prompt": [], "skip": True}])
    assert "".join(chunks) == text
    assert sum(map(bool, chunks)) > 1


def test_output_continues_the_prompt(folder, reference):
    text = "one two, three  four\nfive"
    ids = reference.encode(text).ids
    cuts = range(len(ids) + 1)
    streams = ask(folder, [{"prompt": ids[:cut], "ids": ids[cut:], "skip": True} for cut in cuts])
    assert {reference.decode(ids[:cut]) + "".join(chunks) for cut, chunks in zip(cuts, streams, strict=True)} == {text}


def test_ids_beyond_the_tokenizer_are_empty(folder, reference):
    strays = itertools.cycle([reference.get_vocab_size(), 2**31 - 1, -1])
    ids = [each for token in reference.encode("a 🦩 b").ids for each in (next(strays), token)]
    assert ask(folder, [{"ids": ids, "skip": True}]) == ["a 🦩 b"]
