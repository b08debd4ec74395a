"""Texts that tokenizers find hard."""

import inspect
import random
import textwrap

SAMPLES = [
    "",
    " ",
    "Hello, world! It's a test; they'LL say we'Ve DON'T.",
    "  two leading, two trailing  ",
    "tabs\t\tand\r\nline ends\n\n\n1. one\n2.  two   3",
    "In 2024, 1234567.89 ½ ² Ⅻ ٣٤٥ ３ 0x1F 1e-9",
    "def f(x):\n    return x**2  # square\n\n\n\tpass\n",
    "김치찌개 🧑‍🚀🦩🦩 𠮷 👍🏽 🇫🇷",
    "日本語のテキストと中文文本，混在。ｶﾀｶﾅ",
    "Привет, мир! Γειά σου ΚΌΣΜΟΣ. İstanbul ǅ ß ſ",
    "مرحبا بالعالم שָׁלוֹם नमस्ते दुनिया สวัสดีครับ",
    "cafe\u0301 caf\u00e9 q\u0323\u0307 q\u0307\u0323 \u212b \u1112\u1161\u11ab \ufb01 \ufdfa",
    "no\u00a0break\u2003em\u3000wide\u180evowel\u200bzero\u2028line\u0085next\x1c\x0b\x0c",
    "nul\x00 bell\x07 del\x7f soft\u00adhyphen \ufeff \ufffd \U0010ffff",
    "\u2581already \u2581\u2581marked <0x41> Ġspelled",
    "https://example.com/a_b-c?d=e&f=%20#g $100 <b>bold</b> !!!???...",
]


def prose():
    """Some 60 kB of English and code."""
    return inspect.getsource(textwrap) + inspect.getsource(random)


def mixtures(count, extra=()):
    """Random joins of scraps of the samples, of white space and of the `extra` strings."""
    rng = random.Random(0)
    whole = [" ", "  ", "\n", "\n\n", " \n", "'s", "1", "a", "_", *extra]

    def scrap():
        if rng.random() < 0.4:
            return rng.choice(whole)
        sample = rng.choice(SAMPLES[2:] + list(extra))
        start = rng.randrange(len(sample))
        return sample[start : start + rng.randint(1, 12)]

    return ["".join(scrap() for _ in range(rng.randint(1, 12))) for _ in range(count)]
