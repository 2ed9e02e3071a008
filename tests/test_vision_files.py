"""Encoders as they are published and as ingle writes them, and those that ingle cannot run."""

import json
import re

import numpy as np
import pytest

from checkpoints import edited, mlx_logits, read_config, tiny
from encoders import ENCODER, error, features, lay_out, see
from forward import IDS, logits, worst_error
from layouts import read_floats, respell, save
from support import INGLE, attempt, output, slow_but_for
from vision_checkpoints import FAMILIES, seeing
from vision_oracle import SHOWN, answers

CONVOLUTION = re.compile(r"(patch_embedding|patch_embed\.proj|patch_conv|downsample)\.weight")


def in_mlx(tensors):
    """The encoder's tensors as mlx-vlm's `sanitize` leaves them."""
    result = {}
    for name, values in tensors.items():
        if ENCODER.search(name):
            name = re.sub(r"^(model|thinker)\.", "", name).replace("visual.", "vision_tower.")
            if re.match(r"vision_tower\.(transformer|patch_conv|ln_pre)", name):
                name = name.replace("vision_tower.", "vision_tower.vision_model.")
            result[name] = np.moveaxis(values, 1, -1) if CONVOLUTION.search(name) else values
    return result


def with_encoder(source, folder, encoder, config=None):
    kept = {key: it for key, it in read_floats(source).items() if not ENCODER.search(key)}
    save(source, folder, kept | encoder, config)
    return folder


# ---- Spellings ----

IN_MEMORY = {  # as transformers 5 has them, and saves them unless it is asked for the older names
    "gemma3": (r"^vision_tower(\.vision_model)?", r"model.vision_tower"),
    "gemma4_unified": (r"^model\.vision_embedder", "model.embed_vision"),
    "mistral3": (r"^(?=vision|multi)", "model."),
    "qwen2_vl": (r"^visual", "model.visual"),
    "qwen3_5": (r"^model\.visual", "model.language_model.visual"),  # in many fine-tunes
}


@pytest.mark.parametrize("name", IN_MEMORY)
def test_newer_names_give_the_same_features(name, tmp_path):
    def rename(key):
        key = re.sub(r"^multi", "model.multi", key)
        key = key.replace("vision.embedding_proj", "vision.multimodal_embedder.embedding_proj")
        return re.sub(*IN_MEMORY[name], key)

    tensors = read_floats(seeing(name))
    renamed = {rename(key): values for key, values in tensors.items()}
    assert len(set(renamed) - set(tensors)) > 5
    save(seeing(name), tmp_path / "new", renamed)
    assert error(features(tmp_path / "new", tmp_path), answers(name)[0]["features"]) < 3e-5


@pytest.mark.parametrize("name", slow_but_for(["glm4v", "mistral3", "smolvlm"], ["glm4v"]))
def test_a_quantized_tower_from_mlx_gives_what_its_values_do(name, tmp_path):
    import mlx.core as mx

    codes, floats = {}, in_mlx(read_floats(seeing(name)))
    for key, values in floats.items():
        codes[key] = values
        if values.ndim == 2 and values.shape[1] % 32 == 0:
            parts = mx.quantize(mx.array(values), 32, 4)
            floats[key] = mx.dequantize(*parts, 32, 4)
            for suffix, part in zip(["weight", "scales", "biases"], parts, strict=True):
                codes[key.replace("weight", suffix)] = part
    config = read_config(seeing(name)) | {"quantization": {"bits": 4, "group_size": 32}}
    quantized = with_encoder(seeing(name), tmp_path / "codes", codes, config)
    expected = features(with_encoder(seeing(name), tmp_path / "floats", floats), tmp_path)
    assert error(features(quantized, tmp_path), expected) < 3e-5
    assert 0.01 < error(expected, answers(name)[0]["features"]) < 2


def test_mlx_vlms_names_for_omnis_mergers_are_read(tmp_path):
    source, tensors = seeing("qwen3_omni_moe"), {}
    for key, values in in_mlx(read_floats(source)).items():
        key = key.replace("ln_q", "norm").replace("merger_list", "deepstack_merger_list")
        key = key.replace("mlp.0", "linear_fc1").replace("mlp.2", "linear_fc2")
        tensors[f"thinker.{key}"] = values
    found = features(with_encoder(source, tmp_path / "mlx", tensors), tmp_path)
    assert error(found, answers("qwen3_omni_moe")[0]["features"]) < 3e-5


def with_settings(source, folder, **changes):
    path = edited(source, folder) / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    "bounds",
    [{"max_pixels": 9 * 784}, {"size": {"max_pixels": 9 * 784}}, {"size": {"longest_edge": 7056}}],
)
def test_each_spelling_of_qwens_bounds_is_read(bounds, tmp_path):
    (reply,) = lay_out(with_settings(seeing("qwen2_5_vl"), tmp_path, **bounds), [(500, 500)])
    assert reply["rows"] == 9


