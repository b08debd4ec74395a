"""Sound folders, as the targets of folders.c take them."""

import json

from fuzz.models import ENCODERS, FILES, PARTS, STACK
from launch.tiny_model import CONFIG


def parts(*items):
    return b"\0".join((item if isinstance(item, str) else json.dumps(item)).encode() for item in items)


def folder(files):
    return parts(*(item for pair in files.items() for item in pair))


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "mscale": 1, "beta_fast": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
LONGROPE = {"rope_type": "longrope", "short_factor": [1] * 32, "long_factor": [2] * 32}
WINDOWS = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
CONFIGS = {
    "LlamaForCausalLM": {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 128}},
    "Qwen2ForCausalLM": {"rope_scaling": LONGROPE, "original_max_position_embeddings": 128},
    "Qwen3ForCausalLM": {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
    "MistralForCausalLM": {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}},
    "Qwen3MoeForCausalLM": EXPERTS | {"num_experts": 8, "mlp_only_layers": [0], "decoder_sparse_step": 1},
    "DeepseekV3ForCausalLM": EXPERTS
    | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "q_lora_rank": 96, "rope_parameters": YARN},
    "Gemma2ForCausalLM": WINDOWS | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 144},
    "GptOssForCausalLM": WINDOWS | {"num_local_experts": 6, "num_experts_per_tok": 2, "rope_scaling": YARN},
}
GENERATION_CONFIG = {"eos_token_id": [2, 3], "temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1}

QWEN_VL = {
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
    "rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]},
    "vision_config": STACK | {"depth": 2, "num_heads": 2, "out_hidden_size": 256, "fullatt_block_indexes": [1]},
    "image_token_id": 0,
}
PROCESSOR = {"image_processor": {"min_pixels": 3136, "max_pixels": 9000, "image_mean": [0.5] * 3, "resample": 3}}
MODULES = [
    {"path": path, "type": f"sentence_transformers.models.{kind}"}
    for path, kind in [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
]
SENTENCE_FILES = {
    "modules.json": MODULES,
    "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
    "sentence_bert_config.json": {"max_seq_length": 16, "do_lower_case": True},
    "config_sentence_transformers.json": {"activation_fn": "torch.nn.modules.activation.Sigmoid"},
}
MODELS = [
    *(
        {"config.json": CONFIG | {"architectures": [name]} | fields, "generation_config.json": GENERATION_CONFIG}
        for name, fields in CONFIGS.items()
    ),
    *({"config.json": CONFIG | fields} | FILES.get(name, SENTENCE_FILES) for name, fields in ENCODERS.items()),
    {"config.json": CONFIG | QWEN_VL, "processor_config.json": PROCESSOR},
]

CALLS = [{"id": "c", "function": {"name": "f", "arguments": '{"a": 1}'}}]
TURNS = [
    {"role": "developer", "content": [{"type": "image_url"}, "a"]},
    {"role": "assistant", "tool_calls": CALLS, "reasoning_content": "r"},
    {"role": "tool", "tool_call_id": "c", "content": "t"},
]
REQUEST = {"messages": TURNS, "tools": [{"function": {"name": "f"}}], "continues": True}
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ m.thinking }}{{ m.tool_calls }}{% endfor %}"
NAMED = [{"name": name, "template": TEMPLATE} for name in ("default", "tool_use")]
CHAT_FILES = [
    {"tokenizer_config.json": {"chat_template": NAMED, "extra_special_tokens": {"a_token": "a"}}},
    {"chat_template.jinja": TEMPLATE, "special_tokens_map.json": {"bos_token": {"content": "<s>"}}},
    {"chat_template.json": {"chat_template": PARTS}},
]


def tensors(*names):
    """They share the 256 bytes of data that follow a header."""
    size = 256 // len(names)
    return {
        name: {"dtype": "I64", "shape": [size // 8], "data_offsets": [i * size, (i + 1) * size]}
        for i, name in enumerate(names)
    }


HEAD = {"num_hidden_layers": 1, "draft_vocab_size": 32, "target_hidden_size": CONFIG["hidden_size"]}
DRAFT = {
    "config.json": CONFIG | HEAD | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 0, 1]}},
    "model.safetensors.index.json": {"weight_map": {"d2t": "a.safetensors", "fc.weight": "b.safetensors"}},
    "a.safetensors": tensors("d2t"),
    "b.safetensors": tensors("fc.weight", "midlayer.hidden_norm.weight"),
}

FOLDER_SEEDS = {
    "model_config": [folder(files) for files in MODELS],
    "chat_files": [folder(files | {"request": REQUEST}) for files in CHAT_FILES],
    "draft": [folder(DRAFT)],
}
