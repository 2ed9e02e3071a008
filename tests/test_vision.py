"""Each vision family's processor and encoder, against transformers."""

import json
import random

import numpy as np
import pytest

from checkpoints import model_class
from encoders import ENCODER, error, features, lay_out, see
from support import slow_but_for
from vision_checkpoints import COVERING, FAMILIES, made, seeing
from vision_oracle import SHOWN, SIZES, TOO_THIN, answers

EACH = slow_but_for(FAMILIES, COVERING)


def in_raster_order(reply, shape):
    """Puts each patch where RoPE is told that it lies."""
    tiles, down, across = shape[:3]
    rows = reply["values"].reshape(tiles, -1, 2 + reply["patch_floats"])[:, : down * across]
    y, x = (rows[0, :, :2] - rows[0, :, :2].min(axis=0)).astype(int).T
    patches = np.full((tiles, down, across, reply["patch_floats"]), np.nan, np.float32)
    patches[:, y, x] = rows[:, :, 2:]
    return patches.reshape(shape)


@pytest.mark.parametrize("name", EACH)
def test_pixels_and_tokens_are_the_processors(name, tmp_path):
    from tokenizers import Tokenizer

    arrays, prompts = answers(name)
    tokenizer = Tokenizer.from_file(str(seeing(name) / "tokenizer.json"))
    sizes = [*SIZES, TOO_THIN]
    for size, reply in zip(sizes, see(seeing(name), sizes, tmp_path), strict=True):
        if size == TOO_THIN and name.startswith(("qwen", "glm")):
            assert str(size) not in prompts and "over 200 times as long" in reply["error"]
            continue
        if size == TOO_THIN and name.startswith("mistral"):  # transformers rounds a side to 0
            assert str(size) not in prompts and reply["rows"] == 6
            continue
        text = FAMILIES[name].image.replace(reply["marker"], reply["text"])
        ids, expected = tokenizer.encode(text).ids, arrays[str(size)]
        assert ids == prompts[str(size)], size
        assert ids.count(reply["token"]) == reply["rows"] <= reply["most_rows"]
        assert np.abs(in_raster_order(reply, expected.shape) - expected).max() < 1e-6, size


@pytest.mark.parametrize("name", EACH)
def test_features_match_transformers(name, tmp_path):
    expected = answers(name)[0]["features"]
    assert error(features(seeing(name), tmp_path), expected) < 3e-5
    assert error(features(seeing(name), tmp_path, "cpu"), expected) < 2e-3


@pytest.mark.parametrize("name", ["idefics3", "llama4"])
def test_tiles_that_share_a_step_do_not_meet(name, tmp_path):
    together = features(seeing(name), tmp_path, "cpu")
    for tiles in (1, 4):
        assert np.array_equal(features(seeing(name), tmp_path, "cpu", tiles=tiles), together)


@pytest.mark.parametrize("pauses", [0, 5])
def test_an_image_can_be_abandoned(pauses, tmp_path):
    (reply,) = see(seeing(), SHOWN[:1], tmp_path, device="reference", pauses=pauses)
    assert "abandoned" in reply["error"]


@pytest.mark.parametrize("name", EACH)
def test_no_size_takes_more_rows_than_the_family_declares(name):
    dice = random.Random(0)
    sizes = [[int(2 ** dice.uniform(0, 15)) for _ in range(2)] for _ in range(60)]
    sizes += [(1, 65535), (65535, 1), (200, 1), (12800, 64), (65535, 65535)]
    for size, reply in zip(sizes, lay_out(seeing(name), sizes), strict=True):
        if "error" in reply:
            assert max(size) >= 190 * min(size) and "200 times" in reply["error"]
        else:
            assert 0 < reply["rows"] <= reply["most_rows"], size


def test_a_shape_has_its_models_encoder():
    (reply,) = lay_out("shape:qwen3.5-4b", [(1024, 1024)])
    assert (reply["rows"], reply["grid_width"], reply["patch_floats"]) == (1024, 32, 768)


# What each family's defaults need beside them to agree with one another: in config.json, and in
# its vision_config.
BARE = {
    "gemma3": ({"mm_tokens_per_image": 49}, {"vision_use_head": False}),
    "gemma4": ({}, {}),
    "gemma4_unified": ({}, {}),
    "glm4v": ({}, {}),
    "idefics3": ({"scale_factor": 1}, {}),
    "llama4": ({}, {"image_size": 336, "intermediate_size": 3072, "vision_output_dim": 4096}),
    "mistral3": ({}, {}),
    "qwen2_5_vl": ({}, {"out_hidden_size": 4096}),
    "qwen2_vl": ({}, {"hidden_size": 4096}),
    "qwen3_5": ({}, {"out_hidden_size": 4096}),
    "qwen3_vl": ({}, {"out_hidden_size": 4096}),
}


def bare_config(name):
    outer, tower = BARE[name]
    text = {"hidden_size": 4096, "num_hidden_layers": 1, "num_attention_heads": 32}
    return outer | {"model_type": name, "vision_config": dict(tower), "text_config": text}


def write_defaults(folder):
    import torch
    import transformers

    found = {}
    for name in BARE:
        config = transformers.AutoConfig.for_model(**bare_config(name))
        with torch.device("meta"):
            tensors = model_class(config).from_config(config).state_dict()
        found[name] = sum(it.numel() for key, it in tensors.items() if ENCODER.search(key))
    folder.mkdir()
    (folder / "found.json").write_text(json.dumps(found))


@pytest.mark.slow
@pytest.mark.parametrize("name", BARE)
def test_the_default_sizes_are_transformers(name, tmp_path):
    counts = json.loads((made("towers", BARE, write_defaults) / "found.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(bare_config(name)))
    (tmp_path / "preprocessor_config.json").write_text("{}")
    (reply,) = lay_out(tmp_path, SHOWN[:1])
    assert reply.get("parameters") == counts[name], reply
