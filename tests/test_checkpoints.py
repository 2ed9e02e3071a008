"""Checkpoints as they are found: every layout reads alike, and a broken one is refused by name."""

import functools
import itertools
import json
import pickle
import struct
import zipfile

import pytest

from checkpoints import (
    SIZES,
    edited,
    mlx_copy,
    model_class,
    read_config,
    read_safetensors,
    tiny,
    transformers_logits,
    write_safetensors,
)
from families import MODELS
from forward import IDS, info, logits, refusal, run_driver, worst_error
from support import INGLE, attempt

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
NORM = "model.norm.weight"
UP = "model.layers.1.mlp.up_proj"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
WRAPPED = [
    "gemma3", "gemma4", "gemma4_unified", "glm46v", "glm4v", "glm4v_moe", "llama4", "mistral3",
    "qwen2_5_vl", "qwen2_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe",
]  # fmt: skip
GGUF = b"GGUF\x03\0\0\0" + bytes(100)


def sharded():
    return tiny(shard_size="700KB")


def mixed():
    return mlx_copy(tiny("qwen3", "bfloat16"), overrides={UP: {"bits": 6, "group_size": 32}})


def assert_reads_like(folder, source, **settings):
    assert (logits(folder, IDS[:8], **settings) == logits(source, IDS[:8], **settings)).all()


def assert_refused(folder, *words, **settings):
    message = refusal(folder, **settings).replace(str(folder), "")
    assert all(word in message for word in words), message


def change_header(folder, change):
    """change(header) edits the header, or returns another."""
    header, data = read_safetensors(folder / WEIGHTS)
    write_safetensors(folder / WEIGHTS, change(header) or header, data)
    return folder


def without_tensor(folder, name):
    return change_header(folder, lambda header: {k: v for k, v in header.items() if k != name})


def renamed(entries, body, head):
    return {
        body + key.removeprefix("model.") if key.startswith("model.") else head + key: value
        for key, value in entries.items()
    }


def test_shards_with_and_without_an_index(tmp_path):
    assert len(list(sharded().glob("*.safetensors"))) > 2
    assert_reads_like(sharded(), tiny())
    (edited(sharded(), tmp_path) / INDEX).unlink()
    for stranger in ["consolidated.safetensors", "adapter_model.safetensors", "model.gguf"]:
        (tmp_path / stranger).write_bytes(b"never opened")
    assert_reads_like(tmp_path, tiny())


def test_index_left_behind_by_a_converter(tmp_path):
    (edited(tiny(), tmp_path) / INDEX).write_bytes((sharded() / INDEX).read_bytes())
    assert_reads_like(tmp_path, tiny())


def test_index_of_other_shards_left_behind(tmp_path):
    stale = {"weight_map": {"lm_head.weight": "model-00099-of-00099.safetensors"}}
    (edited(sharded(), tmp_path) / INDEX).write_text(json.dumps(stale))
    assert_reads_like(tmp_path, tiny())


def test_tensor_in_two_shards_is_settled_by_the_index(tmp_path):
    other = tiny(seed=1)
    (edited(tiny(), tmp_path) / "model-b.safetensors").write_bytes((other / WEIGHTS).read_bytes())
    assert_refused(tmp_path, "in two files")
    homes = dict.fromkeys(read_safetensors(other / WEIGHTS)[0], "model-b.safetensors")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": homes | {"unused": WEIGHTS}}))
    assert_reads_like(tmp_path, other)


def test_links_into_a_blob_store(tmp_path):
    blobs, snapshot = edited(sharded(), tmp_path / "blobs"), tmp_path / "snapshots/main"
    snapshot.mkdir(parents=True)
    for file in blobs.iterdir():
        (snapshot / file.name).symlink_to(f"../../blobs/{file.name}")
    assert_reads_like(snapshot, tiny())


@pytest.mark.parametrize("misalign", [1, 6])
@pytest.mark.parametrize("source, bits", [(tiny, 0), (tiny, 4), (mixed, 0)])
@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_misaligned_tensors(device, source, bits, misalign, tmp_path):
    path = edited(source(), tmp_path) / WEIGHTS
    write_safetensors(path, *read_safetensors(path), misalign)
    assert_reads_like(tmp_path, source(), quantize=bits, device=device)


