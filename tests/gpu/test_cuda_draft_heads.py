"""Draft heads on the card, where their steps overlap the model's."""

import pytest

from draft_heads import KINDS, assert_like_reference, with_mtp
from families import MODELS, with_every_expert
from gpus import assert_alike, speaker


@pytest.mark.parametrize("device", ["cuda", "cuda:portable"])
@pytest.mark.parametrize("kind", KINDS)
def test_drafts_are_the_references(kind, device):
    assert_like_reference(kind, device, 0.04, chunk=16 if device == "cuda" else 128)


@pytest.mark.parametrize("name", ["qwen3_5_text", "glm4_moe_lite"])
def test_many_clients(name):
    model = with_mtp(speaker(**with_every_expert(MODELS[name])))
    metrics = assert_alike(
        model, "--device", "cuda", "--kv-cache-size", "16MB", clients=2, prompts=2
    )
    assert metrics["ingle_drafted_tokens_total"]
