"""A prefill server's KV is used only if it was computed with the decode server's weights and adapter."""

import contextlib
import shutil

import pytest

from disaggregation.cluster import Cluster, answers, assert_agree, metric, prompt_of
from support.server import wait_until
from training.client import update
from training.peft_adapters import RECIPES, write_adapter


@pytest.fixture
def cluster(weights, device):
    with contextlib.closing(Cluster(weights(0), device)) as empty:
        yield empty


def is_fetched(decode, reference, device, seed, **fields):
    """Asks both for a new prompt, on which they must agree."""
    before, prompts = metric(decode, "kv_transfers_total"), [prompt_of(100, seed)]
    assert_agree(answers(decode, prompts, **fields), answers(reference, prompts, **fields), device)
    return metric(decode, "kv_transfers_total") > before


def test_adapters_are_matched_by_their_contents(cluster, weights, device, tmp_path):
    same, ours, theirs = (write_adapter(tmp_path / str(seed), weights(0), seed, **RECIPES["all"]) for seed in range(3))
    copy = shutil.copytree(same, tmp_path / "copy")
    adapters = ("--lora-paths", f"same={same}", f"other={ours}")
    reference = cluster.plain(*adapters).wait_ready()
    _, decode = cluster.pair(("--lora-paths", f"other={theirs}", f"renamed={copy}"), adapters)
    fetched = [is_fetched(decode, reference, device, 0, lora_path=name) for name in ("same", None, "other")]
    assert fetched == [True, True, False]


def test_peers_pair_again_once_both_are_updated(cluster, weights, device):
    reference = cluster.plain(model=weights(1)).wait_ready()
    prefill, decode = cluster.pair()
    answers(decode, [prompt_of(100)])
    assert update(decode, weights(1)).json()["success"]
    assert not is_fetched(decode, reference, device, 0)
    assert update(prefill, weights(1)).json()["success"]
    seeds = iter(range(1, 10**9))
    wait_until(lambda: is_fetched(decode, reference, device, next(seeds)), "the prefill server to be used again")
