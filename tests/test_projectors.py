"""GGUF models with their mmproj files, from llama.cpp's converter, against their checkpoints."""

import json
import shutil
import sys
from inspect import getsource
from unittest import mock

import numpy as np
import pytest

import gguf_files
import ggufs
from checkpoints import read_safetensors, write_safetensors
from stores import ollama_model
from support import converse, slow_but_for
from test_image_prompts import FILES, asking, shown
from test_python import ingle
from vision_checkpoints import FAMILIES, picture, seeing

__all__ = ["ingle"]  # a fixture

# What the converter does not store must be as the family's checkpoints publish it.
AREAS = {"qwen2": (3136, 12845056), "qwen3": (65536, 16777216), "glm": (12544, 9633792)}
AREAS["qwen3_omni"] = AREAS["qwen2"]
PIXELS = {"gemma4": {"max_soft_tokens": 280}, "llama4": {"max_patches": 16}}
TOWERS = {"qwen2_5_vl": {"window_size": 112}}
LLAMA = {"architectures": ["VLlama3ForCausalLM"]}
TEXTS = {"idefics3": LLAMA, "smolvlm": LLAMA, "mistral3": ggufs.MINISTRAL3}
TEXTS |= {"gemma4": {"pad_token_id": 0}, "gemma4-large": {"sliding_window": 512}}
RENAMED = {  # as the converter expects
    "gemma3": ("vision_tower.", "vision_tower.vision_model."),
    "qwen3_omni_moe": ("thinker.visual.", "visual."),
}
# The converter lacks the first, and the others have the encoders of families that are tested.
LEFT_OUT = ["glm46v", "smolvlm", "qwen3_vl_moe", "qwen3_5_moe"]
NAMES = [name for name in FAMILIES if name not in LEFT_OUT]
COVERING = ["qwen2_5_vl", "qwen3_vl", "gemma4_unified", "mistral3"]


def edit(path, change):
    settings = json.loads(path.read_text())
    change(settings)
    path.write_text(json.dumps(settings))


def publish(name, folder):
    def set_pixels(settings):
        pixels = settings.get("image_processor", settings)
        pixels.update(*(it for start, it in PIXELS.items() if name.startswith(start)))
        for start, (least, most) in AREAS.items():
            if name.startswith(start):
                pixels["size"] = {"shortest_edge": least, "longest_edge": most}

    def set_config(config):
        inner = config.get("thinker_config", config)
        inner["vision_config"] |= TOWERS.get(name, {})
        inner["text_config"] |= TEXTS.get(name, {})
        if name == "gemma4_unified":
            config["audio_config"] = {"model_type": "gemma4_unified_audio", "audio_embed_dim": 64}

    for path in folder.glob("*processor_config.json"):
        edit(path, set_pixels)
    edit(folder / "config.json", set_config)
    if name in RENAMED:
        header, data = read_safetensors(folder / "model.safetensors")
        header = {key.replace(*RENAMED[name]): entry for key, entry in header.items()}
        write_safetensors(folder / "model.safetensors", header, data)


def convert_projector(source, path):
    """The converter knows a numbered tensor only if the encoder has as many layers."""
    with ggufs.converter() as program:
        names = program.gguf.get_tensor_name_map
        words = [
            "",
            str(source),
            "--outfile",
            str(path),
            "--outtype",
            "f32",
            "--mmproj",
            "--no-lazy",
        ]
        with (
            mock.patch.object(program.gguf, "get_tensor_name_map", lambda kind, _: names(kind, 4)),
            mock.patch.object(sys, "argv", words),
        ):
            program.main()


def converted(name):
    """A folder with the checkpoint, model.gguf and mmproj.gguf."""

    def write(folder):
        source = shutil.copytree(seeing(name), folder / "checkpoint")
        publish(name, source)
        ggufs.convert(source, folder / "model.gguf")
        convert_projector(source, folder / "mmproj.gguf")

    recipe = [AREAS, PIXELS, TOWERS, TEXTS, RENAMED, *map(getsource, [publish, convert_projector])]
    return ggufs.kept(f"mmproj-{name}", (seeing(name).name, recipe), write)


def see(scratch, *models):
    """Each one's text for an image, and its features; or its error."""
    picture(150, 100).tofile(scratch / "rgb")
    image = {"width": 150, "height": 100, "pixels": str(scratch / "rgb"), "device": "cpu"}
    outs = [scratch / f"{at}.floats" for at in range(len(models))]
    requests = [image | {"model": str(m), "out": str(o)} for m, o in zip(models, outs, strict=True)]
    return [
        reply.get("error") or (reply["text"], np.fromfile(out, np.float32))
        for reply, out in zip(converse("vision_driver", requests), outs, strict=True)
    ]


