"""Sluice's tokenizer, through tokenizer_driver.c."""

import json
import subprocess

from support.programs import LIBEXEC


def run(folder, requests=()):
    lines = "".join(json.dumps(request, ensure_ascii=False) + "\n" for request in requests)
    return subprocess.run([LIBEXEC / "tokenizer_driver", folder], input=lines.encode(), capture_output=True)


def ask(folder, requests):
    result = run(folder, requests)
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    return [json.loads(line) for line in result.stdout.splitlines()]


def encode(folder, texts, special=True):
    return ask(folder, [{"text": text, "special": special} for text in texts])


def assert_same_ids(folder, reference, texts, special=True):
    """`reference` is a tokenizers.Tokenizer."""
    for text, ids in zip(texts, encode(folder, texts, special), strict=True):
        expected = reference.encode(text, add_special_tokens=special).ids
        if ids != expected:
            raise AssertionError(f"{text[:200]!r} gives {ids[:60]}, not {expected[:60]}")
