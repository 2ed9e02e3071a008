"""The reference device against transformers and MLX, and the fast device against the reference."""

import functools
import zlib
from pydoc_data.topics import topics

import numpy as np
import pytest

from checkpoints import (
    edited,
    mlx_copy,
    mlx_logits,
    older_spelling,
    read_config,
    tiny,
    transformers_logits,
)
from families import ALTERNATING, COVERING, MODELS, ORIGINAL, YARN, with_every_expert
from forward import (
    IDS,
    Limit,
    assert_within,
    clear_of_ties,
    info,
    logits,
    refusal,
    shown,
    worst_error,
)
from oracles import remembered
from support import driver, output, real_model, slow_but_for

TOLERANCE = 1e-3
# Of the CPU, by the weights' bits; 0: floats.
DIVERGENCE_LIMITS = {0: Limit(1e-5, 2e-4), 8: Limit(0.004, 0.1), 4: Limit(0.008, 0.1)}
WIDTH_LIMIT = Limit(0.002, 0.01)  # on the plainest families
REAL_LIMITS = {0: Limit(3e-6, 8e-5), 8: Limit(0.004, 0.06), 4: Limit(0.008, 0.25)}
INT8_CACHE_LIMITS = {0: Limit(0.002, 0.04), 4: Limit(0.01, 0.25)}  # on real weights
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPES = {
    "default": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 2.5},
    "llama3": LLAMA3 | {ORIGINAL: 64},
    "yarn": YARN,
    "yarn-whole-context": {"rope_type": "yarn", "factor": 3.0},
    "yarn-betas": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False},
    "yarn-mscale": YARN | {"mscale": 1.5, "mscale_all_dim": 0.5},
    "yarn-attention-factor": YARN | {"attention_factor": 0.8},
}
WIDTHS = [2, 3, 4, 5, 6, 8]
FLOAT_MODES = {"mxfp4": (4, 32), "mxfp8": (8, 32), "nvfp4": (4, 16)}
GROUP_TYPES = {32: "float16", 64: "bfloat16", 128: "float32"}
OVERRIDES = {
    "model.embed_tokens": {"bits": 8, "group_size": 32},
    "model.layers.0.self_attn.v_proj": {"bits": 6, "group_size": 64},
    "model.layers.1.self_attn.k_proj": False,
    "model.layers.1.mlp.up_proj": {"bits": 3, "group_size": 128},
    "model.layers.2.mlp.gate_proj": False,
    "lm_head": {"bits": 5, "group_size": 64},
}


def assert_matches_transformers(folder, ids=IDS):
    assert (
        worst_error(logits(folder, ids), remembered(transformers_logits, folder, ids)) < TOLERANCE
    )


@functools.cache
def real_ids():
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(real_model() / "tokenizer.json"))
    return tokenizer.encode(" ".join(topics["objects"].split())).ids[:192]


@functools.cache
def real_logits(bits):
    return logits(real_model(), real_ids(), quantize=bits)


@pytest.mark.parametrize("name", MODELS)
def test_family(name):
    assert_matches_transformers(tiny(**MODELS[name]))


def test_the_covering_models_have_every_op_option_and_fusion():
    forms = {name: output(driver("ops_driver"), tiny(**MODELS[name])) for name in MODELS}
    covered = {line for name in COVERING for line in forms[name].splitlines()}
    assert len(covered) > 50
    left_out = {line: name for name in MODELS for line in set(forms[name].splitlines()) - covered}
    assert not left_out


@pytest.mark.slow
def test_real_weights():
    error = worst_error(real_logits(0), transformers_logits(real_model(), real_ids()))
    print(f"largest error in log-probability: {error:.2g}")
    assert error < TOLERANCE


@pytest.mark.parametrize("name", ROPES)
def test_rope_in_each_spelling(name, tmp_path):
    rope = ROPES[name] | {"rope_theta": 50000.0}
    newer = edited(tiny("llama"), tmp_path / "newer", rope_parameters=rope)
    assert_matches_transformers(newer)

    config = older_spelling(read_config(newer))
    assert np.array_equal(logits(edited(newer, tmp_path / "older", config)), logits(newer))
    if scaling := config["rope_scaling"]:
        scaling["type"] = scaling.pop("rope_type")
        assert np.array_equal(logits(edited(newer, tmp_path / "oldest", config)), logits(newer))


