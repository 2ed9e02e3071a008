"""GGUF files that are split, damaged, or not what ingle runs."""

import random
import shutil
import struct

import numpy as np
import pytest

import ggufs
from checkpoints import tiny
from forward import IDS, info, logits, refusal, run_driver
from gguf_files import ARRAY, Gguf, Tensor, floats, read

SMALL = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "num_hidden_layers": 1}
NORM, QUERIES = "blk.0.attn_norm.weight", "blk.0.attn_q.weight"


def small(*flags):
    return ggufs.converted(tiny("llama", **SMALL), *flags)


def assert_refused(path, *words, **settings):
    message = refusal(path, **settings)
    assert str(path.parent) in message and all(word in message for word in words), message
    assert "config.json" not in message


def with_bytes(tmp_path, content):
    (tmp_path / "model.gguf").write_bytes(content)
    return tmp_path / "model.gguf"


def test_a_file_that_is_cut_anywhere(tmp_path):
    header, data = read(small()).parts()
    ends = [*range(0, 60, 3), *random.Random(0).sample(range(len(header)), 20), len(header)]
    for end in [*ends, len(header) + len(data) - 1]:
        assert_refused(with_bytes(tmp_path, (header + data)[:end]), "model.gguf", "truncated")


@pytest.mark.parametrize(
    "at, content, words",
    [
        (0, b"<!DO", ["not a GGUF file"]),
        (0, b"tjgg", ["GGML file"]),
        (0, b"version https://git-lfs", ["git lfs pull"]),
        (4, struct.pack("<I", 1), ["version 1 "]),
        (4, struct.pack("<I", 4), ["version 4 "]),
        (4, struct.pack(">I", 3), ["big-endian"]),
        (8, struct.pack("<Q", 2**63), ["tensors", "limit is 262144"]),
        (16, struct.pack("<Q", 2**32), ["keys", "limit is 65536"]),
        (24, struct.pack("<Q", 2**64 - 1), ["truncated or damaged"]),
        (24, struct.pack("<Q", 2000), ["limit is 1024"]),
        (32, b"\0", ["is not text"]),
    ],
)
def test_a_damaged_start(at, content, words, tmp_path):
    whole = small().read_bytes()
    assert_refused(with_bytes(tmp_path, whole[:at] + content + whole[at + len(content) :]), *words)


def test_version_2_and_another_alignment(tmp_path):
    whole = b"".join(read(small()).changed({"general.alignment": 4096}).parts())
    path = with_bytes(tmp_path, whole[:4] + struct.pack("<I", 2) + whole[8:])
    assert np.array_equal(logits(path), logits(small()))


