"""PEFT's adapters on GGUF files and on other quantizers' checkpoints."""

import re

import pytest
from safetensors.numpy import load_file, save_file

import gguf_files
import ggufs
from adapters import expected, peft_adapter, plain_adapter
from checkpoints import edited, tiny
from forward import IDS, logits, worst_error
from quantizers import packed, unpacked
from support import slow_but_for
from test_lora import BOTH, TOLERANCE, assert_matches, assert_shares_a_batch, merged

# The converter reorders, parts or joins these ones' matrices.
REARRANGED = [
    "llama-biases", "glm4v", "glm4_moe_lite", "qwen3_5_text", "qwen3_next", "gemma4_text",
]  # fmt: skip
WEIGHTS = "model.safetensors"
ORDERED = ["gptq-desc_act", "gptq-desc_act-glm4-modules", "gptq-desc_act-qwen3_next-modules"]
pytestmark = pytest.mark.filterwarnings("ignore::Warning:peft")


@pytest.mark.parametrize("name", slow_but_for(REARRANGED, ["qwen3_next"]))
def test_a_gguf_file(name):
    path = ggufs.model(name)
    adapter = peft_adapter(ggufs.checkpoint(ggufs.MODELS[name]))
    assert_matches(path, adapter)
    assert_shares_a_batch(path, adapter, adapter)


@pytest.mark.slow
def test_dora_on_every_type_with_columns_out_of_order(tmp_path):
    folder = tiny(**ggufs.wide("qwen3_5_text"))
    path = ggufs.mixed(folder)
    floats = ggufs.dequantized(folder, gguf_files.read(path), tmp_path / "floats")
    adapter = peft_adapter(folder, use_dora=True)
    got = logits(path, IDS[:16], lora=adapter)
    assert worst_error(got, logits(floats, IDS[:16], lora=adapter)) < TOLERANCE
    assert_shares_a_batch(path, adapter, adapter)


@pytest.mark.parametrize("name", slow_but_for([*ORDERED, "fp8-glm4_moe_lite-modules"], ORDERED[:1]))
def test_another_quantizer_s_checkpoint(name):
    adapter = peft_adapter(unpacked(name), use_dora=name in ORDERED)
    assert_matches(packed(name), adapter)
    assert_shares_a_batch(packed(name), adapter, adapter)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["awq-experts-qwen3_5_moe-modules", "int4-gpt_oss-modules", ORDERED[2]]
)
def test_another_quantizer_s_experts(name):
    adapter = peft_adapter(unpacked(name), **BOTH)
    assert_matches(packed(name), adapter)


@pytest.mark.slow
def test_experts_of_every_type(tmp_path):
    folder = tiny(**ggufs.wide("qwen3_moe"))
    path = ggufs.mixed(folder)
    floats = ggufs.dequantized(folder, gguf_files.read(path), tmp_path / "floats")
    adapter = plain_adapter(folder, tmp_path / "adapter", 3, experts=True)
    got = logits(path, IDS[:16], lora=adapter)
    assert worst_error(got, logits(floats, IDS[:16], lora=adapter)) < TOLERANCE
    assert_shares_a_batch(path, adapter, adapter)


def test_experts_that_agree_on_an_order_keep_their_bits_beside_an_adapter(tmp_path):
    name, base = ORDERED[2], tmp_path / "base"
    codes = load_file(packed(name) / WEIGHTS)
    for key in [key for key in codes if re.search(r"\.experts\.\d+\.(gate|up)_proj.g_idx", key)]:
        codes[key] = codes[re.sub(r"\d+\.\w+\.g_idx", "0.gate_proj.g_idx", key)].copy()
    (edited(packed(name), base) / WEIGHTS).unlink()
    save_file(codes, base / WEIGHTS)
    adapter = plain_adapter(unpacked(name), tmp_path / "adapter", 2)
    got = logits(base, IDS[:8], lora=adapter, pick=0, device="cpu")
    assert (got == logits(base, IDS[:8], device="cpu")).all()


MERGED = [ORDERED[0], "int4-gpt_oss-modules", "nvfp4-qwen3_moe-fused"]


@pytest.mark.parametrize("name", slow_but_for(MERGED, ORDERED[:1]))
def test_merging_into_it(name, tmp_path):
    """The weights are rounded to bf16."""
    adapter = peft_adapter(unpacked(name))
    folder = merged(packed(name), adapter, tmp_path / "merged", "--format", "none")
    error = worst_error(logits(folder)[:8], expected(adapter)[:8])
    print(f"merged: {error:.2g}")
    assert error < 0.1 < worst_error(logits(packed(name))[:8], expected(adapter)[:8]) / 10
