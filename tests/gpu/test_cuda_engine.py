"""The engine on the card: ragged batches, shared prefixes, preemption, drafts and sampling."""

import json

import pytest

from checkpoints import tiny
from families import MODELS, with_every_expert
from gpus import assert_alike, speaker
from serving import CHAT, TEXT, serve
from support import INGLE, ROOT, output


@pytest.mark.parametrize("device", ["cuda", "cuda:portable"])
def test_many_clients_on_a_small_cache(device):
    metrics = assert_alike(speaker(), "--device", device, "--kv-cache-size", "600k", clients=5)
    assert metrics["ingle_preemptions_total"] and metrics["ingle_cached_tokens_total"]


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5_text"])
def test_steps_that_always_overlap(name):
    """Without drafts, each answer's tokens go from step to step on the card."""
    model = speaker(**MODELS[name])
    info = json.loads(output(INGLE, "inspect", model, "--device", "cuda", "--json"))
    flags = ["--device", "cuda", "--no-speculation", "--max-model-len", 208]
    flags += ["--kv-cache-size", 416 * info["cache_bytes_per_token"]]
    assert assert_alike(model, *flags, clients=5)["ingle_preemptions_total"]


def test_answers_that_stop_while_their_next_row_runs():
    flags = ["--device", "cuda", "--no-speculation", "--kv-cache-size", "64MB"]
    request = {"prompt": "Once", "max_tokens": 60, "temperature": 1, "ignore_eos": True}
    with serve(speaker(**MODELS["qwen3_5_text"]), *flags) as server:

        def text(**settings):
            return server.post(TEXT, **request, **settings)["choices"][0]["text"]

        for seed in range(8):
            whole = text(seed=seed)
            stop = [it for it in whole if it.isascii() and it.isprintable()][seed]
            assert text(seed=seed, stop=[stop]) == whole[: whole.index(stop)]
        server.at_rest()


def test_drafts():
    flags = ["--draft-model", speaker(num_hidden_layers=1), "--kv-cache-size", "64MB"]
    metrics = assert_alike(speaker(), "--device", "cuda", *flags, "--max-num-seqs", 2, clients=2)
    assert 0 < metrics["ingle_accepted_tokens_total"] < metrics["ingle_drafted_tokens_total"]


@pytest.mark.parametrize("name", ["gemma3_text", "llama4_text", "qwen3_5_text", "glm4_moe_lite"])
def test_swa_pages_snapshots_and_drafts(name):
    model = speaker(**with_every_expert(MODELS[name]))
    flags = ["--device", "cuda", "--max-model-len", 208, "--max-num-batched-tokens", 37]
    metrics = assert_alike(model, *flags, "--max-num-seqs", 2, clients=2)
    assert 0 < metrics["ingle_accepted_tokens_total"] < metrics["ingle_drafted_tokens_total"]
    assert metrics["ingle_cached_tokens_total"]
    info = json.loads(output(INGLE, "inspect", model, "--device", "cuda", "--json"))
    flags += ["--kv-cache-size", 208 * info["cache_bytes_per_token"]]
    assert assert_alike(model, *flags, clients=5)["ingle_preemptions_total"]


def test_schemas_bind_answers_in_a_batch_with_drafts():
    fields = {"kind": {"enum": ["a rather long name", "b"]}, "n": {"type": "integer", "maximum": 9}}
    schema = {"type": "object", "properties": fields | {"n": fields["n"] | {"minimum": 3}}}
    schema |= {"required": list(fields), "additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    messages = [{"role": "user", "content": '{"kind": "a rather long name", "n": 4}'}]
    with serve(tiny(), "--device", "cuda", "--kv-cache-size", "64MB") as server:
        reply = server.post(CHAT, messages=messages, response_format=form, n=8, seed=0)
        assert server.at_rest()["ingle_accepted_tokens_total"]
    values = [json.loads(choice["message"]["content"]) for choice in reply["choices"]]
    assert all(list(it) == list(fields) and it["kind"] in fields["kind"]["enum"] for it in values)
    assert {it["n"] for it in values} <= set(range(3, 10)) and len(values) == 8


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5_text"])
def test_evaluation(name):
    flags = ["--text", ROOT / "LICENSE", "--context", 200, "--max-tokens", 500, "--json"]
    command = [INGLE, "eval", tiny(**MODELS[name]), *flags, "--device"]
    got, expected = (json.loads(output(*command, device)) for device in ["cuda", "reference"])
    assert got["perplexity"] == pytest.approx(expected["perplexity"], rel=2e-3)
