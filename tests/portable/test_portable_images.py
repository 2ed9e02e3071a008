"""Models that see, and the disk cache, on the devices that INGLE_DEVICES names."""

import os

import pytest
from test_portable_models import ALL_FAMILIES

from families import MODELS
from gpu_images import restored_error, seen_error
from gpus import speaker
from vision_checkpoints import FAMILIES, seeing

LOGPROB_ERROR = 4e-3  # from keys and values in 16 bits
CACHED = ["qwen3-one-layer", "gemma3_text", "qwen3_5_text"]

pytestmark = pytest.mark.parametrize("device", os.environ["INGLE_DEVICES"].split(","))


@pytest.mark.parametrize("name", FAMILIES if ALL_FAMILIES else ["qwen3_vl", "gemma3"])
def test_a_family_sees(name, device):
    assert seen_error(seeing(name), device) < LOGPROB_ERROR


@pytest.mark.parametrize("name", CACHED if ALL_FAMILIES else CACHED[:1])
def test_the_disk_cache(name, device, tmp_path):
    assert restored_error(speaker(**MODELS[name]), device, tmp_path) < LOGPROB_ERROR
