"""GGUF files from llama.cpp's converter, against transformers on the same weights."""

import math

import numpy as np
import pytest

import gguf_files
import ggufs
from checkpoints import edited, tiny, transformers_logits
from families import COVERING, ORIGINAL, YARN, with_every_expert
from forward import IDS, assert_within, info, logits, worst_error
from gguf_files import Tensor, floats, read
from ggufs import MODELS, checkpoint, converted, dequantized, mixed, wide
from layouts import in_blocks, out_of_blocks
from oracles import remembered
from support import slow_but_for
from test_models import DIVERGENCE_LIMITS, LLAMA3

TOLERANCE = 2e-4  # ten times the most that was measured
FEW = IDS[:24]  # for the wide models, on which the reference is slow
ROPES = {
    "linear": {"rope_type": "linear", "factor": 2.5},
    "llama3": LLAMA3 | {ORIGINAL: 64},
    "yarn": YARN,
    "yarn-betas": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False},
    "yarn-attention-factor": YARN | {"attention_factor": 0.8},
    "yarn-attn-factor": YARN | {"attn_factor": 1 / (0.1 * math.log(4) + 1)},
    "yarn-attn-factor-of-one": YARN | {"attn_factor": 1.0, "extrapolation_factor": 1.0},
}
FUSING = ("--fuse-qkv", "--fuse-gate-up-exps")
ENCODERS = {name: floats([1]) for name in ["v.blk.0.attn_q.weight", "a.conv", "mm.0.weight"]}


def assert_matches(path, folder, ids=IDS):
    got = logits(path, ids)
    expected = remembered(transformers_logits, folder, ids)
    error = worst_error(got, expected[:, : got.shape[1]])  # Gemma 3 loses its unused tokens
    print(f"largest error in log-probability: {error:.2g}")
    assert error < TOLERANCE
    return got


def assert_same(file, path, tmp_path):
    assert np.array_equal(logits(file.write(tmp_path / "sha256-0123")), logits(path))


@pytest.mark.parametrize("name", slow_but_for(MODELS, [*COVERING, "gemma3", "glm4v", "qwen3_next"]))
def test_family(name):
    assert_matches(ggufs.model(name), tiny(**MODELS[name]))
    assert info(ggufs.model(name), show="config") == info(ggufs.model(name))


@pytest.mark.parametrize("name", slow_but_for(ggufs.TYPES, ["Q4_K"]))
def test_type(name, tmp_path):
    folder = tiny(**wide("llama") | {"num_hidden_layers": 1})
    path = mixed(folder, (name,))
    assert info(path)["format"] == name
    assert info(path)["weight_bytes"] < 1.1 * path.stat().st_size
    assert_matches(path, dequantized(folder, read(path), tmp_path), FEW)


@pytest.mark.parametrize("name", slow_but_for(ggufs.MIXED, ["qwen3_5_moe_text"]))
def test_every_type_in_one_file(name, tmp_path):
    folder = tiny(**wide(name))
    path = mixed(folder)
    assert info(path)["format"].startswith("mostly ")
    expected = assert_matches(path, dequantized(folder, read(path), tmp_path), FEW)
    fast = logits(path, FEW, device="cpu")
    assert_within(DIVERGENCE_LIMITS[4], fast, expected)
    assert np.array_equal(logits(path, FEW, device="cpu", mapped=1, chunk=7, threads=2), fast)


@pytest.mark.parametrize(
    "name, tensor",
    [
        ("llama-biases", "blk.0.attn_qkv.bias"),
        ("gemma4_text", "blk.0.attn_qkv.weight"),
        ("glm4v", "blk.0.attn_qkv.weight"),
        ("qwen3_next", "blk.1.ffn_gate_up_exps.weight"),
        ("qwen3_5_moe_text", "blk.1.attn_qkv.weight"),
    ],
)
def test_fused_tensors(name, tensor):
    assert tensor in read(ggufs.model(name, *FUSING)).tensors
    assert np.array_equal(logits(ggufs.model(name, *FUSING)), logits(ggufs.model(name)))


@pytest.mark.parametrize("name", ROPES)
def test_rope(name, tmp_path):
    rope = ROPES[name] | {"rope_theta": 50000.0}
    folder = edited(tiny("llama"), tmp_path / "model", rope_parameters=rope)
    ggufs.convert(folder, tmp_path / "model.gguf")
    assert_matches(tmp_path / "model.gguf", folder)


