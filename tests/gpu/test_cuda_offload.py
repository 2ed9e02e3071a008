"""Whole models whose experts stay in main memory, against the reference device."""

import json

import numpy as np
import pytest
from test_cuda_formats import mixed
from test_cuda_models import assert_sanitized

from checkpoints import tiny
from families import MODELS, with_every_expert
from forward import IDS, Limit, clear_of_ties, log_softmax, logits, shown
from gpus import LOGPROB_ERROR, WAYS, assert_alike, assert_close, speaker
from splits import STEPS, inspect, tight_cap
from support import INGLE, output

MIXTURES = [name for name, it in MODELS.items() if any("experts" in key for key in it)]
CACHES = [{"experts": 700_000}, {"experts": 700_000, "mapped": 1}]
INT8_LIMIT = Limit(0.008, 0.1)  # the CPU's own, for quantized weights


def ways():
    """test_cuda_split.py has each way with the least cache."""
    caches = [CACHES[1], CACHES[0], CACHES[0]]
    return [way | cache | {"threads": 3} for way, cache in zip(WAYS, caches, strict=True)]


@pytest.mark.parametrize("name", MIXTURES)
def test_family(name):
    assert_close(tiny(**MODELS[name]), "cuda", ways())


@pytest.mark.parametrize("name", ["gpt_oss", "glm4_moe", "llama4_text"])
def test_quantized_weights(name):
    model = tiny(**with_every_expert(MODELS[name]))
    assert_close(model, "cuda:portable", ways(), limit=INT8_LIMIT, quantize=4)


def test_a_gguf_file_whose_layers_differ_in_format():
    whole = [WAYS[2] | {"experts": 10**9}]
    assert_close(mixed("qwen3_5_moe_text"), "cuda", whole, IDS[:40])


@pytest.mark.parametrize("name", ["gemma4_text-experts", "glm4_moe_lite", "qwen3_next"])
@pytest.mark.parametrize("chunk, mates", [(1, 0), (5, 9), (1, 60)])
def test_graphs(name, chunk, mates):
    """Steps that return no logits replay a graph. The last ask for plans within one."""
    folder = tiny(**MODELS[name])
    ids = clear_of_ties(folder, IDS * 2)
    settings = {"chunk": chunk, "mates": mates, "shuffle": 1, "threads": 3} | CACHES[0]
    found = shown(folder, ids, device="cuda", show="top", **settings)
    top = np.frombuffer(found, [("token", "i4"), ("value", "f4")]).reshape(len(ids), -1)
    expected = np.take_along_axis(log_softmax(logits(folder, ids)), top["token"], 1)
    assert np.abs(top["value"] - expected).max() < LOGPROB_ERROR


def capped(model, *flags):
    cap = tight_cap(model, "cuda", *flags, share=0.1)
    flags = ["--gpu-memory", cap, "--threads", 3, *flags]
    assert "expert" in inspect(model, "--device", "cuda", *flags)["placement"]
    return flags


def test_drafts_and_metrics():
    model = speaker(**with_every_expert(MODELS["qwen3_5_moe_text"]))
    metrics = assert_alike(model, "--device", "cuda", *capped(model, *STEPS), clients=3, prompts=4)
    assert 0 < metrics["ingle_accepted_tokens_total"] < metrics["ingle_drafted_tokens_total"]
    assert metrics["ingle_expert_cache_hits_total"] and metrics["ingle_expert_cache_misses_total"]


def test_sticky_routing_hits_more_often_than_even():
    """Some of the experts fit. How soon they arrive varies, so the limit is loose."""
    flags = ["shape:qwen3-30b-a3b", "--layers", 4, "--device", "cuda", "--threads", 4]
    flags += ["--gpu-memory", "1900MiB", "-p", 0, "-n", 200, "-r", 1, "--json"]
    even, sticky = (
        json.loads(output(INGLE, "bench", *flags, "--routing", routing))["decode_hit_rate"]
        for routing in ["even", "sticky"]
    )
    assert 0 < even < sticky - 0.1 < 0.9


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("settings", ["chunk=1 show=top", "chunk=40"])
def test_compute_sanitizer(settings, tool):
    ids = IDS[:40] if "40" in settings else IDS[:6]
    settings += " experts=3000000 threads=2"
    assert_sanitized(mixed("qwen3_5_moe_text"), ids, tool, "cuda", settings)