def test_config_as_an_editor_saves_it(tmp_path):
    config = read_config(tiny()) | {"hidden_size": 128.0, "unused": float("inf")}
    text = json.dumps(dict(reversed(config.items())), indent=2).replace("\n", "\r\n")
    (edited(tiny(), tmp_path) / "config.json").write_bytes(text.encode("utf-8-sig"))
    assert_reads_like(tmp_path, tiny())


@pytest.mark.parametrize(
    "body, head", [("language_model.model.", "language_model."), ("model.language_model.", "")]
)
def test_language_model_of_a_multimodal_checkpoint(body, head, tmp_path):
    text = read_config(mixed())
    del text["quantization_config"]
    quantization = text.pop("quantization")
    quantization |= renamed({UP: quantization.pop(UP)}, body, head)
    config = {"model_type": "llava", "text_config": text, "quantization": quantization}
    change_header(edited(mixed(), tmp_path, config), lambda header: renamed(header, body, head))
    assert_reads_like(tmp_path, mixed())
    assert info(tmp_path) == info(tmp_path, "config") == info(mixed())


def test_bare_body_of_an_embedding_model(tmp_path):
    change_header(without_tensor(edited(tiny(), tmp_path), HEAD), lambda h: renamed(h, "", ""))
    assert_reads_like(tmp_path, tiny(), show="hidden")
    (tmp_path / "text").write_text("Some words.")
    for command in ["run", "Hi"], ["eval", "--text", tmp_path / "text"]:
        done = attempt(INGLE, *command, "--model", tmp_path)
        assert done.returncode == 1 and "no output head" in done.stderr


@pytest.mark.parametrize(
    "vocab, changed", [(SIZES["vocab_size"], 257), (20001, 9000), (20001, 19900)]
)
def test_a_head_that_was_trained_in_one_row_is_not_taken_for_tied(vocab, changed, tmp_path):
    tied = tiny(tie_word_embeddings=True, vocab_size=vocab)
    header, data = read_safetensors(tied / WEIGHTS)
    head = bytearray(data[slice(*header[EMBEDDING]["data_offsets"])])
    row = 4 * SIZES["hidden_size"]
    head[changed * row : (changed + 1) * row] = bytes(row)
    header[HEAD] = header[EMBEDDING] | {"data_offsets": [len(data), len(data) + len(head)]}
    write_safetensors(edited(tied, tmp_path) / WEIGHTS, header, data + head)
    assert worst_error(logits(tmp_path, threads=3), transformers_logits(tmp_path, IDS)) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", WRAPPED)
def test_a_config_that_both_ties_and_unties_is_counted_as_transformers_builds_it(name, tmp_path):
    import torch
    from transformers import AutoConfig

    config = read_config(tiny(**MODELS[name]))

    def written(outer, inner):
        config["tie_word_embeddings"], config["text_config"]["tie_word_embeddings"] = outer, inner
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    counts = {tied: info(written(tied, tied), "config")["parameters"] for tied in [False, True]}
    assert counts[False] > counts[True]
    for outer in [False, True]:
        settings = AutoConfig.from_pretrained(written(outer, not outer))
        with torch.device("meta"):
            model = model_class(settings).from_config(settings)
        tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        assert info(tmp_path, "config")["parameters"] == counts[tied], outer


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_what_a_config_leaves_out_is_what_transformers_fills_in(name, tmp_path):
    from transformers import AutoConfig

    def language_model(config):
        config = config.get("thinker_config", config)
        return config.get("text_config", config)

    source = tiny(**MODELS[name])
    config = read_config(source)
    text = language_model(config)
    kind, given = text["model_type"], SIZES | MODELS[name]
    text.clear()
    text |= {key: value for key, value in given.items() if key not in ["family", "shard_size"]}
    text["model_type"] = kind
    assert_reads_like(edited(source, tmp_path / "short", config), source)

    text.clear()
    text["model_type"] = kind
    if name.startswith(("glm4_moe", "glm4v_moe", "qwen3_omni")) and "lite" not in name:
        text["head_dim"] = 128  # their other defaults imply an odd one
    bare = edited(source, tmp_path / "bare", config)
    AutoConfig.from_pretrained(bare).save_pretrained(tmp_path / "full")
    assert info(bare, "config") == info(tmp_path / "full", "config")


