"""The launches that other cards would get, from their multiprocessors and shared memory."""

import json
import random

import pytest
from test_cuda_models import LARGE_LIMIT, large_checkpoint

from checkpoints import tiny
from families import MODELS
from forward import assert_within, logits
from gpus import assert_close
from support import INGLE, output

CARDS = {
    "A100": "8-108-164",
    "RTX 3050": "8-20-100",
    "RTX 3090": "8-82-100",
    "RTX 4060": "8-24-100",
    "RTX 4090": "8-128-100",
    "B200": "10-148-228",
    "RTX 5060": "12-30-100",
    "RTX 5090": "12-170-100",
    "DGX Spark": "12-48-100",
}
FAMILIES = ["qwen3_moe", "gemma3_text", "gemma4_text", "glm4_moe_lite", "gpt_oss", "qwen3_next"]


@pytest.fixture(params=CARDS)
def device(request):
    return f"cuda:like-{CARDS[request.param]}"


def test_self_test(device):
    flags = ["--device", device, "--no-benchmark", "--json"]
    assert json.loads(output(INGLE, "doctor", *flags))["devices"][0]["state"] == "passed"


@pytest.mark.parametrize("name", FAMILIES)
def test_family(name, device):
    assert_close(tiny(**MODELS[name]), device)


@pytest.mark.parametrize("settings", [{}, {"quantize": 4}], ids=str)
def test_a_large_shape_agrees_with_hopper(device, settings):
    ids = random.Random(0).choices(range(128256), k=300)
    expected = logits(large_checkpoint(), ids, device="cuda", chunk=300, **settings)
    for chunk in [1, 2, 24, 300]:
        got = logits(large_checkpoint(), ids, device=device, chunk=chunk, **settings)
        assert_within(LARGE_LIMIT, got, expected)