def test_rope_stays_exact_far_into_the_context(tmp_path):
    folder = edited(tiny(**MODELS["qwen3-one-layer"]), tmp_path, rope_parameters=YARN)
    assert_matches_transformers(folder, IDS * 20)


@pytest.mark.parametrize(
    "rope, context",
    [
        (ROPES["llama3"], 2048),
        (YARN | {ORIGINAL: 2048}, 8192),
        (YARN | {ORIGINAL: 256}, 2048),
        (ROPES["yarn-whole-context"], 6144),
    ],
)
def test_context(rope, context, tmp_path):
    assert info(edited(tiny("llama"), tmp_path, rope_parameters=rope))["context"] == context


@pytest.mark.parametrize(
    "name, changes",
    [
        ("mistral", {"sliding_window": None}),
        ("mistral", {"sliding_window": 1}),
        ("mistral", {"layer_types": ALTERNATING}),
        ("llama", {"sliding_window": 20}),
        ("qwen2-late-windows", {"layer_types": None, "max_window_layers": 1}),
        ("qwen2-late-windows", {"layer_types": None, "use_sliding_window": False}),
        ("qwen3-alternating", {"layer_types": None, "max_window_layers": 0}),
    ],
)
def test_sliding_window(name, changes, tmp_path):
    assert_matches_transformers(edited(tiny(**MODELS[name]), tmp_path, **changes))


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_keys_that_are_left_out_take_the_defaults_of_transformers(family, tmp_path):
    from transformers import AutoConfig

    AutoConfig.for_model(family).save_pretrained(tmp_path / "full")
    bare = edited(tmp_path / "full", tmp_path / "bare", {"model_type": family})
    assert info(bare, "config") == info(tmp_path / "full", "config")

    keys = ["rope_parameters", "rms_norm_eps", "hidden_act", "attention_bias", "sliding_window"]
    assert_matches_transformers(edited(tiny(family), tmp_path / "tiny", without=keys))


@pytest.mark.parametrize("number", [0, 4])
def test_llama4_takes_a_number_for_its_temperature_switch(number, tmp_path):
    source = tiny(**MODELS["llama4_text"])
    said = edited(source, tmp_path / "switch", attn_temperature_tuning=bool(number))
    got = logits(edited(source, tmp_path / "number", attn_temperature_tuning=number))
    assert worst_error(got, remembered(transformers_logits, said, IDS)) < TOLERANCE


@pytest.mark.parametrize("key", ["num_experts", "top_k_experts", "moe_intermediate_size"])
def test_gemma4_without_an_expert_setting_is_refused_before_any_tensor(key, tmp_path):
    edited(tiny(**MODELS["gemma4_text-experts"]), tmp_path, without=[key], vocab_size=7)
    assert f'"enable_moe_block" is true, but "{key}" is missing' in refusal(tmp_path)


def test_hidden_states():
    import torch
    from transformers import AutoModel

    with torch.no_grad():
        expected = AutoModel.from_pretrained(tiny())(torch.tensor([IDS])).last_hidden_state[0]
    assert np.abs(logits(tiny(), show="hidden", mates=2) - expected.numpy()).max() < TOLERANCE


@pytest.mark.parametrize("group", GROUP_TYPES)
@pytest.mark.parametrize("bits", WIDTHS)
def test_mlx_width(bits, group):
    folder = mlx_copy(tiny("qwen3", GROUP_TYPES[group]), bits, group)
    assert f"{bits}-bit affine, groups of {group}" in info(folder)["format"]
    assert (
        worst_error(logits(folder, IDS[:24]), remembered(mlx_logits, folder, IDS[:24])) < TOLERANCE
    )


@pytest.mark.parametrize(
    "name, overrides", [("llama-biases", OVERRIDES), ("llama-tied-f16", None), ("qwen2", None)]
)
def test_mlx_family(name, overrides):
    folder = mlx_copy(tiny(**MODELS[name]), overrides=overrides)
    assert (
        worst_error(logits(folder, IDS[:24]), remembered(mlx_logits, folder, IDS[:24])) < TOLERANCE
    )


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("bits", WIDTHS)
def test_rounding_equals_mlx(bits, dtype):
    source = tiny("qwen3", dtype)
    expected = shown(mlx_copy(source, bits), show="weights")
    assert b"lm_head" in expected and shown(source, show="weights", quantize=bits) == expected
    assert info(source, quantize=bits) == info(mlx_copy(source, bits))


