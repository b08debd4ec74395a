"""Finding a folder's template, and checking messages."""

import json

import pytest

pytestmark = pytest.mark.sanitized

HELLO = {"role": "user", "content": "Hi"}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
NAMED = [{"name": "default", "template": "usual"}, {"name": "tool_use", "template": "for tools"}]
DUMP = {"chat_template.jinja": "{{ messages | tojson }}"}


@pytest.fixture
def chat(driver, tmp_path):
    def render(files, **request):
        for name, contents in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes((contents if isinstance(contents, str) else json.dumps(contents)).encode())
        return driver("chat", **{"folder": tmp_path, "messages": [HELLO], **request})

    return render


@pytest.mark.parametrize(
    ("files", "options", "expected"),
    [
        ({"tokenizer_config.json": {"chat_template": "config"}}, {}, "config"),
        ({"chat_template.jinja": "file"}, {}, "file"),
        ({"chat_template.jinja": "\ufeffa\r\n{% if 1 %}\r\nb{% endif %}\r\n"}, {}, "a\nb"),
        (
            {"chat_template.json": {"chat_template": "json"}, "tokenizer_config.json": {"chat_template": None}},
            {},
            "json",
        ),
        ({"chat_template.jinja": "file", "tokenizer_config.json": {"chat_template": NAMED}}, {"tools": TOOLS}, "file"),
        ({"tokenizer_config.json": {"chat_template": NAMED}}, {"tools": []}, "usual"),
        ({"tokenizer_config.json": {"chat_template": NAMED}}, {"tools": TOOLS}, "for tools"),
        ({"tokenizer_config.json": {"chat_template": NAMED}}, {"name": "tool_use"}, "for tools"),
        ({"chat_template.jinja": "a", "additional_chat_templates/tool_use.jinja": "b"}, {"tools": TOOLS}, "b"),
    ],
)
def test_where_the_template_is(chat, files, options, expected):
    assert chat(files, **options) == {"text": expected}


@pytest.mark.parametrize(("name", "contents"), [("own.jinja", "own"), ("own.json", {"chat_template": "own"})])
def test_the_flag_wins(chat, tmp_path, name, contents):
    assert chat({"chat_template.jinja": "model's", name: contents}, file=tmp_path / name) == {"text": "own"}


@pytest.mark.parametrize(
    ("token", "expected"), [("<s>", "<s>"), ({"content": "<s>", "lstrip": False}, "<s>"), (None, "")]
)
@pytest.mark.parametrize("file", ["tokenizer_config.json", "special_tokens_map.json"])
def test_shapes_of_special_tokens(chat, file, token, expected):
    assert chat({"chat_template.jinja": "{{ bos_token }}", file: {"bos_token": token}}) == {"text": expected}


def test_the_request_overrides_the_effort_which_overrides_the_defaults(chat):
    files = {"chat_template.jinja": "{{ [a, thinking, enable_thinking, reasoning_effort] }}"}
    reply = chat(
        files, default_kwargs='{"a": 1, "thinking": true}', reasoning_effort="none", kwargs={"enable_thinking": 2}
    )
    assert reply == {"text": "[1, False, 2, 'none']"}


def test_the_servers_own_replies_are_accepted(chat):
    call = {"id": "call_1", "index": 0, "type": "function", "function": {"name": "f", "arguments": ""}}
    replies = [
        {"role": "assistant", "content": None, "reasoning_content": None, "tool_calls": [call]},
        {"role": "assistant", "content": "a\0b", "reasoning_content": "c", "tool_calls": None},
    ]
    assert json.loads(chat(DUMP, messages=replies)["text"]) == [
        {"role": "assistant", "content": None, "tool_calls": [{**call, "function": {"name": "f", "arguments": {}}}]},
        {"role": "assistant", "content": "a\0b", "reasoning_content": "c"},
    ]


def test_a_template_that_needs_short_ids_and_arguments_as_text(chat):
    source = (
        "{% for m in messages %}{% for call in m.tool_calls %}"
        "{{ raise_exception('Bad id') if call.id | length != 9 }}{{ call.id + call.function.arguments }}"
        "{% endfor %}{{ m.tool_call_id }}{% endfor %}"
    )
    call = {"id": "call_0123456789abcdef", "function": {"name": "f", "arguments": '{"a":  1}'}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call["id"]}]
    assert chat({"chat_template.jinja": source}, messages=messages) == {"text": '789abcdef{"a":  1}789abcdef'}


@pytest.mark.parametrize(("comment", "role"), [("", "system"), ("{# 'developer' #}", "developer")])
def test_developer_is_system_unless_the_template_knows_it(chat, comment, role):
    files = {"chat_template.jinja": comment + "{{ messages[0].role }}"}
    assert chat(files, messages=[{**HELLO, "role": "developer"}]) == {"text": role}


def calling(arguments):
    return [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]


@pytest.mark.parametrize(
    ("files", "options", "cause"),
    [
        ({}, {}, "no chat template"),
        ({"tokenizer_config.json": "{"}, {}, "tokenizer_config.json"),
        ({"chat_template.jinja": "\n{% if %}"}, {}, "Line 2"),
        ({"chat_template.jinja": "{{ raise_exception('Roles must alternate') }}"}, {}, "Roles must alternate"),
        ({"chat_template.jinja": "a"}, {"continue_final_message": True}, "leaves out the final message"),
        (DUMP, {"file": "chatml"}, "--chat-template"),
        (DUMP, {"name": "rag"}, '"rag"'),
        (DUMP, {"kwargs": []}, "chat_template_kwargs"),
        (DUMP, {"messages": []}, "at least one"),
        (DUMP, {"messages": [HELLO, "Hi"]}, "messages[1]"),
        (DUMP, {"messages": [{"content": "Hi"}]}, "role"),
        (DUMP, {"messages": [{**HELLO, "role": "robot"}]}, "robot"),
        (DUMP, {"messages": [{**HELLO, "content": 3}]}, "content"),
        (DUMP, {"messages": [{**HELLO, "content": [{"type": "image_url", "image_url": {}}]}]}, "image_url"),
        (DUMP, {"messages": calling("{")}, "tool_calls[0]: function.arguments"),
        (DUMP, {"messages": calling("[]")}, "must hold an object"),
    ],
)
def test_errors_name_their_cause(chat, files, options, cause):
    assert cause in chat(files, **options)["error"]
