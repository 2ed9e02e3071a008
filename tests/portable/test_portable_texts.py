"""Embedders and rerankers on the devices that INGLE_DEVICES names, against their oracle."""

import os

import pytest

from text_models import NAMES, error_on

LIMIT = 1e-3  # from keys and values in 16 bits
COVERING = ["mpnet", "modernbert"]


@pytest.mark.parametrize("device", os.environ["INGLE_DEVICES"].split(","))
@pytest.mark.parametrize("name", NAMES if os.environ.get("INGLE_ALL_FAMILIES") else COVERING)
def test_a_family(name, device):
    assert error_on(name, device) < LIMIT
