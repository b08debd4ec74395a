"""A peer that dies, stops or is cut off in mid-transfer costs no request, changes no answer and leaks no page."""

import contextlib
import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from disaggregation.cluster import (
    answers,
    assert_agree,
    kill,
    metric,
    prompt_of,
    request_for,
    wait_for_peers,
    wait_until_empty,
)
from disaggregation.hosts import network_of_hosts
from support.server import wait_until

IMPATIENT = ("--disaggregation-timeout", 2)
SMALL_CHUNKS = ("--chunked-prefill-size", 32)
PROMPTS = [prompt_of(500, seed) for seed in range(4)]


def nft(host, rules):
    subprocess.run(["ip", "netns", "exec", host.name, "nft", "-f", "-"], input=rules, text=True, check=True)


@contextlib.contextmanager
def filtered(host, rule):
    """`rule` applies to what the host sends over its cable."""
    nft(host, f'table inet fault {{ chain out {{ type filter hook output priority 0; oifname "cable" {rule}; }}; }}')
    try:
        yield
    finally:
        nft(host, "delete table inet fault")


def is_sent_again(decode, prefill, seed):
    """Whether a new prompt goes to the prefill server. On a crowded machine, an impatient one may be dropped again."""
    before = metric(decode, "kv_transfers_total")
    answers(decode, [prompt_of(40, seed)])
    wait_until_empty(decode, prefill)
    return metric(decode, "kv_transfers_total") > before


def wait_for_return(decode, prefill):
    seeds = iter(range(10**9))
    wait_until(lambda: is_sent_again(decode, prefill, next(seeds)), "the prefill server to be used again")


@pytest.mark.parametrize("fault", ["kill", "stop", "cut"])
def test_prefill_is_lost_in_mid_transfer(cluster, single, device, fault):
    """The link is slowed, so that the fault is sure to find pages on their way."""
    expected = answers(single, PROMPTS)
    with network_of_hosts(2) as hosts, ThreadPoolExecutor(1) as client:

        def start_prefill():
            options = {"bootstrap_port": 8998, "host": hosts[0].address, "prefix": hosts[0].prefix, "port": 30000}
            return hosts[0].adopt(cluster.prefill("--host", "0.0.0.0", *SMALL_CHUNKS, *IMPATIENT, **options))

        prefill = start_prefill()
        decode = hosts[1].adopt(cluster.decode([prefill], *IMPATIENT, prefix=hosts[1].prefix, port=30000))
        wait_for_peers(decode, 1)
        with contextlib.ExitStack() as faults:
            with hosts[0].slowed():
                reply = client.submit(answers, decode, PROMPTS)
                wait_until(lambda: metric(decode, "kv_transfer_bytes_total") or reply.done(), "the first pages")
                if fault == "kill":
                    kill(prefill)
                else:
                    faults.enter_context(cluster.stopped(prefill) if fault == "stop" else filtered(hosts[0], "drop"))
            assert_agree(reply.result(), expected, device)
            wait_until_empty(decode)
            assert metric(decode, "num_transfer_failed_reqs_total") > 0
            if fault == "cut":
                wait_until_empty(prefill)
        if fault == "kill":
            prefill = start_prefill().wait_ready()
        wait_for_return(decode, prefill)
        assert_agree(answers(decode, PROMPTS), expected, device)


@pytest.mark.sanitized
def test_a_stopped_rank_sends_its_prompts_to_another_peer(cluster, single, device):
    """The scheduler still answers. Only the movers can tell."""
    stalling, healthy = cluster.prefill("--tp", 2, *IMPATIENT), cluster.prefill(*IMPATIENT)
    decode = cluster.decode([stalling, healthy], *IMPATIENT)
    wait_for_peers(decode, 2)
    with cluster.stopped(stalling, "worker-1"):
        actual = answers(decode, PROMPTS)
        decode.wait_for_log(f"Not using the prefill server at {stalling.address}.")
    assert_agree(actual, answers(single, PROMPTS), device)
    wait_for_peers(decode, 2)
    wait_until_empty(decode, stalling, healthy)


@pytest.mark.parametrize("ending", [pytest.param("client leaves", marks=pytest.mark.sanitized), "decode dies"])
def test_prefill_frees_what_nobody_will_read(cluster, ending):
    """Neither side would time out within the test. Decode's worker stands still, so that the pages stay unread."""
    prefill, decode = cluster.pair()
    body = json.dumps(request_for(PROMPTS)).encode()
    with cluster.stopped(decode, "worker-0"), socket.create_connection(("127.0.0.1", decode.port)) as client:
        client.sendall(b"POST /generate HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        wait_until(lambda: metric(prefill, "num_used_tokens") >= sum(map(len, PROMPTS)), "prefill to hold the pages")
        if ending == "decode dies":
            kill(decode)
        else:
            client.close()
        wait_until_empty(prefill)
    if ending == "client leaves":
        wait_until_empty(decode)
        wait_for_return(decode, prefill)
