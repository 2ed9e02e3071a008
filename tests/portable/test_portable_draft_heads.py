"""Draft heads, on the devices that INGLE_DEVICES names."""

import os

import pytest

from draft_heads import KINDS, assert_like_reference


@pytest.mark.parametrize("device", os.environ["INGLE_DEVICES"].split(","))
@pytest.mark.parametrize("kind", KINDS if os.environ.get("INGLE_ALL_FAMILIES") else KINDS[:1])
def test_drafts_are_the_references(kind, device):
    assert_like_reference(kind, device, 0.01, tokens=14)
