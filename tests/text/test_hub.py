"""Downloads and the cache, against a mock hub."""

import contextlib
import fcntl
import json
import os
import pty
import random
import subprocess
from pathlib import Path

import pytest

from support.programs import LIBEXEC, SLUICE
from text.mock_hub import MODEL, MockHub, checksum

pytestmark = pytest.mark.sanitized

WEIGHTS = random.Random(0).randbytes(300_000)
SMALL = {
    "config.json": b'{"a": 1}',
    "generation_config.json": b"",
    "tokenizer.json": b"{}",
    "additional_chat_templates/tool use.jinja": b"{{ tools }}",
}
NEEDED = {**SMALL, "model.safetensors": WEIGHTS}
UNNEEDED = dict.fromkeys(["README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json"], b"x")
BLOB = checksum("model.safetensors", WEIGHTS)


@pytest.fixture
def hub():
    hub = MockHub()
    hub.publish({**UNNEEDED, **NEEDED})
    yield hub
    hub.stop()


class User:
    def __init__(self, hub, home):
        self.home = home
        self.cache = home / ".cache/huggingface/hub"
        self.blobs = self.cache / "models--owner--model/blobs"
        self.environment = {"HOME": str(home), "HF_ENDPOINT": hub.url + "/"}

    def start(self, *arguments, name=MODEL, weights=True, stderr=subprocess.PIPE, **variables):
        command = [LIBEXEC / "hub_driver", name, "weights" if weights else "no-weights", *arguments]
        environment = {**self.environment, **variables}
        return subprocess.Popen(
            command, env=environment, cwd=self.home, stdout=subprocess.PIPE, stderr=stderr, text=True
        )

    def finish(self, process, status=0):
        folder, self.log = process.communicate()
        assert process.returncode == status, self.log
        return Path(folder.strip())

    def resolve(self, *arguments, **options):
        return self.finish(self.start(*arguments, **options))

    def fail(self, *arguments, **options):
        self.finish(self.start(*arguments, **options), status=1)
        assert "Sanitizer" not in self.log
        return self.log

    def leave_part(self, contents):
        self.blobs.mkdir(parents=True)
        (self.blobs / f"{BLOB}.incomplete").write_bytes(contents)


@pytest.fixture
def user(hub, tmp_path):
    return User(hub, tmp_path)


def contents_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def weight_offsets(hub):
    return [start for path, start in hub.downloads if path == "model.safetensors"]


def sharded(*names):
    index = {"weight_map": {f"tensor{i}": name for i, name in enumerate(names)}}
    return {**SMALL, "model.safetensors.index.json": json.dumps(index).encode()}


def test_only_needed_files_land_where_hugging_face_finds_them(user):
    from huggingface_hub import scan_cache_dir, try_to_load_from_cache

    folder = user.resolve()
    assert contents_of(folder) == NEEDED
    assert try_to_load_from_cache(MODEL, "model.safetensors", cache_dir=user.cache) == str(folder / "model.safetensors")
    scan = scan_cache_dir(user.cache)
    assert ([repo.nb_files for repo in scan.repos], scan.warnings) == ([len(NEEDED)], [])
    assert "\r" not in user.log and "\x1b" not in user.log


def test_nothing_is_downloaded_twice(hub, user):
    assert contents_of(user.resolve(weights=False)) == SMALL
    first = user.resolve()
    hub.publish({**NEEDED, "config.json": b"{ }"})
    second = user.resolve()
    assert (contents_of(first), contents_of(second)) == (NEEDED, {**NEEDED, "config.json": b"{ }"})
    assert sorted(path for path, _ in hub.downloads) == sorted(["config.json", *filter(NEEDED.get, NEEDED)])


def test_the_index_decides_which_shards_come(hub, user):
    files = {**sharded("a.safetensors", "b.safetensors", "a.safetensors"), "a.safetensors": b"a", "b.safetensors": b"b"}
    hub.publish({**files, "model.safetensors": WEIGHTS})
    folder = user.resolve()
    assert contents_of(folder) == files
    (folder / "b.safetensors").unlink()
    assert "lacks b.safetensors" in user.fail(HF_HUB_OFFLINE="1")


def test_revisions(hub, user):
    files = {**NEEDED, "config.json": b"{ }"}
    commit = hub.publish(files, "refs/pr/1")
    assert contents_of(user.resolve("refs/pr/1")) == files
    assert user.resolve("refs/pr/1", HF_HUB_OFFLINE="1") == user.resolve(commit)
    assert "HTTP 404" in user.fail("absent")
    assert "not a branch" in user.fail("../../elsewhere")


def test_cache_locations(user, tmp_path):
    variables = {}
    for name, below in [("XDG_CACHE_HOME", "huggingface/hub"), ("HF_HOME", "hub"), ("HF_HUB_CACHE", "")]:
        variables[name] = f"~/{name}"
        assert user.resolve(**variables).parents[2] == tmp_path / name / below
    assert user.resolve("main", tmp_path / "flag", **variables).parents[2] == tmp_path / "flag"


