"""A tiny Whisper, against Transformers."""

import numpy as np
import openai
import pytest
import torch

from encoders import tiny
from encoders.support import assert_close, assert_refused, data_url, followers_logprobs, score, sound_file

RATE = 16000
SPAN = 128  # The positions that a window's 100 rows take.


def sound(seconds, seed=0):
    random = np.random.default_rng(seed)
    time = np.arange(round(RATE * seconds)) / RATE
    wail = np.sin(time * random.uniform(500, 9000) + 200 * np.sin(time * random.uniform(2, 9)))
    return (0.3 * wail + random.normal(0, 0.003, len(time))).astype(np.float32)


class Whisper:
    def __init__(self, folder):
        self.folder = folder
        self.model, self.tokenizer, self.extractor = tiny.write_whisper(folder)

    def features(self, samples):
        return self.extractor(samples, sampling_rate=RATE, return_tensors="pt").input_features

    def transcribe(self, samples, context=(), task="transcribe", **options):
        if context:
            options["prompt_ids"] = torch.tensor(context)
        tokens = self.model.generate(self.features(samples), max_length=32 - len(context), task=task, **options)
        return self.tokenizer.decode(tokens[0].tolist())


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return Whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def server(whisper, serve_for_module, exact):
    """Its pool holds only two windows at a time."""
    return serve_for_module(*exact, "--max-total-tokens", 384, model=whisper.folder)


@pytest.fixture(scope="module")
def audio(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        yield client.audio


@pytest.mark.sanitized
def test_logprobs_with_and_without_cached_keys(server, whisper, tolerance):
    prompt = [tiny.FIRST_ADDED, 300, 400, 500]
    for samples, cached_tokens in [(sound(2), 0), (sound(0.7, 1), 0), (sound(2), SPAN)]:
        fields = {"input_ids": prompt, "audio_data": data_url(sound_file(samples)), "logprob_start_len": SPAN}
        tokens, logprobs, meta = score(server, **fields)
        assert tokens[: len(prompt)] == prompt
        logits = whisper.model(whisper.features(samples), decoder_input_ids=torch.tensor([tokens])).logits
        assert_close(logprobs, followers_logprobs(logits, tokens), tolerance)
        assert meta["cached_tokens"] <= cached_tokens
    assert meta["cached_tokens"] > 0


@pytest.mark.parametrize("seed", range(3))
def test_the_language_is_detected(audio, whisper, seed):
    samples = sound(1.5, seed)
    reply = audio.transcriptions.create(model="any", file=sound_file(samples), response_format="verbose_json")
    language = whisper.tokenizer.id_to_token(whisper.model.detect_language(whisper.features(samples)).item())
    assert (f"<|{reply.language}|>", reply.duration) == (language, 1.5)
    assert reply.text == whisper.transcribe(samples)


def test_language_task_and_context(audio, whisper):
    samples = sound(1.2)
    request = {"model": "any", "file": ('a";name="language.wav', sound_file(samples))}
    reply = audio.transcriptions.create(**request, language="fr")
    assert (reply.text, reply.usage.seconds) == (whisper.transcribe(samples, language="fr"), 2)
    assert audio.transcriptions.create(**request, language="fr", temperature=1e-44).text == reply.text
    assert audio.translations.create(**request).text == whisper.transcribe(samples, task="translate")
    context = whisper.tokenizer.encode("<|startofprev|> so far").ids
    text = audio.transcriptions.create(**request, language="de", prompt="so far", response_format="text")
    assert text == whisper.transcribe(samples, context, language="de") + "\n"


@pytest.mark.sanitized
def test_a_long_recording_is_cut_at_its_pauses(audio, whisper, device):
    pause = np.zeros(RATE // 10, np.float32)
    samples = np.concatenate([part for seed in range(4) for part in (sound(1.75, seed), pause)])[: -len(pause)]
    request = {"model": "any", "file": sound_file(samples), "language": "en"}
    reply = audio.transcriptions.create(**request, response_format="verbose_json")
    edges = [round(segment.start * RATE) for segment in reply.segments] + [len(samples)]
    assert edges == [0, *(round(RATE * (1.85 * i - 0.05)) for i in (1, 2, 3)), len(samples)]
    pieces = [samples[start:end] for start, end in zip(edges, edges[1:], strict=False)]
    expected = [audio.transcriptions.create(**request | {"file": sound_file(piece)}).text for piece in pieces]
    if device == "cpu":  # At 16 bits, a near tie sends a random model's text another way.
        assert expected == [whisper.transcribe(piece, language="en") for piece in pieces]
    assert [segment.text for segment in reply.segments] == expected
    assert len(set(expected)) > 1

    *deltas, done = audio.transcriptions.create(**request, stream=True)
    assert [event.delta for event in deltas] == expected
    assert done.text == reply.text == "".join(expected)


@pytest.mark.sanitized
def test_refusals(server):
    route, file = "/v1/audio/transcriptions", sound_file(sound(0.1))
    for fields, cause in [
        ({"language": "xx"}, 'language "xx"'),
        ({"response_format": "srt"}, "response_format"),
        ({"temperature": "warm"}, "temperature"),
        ({"stream": "maybe"}, "stream"),
    ]:
        assert_refused(server.client.post(route, files={"file": file}, data=fields), cause)
    assert_refused(server.client.post(route, files={"other": file}), "file is missing")
    assert_refused(server.client.post(route, files={"file": b"not audio"}), "not in a format")
    assert_refused(server.post(route, {"file": "a"}), "multipart/form-data")
    headers = {"Content-Type": "multipart/form-data; boundary=x"}
    assert_refused(server.client.post(route, content=b"--x\r\n\r\nno end", headers=headers), "cut short")
    assert_refused(server.post("/generate", {"text": "a"}), "needs a recording")
    assert_refused(
        server.post("/generate", {"text": "a", "audio_data": data_url(sound_file(sound(2.1)))}), "longer than 2"
    )
    assert server.get("/health_generate").status_code == 200
