"""Every family's quantized layouts, against transformers with the dequantized weights."""

import numpy as np
import pytest

from checkpoints import tiny, transformers_logits
from families import OTHERS
from forward import IDS, info, logits, worst_error
from layouts import converted, dequantized, fused, in_blocks, laid_out, out_of_blocks
from oracles import remembered
from serving import serve

TOLERANCE = 1e-3
FUSED = ["qwen3_5_moe", "qwen3_5_moe_text", "qwen3_vl_moe"]
NOT_IN_MLX_LM = ["glm46v", "glm4v", "glm4v_moe", "gpt_oss", "llama4_text", "qwen3_omni_moe"]


def assert_has_the_values_of(folder, floats):
    assert worst_error(logits(folder), remembered(transformers_logits, floats, IDS)) < TOLERANCE
    assert info(folder)["parameters"] == info(floats)["parameters"]


@pytest.mark.parametrize("name", OTHERS)
def test_mlx_form(name):
    source = tiny(**OTHERS[name])
    quantize = laid_out if name in NOT_IN_MLX_LM else converted
    folder = quantize(fused(source) if name in FUSED else source)
    assert "4-bit affine" in info(folder)["format"]
    assert_has_the_values_of(folder, dequantized(source, folder))


@pytest.mark.parametrize("name", FUSED)
def test_fused_experts_as_published(name):
    source = tiny(**OTHERS[name])
    assert_has_the_values_of(fused(source), source)


def test_gpt_oss_as_published():
    folder = in_blocks(tiny(**OTHERS["gpt_oss"]))
    assert info(folder)["format"] == "mostly mxfp4" and info(folder) == info(folder, "config")
    assert_has_the_values_of(folder, out_of_blocks(folder))


def test_gpt_oss_as_mlx_lm_converts_it():
    """The experts stay mxfp4, and the rest is rounded."""
    published = in_blocks(tiny(**OTHERS["gpt_oss"]))
    folder = converted(published)
    assert_has_the_values_of(folder, dequantized(out_of_blocks(published), folder))
    assert np.array_equal(logits(published, quantize=4), logits(folder))


def test_an_image_is_refused_if_the_checkpoint_lacks_its_processor():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with serve(tiny(**OTHERS["qwen3_vl"])) as server:
        messages = [{"role": "user", "content": [{"type": "text", "text": "What?"}, image]}]
        refusal = server.refusal("/v1/chat/completions", messages=messages)
    assert "only text: it has no preprocessor_config.json" in refusal.message
