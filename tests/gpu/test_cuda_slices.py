"""Models that are cut into slices, on the card."""

import pytest

from checkpoints import tiny
from families import MODELS
from gpus import LIMIT
from slices import assert_near_reference, assert_same_bits, every_cut, in_groups, layer_cuts


@pytest.mark.parametrize("show", ["logits", "top", "hidden"])  # only top runs CUDA graphs
@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen3_5_text"])
def test_cuts_between_layers_change_no_bit(name, show):
    """No model with experts, whose sums are added in any order."""
    model = tiny(**MODELS[name])
    assert_same_bits(model, "cuda", in_groups(layer_cuts(model), 7), show=show)


@pytest.mark.parametrize("device", ["cuda", "cuda:portable"])
@pytest.mark.parametrize("name", ["qwen3", "gemma4_text", "glm4_moe_lite", "qwen3_next"])
def test_cuts_within_fusions_stay_near_the_reference(name, device):
    model = tiny(**MODELS[name])
    assert_near_reference(model, device, in_groups(every_cut(model), 7), LIMIT)
