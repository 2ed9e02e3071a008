"""Pulling a Whisper."""

import os
import shutil
from pathlib import Path

import pytest

from support import INGLE, output
from test_hub import home, hub
from whispers import random_whisper

__all__ = ["home", "hub"]  # fixtures


@pytest.mark.slow
def test_other_precisions_beside_the_weights_are_left_alone(hub, tmp_path):
    large = random_whisper(vocab_size=35000)  # enough for its header to be vetted
    model = shutil.copytree(large, tmp_path / "model")
    os.link(model / "model.safetensors", model / "model.fp32-00001-of-00002.safetensors")
    hub.publish("some/whisper", {path.name: path.read_bytes() for path in model.iterdir()})
    pulled = Path(output(INGLE, "pull", "some/whisper").strip())
    assert [path.name for path in pulled.glob("*.safetensors")] == ["model.safetensors"]
    assert "whisper" in output(INGLE, "inspect", model)
