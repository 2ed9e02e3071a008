"""GGUF files and other quantizers' checkpoints on the card, against the reference device."""

import pytest
from test_cuda_models import DEVICES, assert_sanitized

import ggufs
from checkpoints import tiny
from forward import IDS
from gpus import assert_close
from quantizers import COVERING, packed

WAYS = [{"chunk": 40}, {"chunk": 1}, {"chunk": 9, "mates": 3, "shuffle": 1}]


def mixed(name):
    """It has every type, so a matmul's parts all differ."""
    return ggufs.mixed(tiny(**ggufs.wide(name)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ggufs.MIXED)
def test_gguf(name, device):
    assert_close(mixed(name), device, WAYS, IDS[:40])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", COVERING)
def test_other_quantizers(name, device):
    assert_close(packed(name), device, WAYS, IDS[:40])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("chunk", [1, 8])
def test_compute_sanitizer(chunk, tool, device):
    assert_sanitized(mixed("qwen3_5_moe_text"), IDS[: 2 * chunk], tool, device, f"chunk={chunk}")
