"""Tiny vision models, against Transformers."""

import base64
import functools
import http.server
import json
import select
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from encoders import tiny
from encoders.support import (
    ask,
    assert_close,
    assert_refused,
    data_url,
    followers_logprobs,
    noise_picture,
    picture_file,
    score,
)
from recovery import sockets
from support.server import wait_until

# Wide, tall, smaller than a tile or than the fewest pixels, and larger than the most.
PICTURES = [noise_picture(*size) for size in [(90, 41), (20, 75), (9, 9), (160, 120)]]
URLS = [data_url(picture_file(picture)) for picture in PICTURES]
OPENING = "some words that fill more than a page of the cache come before the picture, " * 2


class Idefics3:
    placeholder = "<image>"

    def __init__(self, folder):
        self.folder = folder
        self.model, self.processor = tiny.write_idefics3(folder)

    def inputs(self, text, pictures):
        inputs = dict(self.processor(text=text, images=[pictures], return_tensors="pt"))
        del inputs["attention_mask"]
        return inputs.pop("input_ids")[0].tolist(), inputs

    def logits(self, tokens, inputs):
        return self.model(torch.tensor([tokens]), **inputs).logits


class QwenVl:
    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"

    def __init__(self, folder):
        self.folder = folder
        self.model, self.tokenizer, self.images = tiny.write_qwen_vl(folder)

    def inputs(self, text, pictures):
        inputs = self.images(pictures, return_tensors="pt")
        counts = iter(inputs["image_grid_thw"].prod(1) // 4)
        ids = self.tokenizer.encode(text).ids
        return [one for one in ids for _ in range(next(counts) if one == tiny.FIRST_ADDED else 1)], inputs

    def logits(self, tokens, inputs):
        ids = torch.tensor([tokens])
        return self.model(ids, mm_token_type_ids=(ids == tiny.FIRST_ADDED).int(), **inputs).logits


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    return functools.cache(lambda kind: kind(tmp_path_factory.mktemp(kind.__name__)))


@pytest.fixture(scope="module", params=[Idefics3, QwenVl])
def family(request, families):
    return families(request.param)


@pytest.fixture(scope="module")
def server(family, serve_for_module, exact):
    """Its steps are shorter than a picture."""
    return serve_for_module(*exact, "--chunked-prefill-size", 7, "--max-running-requests", 4, model=family.folder)


def assert_matches(server, family, tolerance, numbers=(0, 1, 2, 3)):
    text = "".join(f"look {family.placeholder}" for _ in numbers) + " and say"
    tokens, logprobs, _ = score(server, text=text, image_data=[URLS[i] for i in numbers])
    prompt, inputs = family.inputs(text, [PICTURES[i] for i in numbers])
    assert tokens[: len(prompt)] == prompt
    assert_close(logprobs, followers_logprobs(family.logits(tokens, inputs), tokens), tolerance)


@pytest.mark.sanitized
def test_logprobs(server, family, tolerance):
    assert_matches(server, family, tolerance)


@pytest.mark.parametrize("flags", [[], ["--dp", 2, "--enable-dp-attention"]], ids=["tp", "dp-attention"])
def test_two_ranks_and_whole_prompts(serve, family, exact, two_ranks, tolerance, flags):
    assert_matches(serve(*exact, *two_ranks, *flags, model=family.folder), family, tolerance)


def test_quantized_decoder(serve, families):
    """The tower stays as it is. The error must be that of rounding: far below what another picture makes."""
    family = families(QwenVl)
    text = f"look {family.placeholder} and say"
    server = serve("--torchao-config", "int8wo", "--kv-cache-dtype", "fp8_e4m3", model=family.folder)
    tokens, logprobs, _ = score(server, text=text, image_data=URLS[0])
    errors = [
        (torch.tensor(logprobs) - followers_logprobs(family.logits(tokens, family.inputs(text, [picture])[1]), tokens))
        for picture in (PICTURES[0], noise_picture(*PICTURES[0].size, seed=1))
    ]
    assert 0 < errors[0].abs().mean() < errors[1].abs().mean() / 4


def outputs(server, text, images, **fields):
    sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
    body = {"text": text, "image_data": images, "sampling_params": sampling, "return_logprob": True} | fields
    replies = ask(server, "/generate", body)
    metas = [reply["meta_info"] for reply in (replies if isinstance(replies, list) else [replies])]
    return [([entry[0] for entry in meta["output_token_logprobs"]], meta) for meta in metas]


@pytest.mark.sanitized
def test_the_cache_tells_pictures_apart(server, family, tolerance):
    text = f"{OPENING}{family.placeholder} what is it? {OPENING}"
    almost = PICTURES[3].copy()
    almost.paste((255, 0, 0), (150, 110, 160, 120))
    other_url = data_url(picture_file(almost))
    [(first, _)], [(again, hit)] = outputs(server, text, URLS[3]), outputs(server, text, URLS[3])
    assert_close(again, torch.tensor(first), tolerance)
    assert hit["prompt_tokens"] - hit["cached_tokens"] <= 64

    [(other, partial)] = outputs(server, text, other_url)
    assert 64 <= partial["cached_tokens"] < hit["cached_tokens"]
    assert other != first
    [(fresh, _)] = outputs(server, text, other_url, cache_salt="apart")
    assert_close(other, torch.tensor(fresh), tolerance)


def test_a_batch_survives_preemption(serve, server, family, exact, tolerance):
    texts = [f"{number} {family.placeholder}?" for number in range(3)] + ["no picture"]
    images = [URLS[0], [URLS[1]], URLS[0], None]
    long = {"sampling_params": {"temperature": 0, "max_new_tokens": 150, "ignore_eos": True}}
    small = serve(*exact, "--max-total-tokens", 576, "--page-size", 64, model=family.folder)
    found = outputs(small, texts, images, **long)
    assert sum(meta["num_retractions"] for _, meta in found) > 0
    for text, image, (logprobs, _) in zip(texts, images, found, strict=True):
        assert_close(logprobs, torch.tensor(outputs(server, text, image, **long)[0][0]), tolerance)


@pytest.mark.sanitized
def test_every_chat_api_takes_pictures(server, family):
    text = f"user:before{family.placeholder}between{family.placeholder};reply:"
    expected = ask(
        server,
        "/generate",
        {"text": text, "image_data": URLS[:2], "sampling_params": {"temperature": 0, "max_new_tokens": 8}},
    )

    def turn(text_type, image):
        parts = [{"type": text_type, "text": "before"}, image(URLS[0]), {"type": text_type, "text": "between"}]
        return [{"role": "user", "content": [*parts, image(URLS[1])]}]

    common = {"model": "any", "temperature": 0}
    messages = turn("text", lambda url: {"type": "image_url", "image_url": {"url": url}})
    chat = ask(server, "/v1/chat/completions", common | {"messages": messages, "max_tokens": 8})
    assert chat["choices"][0]["message"]["content"] == expected["text"]
    assert chat["usage"]["prompt_tokens"] == expected["meta_info"]["prompt_tokens"]

    items = turn("input_text", lambda url: {"type": "input_image", "image_url": url})
    response = ask(server, "/v1/responses", common | {"input": items, "max_output_tokens": 8})
    assert response["output"][0]["content"][0]["text"] == expected["text"]

    source = {"type": "base64", "media_type": "image/png"}
    messages = turn("text", lambda url: {"type": "image", "source": source | {"data": url.split(",")[1]}})
    message = ask(server, "/v1/messages", common | {"messages": messages, "max_tokens": 8})
    assert message["content"][0]["text"] == expected["text"]
    counted = ask(server, "/v1/messages/count_tokens", common | {"messages": messages})
    assert counted["input_tokens"] == expected["meta_info"]["prompt_tokens"]


@pytest.mark.sanitized
def test_refusals(server, family):
    def send(images, count=1):
        return server.post("/generate", {"text": family.placeholder * count + "?", "image_data": images})

    assert_refused(send(URLS[:2]), "There are 2 images")
    assert_refused(send([URLS[0], data_url(b"GIF89a")], 2), "Image 1: It is not a JPEG, PNG or WebP file")
    assert_refused(send("data:image/png;base64,@@@@"), "not valid base64")
    assert_refused(send(7), "must be a string")
    assert_refused(send([URLS[3]] * 30, 30), "context length")
    assert_refused(send(f"{server.url}/health"), "--allowed-media-domains")
    assert_refused(send(str(family.folder / "config.json")), "--allowed-local-media-path")
    assert_refused(server.post("/generate", {"text": "a", "audio_data": "AAAA"}), "does not take audio")
    assert_refused(server.post("/encode", {"text": "a"}), "--is-embedding")


def test_qwen_in_its_published_layout(serve, families, tmp_path, exact, tolerance):
    """The decoder's keys lie at the top of config.json there, and the weights have older names."""
    family = families(QwenVl)
    config = json.loads((family.folder / "config.json").read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    scaling = {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]},
    }
    tiny.write_json(tmp_path / "config.json", text | config | scaling)
    tiny.write_json(tmp_path / "preprocessor_config.json", {"min_pixels": 600, "max_pixels": 5000})
    (tmp_path / "tokenizer.json").symlink_to(family.folder / "tokenizer.json")
    weights = load_file(family.folder / "model.safetensors")
    renamed = {name.replace("model.visual", "visual").replace(".language_model", ""): weights[name] for name in weights}
    save_file(renamed, tmp_path / "model.safetensors")
    assert_matches(serve(*exact, model=tmp_path), family, tolerance, [0])


