"""Models that are cut into slices, on the devices that INGLE_DEVICES names."""

import os

import pytest
from test_portable_models import LIMIT

from checkpoints import tiny
from families import MODELS
from forward import IDS
from slices import assert_near_reference, assert_same_bits, every_cut, in_groups, layer_cuts

SHORT = {"ids": IDS[:6], "chunk": 4, "prompt": 4, "mates": 1}

pytestmark = pytest.mark.parametrize("device", os.environ["INGLE_DEVICES"].split(","))


def test_cuts_between_layers_change_no_bit(device):
    model = tiny(**MODELS["qwen3_next"])
    assert_same_bits(model, device, in_groups(layer_cuts(model), 7), **SHORT)


def test_cuts_within_fusions_stay_near_the_reference(device):
    model = tiny(**MODELS["qwen3-one-layer"])
    assert_near_reference(model, device, in_groups(every_cut(model), 6), LIMIT, **SHORT)
