"""Rounding to block FP8, while loading and with ingle quantize, against transformers."""

import numpy as np
import pytest

from checkpoints import read_config, read_safetensors, tiny, transformers_logits
from families import COVERING, MODELS
from forward import IDS, info, logits, mean_divergence, worst_error
from support import INGLE, attempt, output, slow_but_for

WIDE = {"family": "llama", "dtype": "bfloat16", "hidden_size": 256, "intermediate_size": 384}


def write_fp8(source, folder, *flags):
    output(INGLE, "quantize", source, "-o", folder, "--format", "fp8", *flags)
    return folder


def tensors(folder):
    header, data = read_safetensors(folder / "model.safetensors")
    return {
        name: (entry["dtype"], entry["shape"], bytes(data[slice(*entry["data_offsets"])]))
        for name, entry in header.items()
        if name != "__metadata__"
    }


@pytest.mark.parametrize("settings, side", [(WIDE, 128), (MODELS["llama"], 64)])
def test_codes_and_scales_are_those_of_transformers(settings, side, tmp_path):
    from types import SimpleNamespace

    import torch
    from safetensors.torch import load_file
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    source = tiny(**settings)
    expected = load_file(source / "model.safetensors")
    for name, values in [it for it in expected.items() if "_proj" in it[0]]:
        columns = values.shape[1]  # a row of blocks has one scale
        config = FineGrainedFP8Config(weight_block_size=(side, columns))
        expected |= Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({name: values})
        expected[name + "_scale_inv"] = expected[name + "_scale_inv"].repeat(1, columns // side)
    got = load_file(write_fp8(source, tmp_path / "out") / "model.safetensors")
    assert got.keys() == expected.keys() and len(got) == 3 + 3 * 16
    for name, values in expected.items():
        assert (got[name].dtype, got[name].shape) == (values.dtype, values.shape), name
        assert torch.equal(got[name].view(torch.uint8), values.view(torch.uint8)), name
    written = read_config(tmp_path / "out")["quantization_config"]
    assert written["weight_block_size"] == [side, side]
    assert set(written["modules_to_not_convert"]) == {"lm_head", "model.embed_tokens"}


NAMES = [name for name in COVERING if "odd" not in name] + ["llama4_text", "qwen3_vl_moe"]


@pytest.mark.parametrize(
    "name", slow_but_for(NAMES, ["llama-tied-f16", "qwen3_moe", "llama4_text"])
)
def test_transformers_loads_what_is_written(name, tmp_path):
    source = tiny(**MODELS[name])
    got = logits(write_fp8(source, tmp_path / "out"))
    assert worst_error(got, transformers_logits(tmp_path / "out", IDS)) < 1e-3
    assert mean_divergence(got, logits(source)) > 1e-6
    # Experts that are one tensor are written as floats, and rounded only now.
    assert np.array_equal(logits(source, mode="fp8"), logits(tmp_path / "out", mode="fp8"))


def test_threads_share_the_blocks_scales():
    run = {"mode": "fp8", "device": "cpu"}
    alone = logits(tiny(**WIDE), threads=1, **run)
    assert np.array_equal(logits(tiny(**WIDE), threads=5, **run), alone)
    assert worst_error(alone, logits(tiny(**WIDE), mode="fp8")) < 0.02


def test_a_shape_takes_a_byte_for_most_weights():
    found = info("shape:llama-3.1-8b", mode="fp8")
    tables = 2 * 128256 * 4096
    expected = (found["parameters"] - tables) * (1 + 4 / 128) + 2 * tables
    assert found["weight_bytes"] == pytest.approx(expected, rel=1e-3)


def test_rules_leave_modules_in_floats(tmp_path):
    folder = write_fp8(tiny(**WIDE), tmp_path / "out", "--rule", r"1\.mlp.down=none")
    module = "model.layers.1.mlp.down_proj"
    assert module in read_config(folder)["quantization_config"]["modules_to_not_convert"]
    assert tensors(folder)[module + ".weight"] == tensors(tiny(**WIDE))[module + ".weight"]
    assert tensors(folder)["model.layers.0.mlp.down_proj.weight"][0] == "F8_E4M3"


def test_matrices_that_are_not_whole_blocks_stay_floats(tmp_path):
    source = tiny(**MODELS["llama-odd"])
    done = attempt(INGLE, "quantize", source, "-o", tmp_path / "out", "--format", "fp8")
    assert done.returncode == 0 and "blocks of 32 do not divide" in str(done.stderr)
    assert tensors(tmp_path / "out") == tensors(source)
    assert "quantization_config" not in read_config(tmp_path / "out")


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--format", "fp8", "--calibration", "self"], "leave out calibration"),
        (["--format", "fp8", "--rule", "down_proj=4"], "only fp8 or none"),
        (["--rule", "down_proj=fp8"], "only with --format fp8"),
    ],
)
def test_refusals(flags, cause, tmp_path):
    done = attempt(INGLE, "quantize", tiny(**WIDE), "-o", tmp_path / "out", *flags)
    assert done.returncode and cause in str(done.stderr)
    assert not list(tmp_path.iterdir())


def test_fp8_is_not_rounded_twice(tmp_path):
    once = write_fp8(tiny(**WIDE), tmp_path / "once")
    assert np.array_equal(logits(once, mode="fp8"), logits(once))
    done = attempt(INGLE, "quantize", once, "-o", tmp_path / "twice", "--format", "fp8")
    assert done.returncode and "use this checkpoint as it is" in str(done.stderr)