class Host(http.server.BaseHTTPRequestHandler):
    """Serves one picture, and redirects /to/PLACE to PLACE. /never is not answered."""

    waiting = set()

    def do_GET(self):
        if self.path == "/never":
            self.waiting.add(self)
            self.rfile.read()  # until the other side hangs up
            self.waiting.remove(self)
            return
        place = self.path.removeprefix("/to/")
        self.send_response(302 if place != self.path else 200 if place == "/picture.png" else 404)
        self.send_header("Location", place)
        self.end_headers()
        self.wfile.write(picture_file(PICTURES[0]))

    def log_message(self, *_):
        pass


@pytest.fixture
def host():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Host) as running:
        threading.Thread(target=running.serve_forever, args=(0.02,)).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


@pytest.mark.sanitized
def test_allowed_hosts_and_folders(serve, families, tmp_path, host):
    family, allowed = families(QwenVl), tmp_path / "allowed"
    allowed.mkdir()
    for path in (allowed / "a b.png", tmp_path / "allowed-not.png"):
        path.write_bytes(picture_file(PICTURES[0]))
    (allowed / "link.png").symlink_to(tmp_path / "allowed-not.png")
    flags = ["--allowed-media-domains", "example.invalid,127.0.0.1", "--allowed-local-media-path", allowed]
    server = serve(*flags, "--max-image-pixels", 4000, model=family.folder, env={"no_proxy": "*"})

    def send(reference):
        body = {
            "text": family.placeholder,
            "image_data": reference,
            "sampling_params": {"temperature": 0, "max_new_tokens": 8},
        }
        return server.post("/generate", body | {"cache_salt": reference[-100:]})

    expected = send(URLS[0]).json()["output_ids"]
    plain = base64.urlsafe_b64encode(picture_file(PICTURES[0])).decode().rstrip("=")
    local = [f"{allowed}/a b.png", (allowed / "a b.png").as_uri()]
    for reference in [plain, *local, f"{host}/picture.png", f"{host}/to//picture.png"]:
        assert send(reference).json()["output_ids"] == expected
    for name in ("link.png", "../allowed-not.png", "../allowed/a b.png", "missing.png"):
        assert_refused(send(f"{allowed}/{name}"), "There is no file")
    assert_refused(send(f"{host}/missing.png"), "status 404")
    assert_refused(send(f"{host}/to/{host.replace('127.0.0.1', 'localhost')}/picture.png"), '"localhost" is not among')
    assert_refused(send(f"{host}/to/{local[1]}"), "not a valid http or https URL")
    assert_refused(send(host + "/to/" * 6 + "/picture.png"), "redirects")
    assert_refused(send(URLS[3]), "160 by 120 pixels")


@pytest.mark.sanitized
def test_stuck_downloads_hold_up_no_text_and_end_with_their_clients(serve, families, host):
    family = families(QwenVl)
    server = serve("--allowed-media-domains", "127.0.0.1", model=family.folder, env={"no_proxy": "*"})
    one_token = {"sampling_params": {"max_new_tokens": 1}}
    body = one_token | {"text": family.placeholder, "image_data": f"{host}/never"}
    clients = [sockets.send(server, "/generate", body) for _ in range(40)]
    wait_until(lambda: Host.waiting, "a download to begin")
    for padding in 0, 1 << 20:
        ask(server, "/generate", one_token | {"text": "a", "padding": " " * padding})
    assert len(select.select(clients, [], [], 0)[0]) < len(clients) / 2
    for client in clients:
        client.close()
    # Were they to run out their time, four at once, this would outlast the client's patience.
    ask(server, "/generate", body | {"image_data": URLS[0]})
    wait_until(lambda: not Host.waiting, "the downloads to end")
