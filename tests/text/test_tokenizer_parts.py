"""Each part that a tokenizer.json can have, against Hugging Face's `tokenizers`."""

import json

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from text.corpus import SAMPLES, mixtures
from text.driver import ask, assert_same_ids

pytestmark = pytest.mark.sanitized

BEHAVIORS = ["isolated", "removed", "contiguous", "merged_with_previous", "merged_with_next"]
CATEGORIES = ["Lu", "Ll", "Lt", "Lm", "Lo", "M", "N", "P", "S"]


@pytest.fixture
def tokenizer(tokenizer_folder):
    """One whose merges reach across spaces and punctuation, so that a wrong split shows in the ids."""
    return Tokenizer.from_file(f"{tokenizer_folder('mistral')}/tokenizer.json")


@pytest.fixture
def check(tokenizer, tmp_path):
    def compare(*extra):
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        reference = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
        assert_same_ids(tmp_path, reference, [*SAMPLES, *mixtures(300, ["<s>", *extra])])

    return compare


@pytest.mark.parametrize(
    "normalizer",
    [
        normalizers.NFC(),
        normalizers.NFD(),
        normalizers.NFKC(),
        normalizers.NFKD(),
        normalizers.Lowercase(),
        normalizers.Strip(left=True, right=False),
        normalizers.Replace(Regex(r"\s{2,}"), "_"),
        normalizers.Replace(".", ""),
        normalizers.Sequence([normalizers.Strip(), normalizers.NFKC(), normalizers.Prepend(">")]),
    ],
    ids=str,
)
def test_normalizer(tokenizer, check, normalizer):
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = None
    check()


@pytest.mark.parametrize(
    "pre_tokenizer",
    [
        *(
            pre_tokenizers.Split(Regex(r"[\s,e]"), behavior, invert)
            for behavior in BEHAVIORS
            for invert in (False, True)
        ),
        pre_tokenizers.Split(".", "isolated"),
        pre_tokenizers.Split(Regex(r"[^\S\n]+$|^\h"), "removed"),
        pre_tokenizers.Split(Regex(r"e*"), "isolated"),
        pre_tokenizers.Digits(individual_digits=False),
        pre_tokenizers.Punctuation("contiguous"),
        pre_tokenizers.Whitespace(),
        pre_tokenizers.WhitespaceSplit(),
        pre_tokenizers.ByteLevel(add_prefix_space=True),
        pre_tokenizers.Metaspace(prepend_scheme="first"),
        pre_tokenizers.Metaspace(prepend_scheme="never"),
    ],
    ids=str,
)
def test_pre_tokenizer(tokenizer, check, pre_tokenizer):
    # A mark before every piece shows each cut.
    show_cuts = pre_tokenizers.Metaspace("|", prepend_scheme="always", split=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizer, show_cuts])
    check()


@pytest.mark.parametrize("members", [r"\s", *(rf"\p{{{name}}}" for name in CATEGORIES)])
def test_character_class_over_all_of_unicode(tokenizer, tmp_path, members):
    planes = [range(0xD800), range(0xF900, 0x33480), range(0xE0000, 0xE0200)]
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(f"[^{members}]+"), "removed")
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert_same_ids(tmp_path, tokenizer, ["".join(map(chr, plane)) for plane in planes])


@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "single_word", "normalized"])
def test_added_token_flag(tokenizer, check, flag):
    tokenizer.normalizer = normalizers.Lowercase()
    contents = ["<X>", "<X>y", "Tok", "é!"]
    tokenizer.add_tokens([AddedToken(content, **{"normalized": False, flag: True}) for content in contents])
    check(*contents, "tok", "<x>")


@pytest.mark.parametrize("options", [{}, {"unk_token": "<unk>"}, {"unk_token": "<unk>", "fuse_unk": True}], ids=str)
def test_unknown_characters(tokenizer, check, options):
    model = json.loads(tokenizer.to_str())["model"]
    tokenizer.model = models.BPE(model["vocab"], list(map(tuple, model["merges"])), **options)
    check()


def test_tokens_on_both_sides(tokenizer, check):
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> <s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    check()


@pytest.mark.parametrize("decoder", [None, decoders.Metaspace(), decoders.Metaspace(prepend_scheme="never")], ids=str)
def test_decoder(tokenizer, tmp_path, decoder):
    # Hugging Face's Metaspace decoder also loses the spaces inside a first token, so it needs tokens that have none.
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=True)
    tokenizer.decoder = decoder
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    sequences = [tokenizer.encode(text).ids for text in SAMPLES]
    assert ask(tmp_path, [{"ids": ids, "skip": True} for ids in sequences]) == tokenizer.decode_batch(sequences)