@pytest.mark.parametrize("mode", FLOAT_MODES)
def test_mlx_float_mode(mode):
    source = tiny("qwen3", "bfloat16")
    folder = mlx_copy(source, *FLOAT_MODES[mode], mode=mode)
    assert info(folder) == info(folder, "config") and info(folder)["format"] == mode
    assert (
        worst_error(logits(folder, IDS[:24]), remembered(mlx_logits, folder, IDS[:24])) < TOLERANCE
    )


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("mode", FLOAT_MODES)
def test_rounding_equals_mlx_in_float_mode(mode, dtype):
    source = tiny("qwen3", dtype)
    expected = shown(mlx_copy(source, *FLOAT_MODES[mode], mode=mode), show="weights")
    assert b"lm_head" in expected and shown(source, show="weights", mode=mode) == expected


@pytest.mark.parametrize("mode", ["affine", *FLOAT_MODES])
def test_rounding_equals_mlx_on_awkward_groups(mode, tmp_path):
    from safetensors.numpy import load_file, save_file

    tensors = load_file(tiny() / "model.safetensors")
    rows, ramp = tensors["lm_head.weight"], np.arange(128) % 31
    awkward = [0, 1, -3, rows[0] * 1e-8, rows[1] * 1e30, abs(rows[2]) + 5, -abs(rows[3]) - 5]
    awkward += [-0.0, rows[4] * (ramp % 3 == 0), rows[5] * (ramp > 15), rows[6] * 10.0**-ramp]
    for at, values in enumerate([*awkward, ramp - 15, ramp / 2, ramp / -2, ramp == 0]):
        rows[10 + at] = values
    folder = edited(tiny(), tmp_path / f"awkward-{zlib.crc32(rows)}")  # mlx_copy caches by name
    save_file(tensors, folder / "model.safetensors")
    expected = shown(mlx_copy(folder, *FLOAT_MODES.get(mode, ()), mode=mode), show="weights")
    assert shown(folder, show="weights", quantize=4, mode=mode) == expected


def test_rounding_leaves_widths_that_groups_do_not_divide():
    source = tiny("llama", intermediate_size=160)
    assert info(source, quantize=4)["format"] == "mostly 4-bit affine, groups of 64"
    assert np.array_equal(logits(source, quantize=4), logits(mlx_copy(source)))


@pytest.mark.slow
def test_rounding_equals_mlx_on_real_weights():
    expected = shown(mlx_copy(real_model()), show="weights")
    assert len(expected) > 70e6 and shown(real_model(), show="weights", quantize=4) == expected


@pytest.mark.parametrize(
    "name, parameters",
    [
        ("qwen3-0.6b", 596_049_920),
        ("qwen3-4b", 4_022_468_096),
        ("qwen3-8b", 8_190_735_360),
        ("llama-3.2-1b", 1_235_814_400),
        ("llama-3.1-8b", 8_030_261_248),
    ],
)
def test_shape_has_the_published_size(name, parameters):
    for suffix, bits, bits_each in [("", 0, 4.5), ("", 8, 8.5), (":f16", 0, 16), (":f32", 3, 4)]:
        found = info(f"shape:{name}{suffix}", quantize=bits)
        assert found["parameters"] == parameters
        assert found["weight_bytes"] == pytest.approx(parameters * bits_each / 8, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["", ":f16"])
def test_shape_gives_logits_of_a_usual_size(suffix):
    assert 0.3 < logits(f"shape:qwen3-0.6b{suffix}", [7]).std() < 3


def assert_cpu_is_close(folder, limit, ids=IDS, **settings):
    got = logits(folder, ids, device="cpu", **settings)
    assert_within(limit, got, logits(folder, ids, **settings))


@pytest.mark.parametrize("bits", slow_but_for(DIVERGENCE_LIMITS, [0, 4]))
@pytest.mark.parametrize("name", slow_but_for(MODELS, COVERING))
def test_cpu_on_family(name, bits):
    """Inputs in 8 bits turn near ties between random experts, so then each token takes them all."""
    folder = tiny(**with_every_expert(MODELS[name]) if bits else MODELS[name])
    ids = IDS if bits else clear_of_ties(folder, IDS)
    assert_cpu_is_close(folder, DIVERGENCE_LIMITS[bits], ids, quantize=bits)


