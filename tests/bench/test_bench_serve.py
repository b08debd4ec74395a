"""`sluice bench serve` against a mock server: what it sends, and what it makes of the replies."""

import collections
import itertools
import json
import threading

import pytest
from tokenizers import Tokenizer

from bench.figure import Figure
from bench.mock_server import CACHED_TOKENS, PROMPT_TOKENS, MockServer

pytestmark = pytest.mark.sanitized

SMALL = ("--num-prompts", 6, "--random-input-len", 20, "--random-output-len", 5, "--random-range-ratio", 1)
ROUTES = {"sglang": "/generate", "sglang-oai": "/v1/completions", "sglang-oai-chat": "/v1/chat/completions"}
EXCHANGES = [("What is a sluice?", "A gate that holds water back."), ('Say "é"\nplease', "one two three")]


@pytest.fixture
def server(smollm2):
    with MockServer(str(smollm2)) as server:
        yield server
        server.shutdown()


@pytest.fixture
def load(bench, server):
    def run(*flags, **options):
        server.bodies.clear()
        return bench("serve", "--base-url", server.url + "/v1/", "--warmup-requests", 0, *SMALL, *flags, **options)

    return run


@pytest.fixture(scope="module")
def encode(smollm2):
    tokenizer = Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    return lambda text: tokenizer.encode(text).ids


def sent(server):
    return sorted((body["text"], body["sampling_params"]["max_new_tokens"]) for body in server.bodies)


def test_requests_take_the_adapters_in_turn(load, server):
    load("--lora-name", "a,bb,c")
    assert collections.Counter(body["lora_path"] for body in server.bodies) == {"a": 2, "bb": 2, "c": 2}


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("backend", ROUTES)
def test_totals_are_the_servers(load, server, backend, streams):
    run = load("--backend", backend, *["--disable-stream"] * (not streams))
    [result] = run.results
    assert server.routes == [ROUTES[backend]] * 6
    totals = [result[f"total_{kind}_tokens"] for kind in ("input", "cached", "output")]
    assert (result["completed"], totals) == (6, [6 * PROMPT_TOKENS, 6 * CACHED_TOKENS, 30])
    assert result["output_throughput"] == pytest.approx(30 / result["duration"])
    assert f"{result['total_throughput']:.2f}" in run.output
    assert (result["mean_ttft_ms"] is not None) == streams
    if streams:
        assert result["mean_ttft_ms"] + 4 * result["mean_tpot_ms"] == pytest.approx(result["mean_e2e_latency_ms"])


def test_statistics_of_two_samples(load):
    [result] = load("--num-prompts", 2).results
    mean, deviation = result["mean_e2e_latency_ms"], result["std_e2e_latency_ms"]
    for name, share in [("median", 0.5), ("p90", 0.9), ("p95", 0.95), ("p99", 0.99)]:
        assert result[f"{name}_e2e_latency_ms"] == pytest.approx(mean + (2 * share - 1) * deviation)


@pytest.mark.parametrize("limit", [1, 3, "inf"])
def test_concurrency_is_reached_and_never_passed(load, server, limit):
    expected = 6 if limit == "inf" else limit
    server.before_reply = threading.Barrier(expected, timeout=60).wait
    load("--max-concurrency", limit)
    assert server.most_in_flight == expected


def test_a_sweep_has_fresh_prompts_for_each_run(load, server):
    results = load("--request-rate", "500,inf", "--max-concurrency", "2,inf").results
    runs = [(result["request_rate"], result["max_concurrency"]) for result in results]
    assert runs == list(itertools.product([500, None], [2, None]))
    assert len(set(sent(server))) == 24


def test_servers_get_the_same_prompts_and_a_curve_each(load, server, tmp_path):
    with MockServer("another model") as other:
        urls = f"{server.url},{other.url.replace('//', '//user:secret@')}"
        sweep = ("--backend", "openai", "--max-concurrency", "1,3", "--plot", tmp_path / "plot.svg")
        results = load("--base-url", urls, *sweep).results
        other.shutdown()
    labels = [one.url.removeprefix("http://") for one in (server, other)]
    assert [(each["max_concurrency"], each["label"]) for each in results] == list(itertools.product([1, 3], labels))
    ours, theirs = ({body["prompt"] for body in one.bodies} for one in (server, other))
    assert ours == theirs and len(ours) == 12
    assert [{body["model"] for body in one.bodies} for one in (server, other)] == [{server.model}, {other.model}]

    figure = Figure(tmp_path / "plot.svg")
    assert figure.labels == labels
    for each in results:
        start = f"{each['label']}, load {each['max_concurrency']}:"
        [marker] = [marker for marker in figure.panels[0].markers if marker.title.startswith(start)]
        place = (figure.panels[0].x_of(each["median_ttft_ms"]), figure.y_of(each["output_throughput"]))
        assert (marker.x, marker.y) == pytest.approx(place, abs=0.2)


def test_a_plot_of_whole_replies_has_one_panel(load, tmp_path):
    load("--disable-stream", "--label", "mine", "--plot", tmp_path / "plot.svg")
    figure = Figure(tmp_path / "plot.svg")
    assert (figure.labels, len(figure.panels)) == (["mine"], 1)


def test_a_sweep_that_is_cut_short_leaves_its_plot(load, server, tmp_path):
    with MockServer(server.model) as other:
        other.edit_events = lambda events: None
        servers = ("--base-url", f"{server.url},{other.url}", "--label", "good, bad")
        run = load(*servers, "--warmup-requests", 1, "--plot", tmp_path / "plot.svg", status=1)
        other.shutdown()
    assert "bad: Warm-up" in run.log
    assert Figure(tmp_path / "plot.svg").labels == ["good"]