def test_splitting_can_be_turned_off(tmp_path):
    (reply,) = lay_out(with_settings(seeing(), tmp_path, do_image_splitting=False), [(500, 300)])
    around = "<fake_token_around_image>"
    assert reply["text"] == f"{around}<global-img>{'<image>' * 4}{around}"


# ---- ingle quantize ----


def quantize(model, folder, *flags):
    output(INGLE, "quantize", model, "-o", folder, "--group-size", 32, *flags)
    return folder


@pytest.mark.parametrize("name", slow_but_for(FAMILIES, ["gemma3", "gemma4", "glm4v", "idefics3"]))
def test_quantize_keeps_the_encoder_as_mlx_vlm_has_it(name, tmp_path):
    source = seeing(name)
    out = quantize(source, tmp_path / "out")
    written = {key: it for key, it in read_floats(out).items() if ENCODER.search(key)}
    expected = in_mlx(read_floats(source))
    if name == "gemma3":
        expected = {
            re.sub(r"tower\.(?!vision_model)", "tower.vision_model.", key): values
            for key, values in expected.items()
        }
    assert written.keys() == expected.keys()
    assert all(np.array_equal(written[key], expected[key]) for key in expected)
    assert np.array_equal(features(out, tmp_path, "cpu"), features(source, tmp_path, "cpu"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["gemma3", "gemma4", "llama4", "mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_5"]
)
def test_mlx_lm_loads_a_quantized_copy_that_sees(name, tmp_path):
    respell(config := read_config(seeing(name)))
    needs = {"gemma3": {"sliding_window_pattern": 2}, "llama4": {"num_experts_per_tok": 1}}
    config["text_config"] |= needs.get(name, {})
    out = quantize(edited(seeing(name), tmp_path / "in", config), tmp_path / "out")
    assert worst_error(logits(out, IDS[:12]), mlx_logits(out, IDS[:12])) < 1e-3


def test_features_turn_with_a_rotated_stream(tmp_path):
    """Products of features and embeddings, which share the stream, stay what they were."""

    def products(model, table):
        return features(model, tmp_path).reshape(-1, 128) @ read_floats(model)[table].T

    source = seeing("qwen3_vl")
    output(INGLE, "quantize", source, "-o", out := tmp_path / "out", "--rotate", "--format", "none")
    before = products(source, "model.language_model.embed_tokens.weight")
    assert error(products(out, "language_model.model.embed_tokens.weight"), before) < 1e-4
    assert error(features(out, tmp_path), features(source, tmp_path)) > 1


def test_quantize_says_when_it_leaves_an_encoder_out(tmp_path):
    source = with_settings(seeing(), tmp_path / "in", do_center_crop=True)
    done = attempt(INGLE, "quantize", source, "-o", tmp_path / "out")
    assert done.returncode == 0
    assert "will not see images" in done.stderr and "do_center_crop" in done.stderr


# ---- Encoders that cannot run ----


def without_tower(folder):
    with_encoder(seeing(), folder, {})


def without_processor(folder):
    (edited(seeing(), folder) / "preprocessor_config.json").unlink()


def with_broken_processor(folder):
    (edited(seeing(), folder) / "preprocessor_config.json").write_text("{")


def tower_with(**changes):
    def write(folder):
        edited(seeing(), folder, vision_config=read_config(seeing())["vision_config"] | changes)

    return write


def processor_with(**changes):
    return lambda folder: with_settings(seeing(), folder, **changes)


FAULTS = {
    "mlx-lm and text-only copies leave out": without_tower,
    "has no preprocessor_config.json": without_processor,
    "preprocessor_config.json": with_broken_processor,
    'vision encoder of "llava"': lambda to: edited(seeing(), to, model_type="llava"),
    '"relu" is not supported': tower_with(hidden_act="relu"),
    "but config.json implies": tower_with(intermediate_size=8),
    "layers.2.": tower_with(num_hidden_layers=3),
    "num_channels": tower_with(num_channels=4),
    "do not part into squares": processor_with(max_image_size={"longest_edge": 42}),
    "no deviation may be 0": processor_with(image_std=[1, 0, 1]),
    "do_resize": processor_with(do_resize=False),
}


@pytest.mark.parametrize("reason", FAULTS)
def test_an_encoder_that_cannot_run_leaves_a_text_model(reason, tmp_path):
    FAULTS[reason](tmp_path / "model")
    assert np.array_equal(logits(tmp_path / "model", IDS[:4]), logits(seeing(), IDS[:4]))
    assert reason in see(tmp_path / "model", SHOWN[:1], tmp_path)[0]["error"]


def test_a_text_model_has_no_encoder():
    assert lay_out(tiny(), SHOWN[:1]) == [{"error": "it has no vision encoder"}]


@pytest.mark.parametrize("name", slow_but_for(["gemma3", "gemma4", "qwen3_vl"], ["qwen3_vl"]))
def test_memory_may_run_out_anywhere(name, tmp_path):
    (reply,) = see(seeing(name), SHOWN[:1], tmp_path, starves=True)
    assert reply["failures"] > 10 and "error" not in reply
