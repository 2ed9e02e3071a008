"""Whole models and the engine on the devices that INGLE_DEVICES names, against the reference."""

import os

import numpy as np
import pytest

import ggufs
from checkpoints import tiny
from families import COVERING, MODELS
from forward import IDS, Limit, logits
from gpus import assert_alike, assert_close, speaker
from support import INGLE, output

LIMIT, INT8_LIMIT = Limit(5e-6, 2e-5), Limit(1e-3, 2e-3)
ALL_FAMILIES = os.environ.get("INGLE_ALL_FAMILIES")
GGUFS = {
    "qwen3_5_moe_text": (ggufs.wide("qwen3_5_moe_text"), (*ggufs.K_TYPES, "Q8_0")),
    "gemma4_text": (ggufs.MODELS["gemma4_text"], ("Q4_0", "IQ4_NL", "Q5_1")),
}

pytestmark = pytest.mark.parametrize("device", os.environ["INGLE_DEVICES"].split(","))


@pytest.mark.parametrize("name", MODELS if ALL_FAMILIES else COVERING)
def test_family(name, device):
    """Eight tokens are decoded in a batch, after a prompt past any sliding window, and alone."""
    way = {"chunk": 16, "prompt": 25, "mates": 1, "shuffle": 1}
    assert_close(tiny(**MODELS[name]), device, [way], IDS[:33], LIMIT)
    assert_close(tiny(**MODELS[name]), device, [{"chunk": 16, "prompt": 2}], IDS[:10], LIMIT)


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss"])
def test_quantized_weights(name, device):
    ways = [{"chunk": 1}]
    assert_close(tiny(**MODELS[name]), device, ways, IDS[:20], LIMIT, quantize=4)


@pytest.mark.parametrize("name", list(GGUFS)[: None if ALL_FAMILIES else 1])
def test_a_gguf_file_of_mixed_types(name, device):
    settings, types = GGUFS[name]
    path = ggufs.mixed(tiny(**settings), types)
    assert_close(path, device, [{"chunk": 25, "prompt": 25}], IDS[:27], LIMIT)


def test_a_long_step(device):
    assert_close(tiny(), device, [{"chunk": 70}], IDS[:70], LIMIT)


def test_an_8_bit_cache(device):
    assert_close(tiny(), device, [{"chunk": 3, "int8": 1}], IDS[:20], INT8_LIMIT)


def test_hidden_states(device):
    got = logits(tiny(), IDS[:8], device=device, show="hidden", chunk=4, mates=1)
    expected = logits(tiny(), IDS[:8], show="hidden")
    assert np.abs(got - expected).max() < 0.002 * np.abs(expected).max()


def test_the_self_test_and_then_many_clients_on_a_small_cache(device):
    flags = ["--device", device, "--no-benchmark", "--timeout", 600]
    assert "passed" in output(INGLE, "doctor", *flags, timeout=900)
    flags = ["--device", device, "--kv-cache-size", "100k"]
    metrics = assert_alike(speaker(**MODELS["qwen3-one-layer"]), *flags, clients=5, prompts=3)
    assert metrics["ingle_preemptions_total"] and metrics["ingle_cached_tokens_total"]
