"""Measures a running server, one request at a time, on two tasks. Run it with and without speculation to compare."""

import argparse
import json
import time
import urllib.request
from typing import Any

# No task or topic here is among those of tools/eagle3/prompts.py.
QUESTIONS = (
    "How does a refrigerator keep food cold?",
    "Suggest a name for a bookshop and say why it fits.",
    "I have a long flight tomorrow. How do I avoid jet lag?",
    "Compare living in a city with living in a village.",
    "Who was Napoleon?",
    "Draft a complaint to a shop that sent me the wrong shoes.",
    "What is the difference between a compiler and an interpreter?",
    "My houseplant's leaves are turning yellow. Any advice?",
)
PROGRAM = '''def summarize(orders, tax_rate):
    """Return the total, the largest order and the average price."""
    total = 0
    largest = None
    for order in orders:
        price = order["quantity"] * order["unit_price"]
        if order.get("discount"):
            price -= price * order["discount"]
        total += price * (1 + tax_rate)
        if largest is None or price > largest["price"]:
            largest = {"id": order["id"], "price": price}
    average = total / len(orders) if orders else 0
    return {"total": total, "largest": largest, "average": average}
'''
EDITS = tuple(
    f"Rename `{old}` to `{new}` in this code, and write all of the code again.\n\n```python\n{PROGRAM}```"
    for old, new in (("summarize", "report"), ("tax_rate", "vat"), ("average", "mean"))
)


def call(url: str, body: dict[str, Any] | None = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    with urllib.request.urlopen(urllib.request.Request(url, data, {"Content-Type": "application/json"})) as response:
        return json.load(response)


def measure(base_url: str, prompts: tuple[str, ...], sampling: dict[str, Any]) -> str:
    """A round is a step of decoding, so each reply's first token, which its prompt yields, is left out."""
    tokens, rounds, seconds = 0, 0, 0.0
    for prompt in prompts:
        ids = call(f"{base_url}/v1/tokenize", {"messages": [{"role": "user", "content": prompt}]})["tokens"]
        call(f"{base_url}/generate", {"input_ids": ids, "sampling_params": {"max_new_tokens": 1}})
        start = time.perf_counter()
        reply = call(f"{base_url}/generate", {"input_ids": ids, "sampling_params": sampling})["meta_info"]
        seconds += time.perf_counter() - start
        tokens += reply["completion_tokens"] - 1
        rounds += reply.get("spec_verify_ct", reply["completion_tokens"] - 1)
    return f"{tokens} tokens, {tokens / max(rounds, 1):.2f} a round, {tokens / seconds:.1f} a second"


def main() -> None:
    tasks = {"chat": QUESTIONS, "edit": EDITS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base-url", default="http://127.0.0.1:30000")
    parser.add_argument("--task", choices=tasks, help="only this one")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0)
    arguments = parser.parse_args()
    sampling = {"max_new_tokens": arguments.max_new_tokens, "temperature": arguments.temperature, "sampling_seed": 0}
    for name in [arguments.task] if arguments.task else tasks:
        print(f"{name}: {measure(arguments.base_url, tasks[name], sampling)}", flush=True)


if __name__ == "__main__":
    main()