@pytest.mark.parametrize(
    "old, new, words",
    [
        ("model.", "model.decoder.", ["does not know", "model.decoder.embed_tokens.weight"]),
        ("q_proj", "qkv_proj", ["q_proj.weight", "every layer"]),
    ],
)
def test_a_whole_checkpoint_with_other_names_is_not_called_partial(old, new, words, tmp_path):
    edited(tiny(), tmp_path)
    change_header(tmp_path, lambda header: {k.replace(old, new): v for k, v in header.items()})
    message = refusal(tmp_path)
    assert all(word in message for word in words)
    assert "download" not in message and "shard" not in message


def test_tied_head_however_it_is_stored(tmp_path):
    tied = tiny(tie_word_embeddings=True)
    header, data = read_safetensors(tied / WEIGHTS)
    start, end = header[EMBEDDING]["data_offsets"]
    header[HEAD] = header[EMBEDDING] | {"data_offsets": [len(data), len(data) + end - start]}
    write_safetensors(edited(tied, tmp_path / "twice") / WEIGHTS, header, data + data[start:end])
    without_tensor(edited(tmp_path / "twice", tmp_path / "head-alone"), EMBEDDING)
    edited(tied, tmp_path / "unsaid", without=["tie_word_embeddings"])
    for folder in tmp_path.iterdir():
        assert_reads_like(folder, tied)
        assert info(folder) == info(tied)


def test_head_that_is_wrongly_declared_tied(tmp_path):
    edited(tiny(), tmp_path, tie_word_embeddings=True)
    assert worst_error(logits(tmp_path), transformers_logits(tmp_path, IDS)) < 1e-3


@pytest.mark.parametrize("source", [tiny, mixed, lambda: tiny("qwen2", "float16")])
def test_config_alone_implies_the_sizes(source, tmp_path):
    (edited(source(), tmp_path) / WEIGHTS).unlink()
    assert info(tmp_path, "config") == info(source())


