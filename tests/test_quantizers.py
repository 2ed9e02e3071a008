"""Checkpoints from other quantizers: their values, their settings, and what is refused."""

import json
import re
import struct

import numpy as np
import pytest

from checkpoints import (
    edited,
    read_config,
    read_safetensors,
    tiny,
    transformers_logits,
    write_safetensors,
)
from forward import IDS, Limit, assert_within, info, logits, refusal, run_driver, worst_error
from layouts import WEIGHTS
from oracles import remembered
from quantizers import AWQ, CASES, COVERING, FAMILIES, MAKERS, packed, unpacked
from support import INGLE, attempt, output, slow_but_for

TOLERANCE = 3e-4  # the most that is measured is 5e-5
CPU_LIMIT = Limit(0.002, 0.01)
CPU_FP8_LIMIT = Limit(1e-6, 4e-6)  # its inputs stay floats
UP = "model.layers.1.mlp.up_proj"
EVERY_CASE = slow_but_for(list(CASES), CASES.keys() - FAMILIES.keys())


@pytest.mark.parametrize("name", EVERY_CASE)
def test_against_transformers(name):
    expected = remembered(transformers_logits, unpacked(name), IDS[:32])
    assert worst_error(logits(packed(name), IDS[:32]), expected) < TOLERANCE


@pytest.mark.parametrize("name", COVERING)
def test_cpu(name, tmp_path):
    config = read_config(packed(name))
    text = config.get("text_config", config)
    for key in ["num_experts", "num_local_experts", "n_routed_experts"]:
        if text.get(key):  # so that rounding cannot choose other experts
            text["num_experts_per_tok"] = text[key]
    folder, ids = edited(packed(name), tmp_path, config), IDS[:32]
    got = logits(folder, ids, device="cpu", threads=1)
    limit = CPU_FP8_LIMIT if name.startswith(("fp8", "floats")) else CPU_LIMIT
    assert_within(limit, got, logits(folder, ids))
    assert np.array_equal(got, logits(folder, ids, device="cpu", threads=3, chunk=5, mapped=1))


# ---- Formats and sizes ---------------------------------------------------------------------------


@pytest.mark.parametrize(
    "name, words",
    [
        ("fp8", "FP8, mostly fp8, groups of 128"),
        ("int4", "compressed-tensors, mostly 4-bit symmetric, groups of 64"),
        ("w8a8", "compressed-tensors, mostly 8-bit symmetric, groups of 128"),
        ("mxfp4", "compressed-tensors, mostly mxfp4"),
        ("modelopt", "ModelOpt, mostly scaled-nvfp4"),
        ("awq", "AWQ, mostly 4-bit affine, groups of 64"),
        ("gptq", "GPTQ, mostly 4-bit symmetric, groups of 128"),
        ("gptq-3", "GPTQ, mostly 3-bit affine, groups of 32"),
        ("auto-round-awq", "AutoRound, mostly 4-bit symmetric, groups of 64"),
        ("modelopt-llama4_text-fused", "ModelOpt, mostly scaled-nvfp4"),
        ("fp8-oblong-qwen3_vl_moe-fused", "FP8, mostly fp8, groups of 64"),
    ],
)
def test_weights_stay_quantized(name, words):
    assert info(packed(name))["format"] == words
    assert words in output(INGLE, "inspect", "--model", packed(name), "--device", "reference")


@pytest.mark.parametrize("name", [case for case in EVERY_CASE if "unlike" not in case.values[0]])
def test_size_from_the_config_alone(name):
    guessed, found = info(packed(name), show="config"), info(packed(name))
    assert guessed["weight_bytes"] == pytest.approx(found["weight_bytes"], rel=0.03)


# ---- Settings ------------------------------------------------------------------------------------


def with_settings(name, folder, **changes):
    settings = MAKERS[CASES[name].maker].settings | changes
    return edited(packed(name), folder, quantization_config=settings)


def assert_same(folder, name):
    assert np.array_equal(logits(folder, IDS[:4]), logits(packed(name), IDS[:4]))