@pytest.mark.parametrize("group", GROUP_TYPES)
@pytest.mark.parametrize("bits", WIDTHS)
def test_cpu_on_mlx_width(bits, group):
    folder = mlx_copy(tiny("qwen3", GROUP_TYPES[group]), bits, group)
    assert_cpu_is_close(folder, WIDTH_LIMIT)


@pytest.mark.parametrize("mode", FLOAT_MODES)
def test_cpu_on_float_mode(mode):
    folder = mlx_copy(tiny("qwen3", "bfloat16"), *FLOAT_MODES[mode], mode=mode)
    assert_cpu_is_close(folder, DIVERGENCE_LIMITS[0] if mode == "mxfp8" else WIDTH_LIMIT)
    assert_same_however_computed(folder, IDS, device="cpu")


def test_cpu_on_mixed_widths():
    folder = mlx_copy(tiny(**MODELS["llama-biases"]), overrides=OVERRIDES)
    assert_cpu_is_close(folder, WIDTH_LIMIT)


@pytest.mark.slow
@pytest.mark.parametrize("bits", DIVERGENCE_LIMITS)
def test_cpu_on_real_weights(bits):
    got = logits(real_model(), real_ids(), device="cpu", quantize=bits)
    assert_within(REAL_LIMITS[bits], got, real_logits(bits))


@pytest.mark.slow
@pytest.mark.parametrize("bits", [0, 4])
def test_int8_cache_on_real_weights(bits):
    got = logits(real_model(), real_ids(), device="cpu", quantize=bits, int8=1)
    assert_within(INT8_CACHE_LIMITS[bits], got, real_logits(bits))


def assert_same_however_computed(folder, ids, **settings):
    run = functools.partial(logits, folder, ids, **settings)
    expected = run(chunk=len(ids), threads=1).view(np.uint32)
    for way in [
        {"chunk": 1, "threads": 2},
        {"chunk": 7, "threads": 1, "shuffle": 1},
        {"chunk": 33, "threads": 3, "mates": 2, "shuffle": 1},
        {"chunk": 90, "threads": 64},
    ]:
        assert np.array_equal(run(**way).view(np.uint32), expected), way


@pytest.mark.parametrize(
    "device, name, bits, length",
    [
        ("reference", "qwen3-alternating", 0, 50),
        ("cpu", "qwen3-one-layer", 0, 1100),
        ("cpu", "qwen3-alternating", 4, 300),
        ("cpu", "mistral-one-kv-head", 3, 100),
        ("cpu", "llama-odd", 0, 100),
        ("cpu", "llama-tied-f16", 8, 300),
        ("cpu", "glm4_moe_lite", 4, 300),
    ],
)
def test_logits_do_not_depend_on_how_they_are_computed(device, name, bits, length):
    ids = (IDS * 11)[:length]
    assert_same_however_computed(tiny(**MODELS[name]), ids, device=device, quantize=bits)


@pytest.mark.parametrize(
    "name, changes, settings",
    [
        ("qwen3_moe", {"hidden_size": 90, "moe_intermediate_size": 37}, {}),
        ("qwen3_next", {}, {"quantize": 4}),
        ("glm4_moe_lite", {}, {"quantize": 3}),
        ("llama4", {}, {"quantize": 8}),
        ("gpt_oss", {}, {"mode": "mxfp4"}),
        ("gemma4_text-experts", {}, {"mode": "nvfp4"}),
        ("qwen3_vl_moe", {}, {"mode": "mxfp8"}),
    ],
)
def test_experts_give_the_same_logits_from_their_files(name, changes, settings):
    run = functools.partial(logits, tiny(**MODELS[name] | changes), device="cpu", **settings)
    expected = run()
    assert np.array_equal(run(mapped=1, chunk=1, threads=1), expected)
    assert np.array_equal(run(mapped=1, threads=3, mates=2), expected)


@pytest.mark.slow
def test_real_logits_do_not_depend_on_how_they_are_computed():
    assert_same_however_computed(real_model(), real_ids()[:48], device="cpu", quantize=4)
