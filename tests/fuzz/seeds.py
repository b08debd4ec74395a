"""Sound inputs for each target, from which the fuzzer starts. Between them they name every field that is read."""

import base64
import io
import pickle
import struct
import zipfile

from fuzz.folder_seeds import FOLDER_SEEDS, parts
from fuzz.media_seeds import MEDIA_SEEDS

SCHEMA = {"type": "object", "properties": {"s": {"type": "string"}, "n": {"$ref": "#/$defs/n"}}, "$defs": {"n": {}}}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = '{"name": "f", "arguments": {"s": "a\\"é", "n": [1.5, null]}}'
REPLY = f"<think>hm</think>Hi é<tool_call>\n{CALL}\n</tool_call> end"
HISTORY = [
    {"role": "system", "content": [{"type": "text", "text": "s"}]},
    {"role": "user", "content": "u", "name": "n"},
    {
        "role": "assistant",
        "content": None,
        "reasoning_content": "r",
        "tool_calls": [{"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"s": "a"}'}}],
    },
    {"role": "tool", "tool_call_id": "c", "content": "t"},
]
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "frequency_penalty": 1, "n": 2}
SAMPLING |= {"stop": ["end"], "stop_regex": "z+", "stop_token_ids": [9], "logit_bias": {"7": -1}, "no_stop_trim": True}
ROUTING = {"rid": "r", "cache_salt": "s", "extra_key": "k", "priority": 1, "data_parallel_rank": 1}
SCORING = {"return_logprob": True, "logprob_start_len": 1, "top_logprobs_num": 2, "token_ids_logprob": [5]}
GENERATING = [
    ("/generate", {"text": "abc", "sampling_params": SAMPLING | {"max_new_tokens": 99}, **SCORING, **ROUTING}),
    ("/generate", {"input_ids": [[5, 6], [7]], "sampling_params": [{"regex": "a"}, {"json_schema": "{}"}]}),
    ("/v1/completions", {"prompt": ["ab", "c"], "echo": True, "logprobs": 2, "max_tokens": 9, "seed": 1, **SAMPLING}),
    ("/v1/completions", {"prompt": [5], "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}),
    (
        "/v1/chat/completions",
        {"model": "m", "messages": HISTORY, "tools": TOOLS, "logprobs": True, "top_logprobs": 1, **ROUTING}
        | {"stream_options": {"include_usage": True}, "chat_template_kwargs": {"a": 1}, "reasoning_effort": "low"},
    ),
    (
        "/v1/chat/completions",
        {"messages": HISTORY[:2], "tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}},
    ),
    (
        "/v1/responses",
        {
            "instructions": "i",
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": "u"}]},
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "r"}]},
                {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "c", "output": "t"},
            ],
            "tools": [{"type": "function", **FUNCTION}],
            "tool_choice": "auto",
            "reasoning": {"effort": "low"},
            "text": {"format": {"type": "text"}},
            "metadata": {"a": "b"},
            "max_output_tokens": 200,
        },
    ),
    (
        "/v1/messages",
        {
            "system": [{"type": "text", "text": "s"}],
            "messages": [
                {"role": "user", "content": "u"},
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": "r"},
                        {"type": "tool_use", "id": "c", "name": "f", "input": {"s": "a"}},
                    ],
                },
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "t"}]},
            ],
            "tools": [{"name": "f", "input_schema": SCHEMA}],
            "tool_choice": {"type": "auto"},
            "thinking": {"type": "enabled"},
            "stop_sequences": ["end"],
            "max_tokens": 200,
        },
    ),
]
OTHER_REQUESTS = [
    ("/v1/messages/count_tokens", {"messages": HISTORY[1:2]}),
    ("/v1/score", {"query": "a", "items": ["b"], "label_token_ids": [5], "apply_softmax": True, "item_first": True}),
    ("/tokenize", {"prompt": ["a<s>"], "add_special_tokens": False}),
    ("/detokenize", {"tokens": [[1, 200]], "skip_special_tokens": False}),
    ("/parse_function_call", {"text": REPLY, "tools": TOOLS, "tool_call_parser": "qwen"}),
    ("/separate_reasoning", {"text": REPLY, "reasoning_parser": "qwen3"}),
    ("/generate", {"text": ["a", "b"], "lora_path": ["x", None], "model": "m:y"}),
    ("/generate", {"text": "a", "bootstrap_host": ["[::1]"], "bootstrap_port": [1], "bootstrap_room": 2}),
    ("/abort_request", {"rid": "r", "abort_all": False}),
    ("/start_profile", {"output_dir": "d", "num_steps": 1}),
    ("/pause_generation", {"mode": "retract"}),
    (
        "/update_weights_from_disk",
        {"model_path": "p", "weight_version": "v", "load_format": "auto", "keep_pause": True},
    ),
    ("/update_weight_version", {"new_version": "v", "abort_all_requests": False}),
    ("/release_memory_occupation", {"tags": ["weights", "kv_cache"]}),
    ("/load_lora_adapter", {"lora_name": "n", "lora_path": "p", "pinned": True}),
]