def assert_refused(folder, *words, **settings):
    message = refusal(folder, **settings)
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    "name, file, settings",
    [
        ("gptq-desc_act", "quantize_config", {"bits": 4, "group_size": 32, "desc_act": True}),
        ("awq", "quant_config", {"w_bit": 4, "q_group_size": 64, "zero_point": True}),
        (
            "modelopt",
            "hf_quant_config",
            {"quantization": {"quant_algo": "NVFP4", "group_size": 16}},
        ),
    ],
)
def test_settings_in_a_file_of_their_own(name, file, settings, tmp_path):
    edited(packed(name), tmp_path, without=["quantization_config"])
    assert_refused(tmp_path, "proj")
    (tmp_path / f"{file}.json").write_text(json.dumps(settings))
    assert_same(tmp_path, name)
    assert info(tmp_path, show="config")["format"].split()[0] == info(tmp_path)["format"].split()[0]


def test_as_autogptq_saves(tmp_path):
    with_settings("gptq-2", tmp_path, checkpoint_format=None)
    (tmp_path / "quantize_config.json").write_text(json.dumps(MAKERS["gptq-2"].settings))
    (tmp_path / WEIGHTS).rename(tmp_path / "gptq_model-2bit-32g.safetensors")
    assert_same(tmp_path, "gptq-2")


def test_settings_under_other_keys(tmp_path):
    config = read_config(packed("int4"))
    config["compression_config"] = config.pop("quantization_config")
    assert_same(edited(packed("int4"), tmp_path / "older", config), "int4")
    config = read_config(packed(name := "awq-experts-qwen3_5_moe-modules"))
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    assert_same(edited(packed(name), tmp_path / "inner", config), name)


def test_settings_that_are_left_to_their_defaults(tmp_path):
    groups = {"all": {"targets": ["Linear"], "weights": {"num_bits": 4}}}
    assert_same(with_settings("int4-rows", tmp_path / "rows", config_groups=groups), "int4-rows")
    for name in ["fp8", "gptq"]:
        edited(packed(name), tmp_path / name, quantization_config={"quant_method": name})
        assert_same(tmp_path / name, name)


def test_floats_whose_config_still_names_a_quantizer(tmp_path):
    edited(tiny(), tmp_path, quantization_config=AWQ)
    assert info(tmp_path)["format"] == "f32"
    assert np.array_equal(logits(tmp_path, quantize=8), logits(tiny(), quantize=8))


def test_modelopt_that_quantized_only_the_kv_cache(tmp_path):
    settings = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (edited(tiny(), tmp_path) / "hf_quant_config.json").write_text(json.dumps(settings))
    assert info(tmp_path)["format"] == info(tmp_path, show="config")["format"] == "f32"


def test_a_packed_head_is_never_taken_for_tied(tmp_path):
    edited(packed("gptq-dynamic"), tmp_path, tie_word_embeddings=True)
    assert_same(tmp_path, "gptq-dynamic")


def transforms(*places):
    return {"config_groups": {"R1": {"apply": [{"location": place} for place in places]}}}


def test_settings_that_leave_the_result_alone(tmp_path):
    sparsity = {"format": "dense", "sparsity_structure": "2:4"}
    folded = transforms("weight_input", "weight_output")
    with_settings("int4", tmp_path, sparsity_config=sparsity, transform_config=folded)
    assert_same(tmp_path, "int4")


