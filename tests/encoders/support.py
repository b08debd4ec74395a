"""What the tests of encoders share."""

import base64
import io

import numpy as np
import soundfile
import torch
from PIL import Image


def ask(server, route, body):
    response = server.post(route, body)
    assert response.status_code == 200, response.text
    return response.json()


def assert_refused(response, cause):
    assert response.status_code == 400, response.text
    reply = response.json()
    assert cause in reply.get("error", reply)["message"]


def assert_does_not_start(server, cause):
    assert server.wait() != 0
    assert cause in server.log


def assert_close(found, expected, tolerance):
    assert (torch.tensor(found) - expected).abs().max() < tolerance


def noise_picture(width, height, seed=0):
    """Smooth patches with grain on them, so that both a wrong place and a wrong filter show."""
    random = np.random.default_rng([width, height, seed])
    smooth = Image.fromarray(random.integers(0, 200, (4, 5, 3), np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(smooth) + random.integers(0, 56, (height, width, 3), np.uint8))


def picture_file(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def sound_file(samples, rate=16000, kind="WAV", subtype="FLOAT"):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=kind)
    return file.getvalue()


def data_url(file):
    return "data:application/octet-stream;base64," + base64.b64encode(file).decode()


def score(server, **fields):
    """Generates a few tokens. Returns all the tokens, the logprobs of those from position 1 on, and meta_info."""
    sampling = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
    body = {"sampling_params": sampling, "return_logprob": True, "logprob_start_len": 0} | fields
    meta = ask(server, "/generate", body)["meta_info"]
    entries = meta["input_token_logprobs"] + meta["output_token_logprobs"]
    return [entry[1] for entry in entries], [entry[0] for entry in entries[1:]], meta


def followers_logprobs(logits, tokens):
    return logits[0, :-1].float().log_softmax(-1).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