def test_gemma3_27b_is_known_by_its_layers():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "num_hidden_layers": 62}
    folder = tiny(**MODELS["gemma3_text"] | sizes | {"query_pre_attn_scalar": 32 // 4})
    assert_matches(converted(folder), folder)


def test_llama4_maverick_is_known_by_its_experts():
    sizes = {"num_hidden_layers": 1, "intermediate_size": 8, "num_local_experts": 128}
    folder = tiny(**MODELS["llama4_text"] | sizes | {"use_qk_norm": False})
    assert_matches(converted(folder), folder)


@pytest.mark.parametrize(
    "name, stored, keys",
    [
        ("mistral", {"sliding_window": 20}, {".attention.sliding_window": 20}),
        ("llama4_text", {"attention_chunk_size": 24}, {".attention.chunk_size": 24}),
        (
            "gemma3_text",
            {"layer_types": ["sliding_attention", "full_attention"] * 3},
            {".attention.sliding_window_pattern": 2},
        ),
    ],
)
def test_keys_that_other_converters_write(name, stored, keys, tmp_path):
    path = read(ggufs.model(name)).changed(keys).write(tmp_path / "model.gguf")
    assert_matches(path, tiny(**MODELS[name] | stored))


@pytest.mark.parametrize(
    "name, keys",
    [
        ("llama-ungrouped", ["attention.head_count_kv", "rope.freq_base", "vocab_size"]),
        ("qwen2", ["attention.key_length", "attention.value_length"]),
        ("qwen2_moe", ["expert_feed_forward_length", "expert_shared_feed_forward_length"]),
        ("gemma3", ["rope.freq_base_swa"]),
        ("glm4", ["rope.dimension_count"]),
        ("gpt_oss", ["rope.scaling.yarn_truncate"]),
        ("llama4_text", ["attention.rope_pattern"]),
        ("qwen3_next", ["attention.recurrent_layers"]),
    ],
)
def test_keys_that_older_converters_left_out(name, keys, tmp_path):
    file = read(ggufs.model(name))
    older = file.changed({f".{key}": None for key in keys})
    assert len(older.keys) == len(file.keys) - len(keys)
    assert_same(older, ggufs.model(name), tmp_path)


def original_tensor(name, tensor):
    from safetensors.numpy import load_file

    return load_file(tiny(**MODELS[name]) / "model.safetensors")[tensor]


def test_qwen3_next_as_it_was_first_converted(tmp_path):
    tensors = {}
    for layer in [0, 2]:
        whole = original_tensor(
            "qwen3_next", f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"
        )
        tensors |= {f"blk.{layer}.{part}.weight": None for part in ["attn_qkv", "attn_gate"]}
        tensors[f"blk.{layer}.ssm_in.weight"] = floats(whole)
    path = ggufs.model("qwen3_next")
    assert_same(read(path).changed(tensors=tensors), path, tmp_path)


def test_latent_attention_as_it_was_first_converted(tmp_path):
    tensors = {}
    for layer in range(3):
        whole = original_tensor("glm4_moe_lite", f"model.layers.{layer}.self_attn.kv_b_proj.weight")
        tensors |= {f"blk.{layer}.attn_{part}_b.weight": None for part in "kv"}
        tensors[f"blk.{layer}.attn_kv_b.weight"] = floats(whole)
    keys = {".attention.key_length": 96, ".attention.value_length": 96}
    path = ggufs.model("glm4_moe_lite")
    assert_same(read(path).changed(keys, tensors), path, tmp_path)


def test_layers_that_predict_further_tokens_are_skipped(tmp_path):
    path = ggufs.model("qwen3_5_text")
    keys = {".block_count": 4, ".nextn_predict_layers": 1}
    tensors = {f"blk.3.{name}.weight": floats([1]) for name in ["attn_norm", "nextn.eh_proj"]}
    assert_same(read(path).changed(keys, tensors), path, tmp_path)


def test_first_layers_alone():
    path, folder = ggufs.model("qwen3"), tiny(**MODELS["qwen3"])
    assert np.array_equal(logits(path, layers=1), logits(folder, layers=1))


@pytest.mark.parametrize("name", ["llama", "gemma4_text-experts"])
@pytest.mark.parametrize("kind", ["NVFP4", "F8_E4M3"])
def test_scale_tensors(name, kind, tmp_path):
    import torch

    folder = tiny(**with_every_expert(MODELS[name]))
    file, random = read(converted(folder)), np.random.default_rng(0)
    plain = file.changed()
    for key, tensor in plain.tensors.items():
        if not key.startswith("blk.") or not ggufs.is_quantizable(key, tensor):
            continue
        stem, stack = key.removesuffix("weight"), tensor.shape[:-2] or (1,)
        if kind == "NVFP4":
            file.tensors[key] = ggufs.retyped(tensor, kind, random)
            values = file.tensors[key].floats()
        else:
            codes = torch.tensor(tensor.floats()).to(torch.float8_e4m3fn)
            data = codes.view(torch.uint8).numpy().tobytes()
            file.tensors[key] = Tensor(gguf_files.F8_E4M3, tensor.shape, data)
            values = codes.float().numpy()
        factors = random.uniform(0.5, 1.5, stack).astype(np.float32)
        plain.tensors[key] = floats(
            values * (factors[:, None, None] if values.ndim > 2 else factors)
        )
        if stem + "scale" in file.tensors:  # Gemma's, which the converter multiplies in
            factors = factors * file.tensors[stem + "scale"].floats()
        file.tensors |= {stem + "scale": floats(factors), stem + "input_scale": floats([3])}
    assert_matches(file.write(tmp_path / "a.gguf"), dequantized(folder, plain, tmp_path / "a"))


def test_gpt_oss_as_it_is_published():
    blocks = in_blocks(tiny(**MODELS["gpt_oss"]))
    assert info(converted(blocks))["format"] == "mostly MXFP4"
    assert_matches(converted(blocks), out_of_blocks(blocks))


def test_ollamas_gpt_oss(tmp_path):
    from safetensors.torch import load_file

    blocks = in_blocks(tiny(**MODELS["gpt_oss"]))
    stored = {
        name: it.float().numpy() for name, it in load_file(blocks / "model.safetensors").items()
    }
    words = {"gpt-oss": "gptoss", "attn_output": "attn_out", "post_attention_norm": "ffn_norm"}
    file = read(converted(blocks, "--fuse-qkv")).renamed(words | {"sinks.weight": "sinks"})
    file.tensors = {name: it for name, it in file.tensors.items() if "_exps" not in name}
    for layer in range(3):
        for part in ["gate_up", "down"]:
            old, new = (
                f"model.layers.{layer}.mlp.experts.{part}_proj",
                f"blk.{layer}.ffn_{part}_exps",
            )
            scales, codes = stored[f"{old}_scales"], stored[f"{old}_blocks"]
            data = np.concatenate([scales[..., None], codes], axis=-1).astype(np.uint8).tobytes()
            shape = (*scales.shape[:2], 32 * scales.shape[2])
            file.tensors[f"{new}.weight"] = Tensor(gguf_files.OLLAMA_MXFP4, shape, data)
            file.tensors[f"{new}.bias"] = floats(stored[f"{old}_bias"])
    absent = ["expert_feed_forward_length", "rope.scaling.type", "rope.scaling.yarn_truncate"]
    assert_same(file.changed({f".{key}": None for key in absent}), converted(blocks), tmp_path)


def test_ollamas_gemma3(tmp_path):
    ropes = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    path = converted(tiny(**MODELS["gemma3"] | {"rope_parameters": ropes}))
    file = read(path)
    keys = {key: None for key in file.keys if ".rope." in key or "epsilon" in key}
    long = file.changed(keys | {".context_length": 131072}, ENCODERS)
    assert_same(long, path, tmp_path)
    first = file.changed(keys | {".context_length": 8192, ".vision.block_count": 27}, ENCODERS)
    assert_same(first, path, tmp_path)
    assert info(first.write(tmp_path / "first"))["context"] == 131072
    text_only = {".rope.local.freq_base": 1e4, ".attention.layer_norm_rms_epsilon": 1e-6}
    assert_same(file.changed(keys | text_only | {".context_length": 131072}), path, tmp_path)
    short = {".rope.global.freq_base": 1e6, ".rope.local.freq_base": 1e4}
    short[".final_logit_softcapping"] = 30.0
    assert_same(file.changed(keys | short), ggufs.model("gemma3"), tmp_path)


@pytest.mark.parametrize(
    "name, words, keys",
    [
        (
            "qwen3_5_moe",
            {"ssm_dt.bias": "ssm_dt"},
            {
                ".attention.head_count_kv": [0, 2, 0],
                ".rope.dimension_sections": [4, 2, 2],
                ".ssm.v_head_reordered": True,
                ".feed_forward_length": 0,
            },
        ),
        ("qwen2_5_vl", {"qwen2vl": "qwen25vl", "dimension_sections": "mrope_section"}, {}),
        ("gemma4_text-experts", {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}, {}),
        (
            "glm4_moe_lite",
            {"deepseek2": "glm4moelite"},
            {".attention.head_count_kv": 4, ".attention.key_length": 96, ".expert_gating_func": 2},
        ),
        (
            "mistral3",
            {
                "attention.temperature_scale": "rope.scaling_beta",
                "yarn_log_multiplier": "mscale_all_dim",
            },
            {".rope.scaling.beta_fast": 32.0, ".rope.scaling.mscale": 1.0},
        ),
        ("llama", {}, {".rope.scaling.type": "", ".rope.scaling.factor": 0.0}),
    ],
)
def test_ollamas_other_spellings(name, words, keys, tmp_path):
    others = ENCODERS | {"mtp.fc.weight": floats([1])}
    path = ggufs.model(name)
    assert_same(read(path).renamed(words).changed(keys, others), path, tmp_path)


def test_floats_can_be_quantized_as_they_load():
    folder = checkpoint(MODELS["llama"])
    assert np.array_equal(logits(converted(folder), quantize=4), logits(folder, quantize=4))
    assert info(converted(folder), quantize=4)["format"].startswith("4-bit affine")
