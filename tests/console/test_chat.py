"""The console's chat in headless Chromium, against real servers."""

import json
import re
import shutil

import pytest
from playwright.sync_api import Error, expect

from console.tab import readings, visit
from recovery.workload import ENDLESS, wait_idle

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>&amp; **é**'
NAME = "<b>tiny</b>"


@pytest.fixture(scope="module")
def server(serve_for_module, byte_model):
    return serve_for_module("--served-model-name", NAME, model=byte_model)


def add_to_requests(page, **fields):
    """For making a model with random weights say something in particular."""

    def add(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | fields))

    page.route("**/completions", add)


def send(page, text):
    """Returns the request's body, and the reply's element."""
    reply = page.locator(".reply").nth(page.locator(".reply").count())
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/completions") as sent:
        page.get_by_label("Message").press("Enter")
    return sent.value.post_data_json, reply


def ask(page, text):
    body, reply = send(page, text)
    expect(reply).to_have_attribute("aria-busy", "false")
    return body, reply


def adjust(page, **values):
    page.get_by_role("button", name="Settings").click()
    for name, value in values.items():
        page.locator(f"#settings [name={name}]").fill(str(value))


def test_a_conversation_has_its_settings_and_its_history(page, server):
    addresses = []
    page.on("request", lambda request: addresses.append(request.url))
    visit(page, server)
    add_to_requests(page, regex="[a-z]{40}")
    settings = {"temperature": 0.9, "top_p": 0.8, "top_k": 30, "min_p": 0.01, "repetition_penalty": 1.1}
    settings |= {"max_tokens": 12, "seed": 5}
    adjust(page, system="Be brief.", **settings)
    body, reply = ask(page, "One")
    assert body.items() >= settings.items()
    expect(reply.locator(".speed")).to_have_text(re.compile("^12 tokens.*reached the limit$"))
    whole = server.post("/v1/chat/completions", {"messages": body["messages"], "regex": "[a-z]{40}", **settings})
    answer = whole.json()["choices"][0]["message"]["content"]
    assert reply.locator(".answer").text_content() == answer

    turns = [(turn["role"], turn["content"]) for turn in ask(page, "Two")[0]["messages"]]
    assert turns == [("system", "Be brief."), ("user", "One"), ("assistant", answer), ("user", "Two")]
    page.get_by_role("button", name="Clear").click()
    assert [turn["content"] for turn in ask(page, "Three")[0]["messages"]] == ["Be brief.", "Three"]
    assert all(address.startswith(server.url) for address in addresses)


def test_markup_stays_text_and_fits_a_phone(page, server):
    page.set_viewport_size({"width": 320, "height": 640})
    visit(page, server)
    text = MARKUP + "w" * 100
    add_to_requests(page, ebnf=f"root ::= {json.dumps(text, ensure_ascii=False)}")
    _, reply = ask(page, MARKUP)
    assert (page.locator(".prompt").text_content(), reply.locator(".answer").text_content()) == (MARKUP, text)
    assert page.locator("#model-name").text_content() == NAME
    assert page.locator("#transcript img, #transcript script, #model-name b").count() == 0
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")
    for box in ("html", "#transcript"):
        assert page.locator(box).evaluate("box => box.scrollWidth <= box.clientWidth")


def test_a_reply_streams_and_the_charts_follow_until_it_is_stopped(page, server):
    visit(page, server)
    add_to_requests(page, regex="[a-z ]+", min_tokens=ENDLESS, stream_interval=10)
    _, reply = send(page, "Go on")
    expect(reply.locator(".answer")).to_have_text(re.compile(".{20}"))
    expect(readings(page, "Queue")).to_have_text(["1", "0"])
    expect(readings(page, "Throughput")).to_have_text(re.compile("[1-9]"))
    page.get_by_role("button", name="Stop").click()
    expect(reply.locator(".speed")).to_contain_text("stopped")
    wait_idle(server)


def test_a_refusal_is_shown_and_the_message_is_kept(page, server):
    visit(page, server)
    adjust(page, max_tokens=10**6)
    _, reply = ask(page, "Too much")
    expect(reply.locator(".error")).to_contain_text("context length")
    expect(page.get_by_label("Message")).to_have_value("Too much")


def test_it_works_under_a_prefix_and_names_the_chosen_adapter(page, server):
    def forward(route):
        path = route.request.url.removeprefix(server.url)
        if not path.startswith("/prefix/"):
            return route.abort()
        answer = route.fetch(url=server.url + path.removeprefix("/prefix"))
        route.fulfill(response=answer, body=answer.text().replace('"adapters":[]', '"adapters":["pirate"]'))

    page.route("**/*", forward)
    page.goto(f"{server.url}/prefix/")
    adjust(page)
    page.get_by_label("Adapter").select_option("pirate")
    body, reply = ask(page, "Ahoy")
    assert body["lora_path"] == "pirate"
    expect(reply.locator(".error")).to_contain_text("--enable-lora")


def test_the_key_is_asked_for_and_kept_for_the_tab(page, serve, byte_model):
    key = "sésame ouvre-toi"
    server = serve("--api-key", key, "--served-model-name", "a-private-name", model=byte_model)
    page.goto(server.url)
    page.get_by_label("API key").fill("wrong")
    page.get_by_role("button", name="Connect").click()
    expect(page.locator("#key-error")).to_contain_text("refused")
    assert "a-private-name" not in page.content()

    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Connect").click()
    expect(page.locator("#model-name")).to_have_text("a-private-name")
    page.reload()
    adjust(page, max_tokens=1)
    expect(ask(page, "Hello")[1].locator(".speed")).to_contain_text("1 token")
    assert not page.context.cookies() and page.evaluate("localStorage.length") == 0


def test_reasoning_is_shown_apart_and_not_sent_back(page, serve, byte_model):
    visit(page, serve("--reasoning-parser", "qwen3", model=byte_model))
    deltas = [{"reasoning_content": MARKUP}, {"content": "Yes."}]
    events = [*(json.dumps({"choices": [{"delta": delta}]}) for delta in deltas), "[DONE]"]
    page.route("**/completions", lambda route: route.fulfill(body="".join(f"data: {event}\n\n" for event in events)))
    adjust(page)
    page.get_by_label("Thinking").select_option("on")
    body, reply = ask(page, "One")
    assert body["chat_template_kwargs"]["enable_thinking"] is True
    assert reply.locator(".text").all_text_contents() == [MARKUP, "Yes."]

    events.pop()
    body, reply = ask(page, "Two")
    assert [turn["content"] for turn in body["messages"]] == ["One", "Yes.", "Two"]
    expect(reply.locator(".error")).to_have_text("The connection to the server failed.")


def test_a_model_without_a_template_continues_the_text(page, serve, byte_model, tmp_path):
    folder = shutil.copytree(byte_model, tmp_path / "model")
    (folder / "tokenizer_config.json").write_text("{}")
    visit(page, serve(model=folder))
    add_to_requests(page, regex="upon a time")
    body, reply = ask(page, "Once ")
    assert (body["prompt"], reply.locator(".answer").text_content()) == ("Once ", "upon a time")
