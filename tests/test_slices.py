"""A model that is cut into slices gives the same bits as the whole."""

import pytest

from checkpoints import tiny
from families import MODELS
from slices import assert_same_bits, every_cut, in_groups
from support import slow_but_for

pytestmark = pytest.mark.parametrize("device", ["reference", "cpu"])


@pytest.mark.parametrize("name", slow_but_for(MODELS, ["gemma4_text", "gpt_oss", "qwen3_next"]))
def test_every_family_at_several_cuts(name, device):
    model = tiny(**MODELS[name])
    halves = every_cut(model)[len(name) % 7 :: 7]
    assert_same_bits(model, device, in_groups(halves, 7) + [halves[len(halves) // 2]])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "gemma4_text", "glm4_moe_lite", "qwen3_next"])
def test_every_boundary(name, device):
    """Gemma 4's last layers attend to earlier ones' KV caches."""
    model = tiny(**MODELS[name])
    assert_same_bits(model, device, in_groups(every_cut(model), 3))


@pytest.mark.parametrize("settings", [{"show": "hidden"}, {"show": "top"}, {"threads": 3}])
def test_other_results_and_threads(settings, device):
    model = tiny(**MODELS["qwen3-one-layer"])
    assert_same_bits(model, device, in_groups(every_cut(model), 5), **settings)
