"""Whole models with adapters on the card, against the reference."""

import numpy as np
import pytest

from adapters import plain_adapter
from checkpoints import tiny
from families import MODELS, with_every_expert
from forward import IDS, log_softmax, logits, shown
from gpus import LOGPROB_ERROR, assert_close


def with_adapters(name, tmp_path):
    folder = tiny(**with_every_expert(MODELS[name]))
    loras = [plain_adapter(folder, tmp_path / str(rank), rank, rank) for rank in (4, 19)]
    return folder, ",".join(map(str, loras))


@pytest.mark.parametrize("name", ["llama-odd", "gemma4_text", "glm4_moe_lite", "qwen3_next"])
def test_family(name, tmp_path):
    folder, loras = with_adapters(name, tmp_path)
    assert_close(folder, "cuda", ids=IDS[:80], lora=loras, pick=2)


@pytest.mark.parametrize("pick, chunk, mates", [(0, 1, 0), (0, 1, 4), (1, 1, 0), (2, 9, 12)])
def test_graphs(pick, chunk, mates, tmp_path):
    """Steps that return no logits replay a graph, with the adapters' launches or without."""
    folder, loras = with_adapters("qwen3", tmp_path)
    settings = {"lora": loras, "pick": pick}
    found = shown(folder, IDS, device="cuda", show="top", chunk=chunk, mates=mates, **settings)
    top = np.frombuffer(found, [("token", "i4"), ("value", "f4")]).reshape(len(IDS), -1)
    expected = np.take_along_axis(log_softmax(logits(folder, **settings)), top["token"], 1)
    assert np.abs(top["value"] - expected).max() < LOGPROB_ERROR
