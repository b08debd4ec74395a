"""The console's charts and map in headless Chromium."""

import re
import socket

from playwright.sync_api import expect

from console.tab import readings, visit
from disaggregation.cluster import kill
from recovery.workload import ENDLESS, Pending, request_of, wait_running


def test_charts_show_the_difference_between_two_statuses(page, serve, byte_model):
    """Each status is two seconds of the same work after the one before."""
    server = serve(model=byte_model)
    status = server.get("/status").json()
    totals, [replica] = status["totals"], status["instances"][0]["replicas"]
    replica |= {"running_requests": 3, "waiting_requests": 7}
    replica |= {"kv_tokens": 1000, "kv_tokens_held": 250, "kv_tokens_cached": 100}

    def advance(route):
        status["clock_seconds"] += 2
        totals["generated_tokens"] += 3000
        replica["prompt_tokens_cached"] += 60
        replica["prompt_tokens_computed"] += 40
        for name, count, seconds in [("first_tokens", 4, 6), ("later_tokens", 100, 1.2)]:
            totals[name] = {"count": totals[name]["count"] + count, "seconds": totals[name]["seconds"] + seconds}
        route.fulfill(json=status)

    page.route("**/status", advance)
    visit(page, server)
    expected = {
        "Throughput": ["1.5K"],
        "Time to first token": ["1.5 s"],
        "Time between tokens": ["12 ms"],
        "Queue": ["3", "7"],
        "KV cache": ["25%", "10%"],
        "Cache hits": ["60%"],
    }
    for chart, values in expected.items():
        expect(readings(page, chart)).to_have_text(values)
    line = page.get_by_role("figure", name="Cache hits").locator(".line")
    expect(line).to_have_attribute("d", re.compile(r"98\.33 40\.00L100\.00 40\.00$"))


def test_the_map_follows_a_crash_and_the_end(page, deployment):
    front = deployment.start("local", tp=1, dp=2, flags=("--cpu-threads", 1)).front
    visit(page, front)
    instances, worker = page.locator(".instance"), deployment.find("worker-1")
    expect(instances.locator(".pill")).to_have_text(["Serving", "Serving"])
    expect(instances.nth(1)).to_contain_text(f"pid {worker.pid}")

    with_work = Pending(front, request_of("greedy", ENDLESS, data_parallel_rank=0))
    wait_running(front, 1)
    worker.kill()
    expect(instances.nth(1)).to_contain_text(re.compile("1 restart.*Serving"))
    assert page.get_by_text("Last fault: ").text_content().removeprefix("Last fault: ") in front.log
    expect(instances.nth(1)).to_contain_text(f"pid {deployment.find('worker-1').pid}")
    expect(instances.nth(0)).to_contain_text("1 running")
    with_work.end()

    assert deployment.stop() == [0]
    expect(page.locator("#state")).to_have_text("Unreachable")
    expect(instances.locator(".pill")).to_have_text(["Unknown", "Unknown"])


def test_the_map_follows_a_peer(page, cluster):
    prefill, decode = cluster.pair()
    visit(page, prefill)
    expect(page.locator(".peer h3")).to_have_text(f"Decode instance on {socket.gethostname()}")
    visit(page, decode)
    expect(page.locator(".peer")).to_have_text(f"Prefill instance at {prefill.address}Connected")
    kill(prefill)
    expect(page.locator(".peer .pill")).to_have_text("Down")
    assert page.locator(".peer .error").text_content() in decode.log