def distance(one, other):
    assert not isinstance(one, str) and not isinstance(other, str), (one, other)
    assert one[0] == other[0]
    return np.abs(one[1] - other[1]).max() / np.sqrt(np.mean(other[1] ** 2))


@pytest.mark.parametrize("name", slow_but_for(NAMES, COVERING))
def test_features_are_the_checkpoints(name, tmp_path):
    folder = converted(name)
    found = distance(*see(tmp_path, folder / "model.gguf", folder / "checkpoint"))
    assert found <= (3e-3 if name == "gemma3" else 0)  # whose projection is always stored as F16


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "idefics3",
        "qwen2_5_vl",
        "qwen3_vl",
        "qwen3_5",
        "glm4v",
        "glm4v_moe",
        "gemma4",
        "gemma4-large",
    ],
)
def test_answers_are_the_checkpoints(ingle, name):
    def answer(model):
        params = ingle.SamplingParams(temperature=0, max_tokens=1, logprobs=20)
        with ingle.LLM(
            model, device="reference" if name.startswith("glm") else "cpu", threads=1
        ) as llm:
            assert llm.info["sees_images"]
            return llm.chat(asking("A", FILES[84], "B"), params).logprobs[0].top

    folder = converted(name)
    own, expected = answer(folder / "model.gguf"), answer(folder / "checkpoint")
    # The converter drops some unused tokens, which shifts the others alike.
    shifts = [own[token] - expected[token] for token in own.keys() & expected.keys()]
    assert len(shifts) >= 10 and np.ptp(shifts) < 1e-5


def changed(name, folder, change):
    """The model, beside another mmproj file."""
    folder.mkdir()
    change(gguf_files.read(converted(name) / "mmproj.gguf")).write(folder / "mmproj.gguf")
    (folder / "model.gguf").symlink_to(converted(name) / "model.gguf")
    return folder / "model.gguf"


def test_early_files_have_their_mlps_names_swapped(tmp_path):
    words = {"ffn_up": "ffn_@", "ffn_down": "ffn_up", "ffn_@": "ffn_down"}
    early = changed("qwen2_5_vl", tmp_path / "early", lambda it: it.renamed(words))
    assert distance(*see(tmp_path, early, converted("qwen2_5_vl") / "model.gguf")) == 0


def test_what_would_not_run_exactly_is_refused(tmp_path):
    ones = gguf_files.floats(np.ones(7))
    cases = {
        "no use for tensor v.blk.0.ls1.weight": {"tensors": {"v.blk.0.ls1.weight": ones}},
        "tensor v.blk.1.attn_k.bias is missing": {"tensors": {"v.blk.1.attn_k.bias": None}},
        "tensor mm.0.weight does not have the shape": {"tensors": {"mm.0.weight": ones}},
        "clip.vision.n_wa_pattern is missing": {"keys": {".vision.n_wa_pattern": None}},
    }
    models = [
        changed("qwen2_5_vl", tmp_path / str(at), lambda it, change=change: it.changed(**change))
        for at, change in enumerate(cases.values())
    ]
    for words, error in zip(cases, see(tmp_path, *models), strict=True):
        assert words in error and "mmproj.gguf" in error


def prompt_of(model):
    request = {"messages": json.dumps(asking(shown(84)))}
    return converse("template_driver", [{"load": str(model)}, request])[1]


def test_ollamas_projector_is_a_layer(tmp_path):
    folder = converted("qwen2_5_vl")
    model, projector = ((folder / f"{it}.gguf").read_bytes() for it in ("model", "mmproj"))
    assert prompt_of(ollama_model(tmp_path, "a/b", model=model, projector=projector))["spans"]
    assert "only text" in prompt_of(ollama_model(tmp_path, "a/c", model=model))["error"]


@pytest.mark.slow
def test_gemma_3_does_without_its_placeholder(tmp_path):
    folder = converted("gemma3")
    whole = gguf_files.read(folder / "model.gguf")
    key = "tokenizer.ggml.tokens"
    tokens = [{"<image_soft_token>": "<pad>"}.get(it, it) for it in whole.keys[key]]
    whole.changed({key: tokens}).write(tmp_path / "model.gguf")
    (tmp_path / "mmproj.gguf").symlink_to(folder / "mmproj.gguf")
    usual, without = prompt_of(folder / "model.gguf"), prompt_of(tmp_path / "model.gguf")
    assert without["text"].count("<pad>") == 16 and without["spans"] == usual["spans"]