@pytest.mark.parametrize(
    "changes, words",
    [
        (
            {"model_type": "quagga"},
            ["quagga", "gemma3, gemma4, gemma4_unified, glm", "qwen3_vl_moe"],
        ),
        ({"model_type": None}, ["model_type", "missing"]),
        ({"model_type": "\x1b[2J"}, ["model_type"]),
        ({"text_config": []}, ["text_config", "an object"]),
        ({"hidden_act": "gelu"}, ["hidden_act", "gelu"]),
        ({"is_causal": False}, ["is_causal"]),
        ({"use_bidirectional_attention": True}, ["use_bidirectional_attention"]),
        ({"per_layer_config": {"1": {"head_dim": 32}}}, ["per_layer_config"]),
        ({"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
        ({"rope_traditional": True}, ["rope_traditional"]),
        ({"rope_parameters": {"rope_type": "twine"}}, ["twine", "llama3 or yarn"]),
        ({"rope_parameters": {"rope_type": "longrope"}}, ["longrope"]),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, ["partial_rotary_factor"]),
        ({"rope_parameters": {"full_attention": {}}}, ["rope_parameters"]),
        ({"rope_parameters": {"rope_theta": float("nan")}}, ["rope_theta"]),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, ["dynamic"]),
        ({"rope_scaling": {"type": "linear"}}, ["factor", "missing"]),
        ({"rope_scaling": {"type": "yarn", "factor": 0}}, ["factor"]),
        ({"rope_scaling": "linear"}, ["rope_scaling"]),
        ({"layer_types": ["full_attention"]}, ["layer_types", "3 layers"]),
        ({"layer_types": ["linear_attention"] * 3}, ["linear_attention"]),
        ({"layer_types": [None] * 3}, ["layer_types"]),
        ({"num_hidden_layers": 10**9}, ["num_hidden_layers", "1024"]),
        ({"num_hidden_layers": 4, "layer_types": None}, ["model.layers.3.", "missing"]),
        ({"vocab_size": 2**70}, ["vocab_size"]),
        ({"vocab_size": 321}, [EMBEDDING, "[320, 128]", "[321, 128]"]),
        ({"hidden_size": "128"}, ["hidden_size", "whole number"]),
        ({"hidden_size": 127.5}, ["hidden_size", "127.5"]),
        ({"num_attention_heads": 0}, ["num_attention_heads"]),
        ({"num_key_value_heads": 3}, ["num_key_value_heads", "divide"]),
        ({"head_dim": 63}, ["head_dim", "even"]),
        ({"rms_norm_eps": -1}, ["rms_norm_eps"]),
        ({"attention_bias": True}, ["q_proj.bias", "missing"]),
        ({"tie_word_embeddings": "no"}, ["tie_word_embeddings", "true or false"]),
        ({"quantization_config": {"quant_method": "hqq", "bits": 4}}, ["hqq", "--quantize"]),
        ({"quantization_config": {"quant_method": "quark"}}, ["quark", "mlx-lm"]),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, ["bitsandbytes"]),
        ({"quantization_config": {"load_in_8bit": True}}, ["bitsandbytes"]),
        ({"quantization": {"mode": "mxfp6"}}, ["mxfp6", "mxfp8 or nvfp4"]),
        ({"quantization": {"mode": "nvfp4", "group_size": 32}}, ["nvfp4", "groups of 16"]),
        ({"quantization": {"bits": 7}}, ["bits", "6 or 8"]),
        ({"quantization": {"group_size": 48}}, ["group_size", "48"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_bad_config(changes, words, tmp_path):
    assert_refused(edited(tiny(), tmp_path, **changes), *words)


@pytest.mark.parametrize(
    "quantization, words",
    [
        (None, ["is quantized", '"quantization"']),
        ({"bits": 4, "group_size": 64}, [UP, "4 bits", "[192, 24]", "[192, 16]"]),
        ({UP: {"bits": 6, "group_size": 64}}, [f"{UP}.scales", "groups of 64"]),
        ({UP: {"bits": 6, "group_size": 32, "mode": "mxfp8"}}, ["mxfp8"]),
    ],
)
def test_quantization_that_disagrees_with_the_tensors(quantization, words, tmp_path):
    edited(mixed(), tmp_path, quantization=quantization, quantization_config=None)
    assert_refused(tmp_path, *words)


@pytest.mark.parametrize("name", [HEAD, EMBEDDING, NORM, f"{UP}.scales", f"{UP}.biases"])
def test_missing_tensor(name, tmp_path):
    assert_refused(without_tensor(edited(mixed(), tmp_path), name), name.rpartition(".")[0])


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_any_allocation_may_fail(device):
    run = functools.partial(run_driver, sharded(), IDS[:2], quantize=4, threads=1, device=device)
    for count in itertools.count():
        done = run(fail=count)
        if done.returncode == 0:
            break
        assert "out of memory" in done.stderr
    assert count > 30 and done.stdout == run().stdout


def test_quantizing_what_cannot_be():
    assert_refused(mixed(), "already quantized to 4 bits", quantize=8)
    assert_refused(mixed(), "already quantized to 4 bits", quantize="4:128")
    assert_refused(tiny(), "7 bits", quantize=7)
    assert_reads_like(mixed(), mixed(), quantize=4)


@pytest.mark.parametrize(
    "fields, words",
    [
        ({"data_offsets": [0, 512]}, ["overlap"]),
        ({"data_offsets": [10**9, 10**9 + 512]}, ["truncated"]),
        ({"data_offsets": [2**64 - 513, 2**64 - 1]}, ["truncated"]),
        ({"data_offsets": [2**64 - 256, 256]}, ["data_offsets"]),
        ({"data_offsets": [-512, 0]}, ["data_offsets"]),
        ({"data_offsets": [0]}, ["data_offsets"]),
        ({"shape": [2**62 + 128]}, ["shape", "512 bytes"]),
        ({"shape": [64]}, ["shape", "512 bytes"]),
        ({"shape": [1] * 100}, ["shape"]),
        ({"shape": [2, 64]}, ["[2, 64]", "[128]"]),
        ({"dtype": "F8_E4M3", "shape": [512]}, ["F8_E4M3", "BF16"]),
        ({"dtype": 4}, ["dtype"]),
    ],
)
def test_bad_tensor(fields, words, tmp_path):
    change_header(edited(tiny(), tmp_path), lambda header: header[NORM].update(fields))
    assert_refused(tmp_path, NORM, *words)


@pytest.mark.parametrize(
    "file, damage, words",
    [
        (WEIGHTS, lambda data: data[:-1], ["truncated", "download"]),
        (WEIGHTS, lambda data: data[:100], ["truncated", "download"]),
        (WEIGHTS, lambda _: b"", ["truncated"]),
        (WEIGHTS, lambda data: bytes(len(data)), ["damaged", "download"]),
        (WEIGHTS, lambda data: b"\xff" * 8 + data[8:], ["header"]),
        (WEIGHTS, lambda _: struct.pack("<Q", 2) + b"[]", ["not a JSON object"]),
        (WEIGHTS, lambda _: struct.pack("<Q", 17_000_000) + bytes(17_000_000), ["limit"]),
        (WEIGHTS, lambda _: LFS_POINTER, ["git lfs pull"]),
        (WEIGHTS, lambda _: GGUF, ["GGUF"]),
        (WEIGHTS, lambda _: pickle.dumps({"weights": [1.0]}, 4), ["pickle"]),
        ("config.json", lambda _: LFS_POINTER, ["git lfs pull"]),
        ("config.json", lambda data: data[:50], ["invalid JSON"]),
        (INDEX, lambda _: b"{}", ["weight_map"]),
    ],
)
def test_damaged_file(file, damage, words, tmp_path):
    path = edited(tiny(), tmp_path) / file
    path.write_bytes(damage(path.read_bytes() if path.exists() else b""))
    assert_refused(tmp_path, file, *words)


def test_missing_shard(tmp_path):
    shard = sorted(edited(sharded(), tmp_path).glob("*.safetensors"))[1]
    shard.unlink()
    assert_refused(tmp_path, shard.name, "missing", "ingle pull")
    (tmp_path / INDEX).unlink()
    assert_refused(tmp_path, "a shard is absent")


@pytest.mark.parametrize("name", ["../x", "inner/../../x", "{outside}"])
def test_shard_outside_the_folder(name, tmp_path):
    folder = edited(tiny(), tmp_path / "model")
    (folder / "inner").mkdir()
    names = read_safetensors((folder / WEIGHTS).rename(tmp_path / "x"))[0]
    weight_map = dict.fromkeys(names, name.format(outside=tmp_path / "x"))
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    assert_refused(folder, "not a file inside the folder")


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize(
    "name, word",
    [
        ("model-Q4_0.gguf", "GGUF"),
        ("pytorch_model-00001-of-00002.bin", "pickle"),
        ("consolidated.00.pth", "pickle"),
        ("consolidated.safetensors", "Mistral's own layout"),
        ("adapter_model.safetensors", "--lora"),
        ("README.md", "has no"),
    ],
)
def test_folder_of_something_else(name, word, has_config, tmp_path):
    (edited(tiny(), tmp_path) / WEIGHTS).rename(tmp_path / name)
    if not has_config:
        (tmp_path / "config.json").unlink()
    assert_refused(tmp_path, word)


def test_name_that_is_no_folder(tmp_path):
    (tmp_path / "a").write_bytes(GGUF)
    with zipfile.ZipFile(tmp_path / "b", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    assert_refused(tmp_path / "a", "has no weights")
    assert_refused(tmp_path / "b", "pickle", "safetensors")
    assert_refused(tiny() / WEIGHTS, "give the folder")
    assert_refused(tmp_path / "absent", "No such file")
    assert_refused("shape:qwen3-0.6b:f8", "qwen3-8b", ":bf16")
