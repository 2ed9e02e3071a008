"""ingle quantize: what it writes, what it refuses, and what calibration and budgets gain."""

import json
import os
import random
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

from checkpoints import (
    edited,
    mlx_copy,
    mlx_logits,
    read_config,
    read_safetensors,
    sentence_model,
    tiny,
    write_safetensors,
)
from families import MODELS
from forward import IDS, logits, mean_divergence, shown, worst_error
from layouts import in_blocks, read_floats, respell, save
from support import INGLE, attempt, is_sanitized, output, slow_but_for

WEIGHTS = "model.safetensors"
FORMATS = {
    **{f"{bits}": (bits, 64, "affine") for bits in (2, 3, 4, 5, 6, 8)},
    "4:32": (4, 32, "affine"),
    "4:128": (4, 128, "affine"),
    "mxfp4": (4, 32, "mxfp4"),
    "mxfp8": (8, 32, "mxfp8"),
    "nvfp4": (4, 16, "nvfp4"),
}


def prose(seed, words=700):
    dice = random.Random(seed)
    return " ".join(dice.choices(["the", "tide", "came", "in", "over", "rocks", "and"], k=words))


@pytest.fixture
def text(tmp_path):
    """Sanitizers make calibration ten times slower, so they get just over two chunks."""
    (tmp_path / "text.txt").write_text(prose(0, 240) if is_sanitized() else prose(0))
    return tmp_path / "text.txt"


def source():
    return tiny("llama", dtype="bfloat16")


def flags_of(name):
    bits, group, mode = FORMATS[name]
    return ["--format", mode, "--bits", bits, "--group-size", group]


def quantize(model, folder, *flags):
    output(INGLE, "quantize", model, "-o", folder, *flags)
    return Path(folder)