def test_order_of_calls_and_extras(load, server):
    extra = '{"sampling_params": {"temperature": 0.5}}'
    load("--warmup-requests", 2, "--flush-cache", "--profile", "--api-key", "k", "--extra-request-body", extra)
    assert server.routes == [*["/generate"] * 2, "/flush_cache", "/start_profile", *["/generate"] * 6, "/stop_profile"]
    assert server.keys == {"Bearer k"}
    assert server.bodies[-1]["sampling_params"] == {"max_new_tokens": 5, "temperature": 0.5, "ignore_eos": True}


def test_random_prompts_have_their_lengths_and_follow_the_seed(load, server, encode):
    load()
    first = sent(server)
    assert [len(encode(text)) for text, _ in first] == [20] * 6
    load("--warmup-requests", 1)
    assert set(first) < set(sent(server))
    load("--seed", 1, "--random-range-ratio", 0.8, "--num-prompts", 60)
    assert not set(first) & set(sent(server))
    assert {len(encode(text)) for text, _ in sent(server)} == set(range(16, 21))
    assert {length for _, length in sent(server)} == {4, 5}


def test_groups_share_their_prefixes(load, server, encode):
    sizes = {"num-groups": 3, "prompts-per-group": 4, "system-prompt-len": 30, "question-len": 5, "output-len": 2}
    load("--dataset-name", "generated-shared-prefix", *(f"--gsp-{name}={size}" for name, size in sizes.items()))
    prompts = {tuple(encode(text)) for text, _ in sent(server)}
    assert [len(ids) for ids in prompts] == [35] * 12
    assert list(collections.Counter(ids[:30] for ids in prompts).values()) == [4, 4, 4]


@pytest.mark.parametrize(
    "save",
    [json.dumps, lambda entries: "\ufeff" + "\r\n\r\n".join(map(json.dumps, entries)) + "\r\n"],
    ids=["array", "lines"],
)
def test_sharegpt(load, server, encode, tmp_path, save):
    unusable = [("only a question",), ("a long one " * 50, "too long for the context")]
    entries = [{"conversations": [{"value": turn} for turn in turns]} for turns in [*unusable, *EXCHANGES]]
    (tmp_path / "data.json").write_bytes(save(entries).encode())
    flags = ("--dataset-path", tmp_path / "data.json", "--sharegpt-context-len", 100)
    assert "only 2 of the 6 prompts" in load(*flags).log
    assert sent(server) == sorted((question, len(encode(answer))) for question, answer in EXCHANGES)
    load(*flags, "--apply-chat-template", "--prompt-suffix", "!", "--sharegpt-output-len", 4)
    text, length = sent(server)[1]
    assert text.endswith("user\nWhat is a sluice?!<|im_end|>\n<|im_start|>assistant\n") and length == 4


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda events: None, "HTTP 400"),
        (lambda events: events[:-1], "without a finish reason"),
        (lambda events: [events[0], {"error": {"message": "Out of pages."}}], "Out of pages."),
        (lambda events: [{"meta_info": {"finish_reason": {"type": "abort"}}}], "gave up"),
    ],
)
def test_a_failed_request_is_reported_and_not_counted(load, server, damage, cause):
    edits = iter([damage])
    server.edit_events = lambda events: next(edits, list)(events)
    run = load(status=1)
    assert [(each["completed"], each["failed_requests"], each["total_output_tokens"]) for each in run.results] == [
        (5, 1, 25)
    ]
    assert "1 of 6 requests failed" in run.log and cause in run.log and "\x1b" not in run.log


def test_a_server_without_usage_has_its_chunks_counted(load, server):
    server.edit_events = lambda events: events[:-1]
    run = load("--backend", "openai-chat")
    assert (run.results[0]["total_input_tokens"], run.results[0]["total_output_tokens"]) == (120, 30)
    assert "no token counts" in run.log


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--num-prompt", 1], 2, "Unknown argument --num-prompt"),
        (["--num-prompts", "1.5"], 2, "--num-prompts must be an integer"),
        (["--random-range-ratio", "nan"], 2, "--random-range-ratio must be a number from 0 to 1"),
        (["--seed"], 2, "--seed needs a value"),
        (["--backend", "grpc"], 2, "--backend must be one of"),
        (["--request-rate", "1,,2"], 2, "--request-rate must be"),
        (["--extra-request-body", "[]"], 2, "--extra-request-body"),
        (["--label", "a,b"], 2, "as many names as there are servers (1)"),
        (["--label", ""], 2, "label of server 1 is empty"),
        (["--base-url", "http://127.0.0.1:1,127.0.0.1:2"], 2, 'got "127.0.0.1:2"'),
        (["--base-url", "http://127.0.0.1:1,http://127.0.0.1:1/v1"], 2, "Two servers are called"),
        (["--plot", "plot.png"], 2, "must end in .svg"),
        (["--plot", "/no/such/plot.svg"], 2, "Cannot write /no/such/plot.svg"),
        (["--dataset-name", "sharegpt"], 1, "needs --dataset-path"),
        (["--dataset-path", __file__], 1, "line 1: Invalid JSON"),
        (["--output-file", "/"], 1, "Cannot write /"),
    ],
)
def test_bad_flags_send_nothing(load, server, flags, status, message):
    assert message in load(*flags, status=status).log
    assert server.routes == []


def test_a_server_that_is_gone_is_named(load, server):
    server.shutdown()
    server.server_close()
    assert f"{server.url}/v1/models" in load(status=1).log