TEMPLATES = [
    "{%- for m in messages if m.role %}{{ loop.index0 }}{{ m['content'] or '' }}{% else %}-{% endfor -%}\n{# c #}",
    "{% set ns = namespace(a=1) %}{% set ns.a = ns.a * 2 ** 3 // 2 % 5 - 1.5e0 %}{{ ns.a | round(1) | int }}",
    "{% macro f(a,b=2) %}{{a~b}}{% endmacro %}{{ f('a', b=[1, (2,), {'k': none}]) }}{% set t %}x{% endset %}{{ t }}",
    "{{ tools | tojson(indent=2, sort_keys=true) }}{{ tools[0].function | items | list | length }}",
    "{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | join(', ') | upper | trim }}",
    "{{ ' é,b '.strip().split(',', 1)[::-1][0].replace('b', 'c').title() }}{{ 'a'.startswith(('a', 'b')) }}",
    "{{ '%5s %03d %.2f' % ('a', 1, 2.5) }}{{ '{} {a!r:>4}'.format(1, a='b') }}{{ 'a\\n\\u00e9' | indent(2, true) }}",
    "{% if x is not defined and 1 in range(3) %}{{ x | default('d') }}{% elif x is string %}{% else %}{% endif %}",
    "{% for i, j in [[1, 2]] + [[3, 4]] %}{% if i > 1 %}{% break %}{% endif %}{% continue %}{% endfor %}",
    "{{ [3, 1] | sort | reverse | unique | first }}{{ {'b': 1} | dictsort }}{{ 'ab' * 2 if true else [1] | sum }}",
    "{% generation %}{% raw %}{{{% endraw %}{% endgeneration %}{% filter lower %}A{% endfilter %}",
    "{{ messages[-1].get('role') }}{{ raise_exception('no') }}",
]

DEEPSEEK_CALL = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
REPLIES = [
    ("qwen3", "qwen", REPLY),
    ("deepseek-r1", "forced", f"hm</think>[{CALL}, {CALL}]"),
    ("kimi", "llama3", f"◁think▷a◁/think▷<|python_tag|>{CALL}; {CALL}"),
    ("mistral", "mistral", f"[THINK]a[/THINK][TOOL_CALLS][{CALL}][TOOL_CALLS]f[CALL_ID]1[ARGS]{{}}"),
    ("none", "qwen3_coder", "<tool_call>\n<function=f>\n<parameter=s>\n1\n</parameter>\n</function>\n</tool_call>"),
    ("none", "deepseekv3", DEEPSEEK_CALL.format("function<｜tool▁sep｜>f\n```json\n{}\n```")),
    ("none", "deepseekv31", DEEPSEEK_CALL.format("f<｜tool▁sep｜>{}")),
    (
        "none",
        "deepseekv32",
        '<#function_calls><#invoke name="f"><#parameter name="n" string="false">[1]</#parameter></#invoke>'
        '<#invoke name="f">{}</#invoke></#function_calls>'.replace("#", "｜DSML｜"),
    ),
    (
        "gpt-oss",
        "gpt-oss",
        "<|channel|>analysis<|message|>a<|end|><|start|>assistant to=functions.f<|channel|>commentary json"
        "<|message|>{}<|call|><|start|>assistant<|channel|>final<|message|>b<|return|>",
    ),
    ("none", "pythonic", "[f(), f(s='a\\'\\u00e9\\x41', n={\"k\": (True, None, -1.5e3,)}, m='''x''')]"),
]