@pytest.mark.parametrize(
    "name, changes, word",
    [
        ("awq", {"version": "gemv"}, "gemv"),
        ("awq", {"version": "marlin"}, "marlin"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("awq", {"bits": 8}, '"bits": 8'),
        ("gptq", {"bits": 5}, '"bits": 5'),
        ("gptq", {"dynamic": {"up": {"bits": 7}}}, '"bits": 7'),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"format": "gptq_p"}, "gptq_p"),
        ("gptq", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype"),
        ("gptq", {"adapter": {"name": "lora"}}, "adapter"),
        ("gptq", {"group_size": -2}, "group_size"),
        ("gptq", {"dynamic": {str(i): {"group_size": i} for i in range(1, 18)}}, "16 sizes"),
        ("fp8", {"fmt": "e5m2"}, "e5m2"),
        ("fp8", {"weight_block_size": [128]}, "weight_block_size"),
        ("int4", {"format": "marlin-24"}, "marlin-24"),
        ("int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("int4", {"transform_config": transforms("weight_input", "input")}, "transform_config"),
        ("int4", {"transform_config": transforms()}, "transform_config"),
        ("modelopt", {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ("modelopt", {"quantized_layers": {UP: {"quant_algo": "W4A16_AWQ"}}}, "W4A16_AWQ"),
        ("auto-round", {"data_type": "mx_int"}, "mx_int"),
        ("auto-round", {"packing_format": "auto_round:fake"}, "auto_round:fake"),
        ("auto-round", {"rotation_config": {"block_size": 32}}, "rotation_config"),
    ],
)
def test_refused_before_any_weights_are_there(name, changes, word, tmp_path):
    with_settings(name, tmp_path, **changes)
    done = run_driver(tmp_path, show="config")
    assert done.returncode == 1 and word in done.stderr, done.stderr


# ---- Tensors -------------------------------------------------------------------------------------


def changed(name, folder, tensor, change):
    """`change` takes a tensor's type, shape and bytes, and returns others, or None to drop it."""
    edited(packed(name), folder)
    header, data = read_safetensors(folder / WEIGHTS)
    entry = header.pop(tensor, {"dtype": "", "shape": [], "data_offsets": [0, 0]})
    if result := change(entry["dtype"], entry["shape"], data[slice(*entry["data_offsets"])]):
        span = [len(data), len(data := data + result[2])]
        header[tensor] = {"dtype": result[0], "shape": result[1], "data_offsets": span}
    write_safetensors(folder / WEIGHTS, header, data, misalign=1)
    return folder


def dropped(*_):
    return None


def retyped(kind):
    return lambda _, shape, data: (kind, shape, data)


def halved(axis):
    def change(kind, shape, data):
        shape[axis] //= 2
        return kind, shape, data[: len(data) // 2]

    return change


def ending_with(layout, value):
    end = struct.pack(f"<{layout}", value)
    return lambda kind, shape, data: (kind, shape, data[: -len(end)] + end)


def filled(kind, shape, layout, value):
    return lambda *_: (kind, shape, struct.pack(f"<{layout}", value) * int(np.prod(shape)))


def one_group_larger(kind, shape, data):
    groups = np.frombuffer(data, np.int32).copy()
    groups[0] = (groups[0] + 1) % 4
    return kind, shape, groups.tobytes()


@pytest.mark.parametrize(
    "name, suffix, change, word",
    [
        ("fp8", "weight", retyped("F8_E5M2"), "F8_E5M2"),
        ("fp8", "weight", filled("BF16", [192, 128], "H", 0), "BF16"),
        ("fp8", "weight", halved(1), "[192, 64]"),
        ("fp8", "weight_scale_inv", dropped, "weight_scale"),
        ("fp8", "weight_scale_inv", halved(0), "[1, 1]"),
        ("fp8", "weight_scale_inv", retyped("I32"), "I32"),
        ("fp8", "weight_scale_inv", ending_with("f", np.nan), "NaN"),
        ("fp8", "weight_scale", filled("F32", [2, 1], "f", 1), "weight_scale_inv"),
        ("fp8", "pre_quant_scale", filled("F32", [128], "f", 1), "pre_quant_scale"),
        ("fp8", "input_quantizer._pre_quant_scale", filled("F32", [1], "f", 1), "pre_quant_scale"),
        ("fp8", "weight_zero_point", filled("F8_E4M3", [2, 1], "B", 1), "zero point"),
        ("fp8", "qweight", filled("I32", [16, 192], "i", 0), "FP8"),
        ("fp8-e8m0", "scale", ending_with("B", 255), "NaN"),
        ("int4", "weight_packed", halved(1), "[192, 8]"),
        ("int4", "weight_scale", halved(1), "[192, 1]"),
        ("int4", "weight_scale", ending_with("H", 0xFF80), "infinite"),
        ("int4", "weight_shape", ending_with("q", 120), "[192, 128]"),
        ("int4", "bitmask", filled("U8", [192, 16], "B", 1), "bitmask"),
        ("int4-zeros", "weight_zero_point", dropped, "weight_zero_point"),
        ("int4-zeros", "weight_zero_point", halved(0), "[12, 4]"),
        ("int4-zeros", "weight_zero_point", filled("I8", [192, 2], "b", 0), "[192, 2]"),
        ("int4-actorder", "weight_g_idx", dropped, "g_idx"),
        ("nvfp4", "weight_global_scale", dropped, "weight_global_scale"),
        ("nvfp4", "weight_global_scale", ending_with("f", 0), "divisor"),
        ("nvfp4", "weight_global_scale", filled("F32", [3], "f", 1), "[3]"),
        ("nvfp4", "weight_scale", ending_with("B", 0x7F), "NaN"),
        ("nvfp4", "weight_scale", filled("F16", [192, 8], "e", 1), "F16"),
        ("awq", "qweight", halved(1), "[128, 12]"),
        ("awq", "qzeros", dropped, "qzeros"),
        ("awq", "qzeros", retyped("F32"), "F32"),
        ("awq", "scales", halved(0), "[1, 192]"),
        ("awq", "scales", halved(1), "[2, 96]"),
        ("awq", "scales", ending_with("e", np.inf), "infinite"),
        ("gptq", "qweight", halved(0), "[8, 192]"),
        ("gptq", "qzeros", halved(1), "[1, 12]"),
        ("gptq-desc_act", "g_idx", dropped, "g_idx"),
        ("gptq-desc_act", "g_idx", halved(0), "[64]"),
        ("gptq-desc_act", "g_idx", ending_with("i", 4), "group 4"),
        ("gptq-desc_act", "g_idx", ending_with("i", -1), "group -1"),
        ("gptq-desc_act", "g_idx", one_group_larger, "more than 32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tensor(name, suffix, change, word, tmp_path):
    assert_refused(changed(name, tmp_path, f"{UP}.{suffix}", change), UP, word)


@pytest.mark.parametrize(
    "name, suffix, change",
    [
        ("int4", "weight_zero_point", filled("I8", [192, 2], "b", 0)),
        ("int4", "weight_g_idx", filled("I32", [128], "i", -1)),
        ("floats", "weight_zero_point", filled("F8_E4M3", [192, 1], "B", 0)),
        ("fbgemm", "input_scale_ub", filled("F32", [1], "f", 1200)),
        ("fbgemm", "weight_scale", lambda kind, shape, data: (kind, shape[:1], data)),
        ("auto-round-awq", "qzeros", dropped),
    ],
)
def test_tensors_that_mean_the_same(name, suffix, change, tmp_path):
    assert_same(changed(name, tmp_path, f"{UP}.{suffix}", change), name)
    assert info(tmp_path)["weight_bytes"] == info(packed(name))["weight_bytes"]


def test_one_scale_for_a_whole_stack(tmp_path):
    name = "modelopt-llama4_text-fused"
    tensor = "model.layers.0.feed_forward.experts.down_proj_weight_scale_2"
    each, shared = (
        logits(changed(name, tmp_path / str(shape), tensor, filled("F32", shape, "f", 1e-4)))
        for shape in [[4], []]
    )
    assert np.array_equal(each, shared)


def test_one_scale_for_each_half_of_a_fused_module(tmp_path):
    name, tensor = "fp8-tensor-glm4-modules", "model.layers.1.mlp.gate_up_proj.weight_scale_inv"

    def with_scales(count):
        scales = np.repeat(np.float32([1e-3, 2e-4]), count // 2).tobytes()
        folder = changed(name, tmp_path / str(count), tensor, lambda *_: ("F32", [count], scales))
        return logits(folder, IDS[:4])

    assert np.array_equal(with_scales(2), with_scales(384))


def test_zero_points_are_heeded_though_the_config_says_symmetric(tmp_path):
    assert_same(with_settings("gptq-desc_act", tmp_path, sym=True), "gptq-desc_act")


def test_gptqmodel_stores_a_zero_point_of_0_as_the_largest_code(tmp_path):
    """In version 1. Other writers never store that code, and other readers take it for one more."""
    changed("gptq-2", tmp_path / "2", f"{UP}.qzeros", filled("I32", [4, 12], "i", 0))
    settings = MAKERS["gptq-2"].settings | {"checkpoint_format": "gptq"}
    header, data = read_safetensors(tmp_path / "2" / WEIGHTS)
    data = np.frombuffer(data, np.uint8).copy()
    for name, entry in header.items():
        if name.endswith("qzeros"):
            zeros = data[slice(*entry["data_offsets"])]
            zeros[:] = sum(((zeros >> shift) + 3 & 3) << shift for shift in range(0, 8, 2))
    meta = {"meta": {"quantizer": ["gptqmodel:4.2.0"]}}
    for more, is_same in [(meta, True), ({}, False)]:
        folder = edited(tmp_path / "2", tmp_path / "1", quantization_config=settings | more)
        write_safetensors(folder / WEIGHTS, header, data.tobytes())
        assert np.array_equal(logits(folder, IDS[:4]), logits(tmp_path / "2", IDS[:4])) == is_same


def test_experts_that_agree_on_an_order_stay_quantized(tmp_path):
    """As they do if each was calibrated on every token. Their downs never agree."""
    from safetensors.numpy import load_file, save_file

    name = "gptq-desc_act-glm4_moe_lite-modules"
    codes, floats = load_file(packed(name) / WEIGHTS), load_file(unpacked(name) / WEIGHTS)
    shifts = np.arange(0, 32, 4)
    for key in [key for key in codes if re.search(r"\.experts\.\d+\.(gate|up)_proj.g_idx", key)]:
        module = key.removesuffix("g_idx")
        groups = codes[key] = codes[re.sub(r"\d+\.\w+\.g_idx", "0.gate_proj.g_idx", key)].copy()
        levels = (codes[module + "qweight"][:, None] >> shifts[:, None] & 15).reshape(
            len(groups), -1
        )
        zeros = (codes[module + "qzeros"][..., None] >> shifts & 15).reshape(-1, levels.shape[1])
        values = (levels - zeros[groups] - 1) * codes[module + "scales"][groups]
        floats[module + "weight"] = np.ascontiguousarray(values.T, np.float32)
    for tensors, source in (codes, packed(name)), (floats, unpacked(name)):
        folder = edited(source, tmp_path / source.name)
        (folder / WEIGHTS).unlink()
        save_file(tensors, folder / WEIGHTS)
    agreeing, expected = tmp_path / "packed", logits(tmp_path / "unpacked", IDS[:8])
    assert worst_error(logits(agreeing, IDS[:8]), expected) < TOLERANCE
    assert_within(CPU_LIMIT, logits(agreeing, IDS[:8], device="cpu", threads=2), expected)
    routed = sum(values.nbytes for key, values in floats.items() if ".experts." in key)
    saved = info(packed(name))["weight_bytes"] - info(agreeing)["weight_bytes"]
    assert saved == routed * (32 - 6) // 32  # with a scale and a bias for each 32


@pytest.mark.parametrize("name", ["gptq-desc_act-glm4_moe_lite-modules", "int4-gpt_oss-modules"])
def test_running_out_of_memory(name):
    for count in range(0, 1000, 3):
        done = run_driver(packed(name), show="info", fail=count)
        if done.returncode == 0:
            break
        assert "memory" in done.stderr
    assert count > 20


# ---- Quantizing again ----------------------------------------------------------------------------


def as_bf16(name, folder):
    """The float checkpoint that 8 bits are decoded to before they are rounded again."""
    edited(unpacked(name), folder)
    codes = read_safetensors(packed(name) / WEIGHTS)[0]
    header, data = read_safetensors(folder / WEIGHTS)
    for key, entry in header.items():
        if codes[key]["dtype"] != "F32":
            bits = np.frombuffer(data[slice(*entry["data_offsets"])], np.uint32)
            halves = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
            span = [len(data), len(data := data + halves.tobytes())]
            entry |= {"dtype": "BF16", "data_offsets": span}
    write_safetensors(folder / WEIGHTS, header, data)
    return folder


@pytest.mark.parametrize("name", ["fp8", "w8a8", "fbgemm-llama4_text-fused"])
def test_8_bits_are_quantized_again(name, tmp_path):
    expected = logits(as_bf16(name, tmp_path / "floats"), IDS[:8], quantize=4)
    assert np.array_equal(logits(packed(name), IDS[:8], quantize=4), expected)
    assert "4-bit affine" in info(packed(name), show="config", quantize=4)["format"]
    assert "affine" not in info(packed(name), quantize=8)["format"]
    output(INGLE, "quantize", "--model", packed(name), "--output", tmp_path / "made", "--bits", 4)
    assert np.array_equal(logits(tmp_path / "made", IDS[:8]), expected)
    assert "quant_method" not in (tmp_path / "made/config.json").read_text()


def test_fewer_bits_are_not(tmp_path):
    assert info(packed("gptq"), quantize=4)["format"] == info(packed("gptq"))["format"]
    for bits in [3, 8]:
        assert_refused(packed("awq"), "already quantized to 4 bits, by AWQ", quantize=bits)
    done = attempt(INGLE, "quantize", "--model", packed("awq"), "--output", tmp_path / "made")
    assert done.returncode != 0 and "already quantized to 4 bits" in done.stderr
    assert not list(tmp_path.iterdir())
