"""Whisper on the devices that INGLE_DEVICES names."""

import os

import pytest
from test_portable_models import ALL_FAMILIES

from whispers import assert_like, random_whisper


@pytest.mark.skipif(not ALL_FAMILIES, reason="1,500 positions are slow on an emulated GPU")
@pytest.mark.parametrize("device", os.environ["INGLE_DEVICES"].split(","))
def test_a_transcript_is_the_cpus(device):
    assert_like(device, "cpu", random_whisper(), prompt="Hello")
