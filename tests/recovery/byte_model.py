"""The tiny model, with a tokenizer of single bytes and a chat template, so that every route works."""

import json

from launch.tiny_model import write_tiny_model

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)


def token_of(character):
    return len(SPECIAL_TOKENS) + ord(character)


def byte_symbols():
    """A byte-level vocabulary spells printable bytes as themselves, and the others as the characters from U+0100 on."""
    stand_ins = (chr(code) for code in range(0x100, 0x200))
    return [chr(byte) if chr(byte).isprintable() and byte != ord(" ") else next(stand_ins) for byte in range(256)]


def write_byte_model(folder):
    write_tiny_model(folder)
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": text, "special": True, **plain} for i, text in enumerate(SPECIAL_TOKENS)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {symbol: i for i, symbol in enumerate(SPECIAL_TOKENS + byte_symbols())},
            "merges": [],
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer, indent=1))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=1))
    return folder
