"""Each family that hears, from a file of sound to log-probabilities, against transformers."""

import json

import numpy as np
import pytest

from forward import IDS
from hearing import HEARERS, LENGTHS, answers, distance, features, hearing, messages
from library import library
from support import slow_but_for
from test_vision_models import SCORED, likeliest

NAMES = slow_but_for(HEARERS, ["qwen3_omni_moe", "gemma4"])


@pytest.mark.parametrize(("device", "limit"), [("reference", 3e-5), ("cpu", 5e-3)])
@pytest.mark.parametrize("name", NAMES)
def test_features_are_transformers(name, device, limit, tmp_path):
    found = features(hearing(name), device, LENGTHS, tmp_path)
    worst = [distance(it, answers(name)[str(n)]) for it, n in zip(found, LENGTHS, strict=True)]
    assert max(worst) < limit


def scored_error(model, device, expected, **options):
    """The prompt is cut into chunks, which it shares with a request that has only text."""
    with library(model, device=device, threads=2, max_num_batched_tokens=24, **options) as api:
        requests = [{"messages": json.dumps(messages())}, {"tokens": IDS}]
        heard, _ = api.together([SCORED | it | {"max_tokens": 1} for it in requests])
    events = heard.of("prompt_token")
    assert [event.token for event in events] == expected["ids"][1:].tolist()
    got, truth = likeliest(events + heard.of("token"), expected["logits"])
    return np.abs(got - truth).max()


@pytest.mark.parametrize(("device", "limit"), [("reference", 1e-4), ("cpu", 1e-2)])
@pytest.mark.parametrize("name", NAMES)
def test_log_probabilities_are_transformers(name, device, limit):
    assert scored_error(hearing(name), device, answers(name)) < limit
