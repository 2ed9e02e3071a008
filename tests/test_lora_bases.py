"""PEFT's adapters on GGUF files and on other quantizers' checkpoints."""

import pytest

import gguf_files
import ggufs
from adapters import PEFT_FILE, expected, peft_adapter, plain_adapter
from checkpoints import tiny
from forward import IDS, info, logits, worst_error
from quantizers import packed, unpacked
from support import slow_but_for
from test_lora import BOTH, TOLERANCE, assert_matches, assert_shares_a_batch, merged

# The converter reorders, parts or joins these ones' matrices.
REARRANGED = [
    "llama-biases", "glm4v", "glm4_moe_lite", "qwen3_5_text", "qwen3_next", "gemma4_text",
]  # fmt: skip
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


def test_experts_that_it_leaves_alone_stay_quantized(tmp_path):
    name = ORDERED[2]
    adapter = plain_adapter(unpacked(name), tmp_path, 2)
    adapted = info(packed(name), lora=adapter)["weight_bytes"]
    assert adapted - info(packed(name))["weight_bytes"] < 1.1 * (adapter / PEFT_FILE).stat().st_size


MERGED = [ORDERED[0], "int4-gpt_oss-modules", "nvfp4-qwen3_moe-fused"]


@pytest.mark.parametrize("name", slow_but_for(MERGED, ORDERED[:1]))
def test_merging_into_it(name, tmp_path):
    """The weights are rounded to bf16."""
    adapter = peft_adapter(unpacked(name))
    folder = merged(packed(name), adapter, tmp_path / "merged", "--format", "none")
    error = worst_error(logits(folder)[:8], expected(adapter)[:8])
    print(f"merged: {error:.2g}")
    assert error < 0.1 < worst_error(logits(packed(name))[:8], expected(adapter)[:8]) / 10