ADDED = [{"id": 9, "content": "<s>", "special": True, "lstrip": True, "single_word": False, "normalized": True}]
SPACES = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": True}
BYTES = {"type": "ByteLevel", "add_prefix_space": True, "use_regex": True}
VOCABULARY = {word: i for i, word in enumerate(["[UNK]", "a", "b", "ab", "▁", "<0xC3>", "##b", "Ġ", "Ġa"])}
FRAME = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}],
    "special_tokens": {"<s>": {"id": "<s>", "ids": [9], "tokens": ["<s>"]}},
}
# A trie of three units, which puts "b" for "a".
CHARACTER_MAP = struct.pack("<4I", 12, (ord("a") ^ 1) << 10, 3 << 10 | 1 << 8 | ord("a"), 1 << 31) + b"b\0"
PRECOMPILED = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(CHARACTER_MAP).decode()}
TOKENIZERS = [
    {
        "model": {"type": "BPE", "vocab": VOCABULARY, "merges": ["a b", ["Ġ", "a"]], "ignore_merges": True},
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [
                {"type": "Split", "pattern": {"Regex": r"\p{L}+|\s+(?!\S)"}, "behavior": "Isolated", "invert": False},
                {"type": "Digits", "individual_digits": True},
                BYTES,
            ],
        },
        "decoder": BYTES,
    },
    {
        "model": {"type": "BPE", "vocab": VOCABULARY, "merges": [], "byte_fallback": True, "unk_token": "[UNK]"},
        "normalizer": {
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ],
        },
        "post_processor": FRAME,
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
    },
    {
        "model": {"type": "WordPiece", "vocab": VOCABULARY, "unk_token": "[UNK]", "continuing_subword_prefix": "##"},
        "normalizer": {"type": "BertNormalizer", "lowercase": True, "strip_accents": True, "clean_text": True},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["<s>", 9], "sep": ["<s>", 9]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    },
    {
        "model": {"type": "Unigram", "unk_id": 0, "vocab": [[word, -1.5 - i] for word, i in VOCABULARY.items()]},
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKC"}, PRECOMPILED]},
        "pre_tokenizer": SPACES,
        "decoder": SPACES,
    },
]
TOKENIZER_CONFIG = {"bos_token": {"content": "<s>"}, "eos_token": "b", "added_tokens_decoder": {"9": ADDED[0]}}

ADAPTER = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "bias": "none", "use_rslora": True, "init_lora_weights": True}
ADAPTER |= {"rank_pattern": {"k_proj": 2, r"layers\.0\..*q_proj": 4}, "alpha_pattern": {"q_proj": 1.5}}

HEADER = {
    "__metadata__": {"format": "pt"},
    "a": {"dtype": "BF16", "shape": [2, 4], "data_offsets": [0, 16]},
    "b": {"dtype": "I64", "shape": [], "data_offsets": [16, 24]},
    "c": {"dtype": "F32", "shape": [58], "data_offsets": [24, 256]},
}
FLAGS = """---
model-path: "a b"  # comment
tp: 2
enable_metrics: yes
mem-fraction-static: .5
cuda-graph-bs: &sizes [1, 2]
preferred-sampling-params: {temperature: 0, stop: *sizes, a: ~}
...
"""


