"""Whole models with adapters on the devices that INGLE_DEVICES names, against the reference."""

import os

import pytest
from test_portable_models import LIMIT

from adapters import plain_adapter
from checkpoints import tiny
from families import MODELS
from forward import IDS
from gpus import assert_close


@pytest.mark.parametrize("device", os.environ["INGLE_DEVICES"].split(","))
@pytest.mark.parametrize("name, pick", [("glm4_moe_lite-direct", 1), ("qwen3_5_moe_text", 0)])
def test_family(name, pick, device, tmp_path):
    folder = tiny(**MODELS[name])
    lora = plain_adapter(folder, tmp_path, 5)
    way = {"chunk": 3, "prompt": 3, "mates": 2}
    assert_close(folder, device, [way], IDS[:5], LIMIT, lora=lora, pick=pick)
