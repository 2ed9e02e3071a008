"""Models that hear, on the card."""

import json

import numpy as np
import pytest
from test_cuda_models import DEVICES

from gpu_images import SMALL
from gpus import LOGPROB_ERROR
from hearing import HEARERS, LENGTHS, distance, features, hearing, messages
from serving import CHAT, serve

FEATURE_ERROR = 2e-2
WIDE_ERROR = 7e-3  # an H100 gave 0.0013 to 0.0032
# The published widths, with two layers.
WIDE = {
    "gemma4": {"num_hidden_layers": 2},
    "gemma4_unified": {},
    "qwen3_omni_moe": {"encoder_layers": 2, "output_dim": 2048},
}


def worst(model, device, truth, lengths, scratch, **more):
    found, expected = (features(model, it, lengths, scratch, **more) for it in (device, truth))
    errors = [distance(*pair) for pair in zip(found, expected, strict=True)]
    print(f"{model.name} on {device}: {max(errors):.2g}")
    return max(errors)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", HEARERS)
def test_features_are_the_references(name, device, tmp_path):
    assert worst(hearing(name), device, "reference", LENGTHS, tmp_path) < FEATURE_ERROR


@pytest.mark.parametrize("name", WIDE)
def test_the_published_widths(name, tmp_path):
    config = {"model_type": name, "audio_config": WIDE[name], "text_config": {"hidden_size": 2048}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert worst(tmp_path, "cuda", "cpu", [150000], tmp_path, is_random=True) < WIDE_ERROR


@pytest.mark.parametrize("name", HEARERS)
def test_a_family_hears(name):
    def scores(device):
        with serve(hearing(name), "--device", device, *SMALL) as server:
            body = {"max_tokens": 1, "logprobs": True, "top_logprobs": 5, "temperature": 0}
            [choice] = server.post(CHAT, messages=messages(), **body)["choices"]
        return np.array([it["logprob"] for it in choice["logprobs"]["content"][0]["top_logprobs"]])

    assert np.abs(scores("cuda") - scores("reference")).max() < LOGPROB_ERROR