def test_the_token_goes_to_the_hub_alone(hub, user):
    hub.required_token = "hf_secret"
    assert "set HF_TOKEN" in user.fail()
    assert "hf_wrong" not in user.fail(HF_TOKEN="hf_wrong")
    assert "no access token has" in user.fail(HF_TOKEN="hf_secret\r\nX: y")
    user.resolve(HF_TOKEN="hf_secret", weights=False)
    (user.cache.parent / "token").write_text("hf_secret\n")
    assert contents_of(user.resolve()) == NEEDED
    assert hub.storage_tokens == [None]


def test_a_download_without_room_is_named_and_resumed(hub, user):
    command = ["prlimit", "--fsize=100000", SLUICE, "serve", "--model", MODEL, "--port", "0"]
    run = subprocess.run(command, env=user.environment, cwd=user.home, capture_output=True, text=True, check=False)
    assert run.returncode == 1 and f"{BLOB}.incomplete: File too large." in run.stderr
    assert contents_of(user.resolve()) == NEEDED
    assert weight_offsets(hub) == [0, 100_000]


def test_a_dropped_connection_resumes(hub, user):
    hub.edit_large_body = lambda body: body[:120_000]
    assert contents_of(user.resolve()) == NEEDED
    assert weight_offsets(hub) == [0, 120_000, 240_000]


@pytest.mark.parametrize(
    ("part", "honours_ranges", "offsets"),
    [
        (WEIGHTS[:1000], True, [1000]),
        (WEIGHTS[:1000], False, [0]),
        (WEIGHTS, True, []),
        (bytes(1000), True, [1000, 0]),
        (WEIGHTS + b"x", True, [0]),
    ],
    ids=["good", "no-ranges", "whole", "damaged", "too-long"],
)
def test_an_earlier_part_is_used_if_it_can_be(hub, user, part, honours_ranges, offsets):
    hub.honours_ranges = honours_ranges
    user.leave_part(part)
    assert contents_of(user.resolve()) == NEEDED
    assert weight_offsets(hub) == offsets


@pytest.mark.parametrize(
    ("edit", "message"),
    [(lambda body: body[::-1], "checksum"), (lambda body: body + b"x", "sends more"), (lambda body: b"", "failed")],
)
def test_a_bad_download_never_enters_the_cache(hub, user, edit, message):
    hub.edit_large_body = edit
    assert message in user.fail()
    assert not (user.blobs / BLOB).exists()


def test_an_unreachable_hub_falls_back_to_a_whole_copy(hub, user):
    user.resolve(weights=False)
    hub.status = 503
    assert "HTTP 503" in user.fail()
    hub.status = None
    folder = user.resolve()
    hub.stop()
    assert user.resolve() == folder
    assert "Using the cached copy" in user.log


def test_a_failed_update_keeps_the_old_snapshot(hub, user):
    folder = user.resolve()
    hub.publish({**NEEDED, "model.safetensors": b"newer"})
    hub.edit_large_body = lambda body: body[::-1]
    assert user.resolve() == folder


def test_offline_asks_nothing(hub, user):
    assert "HF_HUB_OFFLINE" in user.fail(HF_HUB_OFFLINE="true")
    folder = user.resolve()
    hub.publish({**NEEDED, "config.json": b"{ }"})
    assert user.resolve(HF_HUB_OFFLINE="1") == folder


def test_processes_wait_for_the_lock_and_download_once(hub, user):
    lock = user.cache / f".locks/models--owner--model/{BLOB}.lock"
    lock.parent.mkdir(parents=True)
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        processes = [user.start() for _ in range(3)]
        for process in processes:
            assert any("downloading model.safetensors" in line for line in process.stderr)
        assert weight_offsets(hub) == []
        lock.unlink()
    assert [contents_of(user.finish(process)) for process in processes] == [NEEDED] * 3
    assert weight_offsets(hub) == [0]


@pytest.mark.parametrize("name", ["../../../../../escape.safetensors", "a/../../escape.safetensors"])
def test_names_from_the_server_stay_in_the_cache(hub, user, tmp_path, name):
    hub.publish({**SMALL, name: b"x"})
    assert "unsafe name" in user.fail()
    hub.publish(sharded(name))
    assert "unsafe file" in user.fail()
    hub.publish({**NEEDED, "config.json": b"{ }"})
    hub.edit_entry = lambda entry: {**entry, "oid": name}
    assert "no checksum" in user.fail()
    hub.revisions["main"] = name
    assert "no valid commit" in user.fail()
    assert not list(tmp_path.rglob("escape*"))


def test_what_a_name_means(hub, user, tmp_path):
    (tmp_path / "local").mkdir()
    (tmp_path / "model.gguf").touch()
    assert user.resolve(name="local") == Path("local")
    assert "a file, not a folder" in user.fail(name="model.gguf")
    assert "not a folder or a hub name" in user.fail(name="./absent")
    assert "HTTP 404" in user.fail(name="owner/absent")
    assert "HF_ENDPOINT must start" in user.fail(HF_ENDPOINT="127.0.0.1:1")
    hub.publish({**SMALL, "pytorch_model.bin": b"x"})
    assert "no weights in the safetensors format" in user.fail()


def test_a_terminal_gets_a_progress_bar(user):
    user.leave_part(WEIGHTS[:150_000])
    screen, terminal = pty.openpty()
    user.resolve(stderr=terminal)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as reader:
        while chunk := reader.read(4096):
            shown += chunk
    assert b"\rmodel.safetensors [#####.....]  50%" in shown