def tensors(folder):
    header, data = read_safetensors(folder / WEIGHTS)
    return {
        name: (entry["dtype"], entry["shape"], data[slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }


def formats(folder):
    """{module: (bits, group, mode)} of the quantized ones."""
    usual = read_config(folder)["quantization"]
    modules = [name.removesuffix(".scales") for name in tensors(folder) if "scales" in name]
    own = {module: usual.get(module, usual) for module in modules}
    return {module: (it["bits"], it["group_size"], it["mode"]) for module, it in own.items()}


def divergence(folder, original):
    from tokenizers import Tokenizer

    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(prose(1)).ids[:200]
    return mean_divergence(logits(folder, ids), logits(original, ids))


def assert_mlx_agrees(folder):
    assert worst_error(logits(folder, IDS[:18]), mlx_logits(folder, IDS[:18])) < 1e-3


# ---- Plain rounding ----


@pytest.mark.parametrize("name", FORMATS)
def test_without_calibration_the_tensors_are_mlxs(tmp_path, name):
    bits, group, mode = FORMATS[name]
    ours = quantize(source(), tmp_path / "out", *flags_of(name))
    assert tensors(ours) == tensors(mlx_copy(source(), bits, group, mode=mode))
    assert shown(source(), show="weights", mode=name) == shown(ours, show="weights")


def test_the_other_files_come_along(tmp_path):
    sentence_model(tmp_path / "in", "mean", normalize=True)
    for name in ("LICENSE", "chat_template.jinja", "pytorch_model.bin", "notes.txt"):
        (tmp_path / "in" / name).write_text(name)
    out = quantize(tmp_path / "in", f"{tmp_path}/a/b/out/./")
    names = {str(path.relative_to(out)) for path in out.rglob("*")}
    kept = {"LICENSE", "chat_template.jinja", "tokenizer.json", "1_Pooling/config.json"}
    assert kept <= names and not {"pytorch_model.bin", "notes.txt"} & names
    assert all((out / name).read_bytes() == (tmp_path / "in" / name).read_bytes() for name in kept)
    assert shown(out, show="hidden", ids=IDS) == shown(
        tmp_path / "in", show="hidden", ids=IDS, quantize=4
    )


RULES = [r"layers\.0\..*down=8:32", "down_proj=mxfp4", "(?=lm_)lm_head=none", r"[qk]_proj$=6"]


def test_the_first_matching_rule_wins(tmp_path, text):
    rules = [word for rule in RULES for word in ("--rule", rule)]
    out = quantize(source(), tmp_path / "out", "--bits", 3, *rules)
    found = formats(out)
    assert found["model.layers.0.mlp.down_proj"] == (8, 32, "affine")
    assert found["model.layers.1.mlp.down_proj"] == (4, 32, "mxfp4")
    assert found["model.layers.2.self_attn.k_proj"] == (6, 64, "affine")
    assert found["model.embed_tokens"] == (3, 64, "affine") and "lm_head" not in found
    assert_mlx_agrees(out)
    at_load = ["-m", source(), "--quantize", 3, *rules, "--device", "cpu"]
    report = json.loads(
        output(INGLE, "eval", *at_load, "--text", text, "--reference", out, "--json")
    )
    assert (report["kl"], report["top1"]) == (0, 1)


def test_what_was_left_out_is_mentioned(tmp_path):
    done = attempt(INGLE, "quantize", source(), "-o", tmp_path / "a", "--rule", "dwon=8")
    assert done.returncode == 0 and '"dwon=8" applies to no matrix' in done.stderr
    done = attempt(INGLE, "quantize", source(), "-o", tmp_path / "b", "--group-size", 128)
    assert done.returncode == 0 and "192 columns" in done.stderr


# ---- Calibration ----


@pytest.mark.parametrize(
    "name", slow_but_for(["3", "4:32", "8", "mxfp4", "mxfp8", "nvfp4"], ["3", "nvfp4"])
)
def test_calibration_lowers_the_divergence(tmp_path, text, name):
    bits, group, mode = FORMATS[name]
    out = quantize(source(), tmp_path / "out", *flags_of(name), "--calibration", text)
    plain = mlx_copy(source(), bits, group, mode=mode)
    assert divergence(out, source()) < 0.6 * divergence(plain, source())
    assert {k: v[:2] for k, v in tensors(out).items()} == {
        k: v[:2] for k, v in tensors(plain).items()
    }
    assert_mlx_agrees(out)


# The types that mlx-lm has, each with another mechanism or layout.
FAMILIES = [
    "gemma3", "gemma4", "gemma4_text-experts", "glm4", "glm4_moe", "glm4_moe_lite", "gpt_oss",
    "llama4", "mistral3", "qwen2", "qwen2_moe", "qwen3_5_moe", "qwen3_next", "qwen3_vl_moe",
]  # fmt: skip
# Between them, these have every op.
SANITIZED = ["gemma4_text-experts", "glm4_moe_lite", "qwen3_next"]


@pytest.mark.parametrize("name", slow_but_for(FAMILIES, SANITIZED))
def test_every_mechanism_is_calibrated_and_loads_in_mlx(tmp_path, text, name):
    original = tiny(**MODELS[name])
    config = respell(read_config(original))
    if name == "gpt_oss":  # as mlx-lm always has them
        config["rope_scaling"]["truncate"], config["swiglu_limit"] = True, 7.0
    if name == "gemma3":  # mlx-lm does not read layer_types
        config["text_config"]["sliding_window_pattern"] = 2
    if name == "qwen3_vl_moe":
        config["text_config"]["norm_topk_prob"] = True  # which mlx-lm insists on
    original = edited(original, tmp_path / "in", config)
    plain = quantize(original, tmp_path / "plain")
    assert worst_error(logits(plain), logits(original, quantize=4)) < 1e-3
    out = quantize(original, tmp_path / "out", "--calibration", text)
    assert divergence(out, original) < 0.8 * divergence(plain, original)
    assert_mlx_agrees(out)


def test_experts_that_are_already_mxfp4_are_kept(tmp_path, text):
    original = in_blocks(tiny(**MODELS["gpt_oss"]))
    out = quantize(original, tmp_path / "out", "--bits", 8, "--calibration", text)
    assert formats(out)["model.layers.1.mlp.experts.up_proj"] == (4, 32, "mxfp4")
    assert formats(out)["model.layers.1.self_attn.q_proj"] == (8, 64, "affine")
    assert divergence(out, original) < 0.1 * divergence(
        quantize(original, tmp_path / "4"), original
    )


def test_experts_that_the_text_never_chose_are_sound(tmp_path):
    import mlx.core as mx

    original = tiny(**MODELS["qwen3_moe"])
    (tmp_path / "text.txt").write_text("aaa")
    out = quantize(original, tmp_path / "out", "--calibration", tmp_path / "text.txt")
    floats, stored = read_floats(original), mx.load(str(out / WEIGHTS))
    for part in ("gate_proj", "down_proj"):
        stack = [floats[f"model.layers.0.mlp.experts.{i}.{part}.weight"] for i in range(8)]
        module = f"model.layers.0.mlp.switch_mlp.{part}"
        ours = mx.dequantize(*(stored[f"{module}.{end}"] for end in ("weight", "scales", "biases")))
        theirs = mx.dequantize(*mx.quantize(mx.array(np.array(stack))))
        errors = [np.square(np.array(it) - stack).mean(axis=(1, 2)) for it in (ours, theirs)]
        assert (errors[0] < 1.1 * errors[1]).all()


@pytest.mark.slow
def test_the_result_does_not_depend_on_threads_or_on_how_the_text_was_saved(tmp_path):
    lines = [prose(seed, 30) + "\nand é" for seed in range(6)]
    records = [{"text": line} for line in lines]
    pairs = [{"completion": line[9:], "id": 1, "prompt": line[:9]} for line in lines]
    files = {
        "a": "\n".join(map(json.dumps, records)).encode(),
        "b": ("\r\n\r\n".join(map(json.dumps, pairs)) + "\r\n").encode("utf-8-sig"),
        "c": "\n".join(json.dumps(it, ensure_ascii=False) for it in records).encode("utf-16"),
        "strings": "\n".join(map(json.dumps, lines)).encode(),
        "list": json.dumps(records).encode(),
        "indented": json.dumps(pairs, indent=2).encode("utf-8-sig"),
    }
    results = []
    for threads, (name, content) in enumerate(files.items(), 1):
        (tmp_path / f"{name}.jsonl").write_bytes(content)
        flags = ["--calibration", tmp_path / f"{name}.jsonl", "--threads", threads]
        results.append(tensors(quantize(source(), tmp_path / name, *flags)))
    assert results == [results[0]] * len(files) and results[0] != tensors(mlx_copy(source()))


CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def calibrated_on(tmp_path, content):
    (tmp_path / "text").write_text(content)
    flags = ["-o", tmp_path / "out", "--calibration", tmp_path / "text"]
    return int(output(INGLE, "quantize", source(), *flags).split("calibrated on ")[1].split()[0])


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("value", [{"messages": CHAT}, CHAT, [CHAT]])
def test_chats_are_rendered_by_the_template(tmp_path, value, indent):
    count = sum(len(it["role"] + it["content"]) + 4 for it in CHAT)
    assert calibrated_on(tmp_path, json.dumps(value, indent=indent)) == count


@pytest.mark.parametrize("content", ['"Who?"\n"Me."\nShe left.', "[1]\nA note.", "{ x = 1;\n}"])
def test_prose_that_begins_like_json_is_prose(tmp_path, content):
    assert calibrated_on(tmp_path, content) == len(content)


def test_the_model_can_write_its_own_text(tmp_path):
    original = tiny("llama", tie_word_embeddings=True)
    flags = ["--calibration", "self", "--calibration-tokens", 3000]
    assert "on 3000 tokens" in output(INGLE, "quantize", original, "-o", tmp_path / "out", *flags)
    assert "lm_head.weight" not in tensors(tmp_path / "out")
    assert divergence(tmp_path / "out", original) < divergence(mlx_copy(original), original)


# ---- Budgets ----


def bits_a_weight(folder, original):
    matrices = {name: it for name, it in tensors(folder).items() if len(it[1]) > 1}
    weights = sum(np.prod(shape) for _, shape, _ in tensors(original).values() if len(shape) > 1)
    return 8 * sum(len(data) for *_, data in matrices.values()) / weights


@pytest.mark.parametrize("method", slow_but_for(["gptq", "rtn"], ["rtn"]))
def test_a_budget_goes_to_the_experts_that_matter(tmp_path, text, method):
    """One layer's experts add a hundredth as much to the stream as another's."""
    text.write_text(prose(0))  # less would not tell them apart
    original = tiny(**MODELS["qwen3_moe"], dtype="bfloat16")
    header, data = read_safetensors(original / WEIGHTS)
    data = bytearray(data)
    for name, entry in header.items():
        if name.startswith("model.layers.0.mlp.experts") and "down" in name:
            start, end = entry["data_offsets"]
            halves = np.frombuffer(data, np.uint16, (end - start) // 2, start)
            halves -= 7 << 7  # of the exponent
    original = edited(original, tmp_path / "in")
    write_safetensors(original / WEIGHTS, header, bytes(data))
    flags = ["--calibration", text, "--method", method, "--rule", "lm_head=6"]
    out = quantize(original, tmp_path / "out", "--target-bits", 4.5, *flags)
    found = formats(out)
    assert 4.45 < bits_a_weight(out, original) <= 4.5 and found["lm_head"][0] == 6
    for part in ("gate_proj", "up_proj", "down_proj"):
        faint, loud = (found[f"model.layers.{i}.mlp.switch_mlp.{part}"][0] for i in (0, 2))
        assert faint == 2 < loud
    even = quantize(original, tmp_path / "even", *(flags if method == "gptq" else flags[4:]))
    assert bits_a_weight(even, original) > 4.5
    assert divergence(out, original) < divergence(even, original)
    assert_mlx_agrees(out)


# ---- Refusals ----


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    "flags, complaint",
    [
        ("--bits 7", "7 bits"),
        ("--group-size 48", "groups of 48"),
        ("--format int4", '"int4" is not a format'),
        ("--format mxfp4 --bits 6", "only --format affine"),
        ("--rule down", "REGEX=FORMAT"),
        ("--rule (down=4", "missing closing parenthesis"),
        ("--rule down=four", '"four" is not a format'),
        ("--method awq", "rtn or gptq"),
        ("--method rtn --calibration self", "no use of calibration"),
        ("--target-bits 2", "at least 2.2"),
        ("--target-bits 4 --format fp4", "only the affine"),
        ("--calibration absent.txt", "absent.txt"),
        ("--calibration empty.txt", "empty"),
        ("--calibration binary.txt", "not text"),
        ("--calibration broken.jsonl", "line 3"),
        ("--calibration headless.jsonl", "line 1"),
        ("--calibration list.json", "item 2"),
        ("--calibration-tokens 99", "needs calibration"),
        ("--format 3 --bits 4", "only --format affine"),
        ("--calibration other.jsonl", '"text"'),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(tmp_path, monkeypatch, flags, complaint):
    monkeypatch.chdir(tmp_path)
    Path("empty.txt").touch()
    Path("binary.txt").write_bytes(random.Random(0).randbytes(999))
    Path("broken.jsonl").write_text('{"text": "one"}\n\n{"text": "tw')
    Path("headless.jsonl").write_text('{"text": "on\n{"text": "two"}')
    Path("list.json").write_text('[{"text": "one"}, {"body": "two"}]')
    Path("other.jsonl").write_text('{"body": "one"}')
    before = contents(tmp_path)
    done = attempt(INGLE, "quantize", source(), "-o", "out", *flags.split())
    assert done.returncode and complaint in done.stderr and contents(tmp_path) == before


def test_nothing_is_overwritten_unasked(tmp_path):
    model = edited(source(), tmp_path / "models/in")
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers/config.json").write_text("{}")
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to(model)
    (tmp_path / "out").mkdir()
    out = quantize(model, tmp_path / "out")
    before = contents(tmp_path)
    for origin, target, flags, complaint in [
        (model, out, [], "--force"),
        (model, tmp_path / "papers", ["--force"], "not a checkpoint"),
        (model, tmp_path / "absent/deeper/..", [], "cannot find"),
        (model, "/dev", [], "mount point"),
        (model, tmp_path / "file", ["--force"], "is a file"),
        (model, tmp_path / "link", ["--force"], "being quantized"),
        (out, tmp_path / "again", [], "already quantized"),
    ]:
        done = attempt(INGLE, "quantize", origin, "-o", target, *flags)
        assert done.returncode and complaint in done.stderr and contents(tmp_path) == before
    quantize(model, f"{out}/", "--force", "--bits", 8)
    assert contents(tmp_path).keys() == before.keys()
    assert read_config(out)["quantization"]["bits"] == 8


def test_a_full_disk_keeps_the_old_checkpoint(tmp_path, text):
    out = quantize(source(), tmp_path / "out")
    before = contents(tmp_path)
    command = ["quantize", source(), "-o", out, "--force", "--bits", 8, "--calibration", text]
    done = attempt("sh", "-c", 'ulimit -f 200; exec "$@"', "sh", INGLE, *command)
    assert done.returncode == 1 and "cannot write" in done.stderr and contents(tmp_path) == before
    assert "Quantizing" not in done.stderr


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_nothing(tmp_path, stop):
    flags = ["-o", tmp_path / "out", "--calibration", "self", "--calibration-tokens", "400000"]
    with subprocess.Popen([INGLE, "quantize", source(), *flags], stderr=subprocess.PIPE) as process:
        assert any(b"Writing calibration text" in line for line in process.stderr)
        assert [name.partition("-")[0] for name in os.listdir(tmp_path)] == ["out.partial"]
        process.send_signal(stop)
        assert process.wait(60) == 130 and not os.listdir(tmp_path)


def test_more_tokens_than_memory_holds_are_refused(tmp_path):
    wide = tiny("llama", intermediate_size=1 << 16, num_hidden_layers=1, hidden_size=64)
    flags = ["-o", tmp_path / "out", "--calibration", "self", "--calibration-tokens", 4000000]
    done = attempt(INGLE, "quantize", wide, *flags)
    assert done.returncode == 1 and "lower --calibration-tokens" in done.stderr
    assert not os.listdir(tmp_path)


def test_damaged_weights_are_not_calibrated_on(tmp_path, text):
    floats = read_floats(source())
    floats["model.layers.1.input_layernorm.weight"][3] = np.nan
    save(source(), tmp_path / "in", floats)
    done = attempt(INGLE, "quantize", tmp_path / "in", "-o", tmp_path / "o", "--calibration", text)
    assert done.returncode == 1 and "layers.1.self_attn.q_proj" in done.stderr
