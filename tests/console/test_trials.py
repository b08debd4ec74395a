"""The console's forms for models that do not chat show what the API answers."""

import numpy
import pytest
import transformers
from playwright.sync_api import expect

from console.tab import visit
from encoders import tiny
from encoders.support import ask, sound_file

QUERY, TEXTS = "which fox?", ["the <b>quick</b> fox", "a lazy dog", "bread"]


def submit(page, action):
    page.get_by_role("button", name=action).click()
    expect(page.locator("#trial .speed, #trial .error")).to_be_visible()
    assert not page.locator("#trial .error").all_text_contents()


def fill_texts(page):
    page.get_by_label("Query").fill(QUERY)
    page.get_by_label("Texts").fill("\n\n".join(TEXTS))


def assert_scores(page, expected):
    scores = list(map(float, page.locator(".score b").all_text_contents()))
    assert scores == sorted(scores, reverse=True)
    shown = dict(zip(page.locator(".score > span").all_text_contents(), scores, strict=True))
    assert shown == pytest.approx(expected, abs=1e-3)  # It shows three decimals.


def test_embedding(page, serve, tmp_path):
    tiny.write_text_encoder(tmp_path, "bert")
    tiny.write_modules(tmp_path, {"pooling_mode_mean_tokens": True}, "Normalize")
    visit(page, server := serve(model=tmp_path))
    fill_texts(page)
    submit(page, "Compare")
    query, *vectors = (one["embedding"] for one in ask(server, "/encode", {"text": [QUERY, *TEXTS]}))
    assert_scores(page, dict(zip(TEXTS, numpy.dot(vectors, query), strict=True)))


def test_reranking(page, serve, tmp_path):
    tiny.write_text_encoder(tmp_path, "bert", transformers.AutoModelForSequenceClassification, num_labels=1)
    visit(page, server := serve(model=tmp_path))
    fill_texts(page)
    submit(page, "Rank")
    ranking = ask(server, "/v1/rerank", {"query": QUERY, "documents": TEXTS})
    assert_scores(page, {one["document"]: one["score"] for one in ranking})


def test_classifying(page, serve, tmp_path):
    tiny.write_text_encoder(tmp_path, "bert", transformers.AutoModelForSequenceClassification, num_labels=3)
    visit(page, server := serve(model=tmp_path))
    page.locator("#trial textarea").fill(QUERY)
    submit(page, "Classify")
    scores = ask(server, "/classify", {"text": QUERY})["embedding"]
    assert_scores(page, {f"Label {i}": score for i, score in enumerate(scores)})


def test_transcribing(page, serve, tmp_path):
    tiny.write_whisper(tmp_path)
    recording = sound_file(numpy.random.default_rng(0).normal(0, 0.1, 16000))
    visit(page, server := serve(model=tmp_path))
    page.get_by_label("Recording").set_input_files({"name": "a.wav", "mimeType": "audio/wav", "buffer": recording})
    submit(page, "Transcribe")
    text = server.post("/v1/audio/transcriptions", files={"file": recording}).json()["text"]
    assert text.strip() and text.strip() in page.locator("#trial .answer").text_content()
