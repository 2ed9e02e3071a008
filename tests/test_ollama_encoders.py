"""Encoders inside a model's own file. Ollama's converter does not run here, so these files are
made from checkpoints by its rules."""

import json
import re

import numpy as np
import pytest

import gguf_files
from checkpoints import read_safetensors
from stores import ollama_model
from support import slow_but_for
from test_image_prompts import FILES, asking
from test_projectors import converted, distance, prompt_of, see
from test_python import ingle

__all__ = ["ingle"]  # a fixture

ATTENTION = {
    r"(self_attn|attention)\.([qkv])_proj": r"attn_\2",
    r"\w+\.(o|out)_proj": "attn_output",
}
TOWER = {r"vision_tower(\.vision_model)?|vision_model|(model\.)?visual": "v"}
TOWER |= {
    "multi_modal_projector": "mm",
    r"(\w\w+\.)?layers|blocks": "blk",
    r"attn\.proj": "attn_out",
}
GATED = {r"(feed_forward|mlp)\.(gate|up|down)_proj": r"ffn_\2"}
NAMES = {
    "gemma3": {r"embeddings\.": "", "projection_weight": "projection.weight"},
    "mistral3": GATED | {"ln_pre": "encoder_norm", "attention_norm": "attn_norm"},
    "llama4": {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
    | {r"embedding\.linear": "embedding"},
    "qwen2_5_vl": GATED | {r"norm(\d)": r"ln\1"},
    "qwen3_vl": {r"embed\.proj": "embed", "merger_list": "merger"},
    "qwen3_5": {r"embed\.proj": "embed"},
    "gemma4": None,  # its tensors are an mmproj file's
}
KEYS = {
    "block_count": ["depth", "num_hidden_layers"],
    "embedding_length": ["hidden_size"],
    "attention.head_count": ["num_heads", "num_attention_heads"],
    "projector.scale_factor": ["pooling_kernel_size"],
}
SAME = ["patch_size", "image_size", "window_size", "fullatt_block_indexes"]
KEYS |= {key: [key] for key in [*SAME, "deepstack_visual_indexes"]}


def tensors_of(name, checkpoint):
    header, data = read_safetensors(checkpoint / "model.safetensors")
    for key, entry in header.items():
        if not re.search("vis(ion|ual)|multi_modal", key):
            continue
        assert entry["dtype"] == "F32"
        values = np.frombuffer(data[slice(*entry["data_offsets"])], "f").reshape(entry["shape"])
        for old, new in (TOWER | ATTENTION | NAMES[name]).items():
            key = re.sub(old, new, key)
        if ".qkv." in key:
            for letter, third in zip("qkv", np.split(values, 3), strict=True):
                yield key.replace("attn.qkv", f"attn_{letter}"), third
        elif key == "v.patch_embed.proj.weight":
            yield from ((f"v.patch_embd_{at}.weight", values[:, :, at]) for at in (0, 1))
        elif key == "v.patch_embed.weight":
            yield key, values.reshape(-1, *values.shape[2:])
        else:
            yield key, values + ("soft_emb_norm" in key)


def joined(name):
    folder = converted(name)
    config = json.loads((folder / "checkpoint/config.json").read_text())
    tower = config["vision_config"]
    keys = {f".vision.{key}": tower[it] for key in KEYS for it in KEYS[key] if tower.get(it)}
    keys[".mm.tokens_per_image"] = config.get("mm_tokens_per_image")
    if NAMES[name]:
        own = tensors_of(name, folder / "checkpoint")
        tensors = {key: gguf_files.floats(values) for key, values in own}
    else:
        tensors = gguf_files.read(folder / "mmproj.gguf").tensors
    model = gguf_files.read(folder / "model.gguf").renamed({"qwen2vl": "qwen25vl"})
    return model.changed(keys, tensors)


@pytest.mark.parametrize("name", slow_but_for(list(NAMES), ["qwen3_vl", "mistral3"]))
def test_features_are_the_checkpoints(name, tmp_path):
    model = joined(name).write(tmp_path / "model.gguf")
    assert distance(*see(tmp_path, model, converted(name) / "checkpoint")) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "gemma3"])
def test_answers_are_those_with_an_mmproj_file(ingle, name, tmp_path):
    def answer(model):
        params = ingle.SamplingParams(temperature=0, max_tokens=1, logprobs=1)
        with ingle.LLM(model, device="cpu", threads=1) as llm:
            return llm.chat(asking("A", FILES[84], "B"), params).logprobs[0].top

    whole = joined(name).renamed({"rope.dimension_sections": "rope.mrope_section"})
    own = answer(ollama_model(tmp_path, "a/b", model=b"".join(whole.parts())))
    limit = 1e-2 if name == "gemma3" else 1e-5  # whose mmproj file has its projection as F16
    assert own == pytest.approx(answer(converted(name) / "model.gguf"), abs=limit)


def test_only_the_values_may_be_quantized(tmp_path):
    import gguf

    whole, kind = joined("qwen2_5_vl"), gguf.GGMLQuantizationType.Q8_0
    rounded = {
        key: gguf_files.Tensor(int(kind), it.shape, gguf.quantize(it.floats(), kind).tobytes())
        for key, it in whole.tensors.items()
        if re.fullmatch(r"v\..*attn_v\.weight", key)
    }
    restored = {key: gguf_files.floats(it.floats()) for key, it in rounded.items()}
    mixed = whole.changed(tensors=rounded).write(tmp_path / "mixed.gguf")
    alike = whole.changed(tensors=restored).write(tmp_path / "alike.gguf")
    assert rounded and distance(*see(tmp_path, mixed, alike)) < 1e-5


def test_an_unknown_tensor_is_refused(tmp_path):
    model = joined("qwen3_vl").changed(tensors={"v.clamp_data": gguf_files.floats([1])})
    assert "no use for tensor v.clamp_data" in see(tmp_path, model.write(tmp_path / "a.gguf"))[0]


@pytest.mark.slow
def test_gemma_3_has_no_row_for_its_placeholder(tmp_path):
    model, key, word = joined("gemma3"), "tokenizer.ggml.tokens", "<image_soft_token>"
    model.keys[key] = [{word: "<pad>"}.get(it, it) for it in model.keys[key]] + [word]
    for other in "tokenizer.ggml.token_type", "tokenizer.ggml.scores":
        if other in model.keys:
            model.keys[other].append(model.keys[other][model.keys[key].index("<pad>")])
    assert prompt_of(model.write(tmp_path / "model.gguf"))["text"].count("<pad>") == 16
