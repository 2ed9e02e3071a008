"""Audio encoders in MLX's and llama.cpp's files, quantized, adapted and damaged."""

import json
import shutil
from inspect import getsource

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ggufs
from adapters import peft_adapter
from checkpoints import edited, read_config
from hearing import HEARERS, answers, distance, features, hearing, messages
from library import Refused, library
from support import INGLE, output, slow_but_for
from test_hearing import scored_error
from test_projectors import convert_projector, publish

LENGTH = 16161


def heard(model, scratch, device="reference", **more):
    return features(model, device, [LENGTH], scratch, **more)[0]


def expected(name):
    return answers(name)[str(LENGTH)]


def rewritten(name, folder, change):
    shutil.copytree(hearing(name), folder)
    pairs = (change(*it) for it in load_file(folder / "model.safetensors").items())
    save_file(dict(filter(None, pairs)), folder / "model.safetensors")
    return folder


def as_in_mlx(key, values):
    if "audio" in key and values.ndim >= 3:  # a convolution's channels come last
        values = np.ascontiguousarray(np.moveaxis(values, 1, -1))
    return key.removeprefix("model.") if "audio" in key else key, values


@pytest.mark.parametrize("name", ["gemma4", "qwen3_omni_moe"])
def test_mlxs_names_and_layouts(name, tmp_path):
    folder = rewritten(name, tmp_path / "mlx", as_in_mlx)
    assert distance(heard(folder, tmp_path), expected(name)) < 3e-5


@pytest.mark.parametrize("name", slow_but_for(HEARERS, ["gemma4"]))
def test_a_quantized_copy_keeps_the_encoder(name, tmp_path):
    output(INGLE, "quantize", hearing(name), "--output", tmp_path / "small", "--bits", 8)
    assert distance(heard(tmp_path / "small", tmp_path), expected(name)) < 3e-5
    assert scored_error(tmp_path / "small", "reference", answers(name)) < 0.3


@pytest.mark.slow
def test_a_rotated_copy_turns_the_features_too(tmp_path):
    name = "qwen3_omni_moe"
    output(INGLE, "quantize", hearing(name), "-o", tmp_path / "q", "--rotate", "--format", "none")
    assert scored_error(tmp_path / "q", "reference", answers(name)) < 1e-3


def converted(name):
    def write(folder):
        source = shutil.copytree(hearing(name), folder / "checkpoint")
        settings = read_config(source)
        publish(name, source)
        if name == "gemma4_unified":
            changed = read_config(source) | {"audio_config": settings["audio_config"]}
            (source / "config.json").write_text(json.dumps(changed))
        ggufs.convert(source, folder / "model.gguf")
        convert_projector(source, folder / "mmproj.gguf")

    return ggufs.kept(f"mmproj-hearing-{name}", (hearing(name).name, getsource(converted)), write)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4", "gemma4_unified", "qwen3_omni_moe"])
def test_llama_cpps_projectors(name, tmp_path):
    model = converted(name) / "model.gguf"
    limit = 3e-3 if name.startswith("qwen") else 3e-5  # whose convolutions are stored as F16
    assert distance(heard(model, tmp_path), expected(name)) < limit
    with library(model, device="cpu") as api:
        assert api.generate(messages=json.dumps(messages()), max_tokens=1).finish == "length"


@pytest.mark.slow
def test_an_adapter_changes_the_encoder():
    name = "qwen3_omni_moe"
    adapter = peft_adapter(hearing(name), only=["q_proj", "fc1", "proj2"])
    changed = answers(name, adapter)
    assert distance(changed[str(LENGTH)], expected(name)) > 0.1
    assert scored_error(hearing(name), "reference", changed, loras={"": adapter}) < 1e-4


@pytest.mark.parametrize(("lost", "kept"), [("audio", "vision"), ("vision", "audio")])
def test_one_encoder_works_without_the_other(lost, kept, tmp_path):
    folder = rewritten("gemma4", tmp_path / "m", lambda k, v: None if lost in k else (k, v))
    [question, *_] = messages()
    with library(folder, device="cpu") as api:
        with pytest.raises(Refused, match=f"no weights for its {lost} encoder"):
            api.generate(messages=json.dumps([question]))
        del question["content"][1 if lost == "audio" else 2]
        assert api.generate(messages=json.dumps([question]), max_tokens=1).finish == "length"


def test_a_setting_that_is_not_followed_is_named(tmp_path):
    config = read_config(hearing("gemma4"))
    config["audio_config"]["attention_context_right"] = 2
    assert "attention_context_right" in heard(
        edited(hearing("gemma4"), tmp_path / "m", config), tmp_path
    )


def test_an_encoding_can_be_abandoned(tmp_path):
    for pauses in (0, 3):
        assert "abandoned" in heard(hearing("qwen3_omni_moe"), tmp_path, "cpu", pauses=pauses)


@pytest.mark.slow
def test_every_allocation_may_fail(tmp_path):
    [found] = features(hearing("gemma4"), "reference", [400], tmp_path, starves=True)
    assert distance(found, answers("gemma4")["400"]) < 3e-5
