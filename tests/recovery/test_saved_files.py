"""Files as editors and other systems save them give the answer that the clean ones give."""

import json
import shutil

import pytest

from serve.api_support import post

TEMPLATE = (
    "{% for message in messages %}\n<s>{{ message.role }}: {{ message.content }}</s>\n{% endfor %}\n<s>réponse:\n"
)
FLAGS = "served-model-name: café\ncontext-length: 512\npreferred-sampling-params:\n  temperature: 0\n"


def reversed_keys(value):
    return {key: reversed_keys(value[key]) for key in reversed(value)} if isinstance(value, dict) else value


def resaved(text):
    return ("\ufeff" + text + "\n\n  \n").replace("\n", "\r\n").encode()


def answer(serve, folder):
    server = serve("--config", folder / "flags.yaml", "--chat-template", folder / "own.jinja", model=folder)
    reply = post(server, "/v1/chat/completions", messages=[{"role": "user", "content": "a"}], max_tokens=8)
    return reply["model"], reply["choices"], reply["usage"], server.get("/v1/models").json()["data"][0]["max_model_len"]


@pytest.mark.sanitized
def test_resaved_files_behind_links_and_spaces(serve, byte_model, tmp_path):
    clean = shutil.copytree(byte_model, tmp_path / "clean")
    (clean / "own.jinja").write_text(TEMPLATE, encoding="utf-8")
    (clean / "flags.yaml").write_text(FLAGS, encoding="utf-8")
    (clean / "generation_config.json").write_text('{"top_k": 3, "eos_token_id": [2]}')

    # As in the hub's cache: a folder of relative links to files with other names.
    blobs, snapshot = tmp_path / "my models" / "blobs", tmp_path / "my models" / "snapshot 1"
    blobs.mkdir(parents=True)
    snapshot.mkdir()
    for number, path in enumerate(clean.iterdir()):
        contents = path.read_bytes()
        if path.suffix == ".json":
            contents = json.dumps(reversed_keys(json.loads(contents)), indent="\t", ensure_ascii=False).encode()
        (blobs / str(number)).write_bytes(contents if path.suffix == ".safetensors" else resaved(contents.decode()))
        (snapshot / path.name).symlink_to(f"../blobs/{number}")
    (tmp_path / "the latest").symlink_to(snapshot)

    expected = answer(serve, clean)
    assert (expected[0], expected[-1]) == ("café", 512)
    assert answer(serve, tmp_path / "the latest") == expected