def torch_file(**members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, contents in members.items():
            archive.writestr(zipfile.ZipInfo({"pickled": "m/data.pkl", "storage": "m/data/0"}[name]), contents)
    return file.getvalue()


# A list, and a vector: its storage's length, and its own offset, length and stride.
TOKEN_MAPS = [
    torch_file(pickled=pickle.dumps([1, 300, 7], protocol=2)),
    torch_file(pickled=b"\x80\2ctorch\nLongStorage\nX\1\0\0\0aK\3K\1K\2K\1.", storage=bytes(24)),
]
EXCHANGE = {"conversations": [{"value": "q"}, {"value": "a"}]}
BATCH_LINE = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "a", "stream": True}}
LEFT_BY_A_BATCH = [
    "",
    '{"id":"batch_req_',
    {"id": "batch_req_0", "custom_id": "a", "response": None, "error": {"line": 1}},
]
TILES = {"tokens": 16, "gate_up_stages": 4, "down_stages": 3}
TAG = {"structures": [{"begin": "<f>", "schema": SCHEMA, "end": "</f>"}], "triggers": ["<f"], "at_least_one": True}
HUB_FILES = [
    {"type": "file", "path": "a/config.json", "oid": "a" * 40, "size": 2},
    {"type": "file", "path": "b", "lfs": {"oid": "b" * 64, "size": 9}},
]
COUNTS = {"prompt_tokens": 1, "completion_tokens": 2, "cached_tokens": 0}
STREAMS = [
    [{"meta_info": COUNTS | {"finish_reason": reason}} for reason in (None, {"type": "length"})],
    [{"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}]}, {"usage": COUNTS}, "\r\n\r\ndata: [DONE]\n"],
]

# Node 0 is joined by both others, and node 1 is sent the roster. Then a process dies, and the others follow.
SUPERVISORS = [
    bytes([0, 1, 0, 2, 0, 0, 0, 0]) + bytes([1, 0, 0, 1, 0, 0, 2, 0, 0, 0, 0, 0]) * 8,
    bytes([1, 1, 0, 0, 0]) + bytes([1, 0, 0, 1, 0, 0, 0, 0]) * 8,
]

SEEDS = {
    **MEDIA_SEEDS,
    **FOLDER_SEEDS,
    "request": [
        parts(path, body | {"stream": streamed}, REPLY) for path, body in GENERATING for streamed in (False, True)
    ]
    + [parts(path, body, REPLY) for path, body in OTHER_REQUESTS],
    "template": [parts(template, {"messages": HISTORY[:2], "tools": TOOLS}) for template in TEMPLATES],
    "reply": [parts(reasoning, calls, TOOLS, reply) for reasoning, calls, reply in REPLIES],
    "tokenizer": [parts(each | {"added_tokens": ADDED}, TOKENIZER_CONFIG, "ab A é <s>12, 中") for each in TOKENIZERS],
    "safetensors": [parts(HEADER)],
    "adapter_config": [parts(ADAPTER)],
    "flags": [parts(FLAGS)],
    "token_map": TOKEN_MAPS,
    "expert_tuning": [parts({"1": TILES, "64": TILES})],
    "structural_tag": [parts(TAG)],
    "dataset": [parts([EXCHANGE]), parts(EXCHANGE) + b"\r\n\n" + parts(EXCHANGE)],
    "batch": [parts(left, BATCH_LINE, BATCH_LINE, BATCH_LINE | {"custom_id": "b"}) for left in LEFT_BY_A_BATCH],
    "hub": [parts({"sha": "0" * 40}, HUB_FILES, HUB_FILES[:1])],
    "events": [parts(*events) for events in STREAMS],
    "outputs": [
        parts(path, body | {"stream": streamed}) + bytes(24) for path, body in GENERATING for streamed in (False, True)
    ],
    # These turn any bytes into messages (arbitrary.h).
    "scheduler": [bytes([1, 0, 4, 1, 2, 3, 1, 125]) + bytes(64)],
    "step": [bytes(64)],
    "supervisors": SUPERVISORS,
    "peers": [bytes(8) + bytes([2, 9, 0, scored]) + bytes(40) for scored in (0, 1)],
    "pages": [bytes([5, 0, 0, 0, 0, 0, 0, 0, 0, 0, 2, 2, 3]) + bytes(20)],
}
