"""WordPiece and Unigram, against Hugging Face's `tokenizers`."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from text.corpus import SAMPLES, mixtures, prose
from text.driver import ask, assert_same_ids

WORD_PIECE = "sentence-transformers/all-MiniLM-L6-v2"
UNIGRAM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def published(name):
    return Path(hf_hub_download(name, "tokenizer.json"))


def assert_agrees(tokenizer, folder, extra=()):
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if not (folder / "tokenizer.json").exists():
        tokenizer.save(str(folder / "tokenizer.json"))
    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    runs = ["a" * 100, "a" * 101, "語" * 3000, "x" * 20000, "\U0010ffff" * 5]
    assert_same_ids(folder, tokenizer, [*SAMPLES, *mixtures(1000, [*added, *extra]), prose(), *runs])


@pytest.mark.parametrize("name", [pytest.param(WORD_PIECE, marks=pytest.mark.sanitized), UNIGRAM])
def test_published_tokenizer(name, tmp_path):
    (tmp_path / "tokenizer.json").symlink_to(published(name))
    assert_agrees(Tokenizer.from_file(str(published(name))), tmp_path)


@pytest.mark.parametrize(
    "normalizer",
    [
        normalizers.BertNormalizer(lowercase=False),
        normalizers.BertNormalizer(clean_text=False, handle_chinese_chars=False, strip_accents=False),
        normalizers.Sequence([normalizers.NFD(), normalizers.StripAccents()]),
    ],
    ids=["cased", "bare", "strip-accents"],
)
def test_word_piece_settings(normalizer, tmp_path):
    tokenizer = Tokenizer.from_file(str(published(WORD_PIECE)))
    tokenizer.normalizer = normalizer
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 102), ("[CLS]", 101))
    assert_agrees(tokenizer, tmp_path)


def test_word_piece_without_a_type_decodes(tmp_path):
    description = json.loads(published(WORD_PIECE).read_text())
    del description["model"]["type"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    reference = Tokenizer.from_file(str(published(WORD_PIECE)))
    ids = [reference.encode(text).ids for text in SAMPLES]
    assert ask(tmp_path, [{"ids": one, "skip": True} for one in ids]) == [reference.decode(one) for one in ids]


@pytest.mark.sanitized
@pytest.mark.parametrize("byte_fallback", [False, True])
def test_unigram_ties_and_unknown_characters(byte_fallback, tmp_path):
    pieces = [(piece, -1.0 * len(piece)) for piece in ["▁", "a", "b", "ab", "ba", "aba", "▁a", "語の", "e"]]
    some_bytes = [(f"<0x{byte:02X}>", -5.0) for byte in range(0xF0)]
    tokenizer = Tokenizer(models.Unigram([("<s>", 0.0), ("<unk>", 0.0), *pieces, *some_bytes], 1, byte_fallback))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.RobertaProcessing(("b", 4), ("<s>", 0))
    assert_agrees(tokenizer, tmp_path, ["abababaab", "<unk>"])
