"""The models that requests are read for. Only their configurations and tokenizers count."""

import json

from recovery.byte_model import token_of, write_byte_model

STACK = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
PARTS = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text or '<unk>' }}{% endfor %}{% endif %}{% endfor %}"
)
ENCODERS = {
    "vision": {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "vision_config": STACK | {"image_size": 8, "patch_size": 2},
        "image_token_id": 0,
        "max_position_embeddings": 512,
    },
    "speech": {
        "architectures": ["WhisperForConditionalGeneration"],
        "max_source_positions": 50,
        "max_target_positions": 32,
        "num_mel_bins": 8,
        "num_key_value_heads": 6,
    },
    "embedder": {"architectures": ["BertModel"], "max_position_embeddings": 32, "num_key_value_heads": 4},
    "reranker": {"architectures": ["BertForSequenceClassification"], "num_labels": 1, "num_key_value_heads": 4},
}
FILES = {
    "vision": {
        "preprocessor_config.json": {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 8}},
        "chat_template.json": {"chat_template": PARTS},
        "tokenizer_config.json": {},
    },
    "speech": {
        "generation_config.json": {
            "decoder_start_token_id": token_of("\xf0"),
            "no_timestamps_token_id": 1,
            "prev_sot_token_id": 1,
            "lang_to_id": {"<|en|>": 3, "<|de|>": 4},
            "task_to_id": {"transcribe": 5, "translate": 6},
            "suppress_tokens": [1],
        }
    },
}


def write_encoder(folder, name):
    config = json.loads((write_byte_model(folder) / "config.json").read_text())
    for file, contents in (FILES.get(name, {}) | {"config.json": config | ENCODERS[name]}).items():
        (folder / file).write_text(json.dumps(contents))


def write_models(folder):
    write_byte_model(folder / "text")
    for name in ENCODERS:
        write_encoder(folder / name, name)
