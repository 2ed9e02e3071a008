"""The commands and the library's other features, on GGUF files."""

import json
import shutil
import sys

import pytest

import ggufs
from checkpoints import tiny
from gguf_files import read
from library import Refused, library
from support import INGLE, ROOT, attempt, output

ON_CPU = ["--device", "cpu", "--threads", 2]
GREEDY = {"text": "Once", "max_tokens": 12, "temperature": 0}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text("The tide came in, and went out again. " * 2)
    return tmp_path / "text"


def report(*words):
    return json.loads(output(INGLE, *words, "--json"))


def test_inspect():
    folder = tiny(**ggufs.wide("llama"))
    path = ggufs.mixed(folder, ("Q4_K", "Q4_K", "Q6_K"))
    own, original = report("inspect", path), report("inspect", folder)
    assert own["format"] == "mostly Q4_K" and own["has_chat_template"]
    assert 0.95 < own["weight_bytes"] / path.stat().st_size < 1.1
    for key in ["family", "parameters", "layers", "kv_heads", "vocab_size", "trained_context"]:
        assert own[key] == original[key]
    assert output(INGLE, "inspect", path, "--fp16")


@pytest.mark.parametrize("name", ["llama", "gemma3"])  # Gemma's file has fewer logits
def test_eval_as_the_model_and_as_the_reference(name, text):
    path, folder = ggufs.model(name), tiny(**ggufs.MODELS[name])
    for model, reference in [(path, folder), (folder, path)]:
        found = report("eval", model, "--reference", reference, "--text", text, *ON_CPU)
        assert found["tokens"] > 50 and abs(found["kl"]) < 1e-4
    rounded = ggufs.model(name, "--outtype", "q8_0")
    assert 1e-5 < report("eval", rounded, "--reference", path, "--text", text, *ON_CPU)["kl"] < 0.01


def test_bench_needs_no_vocabulary(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "bench"), *sys.path])
    from random_gguf import FORMATS, Shape, write

    write(path := tmp_path / "shape.gguf", Shape(2, 256, 256, 2, 1, 128, 300), FORMATS["q4_k"])
    printed = output(INGLE, "bench", path, "-p", 8, "-n", 2, "-r", 1, *ON_CPU)
    assert "Q4_K" in printed and "decode" in printed.lower()
    done = attempt(INGLE, "run", "--model", path, "Hi", *ON_CPU)
    assert done.returncode == 1 and "--tokenizer" in done.stderr


def test_quantize_says_what_to_use(tmp_path):
    done = attempt(INGLE, "quantize", ggufs.model("llama"), "-o", tmp_path / "out")
    assert done.returncode == 1 and "original checkpoint" in done.stderr
    assert "--quantize" in done.stderr and not list(tmp_path.iterdir())


def test_a_file_drafts_for_a_folder_and_a_folder_for_a_file():
    path, folder = ggufs.model("qwen3"), tiny()
    with library(folder, device="cpu") as api:
        expected = api.generate(**GREEDY).tokens
    for model, draft in [(path, folder), (folder, path)]:
        with library(model, device="cpu", draft_model=draft) as api:
            assert api.generate(**GREEDY).tokens == expected


def test_embeddings():
    with library(tiny(), device="cpu") as api:
        expected = api.generate(text="Tide", embed=True).last.embedding
    with library(ggufs.model("qwen3"), device="cpu") as api:
        assert expected and api.generate(text="Tide", embed=True).last.embedding == expected


def test_experts_that_do_not_fit_run_from_the_file():
    path = ggufs.mixed(tiny(**ggufs.MODELS["qwen3_moe"]), ("Q8_0", "Q4_1", "IQ4_NL", "Q5_0"))
    model = {"name": path, "max_model_len": 64, "device": "cpu"}
    experts = sum(len(it.data) for name, it in read(path).tensors.items() if "_exps" in name)
    with library() as api:
        whole = api.load(**model)
        expected = api.generate(**GREEDY).tokens
        api.unload()
        needed = whole.weight_bytes + whole.scratch_bytes + 64 * whole.cache_bytes_per_token
        mapped = api.load(**model, memory_utilization=(needed - experts / 4) / whole.memory_bytes)
        assert mapped.mapped_expert_bytes == experts
        assert api.generate(**GREEDY).tokens == expected


def test_a_later_part_that_is_overwritten_while_in_use(tmp_path):
    first = ggufs.model("qwen3", "--split-max-tensors", "20")
    parts = sorted(shutil.copytree(first.parent, tmp_path / "set").iterdir())
    with library(parts[0], device="reference") as api:
        assert api.generate(**GREEDY).tokens
        parts[1].write_bytes(b"")
        with pytest.raises(Refused, match=f"{parts[1].name} was overwritten"):
            api.generate(**GREEDY)