@pytest.mark.parametrize("alignment", [1, 8, 64])
def test_the_gguf_packages_file_with_the_fewest_keys(alignment, tmp_path):
    import gguf

    folder = tiny("llama", **SMALL, num_key_value_heads=4, rope_parameters={"rope_theta": 1e4})
    original = ggufs.mixed(folder, ("F32", "Q8_0", "F16", "Q5_1", "BF16", "MXFP4"))
    file, path = read(original), tmp_path / "a.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_custom_alignment(alignment)
    for key in ["block_count", "context_length", "embedding_length", "feed_forward_length"]:
        writer.add_uint64(f"llama.{key}", file.keys[f"llama.{key}"])
    writer.add_head_count(4)
    writer.add_layer_norm_rms_eps(file.keys["llama.attention.layer_norm_rms_epsilon"])
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_array("deeper", [[["a"], ["bc", "d"]], [[0.5]]])
    for name, (kind, shape, data) in reversed(file.tensors.items()):
        rows = np.frombuffer(data, np.uint8).reshape(*shape[:-1], -1)
        writer.add_tensor(name, rows, raw_dtype=gguf.GGMLQuantizationType(kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    for settings in [{}, {"device": "cpu"}, {"device": "cpu", "mapped": 1}]:
        assert np.array_equal(logits(path, **settings), logits(original, **settings))


@pytest.mark.parametrize(
    "offset, words", [(0, ["overlap"]), (4, ["aligned"]), (2**64 - 32, ["truncated or damaged"])]
)
def test_a_misplaced_tensor(offset, words, tmp_path):
    whole = bytearray(small().read_bytes())
    at = whole.index(NORM.encode()) + len(NORM) + 4 + 8 + 4
    whole[at : at + 8] = struct.pack("<Q", offset)
    assert_refused(with_bytes(tmp_path, whole), NORM, *words)


@pytest.mark.parametrize("old, new", [("attn_k.", "attn_v."), ("key_length", "head_count")])
def test_a_name_that_occurs_twice(old, new, tmp_path):
    whole = small().read_bytes().replace(old.encode(), new.encode())
    assert_refused(with_bytes(tmp_path, whole), new, "twice")


@pytest.mark.parametrize(
    "key, value, words",
    [
        ("odd", struct.pack("<I", 13), ["odd", "no value type 13"]),
        ("odd", struct.pack("<I", ARRAY) + struct.pack("<IQ", ARRAY, 1) * 9, ["limit of 8"]),
        ("odd", struct.pack("<IIQIQ", ARRAY, ARRAY, 1, 13, 1), ["no value type 13"]),
        ("odd", struct.pack("<IIQIQ", ARRAY, ARRAY, 1, 0, 2**24), ["truncated or damaged"]),
        ("odd", struct.pack("<IIQ", ARRAY, 10, 2**61), ["limit is 16777216"]),
        ("odd", struct.pack("<IIQ", ARRAY, 8, 2**24), ["truncated or damaged"]),
        ("general.alignment", 0, ["power of two"]),
        ("general.alignment", 48, ["power of two"]),
        ("general.architecture", None, ["general.architecture is missing"]),
        ("general.architecture", "mamba", ['"mamba" is not supported', "qwen3moe"]),
        ("general.architecture", "clip", ["mmproj"]),
        ("general.type", "adapter", ["LoRA adapter"]),
        ("general.type", "imatrix", ["importance matrix"]),
        ("split.count", 5000, ["1024 parts"]),
        ("split.no", 1, ["split.no"]),
        ("prism.hadamard.version", 1, ["prism.hadamard.version"]),
        (".block_count", None, ["llama.block_count is missing"]),
        (".block_count", 0, ["must not be 0"]),
        (".block_count", 2**40, ["block_count must be"]),
        (".block_count", "1", ["block_count must be"]),
        (".block_count", [[1]], ["block_count must be"]),
        (".block_count", 2, ["blk.1.attn_norm.weight is missing"]),
        (".nextn_predict_layers", 1, ["more than nextn_predict_layers"]),
        (".embedding_length", 64, ["token_embd.weight", "[32, 320]", "[64, 320]"]),
        (".attention.head_count", -1, ["head_count must be"]),
        (".attention.head_count", [], ["has 0 items"]),
        (".attention.head_count_kv", 3, ["must divide"]),
        (".attention.layer_norm_rms_epsilon", None, ["epsilon is missing"]),
        (".attention.layer_norm_rms_epsilon", float("nan"), ["rms_norm_eps"]),
        (".attention.causal", False, ["causal attention only"]),
        (".attention.max_alibi_bias", 8.0, ["max_alibi_bias changes the arithmetic"]),
        (".logit_scale", 0.5, ["logit_scale changes the arithmetic"]),
        (".expert_count", 8, ["Mixtral"]),
        (".hidden_activation", "relu", ["relu"]),
        (".rope.dimension_count", 4, ["rotates whole heads"]),
        (".rope.scaling.type", "longrope", ["longrope"]),
    ],
)
def test_a_key_that_is_refused(key, value, words, tmp_path):
    assert_refused(read(small()).changed({key: value}).write(tmp_path / "a.gguf"), *words)


def test_keys_that_change_nothing(tmp_path):
    keys = {".logit_scale": 1.0, ".attention.clamp_kqv": 0.0, ".expert_count": 0, ".new": [1.5]}
    path = read(small()).changed(keys).write(tmp_path / "a.gguf")
    assert np.array_equal(logits(path), logits(small()))


@pytest.mark.parametrize(
    "name, key, value, words",
    [
        ("qwen3", ".attention.sliding_window", 20, ["sliding_window changes"]),
        ("qwen3", ".attention.head_count_kv", [2, 2, 1], ["differs between layers"]),
        ("glm4_moe_lite", ".expert_gating_func", 1, ["DeepSeek-V2"]),
    ],
)
def test_a_key_that_a_family_refuses(name, key, value, words, tmp_path):
    assert_refused(read(ggufs.model(name)).changed({key: value}).write(tmp_path / "a.gguf"), *words)


@pytest.mark.parametrize(
    "name, tensor, words",
    [
        (QUERIES, None, ["is missing"]),
        (QUERIES, floats(np.ones((16, 64))), ["[64, 16]", "[32, 32]"]),
        (QUERIES, Tensor(0, (0, 32), b""), ["[32, 0]"]),
        (QUERIES, Tensor(0, (2**62, 32), b""), ["impossible"]),
        (QUERIES, Tensor(0, (1,) * 5, bytes(4)), ["5 dimensions"]),
        (QUERIES, Tensor(12, (32, 32), b""), ["whole blocks of Q4_K"]),
        (QUERIES, Tensor(35, (4, 256), bytes(264)), ["TQ2_0", "not supported"]),
        (QUERIES, Tensor(31, (32, 32), bytes(576)), ["Q4_0_4_4"]),
        (QUERIES, Tensor(200, (32, 32), b""), ["number 200"]),
        (NORM, Tensor(8, (32,), bytes(34)), ["Q8_0", "for a vector"]),
        ("blk.0.attn_q_norm.weight", floats(np.ones(8)), ["no use for"]),
        ("blk.0.attn_q.scale", floats([2]), ["no use for"]),
        ("blk.1.attn_norm.weight", floats(np.ones(32)), ["no use for"]),
        ("output.bias", floats(np.ones(320)), ["no use for"]),
        ("rope_freqs.weight", floats(np.ones(5)), ["4 floats"]),
    ],
)
def test_a_tensor_that_is_refused(name, tensor, words, tmp_path):
    path = read(small()).changed(tensors={name: tensor}).write(tmp_path / "a.gguf")
    assert_refused(path, name, *words)


@pytest.mark.parametrize("rows", [56, 72])
def test_a_fused_tensor_whose_parts_do_not_add_up(rows, tmp_path):
    tensors = {"blk.0.attn_qkv.weight": floats(np.ones((rows, 32)))}
    path = read(small("--fuse-qkv")).changed(tensors=tensors).write(tmp_path / "a.gguf")
    assert_refused(path, "attn_qkv.weight", "shape")


def test_files_that_lack_the_model(tmp_path):
    file = read(small())
    assert_refused(Gguf(file.keys, {}).write(tmp_path / "a.gguf"), "only a vocabulary")
    further = file.renamed({"blk.0": "blk.1"}).changed(
        {".block_count": 2, ".nextn_predict_layers": 1}
    )
    assert_refused(further.write(tmp_path / "a.gguf"), "MTP")
    assert_refused(tmp_path / "absent.gguf", "No such file")


def test_a_header_gives_the_sizes_and_no_weights(tmp_path):
    path = ggufs.mixed(tiny(**ggufs.MODELS["gemma4_text"]))
    (tmp_path / "a.gguf.header").write_bytes(read(path).parts()[0])
    assert info(tmp_path / "a.gguf.header", show="config") == info(path)
    assert_refused(tmp_path / "a.gguf.header", "only the header")


def test_a_quantized_file_is_not_quantized_again():
    path = ggufs.mixed(tiny("llama", **SMALL), ("Q8_0",))
    assert_refused(path, "already quantized to Q8_0", quantize=4)


@pytest.fixture
def parts(tmp_path):
    shutil.copytree(small("--split-max-tensors", "5").parent, tmp_path / "set")
    return sorted((tmp_path / "set").iterdir())


def test_a_split_set(parts):
    assert len(parts) == 3 and np.array_equal(logits(parts[0]), logits(small()))
    bare = small("--split-max-tensors", "5", "--no-tensor-first-split")
    assert not read(bare).tensors and np.array_equal(logits(bare), logits(small()))
    assert_refused(parts[1], "part 2 of 3", f"use the first, {parts[0]}")


def test_a_part_that_is_missing_cut_repeated_or_foreign(parts):
    first, second, third = parts
    file = read(third)
    third.unlink()
    assert_refused(first, f"{third} is missing")
    third.write_bytes(b"".join(file.parts())[:-1])
    assert_refused(first, str(third), "truncated")
    shutil.copy(second, third)
    assert_refused(first, f"{third} holds part 2, not part 3")
    file.changed({"split.tensors.count": 99}).write(third)
    assert_refused(first, f"{third} is not of the same set")
    Gguf(file.keys, read(second).tensors).write(third)
    assert_refused(first, "is in both", second.name, third.name)
    Gguf(file.keys, {}).write(third)
    assert_refused(first, "should have 12 tensors, but has 10")
    assert_refused(first.rename(first.with_name("renamed.gguf")), "-00001-of-00003.gguf")


@pytest.mark.parametrize("name", ["split", "qwen3_5_text"])
def test_running_out_of_memory(name):
    path = small("--split-max-tensors", "5") if name == "split" else ggufs.model(name)
    for count in range(1000):
        done = run_driver(path, IDS[:2], show="info", fail=count)
        if done.returncode == 0:
            break
        assert "out of memory" in done.stderr
    assert 10 < count < 999
