"""Handing a step from device to device. The CPU named several times changes no bit."""

import json

import numpy as np
import pytest

import draft_heads
import ggufs
import text_models
from adapters import plain_adapter
from checkpoints import tiny
from families import MODELS
from forward import IDS, logits, shown
from gpu_images import SMALL, about_images, restored_error
from gpus import answers, speaker
from serving import serve
from slices import TOKENS, WAY
from splits import STEPS, dealt, inspect
from support import INGLE, ROOT, attempt, output, slow_but_for
from vision_checkpoints import seeing

THRICE = "cpu,cpu,cpu"


def assert_same_bits(model, **settings):
    whole = logits(model, TOKENS, device="cpu", **WAY | settings)
    got = logits(model, TOKENS, **dealt(model, "cpu", "cpu", "cpu") | WAY | settings)
    assert np.array_equal(got.view(np.uint32), whole.view(np.uint32))


@pytest.mark.parametrize("name", slow_but_for(MODELS, ["gemma4_text", "qwen3_next"]))
def test_every_family(name):
    assert_same_bits(tiny(**MODELS[name]))


@pytest.mark.parametrize("settings", [{"show": "hidden"}, {"quantize": 4, "int8": 1}], ids=str)
def test_other_results_and_formats(settings):
    assert_same_bits(tiny(), **settings)


@pytest.mark.parametrize("name", slow_but_for(["gemma3_text", "qwen3_next"], ["qwen3_next"]))
def test_a_long_step_goes_in_waves(name):
    model, ids = tiny(**MODELS[name]), IDS * 7
    way = {"chunk": 600, "mates": 4, "shuffle": 1, "threads": 1, "show": "top"}
    got = shown(model, ids, **dealt(model, "cpu", "cpu", "cpu"), **way)
    assert got == shown(model, ids, device="cpu", **way)


@pytest.mark.slow
def test_every_gguf_type():
    assert_same_bits(ggufs.mixed(tiny(**ggufs.wide("qwen3_5_moe_text"))))


def test_adapters(tmp_path):
    assert_same_bits(tiny(), lora=plain_adapter(tiny(), tmp_path / "adapter", 4), pick=1)


@pytest.mark.parametrize("name", slow_but_for(["gemma4_text", "qwen3_5_text"], ["qwen3_5_text"]))
def test_batches_prefixes_and_drafts(name):
    model, flags = speaker(**MODELS[name]), [*STEPS, "--threads", 1]
    assert inspect(model, "--device", THRICE)["placement"].count(" on cpu") == 3
    got, metrics = answers("--device", THRICE, *flags, clients=3, model=model, prompts=3)
    assert got == answers("--device", "cpu", *flags, clients=1, model=model, prompts=3)[0]
    assert metrics["ingle_cached_tokens_total"]


@pytest.mark.slow
def test_a_draft_model():
    flags = ["--draft-model", speaker(num_hidden_layers=1), *STEPS, "--threads", 1]
    got, expected = (
        answers("--device", device, *flags, clients=1, model=speaker(), prompts=2)[0]
        for device in [THRICE, "cpu"]
    )
    assert got == expected


@pytest.mark.parametrize("kind", slow_but_for(draft_heads.KINDS, ["eagle3"]))
def test_a_draft_head_gives_the_same_drafts(kind):
    model, draft = draft_heads.all_kinds()[kind]()
    settings = {"draft": draft, "temperature": 3, "tokens": 20}
    answer, cycles = draft_heads.run(model, device=THRICE, **settings)
    assert cycles and (answer, cycles) == draft_heads.run(model, device="cpu", **settings)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4"])
def test_images(name):
    found = []
    for device in [THRICE, "cpu"]:
        with serve(seeing(name), "--device", device, *SMALL, "--threads", 1) as server:
            found.append(about_images(server, [(75, 160)]))
    assert np.array_equal(*found)


@pytest.mark.parametrize("name", slow_but_for(["gemma3_text", "qwen3_5_text"], ["gemma3_text"]))
def test_the_disk_cache(name, tmp_path):
    assert restored_error(speaker(**MODELS[name]), THRICE, tmp_path, "--threads", 1) == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", text_models.NAMES)
def test_embedders_and_rerankers(name):
    assert text_models.error_on(name, THRICE) == text_models.error_on(name, "cpu") < 0.01


def test_evaluation_on_devices_that_differ():
    flags = ["--text", ROOT / "LICENSE", "--context", 60, "--max-tokens", 100, "--json", "--device"]
    got, expected = (
        json.loads(output(INGLE, "eval", tiny(), *flags, device))["perplexity"]
        for device in ["cpu, reference", "reference"]
    )
    assert got == pytest.approx(expected, rel=2e-3) and got != expected


def test_a_profile_times_the_ops_of_every_device():
    flags = ["-r", 1, "-p", 20, "-n", 0, "--profile", "--json", "--device", THRICE]
    done = attempt(INGLE, "bench", tiny(), *flags)
    assert done.stderr.count("\n") == 1 and done.stderr.startswith("Placement: ")
    seconds = {it["kind"]: it["seconds"] for it in json.loads(done.stdout)["prefill_profile"]}
    assert all(seconds[kind] > 0 for kind in ["EMBED", "ATTEND", "MATMUL_HEAD", "SAMPLE"])


@pytest.mark.parametrize(
    "names, cause",
    [
        ("cpu,", 'no device ""'),
        ("cpu,gpu", 'no device "gpu"'),
        ("auto,cpu", "auto cannot be one of several"),
        ("cuda:0,1", "cuda:0,cuda:1"),
        ("cuda,cpu,cpu", "once at most"),
        (",".join(["cpu"] * 16), "at most 15 devices"),
    ],
)
def test_a_bad_list_of_devices(names, cause):
    done = attempt(INGLE, "inspect", tiny(), "--device", names)
    assert done.returncode == 2 and cause in done.stderr
