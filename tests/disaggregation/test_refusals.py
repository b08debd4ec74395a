"""Pairs that must not work together, and fields that are wrong. A refused peer costs no request."""

import subprocess

import pytest

from disaggregation.cluster import answers, assert_agree, metric, prompt_of, request_for, wait_for_peers
from launch.tiny_model import write_tiny_model
from support.programs import SLUICE

PROMPTS = [prompt_of(100)]


def test_a_peer_that_differs_is_refused_by_name(cluster, single, device, tmp_path):
    differences = {
        "--weight-version differs": cluster.prefill("--weight-version", "v2"),
        "--dtype differs": cluster.prefill("--dtype", "bfloat16"),
        "--quantize-lm-head differs": cluster.prefill("--quantize-lm-head"),
        "rope_theta in the model's config.json differs": cluster.prefill(
            model=write_tiny_model(tmp_path / "theta", rope_theta=5.0)
        ),
        "The weights differ": cluster.prefill(model=write_tiny_model(tmp_path / "seed", seed=1)),
    }
    if device == "cpu":
        differences["--page-size differs"] = cluster.prefill("--page-size", 4)
    decode = cluster.decode(differences.values())
    for complaint, prefill in differences.items():
        decode.wait_for_log(f"Not using the prefill server at {prefill.address}. {complaint}")
        prefill.wait_for_log(f"Refused a decode server. {complaint}")
    assert_agree(answers(decode, PROMPTS), answers(single, PROMPTS), device)
    assert metric(decode, "num_local_prefills_total") == 1


@pytest.mark.parametrize("key", ["another secret", None])
def test_a_peer_without_the_key_gets_nothing(cluster, key):
    prefill = cluster.prefill()
    decode = cluster.decode([prefill], env={"SLUICE_CLUSTER_KEY": key})
    decode.wait_for_log("SLUICE_CLUSTER_KEY the same on both sides")
    answers(decode, PROMPTS)
    assert metric(decode, "num_local_prefills_total") == 1
    assert metric(prefill, "num_disaggregation_peers") == 0


def test_a_prompt_too_long_for_the_peer_is_computed_locally(cluster, single, device):
    _, decode = cluster.pair(("--max-total-tokens", 256))
    prompts = [prompt_of(400), prompt_of(100)]
    assert_agree(answers(decode, prompts), answers(single, prompts), device)
    decode.wait_for_log("more than the 256 tokens")
    assert [metric(decode, name) for name in ("kv_transfers_total", "num_local_prefills_total")] == [1, 1]


@pytest.mark.sanitized
def test_bootstrap_fields(cluster, single):
    prefill, unlisted = cluster.prefill(), cluster.prefill()
    decode = cluster.decode([prefill])
    wait_for_peers(decode, 1)
    fields = {"bootstrap_host": "127.0.0.1", "bootstrap_port": unlisted.bootstrap_port, "bootstrap_room": 2**63 - 1}
    unlisted.wait_ready()
    answers(decode, PROMPTS, **fields)
    assert (metric(decode, "kv_transfers_total"), metric(unlisted, "num_disaggregation_peers")) == (1, 0)

    (copy,) = prefill.post("/generate", request_for(PROMPTS, logprob_start_len=0, **fields)).json()
    assert copy["output_ids"] == copy["meta_info"]["input_token_logprobs"] == []

    wrong = [("bootstrap_host", "a;b"), ("bootstrap_host", 7), ("bootstrap_host", "a\0b"), ("bootstrap_port", 0)]
    for key, value in [*wrong, ("bootstrap_room", -1), ("bootstrap_room", "7")]:
        reply = decode.post("/generate", request_for(PROMPTS, **fields | {key: value}))
        assert reply.status_code == 400 and key in reply.text, reply.text
    reply = single.post("/generate", request_for(PROMPTS, **fields))
    assert reply.status_code == 400 and "--disaggregation-mode" in reply.text


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--prefill-servers a:1", "needs --disaggregation-mode decode"),
        ("--disaggregation-mode decode --prefill-servers a:1 b", "'b' is not HOST:PORT"),
        ("--disaggregation-mode decode --prefill-servers a:1,b:70000", "'b:70000' is not HOST:PORT"),
        ("--disaggregation-mode prefill --dp 2 --disaggregation-bootstrap-port 65535", "leaves no room"),
        ("--disaggregation-mode decode --enable-memory-saver", "--enable-memory-saver cannot be used"),
    ],
)
def test_wrong_flags(tiny_model, flags, complaint):
    result = subprocess.run([SLUICE, "serve", tiny_model, *flags.split()], capture_output=True, text=True, timeout=120)
    assert result.returncode == 2 and complaint in result.stderr


def test_a_taken_bootstrap_port_stops_start_up(cluster):
    first = cluster.prefill().wait_ready()
    second = cluster.prefill(bootstrap_port=first.bootstrap_port)
    assert second.wait() == 1
    assert f"--disaggregation-bootstrap-port: Cannot listen on port {first.bootstrap_port}" in second.log
