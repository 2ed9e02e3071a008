"""Whole models on the card, against the reference device and transformers."""

import functools
import json
import random
import subprocess

import numpy as np
import pytest

from checkpoints import first_layers, made, mlx_copy, tiny, transformers_logits
from families import MODELS
from forward import IDS, Limit, assert_within, clear_of_ties, log_softmax, logits, shown
from gpus import LOGPROB_ERROR, WAYS, assert_close
from support import INGLE, cached, driver, output, real_model
from test_models import OVERRIDES, WIDTHS, real_ids

DEVICES = ["cuda", "cuda:portable"]
LARGE_LIMIT = Limit(2e-5, 5e-5)
REAL_LIMITS = {"auto": Limit(1e-5, 3e-4), "int8": Limit(0.004, 0.2)}  # by the type of the cache


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_family(name, device):
    assert_close(tiny(**MODELS[name]), device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bits", WIDTHS)
def test_width(bits, device):
    assert_close(tiny(), device, WAYS[1:], quantize=bits)


@pytest.mark.parametrize("device", DEVICES)
def test_mixed_widths(device):
    assert_close(mlx_copy(tiny(**MODELS["llama-biases"]), overrides=OVERRIDES), device)


@pytest.mark.parametrize("device", DEVICES)
def test_hidden_states(device):
    got = logits(tiny(), device=device, show="hidden", mates=2)
    expected = logits(tiny(), show="hidden")
    assert np.abs(got - expected).max() < 0.01 * np.abs(expected).max()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("chunk, mates", [(1, 0), (1, 1), (1, 20), (1, 150), (2, 0), (9, 12)])
def test_graphs(chunk, mates, device):
    """Steps that return no logits replay a graph. The context is long enough to be split."""
    folder, ids = tiny(**MODELS["qwen3-alternating"]), IDS * 9
    found = shown(folder, ids, device=device, show="top", chunk=chunk, mates=mates, shuffle=1)
    top = np.frombuffer(found, [("token", "i4"), ("value", "f4")]).reshape(len(ids), -1)
    expected = log_softmax(logits(folder, ids))
    assert (
        np.abs(top["value"] - np.take_along_axis(expected, top["token"], 1)).max() < LOGPROB_ERROR
    )
    assert np.abs(top["value"][:, 0] - expected.max(axis=1)).max() < LOGPROB_ERROR


@pytest.mark.parametrize("name", ["gemma4_text", "glm4_moe_lite", "gpt_oss", "qwen3_next"])
@pytest.mark.parametrize("chunk, mates", [(1, 0), (1, 2), (5, 9)])
def test_graphs_of_other_families(name, chunk, mates):
    folder = tiny(**MODELS[name])
    ids = clear_of_ties(folder, IDS * 3)
    found = shown(folder, ids, device="cuda", show="top", chunk=chunk, mates=mates, shuffle=1)
    top = np.frombuffer(found, [("token", "i4"), ("value", "f4")]).reshape(len(ids), -1)
    expected = np.take_along_axis(log_softmax(logits(folder, ids)), top["token"], 1)
    assert np.abs(top["value"] - expected).max() < LOGPROB_ERROR


@functools.cache
def large_checkpoint():
    """Llama-3.1-8B's shape, cut to four layers."""

    def write(folder):
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        sizes = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
        heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
        config = AutoConfig.for_model("llama", num_hidden_layers=4, **sizes, **heads)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        noise = torch.randn(2**24 + 1, generator=torch.Generator().manual_seed(0))
        draws = random.Random(0)
        for name, values in model.to_empty(device="cpu").named_parameters():
            mean, spread = (1, 0.25) if "norm" in name else (0, 0.02)
            for part in values.data.view(-1).split(2**23):
                start = draws.randrange(2**23)
                part.copy_(noise[start : start + len(part)] * spread + mean)
        model.save_pretrained(folder)

    return made("llama-8b-four-layers", (), write)


def test_a_large_shape_agrees_with_transformers():
    ids = random.Random(0).choices(range(128256), k=300)
    expected = transformers_logits(large_checkpoint(), ids)
    for device in DEVICES:
        for chunk in [1, 24, 300]:
            got = logits(large_checkpoint(), ids, device=device, chunk=chunk)
            assert_within(LARGE_LIMIT, got, expected)


def small_real_model():
    def write(folder):
        first_layers(mlx_copy(real_model(), 3), folder, 15)
        (folder / "ids.json").write_text(json.dumps(real_ids()))

    return cached("smollm2-3-bit-15-layers", write)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cache", ["auto", "int8"])
def test_real_weights(device, cache):
    folder = small_real_model()
    ids = json.loads((folder / "ids.json").read_text())
    expected = logits(folder, ids)
    for chunk in [1, len(ids)]:
        got = logits(folder, ids, device=device, chunk=chunk, int8=int(cache == "int8"))
        assert_within(REAL_LIMITS[cache], got, expected)


def test_the_program_finds_the_card_and_gives_the_reference_s_tokens():
    assert "cuda" in output(INGLE, "bench", tiny(), "-p", 8, "-n", 8, "--json")
    flags = ["-m", tiny(), "--max-tokens", 24, "--seed", 3, "--top-k", 40, "--kv-cache-size", "8MB"]
    answers = {
        output(INGLE, "run", "Hello", "--device", d, *flags) for d in ["reference", *DEVICES]
    }
    assert len(answers) == 1


def assert_clean(tool, command, stdin=b""):
    done = subprocess.run(
        ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", *command],
        input=stdin,
        capture_output=True,
        check=False,
    )
    report = b"\n".join(line for line in done.stdout.split(b"\n") if b"=========" in line)[-3000:]
    said = f"status {done.returncode}\n" + (report + done.stderr[-1000:]).decode(errors="replace")
    assert done.returncode == 0 and b"SUMMARY: 0 " in report, said


def assert_sanitized(model, ids, tool, device, settings):
    command = [driver("forward_driver"), model, f"device={device}", *settings.split()]
    assert_clean(tool, command, np.int32(ids).tobytes())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize(
    "name, settings",
    [
        ("qwen3-one-layer", "quantize=4 chunk=1 mates=1 show=top"),
        ("qwen3-one-layer", "quantize=3 chunk=45 mates=3 int8=1 show=top"),
        ("qwen3-one-layer", "quantize=4 chunk=1 mates=1 int8=1 show=top"),
        ("mistral-one-kv-head", "quantize=8 chunk=420 show=top"),
        ("llama-odd", "chunk=70 mates=2"),
        ("glm4_moe_lite", "quantize=4 chunk=1 show=top"),
        ("qwen3_next", "chunk=7 mates=1"),
        ("qwen3_5_text", "chunk=150 mates=2"),
    ],
)
def test_compute_sanitizer(name, settings, tool, device):
    ids = IDS[:8] if "chunk=1 " in settings or "chunk=7 " in settings else (IDS * 5)[:430]
    assert_sanitized(tiny(**MODELS[name]), ids, tool, device, settings)
