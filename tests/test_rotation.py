"""ingle quantize --rotate: the model computes what it did, from other weights."""

import numpy as np
import pytest

from checkpoints import mlx_logits, tiny
from families import MODELS, with_every_expert
from forward import IDS, logits, worst_error
from support import INGLE, attempt, output, slow_but_for

TURNED = ["llama-biases", "llama-odd", "qwen2_moe", "qwen3_next", "glm4_moe_lite", "gpt_oss"]
TURNED += ["glm4_moe", "llama4_text", "mistral", "qwen3_vl"]


def untied(name, **changes):
    settings = {"tie_word_embeddings": False, "dtype": "float32"}
    return tiny(**with_every_expert(MODELS[name]) | settings | changes)


def quantized(model, folder, *flags):
    output(INGLE, "quantize", model, "-o", folder, *flags)
    return folder


@pytest.mark.parametrize("name", slow_but_for(TURNED, ["llama-odd", "qwen2_moe"]))
def test_floats_give_the_same_logits_from_other_weights(name, tmp_path):
    folder = quantized(untied(name), tmp_path / "out", "--rotate", "--format", "none")
    assert worst_error(logits(folder), logits(untied(name))) < 1e-3
    got, before = (logits(model, show="hidden") for model in (folder, untied(name)))
    assert np.abs(got - before).mean() > 0.5 * np.abs(before).mean()
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.slow
def test_mlx_agrees_on_a_calibrated_copy(tmp_path):
    (tmp_path / "text").write_text("The tide came in over the rocks. " * 30)
    flags = ["--rotate", "--calibration", tmp_path / "text"]
    folder = quantized(untied("qwen3"), tmp_path / "out", *flags)
    assert worst_error(logits(folder), mlx_logits(folder, IDS)) < 1e-3


@pytest.mark.parametrize(
    "name, changes, form, cause",
    [
        ("llama", {"tie_word_embeddings": True}, "none", "its head is tied"),
        ("glm4", {}, "none", "it norms what each layer adds"),
        ("llama", {}, "affine", "makes plain rounding worse"),
    ],
)
def test_refusals(name, changes, form, cause, tmp_path):
    flags = ["-o", tmp_path / "out", "--rotate", "--format", form]
    done = attempt(INGLE, "quantize", untied(name, **changes), *flags)
    assert done.returncode != 0 and cause in done.stderr
    assert list(tmp_path.iterdir()) == []
