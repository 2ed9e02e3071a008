"""The load generator counts what the server counts."""

import json
import sys

import pytest

from checkpoints import tiny
from serving import serve
from support import ROOT, attempt, output

LOAD = [sys.executable, ROOT / "bench/load.py"]


@pytest.fixture(scope="module")
def server():
    with serve(tiny(vocab_size=20000, num_hidden_layers=1), "--api-key", "k") as server:
        server.headers = {"X_Api_Key": "k"}
        yield server


@pytest.mark.parametrize("flags, shares", [("", False), ("--shared 32", True), ("--chat", False)])
def test_the_figures(server, flags, shares):
    before = server.metrics()
    flags += " --api-key k --clients 3 --requests 5 --prompt 40 --output 7 --seed 1"
    figures = json.loads(output(*LOAD, f"{server.url}/v1", *flags.split()))
    after = server.metrics()
    for ours, name in (("prompt", "prompt"), ("cached", "cached"), ("output", "generated")):
        total = f"ingle_{name}_tokens_total"
        assert figures[f"{ours}_tokens"] == after[total] - before[total]
    assert (figures["output_tokens"], figures["cached_tokens"] >= 4 * 32) == (35, shares)
    assert 0 < figures["first_token_p50_ms"] <= figures["first_token_p99_ms"]


def test_a_refusal_is_no_measurement(server):
    done = attempt(*LOAD, f"{server.url}/v1", "--model", "any")
    assert (done.returncode, done.stdout) == (1, b"") and "gave 401" in done.stderr
