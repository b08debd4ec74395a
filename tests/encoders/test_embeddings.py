"""Embedding and reranking with tiny models, against Transformers."""

import openai
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import normalize

from encoders import tiny
from encoders.support import ask, assert_close, assert_does_not_start, assert_refused
from models.checkpoints import write_checkpoint
from models.reference import random_prompt

TEXTS = ["", "a", "The Quick brown fox.", "jumps over the lazy dog " * 4, "naïve 🦩"]
POOLS = {
    "cls": lambda rows: rows[0],
    "max": lambda rows: rows.max(0).values,
    "mean": lambda rows: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(0) / len(rows) ** 0.5,
    "lasttoken": lambda rows: rows[-1],
}


def pooled(model, prompts, mode):
    return torch.stack([POOLS[mode](model(torch.tensor([ids])).last_hidden_state[0]) for ids in prompts])


def encode(server, **body):
    return [reply["embedding"] for reply in ask(server, "/encode", body)]


@pytest.fixture(scope="module")
def bert(tmp_path_factory, serve_for_module, exact):
    folder = tmp_path_factory.mktemp("bert")
    model, tokenizer = tiny.write_text_encoder(folder, "bert")
    tiny.write_modules(folder, {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, "Normalize")
    # Steps are smaller than a batch, and smaller than a prompt would be cut to.
    return serve_for_module(*exact, "--chunked-prefill-size", 16, model=folder), model, tokenizer


@pytest.mark.sanitized
def test_openai_client(bert, tolerance):
    server, model, tokenizer = bert
    prompts = [tokenizer.encode(text).ids for text in TEXTS]
    expected = normalize(pooled(model, prompts, "mean"))
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        for options in ({}, {"encoding_format": "float"}):  # It asks for base64 unless told otherwise.
            reply = client.embeddings.create(model="any", input=TEXTS, **options)
            assert_close([item.embedding for item in reply.data], expected, tolerance)
            assert [item.index for item in reply.data] == list(range(len(TEXTS)))
            assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, prompts))
        short = client.embeddings.create(model="any", input=prompts[2], dimensions=10)
    assert_close(short.data[0].embedding, normalize(expected[:, :10])[2], tolerance)


@pytest.mark.sanitized
def test_a_vector_does_not_depend_on_its_batch(bert, device, tolerance):
    server, model, _ = bert
    prompts = [random_prompt(length, seed) for seed in range(20) for length in (1, 2, 33, 100, 7)]
    together = encode(server, input_ids=prompts)
    assert_close(together, normalize(pooled(model, prompts, "mean")), tolerance)
    alone = ask(server, "/encode", {"input_ids": prompts[-3]})
    assert (alone["meta_info"]["prompt_tokens"], alone["meta_info"]["cached_tokens"]) == (33, 0)
    assert device != "cpu" or alone["embedding"] == together[-3]


@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/encode", {"input_ids": [5] * 101}, "(101 tokens) is longer than the model's context length (100"),
        ("/encode", {}, "text must be a string"),
        ("/encode", {"text": "a", "image_data": "AAAA"}, "image_data"),
        ("/v1/embeddings", {"input": []}, "empty"),
        ("/v1/embeddings", {"input": ["a", 3]}, "Prompt 1"),
        ("/v1/embeddings", {"input": "a", "dimensions": 65}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "cross-encoder"),
        ("/v1/completions", {"prompt": "a"}, "does not generate"),
    ],
)
def test_refusals(bert, route, body, cause):
    assert_refused(bert[0].post(route, body), cause)


def test_an_encoder_is_healthy_and_says_what_it_is(bert):
    assert bert[0].get("/health_generate").status_code == 200
    assert bert[0].get("/model_info").json()["is_generation"] is False
    bert[0].wait_for_log("/encode' -H")


@pytest.mark.parametrize("mode", ["cls", "max", "mean_sqrt_len_tokens", "lasttoken"])
def test_roberta_and_pooling_modes(serve, tmp_path, exact, tolerance, mode):
    activation = "gelu_new" if mode == "max" else "gelu"
    model, tokenizer = tiny.write_text_encoder(tmp_path, "xlm-roberta", type_vocab_size=1, hidden_act=activation)
    tiny.write_modules(tmp_path, {"pooling_mode": mode})
    tiny.write_json(tmp_path / "sentence_bert_config.json", {"do_lower_case": True})
    server = serve(*exact, "--allow-auto-truncate", model=tmp_path)
    tokenizer.enable_truncation(98)
    texts = [*TEXTS, "too long " * 50, "a ! in the middle is token 1, which pads"]
    expected = pooled(model, [tokenizer.encode(text.lower()).ids for text in texts], mode)
    assert_close(encode(server, text=texts), expected, tolerance * expected.abs().max())


