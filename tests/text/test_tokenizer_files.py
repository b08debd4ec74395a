"""The shapes that a tokenizer's files take, and what is wrong with those that are refused."""

import json

import pytest
from tokenizers import Tokenizer

from text.corpus import SAMPLES, mixtures
from text.driver import ask, assert_same_ids, encode, run

pytestmark = pytest.mark.sanitized


@pytest.fixture
def description(tokenizer_folder):
    return json.loads((tokenizer_folder("llama3") / "tokenizer.json").read_text())


def write(folder, **files):
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))


def older_form(description):
    model = {key: value for key, value in description["model"].items() if key != "type"}
    return json.dumps({**description, "model": {**model, "merges": [" ".join(pair) for pair in model["merges"]]}})


def from_a_windows_editor(description):
    return "\ufeff" + json.dumps(description, ensure_ascii=False, indent="\t").replace("\n", "\r\n") + "\r\n"


def with_sorted_keys(description):
    return json.dumps(description, sort_keys=True)


@pytest.mark.parametrize("form", [older_form, from_a_windows_editor, with_sorted_keys])
def test_other_forms_give_the_same_ids(tmp_path, description, form):
    (tmp_path / "tokenizer.json").write_bytes(form(description).encode())
    assert_same_ids(tmp_path, Tokenizer.from_str(json.dumps(description)), SAMPLES)


@pytest.mark.parametrize(
    ("config", "roles"),
    [
        ({"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>", "pad_token": None}, {}),
        ({"bos_token": {"__type": "AddedToken", "content": "<|eot_id|>", "normalized": False}}, {}),
        ({"pad_token": "<new>", "eos_token": "<newer>", "additional_special_tokens": ["<extra>", "xtu"]}, {}),
        ({"eos_token": "<|eot_id|>"}, {"eos_token": {"content": "<|start_header_id|>"}, "unk_token": "<new>"}),
        (
            {
                "eos_token": "<new>",
                "added_tokens_decoder": {"NEXT": {"content": "<new>", "special": True, "lstrip": True}},
            },
            {"eos_token": "<|eot_id|>"},
        ),
        ({"extra_special_tokens": {"image_token": "<extra>"}, "add_bos_token": False}, {}),
    ],
)
def test_configuration_is_read_as_transformers_reads_it(tmp_path, description, config, roles):
    from transformers import AutoTokenizer

    next_id = max(token["id"] for token in description["added_tokens"]) + 1
    config = {
        **json.loads(json.dumps(config).replace("NEXT", str(next_id))),
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    write(tmp_path, tokenizer=description, tokenizer_config=config, special_tokens_map=roles)
    reference = AutoTokenizer.from_pretrained(tmp_path)

    named = {role: [text, reference.convert_tokens_to_ids(text)] for role, text in reference.special_tokens_map.items()}
    assert ask(tmp_path, [{}]) == [{"size": len(reference), **named}]
    texts = mixtures(200, ["<new>", "<newer>", "<extra>", "xtu", "<|eot_id|>"])
    sequences = reference(texts).input_ids
    assert encode(tmp_path, texts) == sequences
    expected = reference.batch_decode(sequences, skip_special_tokens=True)
    assert ask(tmp_path, [{"ids": ids, "skip": True} for ids in sequences]) == expected


def test_gpt2_equals_auto_tokenizer(tokenizer_folder):
    from transformers import AutoTokenizer

    folder, texts = tokenizer_folder("gpt2"), [*SAMPLES, *mixtures(200, ["<|endoftext|>"])]
    assert encode(folder, texts) == AutoTokenizer.from_pretrained(folder)(texts).input_ids


@pytest.mark.parametrize(("bos", "eos"), [(True, False), (False, True)])
def test_llama_class_obeys_its_flags(tmp_path, description, bos, eos):
    config = {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<|start_header_id|>", "eos_token": "<|eot_id|>"}
    write(tmp_path, tokenizer=description, tokenizer_config={**config, "add_bos_token": bos, "add_eos_token": eos})
    framed = config["bos_token"] * bos + "hi" + config["eos_token"] * eos
    assert encode(tmp_path, ["hi"]) == encode(tmp_path, [framed], special=False)


def split_on(regex):
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated"}


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("normalizer", {"type": "Sequence", "normalizers": [{"type": "Nmt"}]}, 'normalizer "Nmt"'),
        ("normalizer", {"type": "Precompiled", "precompiled_charsmap": "/////w=="}, "precompiled_charsmap is damaged"),
        ("normalizer", "NFC", "normalizer has no type"),
        ("pre_tokenizer", {"type": "UnicodeScripts"}, 'pre-tokenizer "UnicodeScripts"'),
        ("pre_tokenizer", split_on("(ab"), "missing closing parenthesis"),
        ("pre_tokenizer", split_on("[a-z&&[^b]]"), "intersected character classes"),
        ("pre_tokenizer", {**split_on("a"), "behavior": "Doubled"}, 'behavior "Doubled"'),
        ("post_processor", {"type": "RobertaProcessing"}, 'ids for "cls"'),
        ("post_processor", {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "x"}}]}, 'ids for "x"'),
        ("decoder", {"type": "CTC"}, 'decoder "CTC"'),
        ("decoder", {"type": "Strip", "content": " ", "start": 1, "stop": 0}, 'decoder "Strip"'),
        ("model.type", "WordLevel", 'model "WordLevel"'),
        ("model.type", "Unigram", "model.vocab must be an array"),
        ("model.dropout", 0.1, "dropout"),
        ("model.end_of_word_suffix", "</w>", "end_of_word_suffix"),
        ("model.vocab", [], "model.vocab must be an object"),
        ("model.vocab", {"a": 0, "b": 0}, "both have the id 0"),
        ("model.vocab", {"a": 2**40}, 'id of the token "a"'),
        ("model.merges", None, "model.merges must be an array"),
        ("model.merges", ["a"], "Merge 1 is not a pair"),
        ("model.merges", ["q zzz"], "not in the vocabulary"),
        ("added_tokens", [{"id": 0, "content": "<x>"}], "both have the id 0"),
    ],
)
def test_refusal_names_the_cause(tmp_path, description, path, value, message):
    parent, _, key = path.rpartition(".")
    (description[parent] if parent else description)[key] = value
    write(tmp_path, tokenizer=description)
    result = run(tmp_path)
    assert result.returncode == 1
    [line] = result.stderr.decode().splitlines()
    assert message in line
    assert f"{tmp_path}/tokenizer.json" in line


def test_missing_and_cut_files_are_named(tmp_path, description):
    assert b"tokenizer.json: No such file" in run(tmp_path).stderr
    write(tmp_path, tokenizer=description)
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": ')
    assert b"tokenizer_config.json: Invalid JSON" in run(tmp_path).stderr
