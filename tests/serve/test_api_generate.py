"""SGLang's own routes, on a real model."""

import math

import pytest

from serve.api_support import COMMA, COUNT, END_OF_TURN, QUESTION, TINY, generate, post, stream

GREEDY = {"temperature": 0, "max_new_tokens": 6}


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module("--enable-return-hidden-states", "--max-total-tokens", 8192)


def test_reply(server):
    reply = post(server, "/generate", text=COUNT, rid="mine", sampling_params=GREEDY, return_prompt_token_ids=True)
    assert reply["text"] == " 6, 7," and len(reply["output_ids"]) == 6
    assert reply["prompt_token_ids"] == post(server, "/tokenize", prompt=COUNT)["tokens"]
    expected = dict(id="mine", finish_reason={"type": "length", "length": 6}, prompt_tokens=14, completion_tokens=6)
    assert reply["meta_info"].items() >= expected.items()


def test_end_of_turn_is_counted_but_not_shown(server):
    prompt = post(server, "/tokenize", messages=[{"role": "user", "content": QUESTION}])["tokens"]
    reply = generate(server, prompt)
    assert reply["text"].endswith("Paris.") and reply["output_ids"][-1] == END_OF_TURN
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": END_OF_TURN}


def test_batch_is_prompt_major(server):
    parameters = [{**GREEDY, "n": 2}, {**GREEDY, "n": 2, "max_new_tokens": 2}]
    replies = post(server, "/generate", text=[COUNT, "a, b, c, d, e,"], rid="job", sampling_params=parameters)
    assert [(reply["meta_info"]["id"], reply["text"]) for reply in replies] == [
        ("job_0_0", " 6, 7,"),
        ("job_0_1", " 6, 7,"),
        ("job_1_0", " f,"),
        ("job_1_1", " f,"),
    ]


def test_choices_share_a_long_prompt(server):
    replies = generate(server, list(range(3000, 3100)), n=3, max_new_tokens=2)
    first, *others = (reply["meta_info"]["cached_tokens"] for reply in replies)
    assert first == 0 and all(cached >= 64 for cached in others)
    assert replies[0]["output_ids"] == replies[2]["output_ids"]


@pytest.mark.parametrize(
    ("fields", "text", "matched"),
    [
        ({"stop": ["never", ", 7"]}, " 6", ", 7"),
        ({"stop": "7", "no_stop_trim": True}, " 6, 7", "7"),
        ({"stop_regex": r"[7-9],"}, " 6, ", r"[7-9],"),
        ({"stop_token_ids": [COMMA]}, " 6", COMMA),
        ({"stop_token_ids": [COMMA], "no_stop_trim": True}, " 6,", COMMA),
    ],
)
def test_stops_end_streamed_and_whole_replies_alike(server, fields, text, matched):
    whole = generate(server, COUNT, **fields)
    events = stream(server, "/generate", text=COUNT, sampling_params={"temperature": 0, **fields})
    assert all(text.startswith(event["text"]) for event in events)
    for reply in (whole, events[-1]):
        assert (reply["text"], reply["meta_info"]["finish_reason"]) == (text, {"type": "stop", "matched": matched})
    assert whole["output_ids"] == events[-1]["output_ids"]


def test_logprobs_of_prompt_and_output(server):
    body = dict(text=COUNT, sampling_params=GREEDY, return_logprob=True, logprob_start_len=10, top_logprobs_num=3)
    body |= dict(token_ids_logprob=[COMMA], return_text_in_logprobs=True)
    meta = post(server, "/generate", **body)["meta_info"]
    assert [entry[2] for entry in meta["input_token_logprobs"]] == [",", " ", "5", ","]
    assert meta["input_token_logprobs"][0][0] is meta["input_top_logprobs"][0] is None
    assert meta["input_token_ids_logprobs"][-1] == [meta["input_token_logprobs"][-1]]
    assert [top[0] for top in meta["output_top_logprobs"]] == meta["output_token_logprobs"]
    assert all(0.5 < sum(math.exp(entry[0]) for entry in top) < 1.001 for top in meta["output_top_logprobs"])

    events = stream(server, "/generate", **body)
    assert all(len(event["meta_info"]["output_top_logprobs"]) == len(event["output_ids"]) for event in events)
    for key in ("input_token_logprobs", "output_token_logprobs"):
        assert [entry[1:] for entry in events[-1]["meta_info"][key]] == [entry[1:] for entry in meta[key]]


