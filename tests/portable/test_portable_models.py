"""Whole models and the engine on the devices that INGLE_DEVICES names, against the reference."""

import os

import numpy as np
import pytest

from checkpoints import tiny
from families import MODELS
from forward import IDS, logits, mean_divergence
from gpus import answers, assert_alike, assert_close, is_routed
from support import INGLE, output
from test_models import INT8_CACHE_LIMIT

pytestmark = pytest.mark.parametrize("device", os.environ["INGLE_DEVICES"].split(","))


@pytest.mark.parametrize("name", MODELS)
def test_family(name, device):
    """The windows are shorter than the text, and the last step is a single token."""
    way = {"chunk": 16, "mates": 1, "shuffle": 1}
    assert_close(tiny(**MODELS[name]), device, [way], is_routed(name), ids=IDS[:33])


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss"])
def test_quantized_weights(name, device):
    ways = [{"chunk": 1}]
    assert_close(tiny(**MODELS[name]), device, ways, is_routed(name), ids=IDS[:20], quantize=4)


def test_a_long_step(device):
    assert_close(tiny(), device, [{"chunk": 70}], ids=IDS[:70])


def test_an_8_bit_cache(device):
    """The reference never rounds its cache, so this is held to the CPU's limit for that loss."""
    got = logits(tiny(), IDS[:20], device=device, chunk=3, int8=1)
    assert mean_divergence(got, logits(tiny(), IDS[:20])) < INT8_CACHE_LIMIT


def test_hidden_states(device):
    got = logits(tiny(), IDS[:8], device=device, show="hidden", chunk=4, mates=1)
    expected = logits(tiny(), IDS[:8], show="hidden")
    assert np.abs(got - expected).max() < 0.002 * np.abs(expected).max()


def test_the_self_test_and_then_many_clients_on_a_small_cache(device):
    flags = ["--device", device, "--no-benchmark", "--timeout", 600]
    assert "passed" in output(INGLE, "doctor", *flags, timeout=900)
    work = {"model": tiny(**MODELS["qwen3-one-layer"]), "prompts": 3}
    expected, _ = answers("--device", "reference", "--no-speculation", clients=1, **work)
    got, metrics = answers("--device", device, "--kv-cache-size", "100k", clients=5, **work)
    assert metrics["ingle_preemptions_total"] and metrics["ingle_cached_tokens_total"]
    assert_alike(got, expected)
