"""Published weights, against sentence-transformers and Transformers. It takes minutes, so it runs only when named."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from encoders.support import ask, assert_close, data_url, followers_logprobs, picture_file, score, sound_file
from text.corpus import SAMPLES, prose

TEXTS = [*SAMPLES, "Berlin has about 3.7 million inhabitants.", prose()[:4000]]


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_embedder(serve, name):
    reference = SentenceTransformer(name, device="cpu")
    server = serve("--allow-auto-truncate", "--context-length", reference.max_seq_length, model=name)
    found = torch.tensor([item["embedding"] for item in ask(server, "/v1/embeddings", {"input": TEXTS})["data"]])
    expected = reference.encode(TEXTS, convert_to_tensor=True, batch_size=1)
    cosines = torch.cosine_similarity(found.double(), expected.double())
    print(f"{name}: the lowest cosine is {cosines.min():.7f}")
    assert cosines.min() > 0.999
    torch.testing.assert_close(found.norm(dim=1), expected.norm(dim=1), rtol=0.02, atol=0)


def test_reranker(serve, exact, tolerance):
    name, query, documents = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?", TEXTS[2:]
    server = serve(*exact, "--allow-auto-truncate", model=name)
    ranking = ask(server, "/v1/rerank", {"query": query, "documents": documents})
    expected = CrossEncoder(name, device="cpu").predict([(query, text) for text in documents], batch_size=1)
    assert "Berlin" in ranking[0]["document"]
    assert_close(
        [item["score"] for item in ranking], torch.tensor(expected[[item["index"] for item in ranking]]), tolerance
    )


def speak(folder, text, voice="en-us"):
    subprocess.run(["espeak-ng", "-v", voice, "-s", "140", "-w", folder / "speech.wav", text], check=True)
    return soundfile.read(folder / "speech.wav", dtype="float32")


def test_whisper(serve, exact, tmp_path):
    name = "openai/whisper-tiny"
    server, extractor = serve(*exact, model=name), transformers.WhisperProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)

    def transcribe(file):
        return server.client.post("/v1/audio/transcriptions", files={"file": file}).json()["text"]

    for text, voice in [
        ("Guten Morgen, wie geht es dir heute?", "de"),
        ("The weather is good today, so we walk to the market.", "en-us"),
    ]:
        samples, rate = speak(tmp_path, text, voice)
        features = extractor(soxr.resample(samples, rate, 16000), sampling_rate=16000, return_tensors="pt")
        expected = extractor.decode(model.generate(features.input_features)[0], skip_special_tokens=True).strip()
        print(f"{name}: {expected}")
        assert transcribe(sound_file(samples, rate)) == expected
    assert "market" in transcribe(sound_file(samples, rate, "MP3", "MPEG_LAYER_III"))
    last, _ = speak(tmp_path, "Thank you very much for listening.")
    long = transcribe(sound_file(np.concatenate([samples, np.zeros(27 * rate), last]), rate))
    assert "market" in long and "listening" in long


def test_smolvlm(serve, exact, tolerance):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    picture = Image.new("RGB", (800, 190), "white")
    ImageDraw.Draw(picture).ellipse((320, 15, 480, 175), "red")
    server, url = serve(*exact, model=name), data_url(picture_file(picture))
    question = {"type": "text", "text": "What colour is the circle?"}
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    template = json.loads(Path(hf_hub_download(name, "chat_template.json")).read_text())["chat_template"]
    images = Idefics3ImageProcessorPil.from_pretrained(name)
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=64, chat_template=template)
    text = processor.apply_chat_template(
        [{"role": "user", "content": [{"type": "image"}, question]}], add_generation_prompt=True
    )
    inputs = processor(text=text, images=[picture], return_tensors="pt")
    prompt = inputs.input_ids[0].tolist()

    tokens, logprobs, _ = score(server, text=text, image_data=url)
    assert tokens[: len(prompt)] == prompt
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    expected = followers_logprobs(model(torch.tensor([tokens]), pixel_values=inputs.pixel_values).logits, tokens)
    print(
        f"{name}: {len(tokens)} tokens, and the largest error is {(torch.tensor(logprobs) - expected).abs().max():.5f}"
    )
    assert_close(logprobs, expected, 10 * tolerance)  # It has 42 layers, where the tiny models have 4.

    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, question]}]
    reply = ask(server, "/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 12})
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    assert "red" in reply["choices"][0]["message"]["content"].lower()
