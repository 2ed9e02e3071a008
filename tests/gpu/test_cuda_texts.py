"""Embedders and rerankers on the card, against sentence-transformers."""

import pytest

from text_models import NAMES, STORY, TEXTS, distance, embed, error_on, text_model

LIMIT = 4e-3  # from matmuls, keys and values in 16 bits
DEVICES = ["cuda", "cuda:portable"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NAMES)
def test_a_family(name, device):
    assert error_on(name, device) < LIMIT


@pytest.mark.parametrize("name", ["mpnet", "modernbert", "gemma"])
@pytest.mark.parametrize("flags", [[], ["--max-num-batched-tokens", 64]], ids=["packed", "apart"])
def test_many_texts(name, flags):
    texts = [(STORY * 4)[at : at + 1 + at * 7 % 200] for at in range(200)] + TEXTS
    got = embed(text_model(name), texts, "--device", "cuda", *flags)
    assert distance(got, embed(text_model(name), texts, "--device", "cpu")) < LIMIT