def test_impossible_tokens_have_a_finite_logprob(server):
    body = dict(text="Is it day? ", return_logprob=True, token_ids_logprob=[COMMA])
    meta = post(server, "/generate", **body, sampling_params={"regex": "y|n", "temperature": 0})["meta_info"]
    assert meta["output_token_ids_logprobs"][0] == [[-9999.0, COMMA, None]]


def test_scores_are_the_next_tokens_probabilities(server):
    body = dict(return_logprob=True, token_ids_logprob=[COMMA, 7], sampling_params={**GREEDY, "max_new_tokens": 1})
    (entries,) = post(server, "/generate", text="1, 2, 3", **body)["meta_info"]["output_token_ids_logprobs"]
    asked = dict(query="1, 2, ", items=["3"], label_token_ids=[COMMA, 7])
    (scores,) = post(server, "/v1/score", **asked)["scores"]
    assert [math.log(score) for score in scores] == pytest.approx([entry[0] for entry in entries], abs=0.3)
    assert sum(post(server, "/v1/score", **asked, apply_softmax=True)["scores"][0]) == pytest.approx(1)


def test_hidden_states(server):
    body = dict(text="a, b", sampling_params={**GREEDY, "max_new_tokens": 3})
    prompt_rows, *output_rows = post(server, "/generate", **body, return_hidden_states=True)["meta_info"][
        "hidden_states"
    ]
    assert (len(prompt_rows), len(output_rows)) == (3, 2)
    assert {len(row) for row in prompt_rows + output_rows} == {576}
    last = post(server, "/generate", **body, return_hidden_states="last")["meta_info"]["hidden_states"]
    assert math.dist(last, output_rows[-1]) < 0.1 * math.dist(last, output_rows[0])


def test_seeds(server):
    def texts(**fields):
        return [reply["text"] for reply in generate(server, "Once", n=3, temperature=1.5, max_new_tokens=5, **fields)]

    seeded = texts(sampling_seed=2**64 - 1)
    assert len(set(seeded)) == 3 and texts(sampling_seed=2**64 - 1) == seeded
    assert texts(sampling_seed=2**64 - 2) != seeded and texts() != texts()


def test_tokenize_batches(server):
    texts = ["naïve 김치 🧑‍🚀", "", "a\0b<|im_end|>"]
    reply = post(server, "/v1/tokenize", prompt=texts)
    assert reply["count"] == [len(tokens) for tokens in reply["tokens"]]
    assert post(server, "/v1/detokenize", tokens=reply["tokens"], skip_special_tokens=False)["text"] == texts
    assert post(server, "/detokenize", tokens=reply["tokens"][2])["text"] == "a\0b"


@pytest.mark.sanitized
def test_incremental_streams_and_the_interval(serve):
    server = serve(*TINY, "--incremental-streaming-output", "--stream-interval", 10)
    body = dict(text="a", return_logprob=True, sampling_params={"max_new_tokens": 40, "sampling_seed": 1})
    whole, events = post(server, "/generate", **body), stream(server, "/generate", **body)
    assert len(events) <= 5 and "".join(event["text"] for event in events) == whole["text"]
    entries = [entry for event in events for entry in event["meta_info"]["output_token_logprobs"]]
    assert [entry[1] for entry in entries] == whole["output_ids"]


def test_without_a_tokenizer(serve):
    server = serve(*TINY, "--skip-tokenizer-init")
    reply = generate(server, [5, 6], max_new_tokens=3, ignore_eos=True)
    assert len(reply["output_ids"]) == 3 and "text" not in reply
    for route, body in [
        ("/generate", {"text": "a"}),
        ("/v1/completions", {"prompt": [5]}),
        ("/v1/responses", {"input": "a"}),
    ]:
        assert "--skip-tokenizer-init" in server.post(route, body).json()["message"]