def test_an_old_checkpoint_with_a_language_model_head(serve, tmp_path, exact, tolerance):
    model, _ = tiny.write_text_encoder(tmp_path, "bert", transformers.AutoModelForMaskedLM)
    weights = load_file(tmp_path / "model.safetensors")
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): weights[name] for name in weights
    }
    save_file(old | {"bert.embeddings.position_ids": torch.arange(100)[None]}, tmp_path / "model.safetensors")
    prompts = [random_prompt(9)]
    found = encode(serve(*exact, model=tmp_path), input_ids=prompts)
    assert_close(found, normalize(pooled(model.bert, prompts, "mean")), tolerance)


@pytest.mark.parametrize("family", [pytest.param("bert", marks=pytest.mark.sanitized), "xlm-roberta"])
def test_reranking(serve, tmp_path, exact, tolerance, family):
    head = transformers.AutoModelForSequenceClassification
    model, tokenizer = tiny.write_text_encoder(tmp_path, family, head, num_labels=1)
    server = serve(*exact, "--allow-auto-truncate", "--context-length", 60, model=tmp_path)
    tokenizer.enable_truncation(60)
    for query in ("which fox?", "a very long query " * 4):
        pairs = [tokenizer.encode(query, text) for text in TEXTS[1:]]
        logits = [model(torch.tensor([p.ids]), token_type_ids=torch.tensor([p.type_ids])).logits[0, 0] for p in pairs]
        expected = torch.stack(logits).sigmoid()
        ranking = ask(server, "/v1/rerank", {"query": query, "documents": TEXTS[1:]})
        scores, order = [item["score"] for item in ranking], [item["index"] for item in ranking]
        assert scores == sorted(scores, reverse=True)
        assert sorted(order) == [0, 1, 2, 3]
        assert_close(scores, expected[order], tolerance / 4)
        assert [item["document"] for item in ranking] == [TEXTS[1 + index] for index in order]
    best = ask(server, "/v1/rerank", {"query": query, "documents": TEXTS[1:], "top_n": 1, "return_documents": False})
    assert [(item["index"], "document" in item) for item in best] == [(order[0], False)]
    assert_refused(server.post("/v1/rerank", {"query": "a", "documents": []}), "at least one")
    assert_refused(server.post("/v1/embeddings", {"input": "a"}), "embedding model")


def test_classifying(serve, tmp_path, exact, tolerance):
    head = transformers.AutoModelForSequenceClassification
    model, tokenizer = tiny.write_text_encoder(tmp_path, "bert", head, num_labels=3)
    found = ask(serve(*exact, model=tmp_path), "/classify", {"text": TEXTS[2]})["embedding"]
    assert_close(found, model(torch.tensor([tokenizer.encode(TEXTS[2]).ids])).logits[0], tolerance)


@pytest.mark.parametrize("is_headless", [False, True], ids=["flag", "detected-tp2"])
def test_a_decoder_embeds_through_chunks_and_the_cache(serve, tmp_path, exact, tolerance, two_ranks, is_headless):
    write_checkpoint(tmp_path, "qwen3", torch.float32)
    model = transformers.AutoModel.from_pretrained(tmp_path)
    if is_headless:
        model.save_pretrained(tmp_path)
    server = serve(
        *exact, "--chunked-prefill-size", 64, *(two_ranks if is_headless else ["--is-embedding"]), model=tmp_path
    )
    prompts = [random_prompt(length) for length in (1, 17, 200, 512)]
    expected = normalize(pooled(model, prompts, "lasttoken"))
    for cached_tokens in (0, 192):
        replies = ask(server, "/encode", {"input_ids": prompts})
        assert_close([reply["embedding"] for reply in replies], expected, tolerance / 4)
        assert replies[2]["meta_info"]["cached_tokens"] == cached_tokens


@pytest.mark.parametrize(
    ("pooling", "modules", "flags", "cause"),
    [
        ({"pooling_mode": "weightedmean"}, [], [], "pooling mode must be"),
        ({"pooling_mode": "mean"}, ["Dense"], [], "models.Dense"),
        ({"pooling_mode": "mean"}, [], ["--tp", 2], "cannot be served with --tp"),
        ({"pooling_mode": "mean"}, [], ["--speculative-algorithm", "NGRAM"], "with --speculative-algorithm"),
    ],
)
def test_what_does_not_start(serve, tmp_path, pooling, modules, flags, cause):
    tiny.write_text_encoder(tmp_path, "bert")
    tiny.write_modules(tmp_path, pooling, *modules)
    assert_does_not_start(serve(*flags, model=tmp_path, wait=False), cause)


def test_published_minilm(serve):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    found = torch.tensor(encode(serve(model=name), text=TEXTS))
    prompts = transformers.AutoTokenizer.from_pretrained(name)(TEXTS).input_ids
    expected = normalize(pooled(transformers.AutoModel.from_pretrained(name), prompts, "mean"))
    assert ((found * expected).sum(1) - 1).abs().max() < 0.001
