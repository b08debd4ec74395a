"""Tiny random encoders. Transformers writes them, so names and layouts are its own."""

import json

import tokenizers
import torch
import transformers
from tokenizers import processors
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from models.checkpoints import VOCABULARY, randomize, write_tokenizer

FIRST_ADDED = 1 + 256 + 26 * 26  # The id that follows those of write_tokenizer.
STACK = {"hidden_size": 64, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": 0,
    "pad_token_id": None,
}
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ IMAGE if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    ";{% endfor %}reply:"
)


def save(model, folder, special_tokens=()):
    """Returns the model and its tokenizer, which has `special_tokens` at the end."""
    torch.set_num_threads(1)
    randomize(model)
    for parameter in model.parameters():
        if parameter.ndim > 2:  # A convolution sums over more than its last dimension.
            parameter.data /= parameter[0, ..., 0].numel() ** 0.5
    model.save_pretrained(folder)
    write_tokenizer(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(special_tokens))
    tokenizer.save(str(folder / "tokenizer.json"))
    return model.eval(), tokenizer


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def write_modules(folder, pooling, *others):
    names = ["Transformer", "Pooling", *others]
    modules = [{"path": f"{i}_{name}", "type": f"sentence_transformers.models.{name}"} for i, name in enumerate(names)]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling" / "config.json", pooling)


def write_text_encoder(folder, model_type, head=transformers.AutoModel, **overrides):
    shape = STACK | {"vocab_size": VOCABULARY, "max_position_embeddings": 100, "layer_norm_eps": 0.01} | overrides
    model = head.from_config(transformers.AutoConfig.for_model(model_type, **shape))
    model, tokenizer = save(model, folder, ["<s>", "</s>"])
    frame = processors.BertProcessing if model_type == "bert" else processors.RobertaProcessing
    tokenizer.post_processor = frame(("</s>", FIRST_ADDED + 1), ("<s>", FIRST_ADDED))
    tokenizer.save(str(folder / "tokenizer.json"))
    return model, tokenizer


def write_idefics3(folder):
    """Returns the model and its processor."""
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    names = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles]
    config = transformers.Idefics3Config(
        text_config=DECODER,
        vision_config=STACK | {"image_size": 36, "patch_size": 6},
        scale_factor=2,
        image_token_id=FIRST_ADDED,
        pad_token_id=None,
    )
    model, tokenizer = save(transformers.Idefics3ForConditionalGeneration(config), folder, names)
    images = Idefics3ImageProcessorPil(size={"longest_edge": 100}, max_image_size={"longest_edge": 36})
    template = TEMPLATE.replace("IMAGE", "'<image>'")
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    processor = transformers.Idefics3Processor(images, fast, image_seq_len=9, chat_template=template)
    processor.save_pretrained(folder)
    return model, processor


def write_qwen_vl(folder):
    """Returns the model, its tokenizer and its image processor."""
    rope = {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [6, 12, 14]}
    tower = {"hidden_size": 80, "intermediate_size": 100, "depth": 3, "num_heads": 2, "out_hidden_size": 256}
    config = transformers.Qwen2_5_VLConfig(
        text_config=DECODER | {"rope_parameters": rope},
        vision_config=tower | {"patch_size": 4, "window_size": 24, "fullatt_block_indexes": [1]},
        image_token_id=FIRST_ADDED,
        vision_start_token_id=FIRST_ADDED + 1,
        vision_end_token_id=FIRST_ADDED + 2,
    )
    names = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
    model, tokenizer = save(transformers.Qwen2_5_VLForConditionalGeneration(config), folder, names)
    images = transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 600, "longest_edge": 5000}, patch_size=4)
    images.save_pretrained(folder)
    template = TEMPLATE.replace("IMAGE", "'<|vision_start|><|image_pad|><|vision_end|>'")
    (folder / "chat_template.jinja").write_text(template)
    return model, tokenizer, images


def write_whisper(folder):
    """Its windows last 2 s. Returns the model, its tokenizer and its feature extractor."""
    names = ["<|startoftranscript|>", "<|en|>", "<|de|>", "<|fr|>", "<|translate|>", "<|transcribe|>"]
    names += ["<|startofprev|>", "<|notimestamps|>"]
    ids = {name: FIRST_ADDED + i for i, name in enumerate(names)}
    ends = {"eos_token_id": 0, "pad_token_id": 0, "bos_token_id": 0, "decoder_start_token_id": FIRST_ADDED}
    config = transformers.WhisperConfig(
        vocab_size=FIRST_ADDED + len(names),
        d_model=64,
        encoder_layers=2,
        decoder_layers=2,
        encoder_attention_heads=4,
        decoder_attention_heads=2,
        encoder_ffn_dim=72,
        decoder_ffn_dim=96,
        max_source_positions=100,
        max_target_positions=32,
        begin_suppress_tokens=None,
        **ends,
    )
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        lang_to_id={name: ids[name] for name in names[1:4]},
        task_to_id={task: ids[f"<|{task}|>"] for task in ("translate", "transcribe")},
        no_timestamps_token_id=ids["<|notimestamps|>"],
        prev_sot_token_id=ids["<|startofprev|>"],
        is_multilingual=True,
        suppress_tokens=[*range(1, 257), *ids.values()],
        begin_suppress_tokens=[0, *range(257, 500)],
        **ends,
    )
    model, tokenizer = save(model, folder, names)
    return model, tokenizer, transformers.WhisperFeatureExtractor(chunk_length=2)
