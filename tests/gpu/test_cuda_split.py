"""Models that are split between the card and the CPU, or over the card named twice."""

import subprocess
import threading

import pytest

from adapters import plain_adapter
from checkpoints import tiny
from draft_heads import KINDS, assert_like_reference
from families import MODELS, with_every_expert
from forward import IDS, Limit
from gpu_images import SMALL, restored_error, seen_error
from gpus import LOGPROB_ERROR, WAYS, assert_alike, assert_close, speaker
from slices import ops_of
from splits import STEPS, dealt, inspect, tight_cap
from support import INGLE, output
from vision_checkpoints import seeing

SPLITS = [("cpu", "cuda"), ("cuda", "cuda")]
TWICE = "cuda:0,cuda:0"


def assert_splits(model, splits=SPLITS, **settings):
    """Any experts are on the cards, and then in main memory with the least cache."""
    ways = [way | dealt(model, *devices) | {"threads": 2} for devices in splits for way in WAYS]
    if any(kind == "EXPERTS" for kind, _ in ops_of(model)):
        ways += [way | {"experts": 0} for way in ways] + [ways[2] | {"experts": 0, "mapped": 1}]
    assert_close(model, "cuda", ways, **settings)


@pytest.mark.parametrize("name", MODELS)
def test_family(name):
    assert_splits(tiny(**MODELS[name]))


@pytest.mark.parametrize("name", ["llama-tied-f16", "qwen3_moe"])
def test_quantized_weights(name):
    """The CPU rounds its inputs to 8 bits, and so has a limit of its own."""
    model = tiny(**with_every_expert(MODELS[name]))
    assert_splits(model, SPLITS[:1], quantize=4, limit=Limit(0.008, 0.1))


@pytest.mark.parametrize("name", ["gemma3_text", "qwen3_5_text"])
def test_a_long_step_goes_in_waves(name):
    model = tiny(**MODELS[name])
    way = {"chunk": 600, "mates": 4, "shuffle": 1} | dealt(model, "cuda", "cuda", "cuda")
    assert_close(model, "cuda", [way], ids=IDS * 7)


@pytest.mark.parametrize("name", ["gemma4_text", "qwen3_next"])
def test_adapters(name, tmp_path):
    model = tiny(**with_every_expert(MODELS[name]))
    loras = ",".join(str(plain_adapter(model, tmp_path / str(it), it, it)) for it in (4, 19))
    assert_splits(model, [("cpu", "cuda", "cuda")], ids=IDS[:80], lora=loras, pick=2)


@pytest.mark.parametrize("speculation", [[], ["--no-speculation"]], ids=["drafts", "overlap"])
@pytest.mark.parametrize("name", ["llama", "gemma4_text", "qwen3_5_text", "qwen3_moe"])
def test_the_engine(name, speculation):
    model = speaker(**with_every_expert(MODELS[name]))
    capped = ["--device", "cuda", "--gpu-memory", tight_cap(model, "cuda", *STEPS)]
    for flags in [capped, ["--device", TWICE]]:
        assert "all on" not in inspect(model, *flags, *STEPS)["placement"]
        metrics = assert_alike(model, *flags, *STEPS, *speculation, clients=3, prompts=4)
        assert metrics["ingle_cached_tokens_total"]


def test_a_draft_model():
    flags = ["--device", TWICE, "--draft-model", speaker(num_hidden_layers=1), *STEPS]
    assert assert_alike(speaker(), *flags, clients=2, prompts=4)["ingle_drafted_tokens_total"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_draft_head(kind):
    assert_like_reference(kind, TWICE, 0.04, chunk=16)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4"])
def test_images(name):
    assert seen_error(seeing(name), TWICE) < LOGPROB_ERROR
    flags = [*SMALL, "--max-num-batched-tokens", 48]
    cap = ["--gpu-memory", tight_cap(seeing(name), "cuda", *flags) - 64 * 2**20]
    assert "on cpu" in inspect(seeing(name), "--device", "cuda", *flags, *cap)["placement"]
    assert seen_error(seeing(name), "cuda", flags=cap) < LOGPROB_ERROR


@pytest.mark.parametrize("name", ["gemma3_text", "qwen3_5_text"])
def test_the_disk_cache(name, tmp_path):
    assert restored_error(speaker(**MODELS[name]), TWICE, tmp_path) < LOGPROB_ERROR


def used_mib():
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query).split()[0])


@pytest.mark.parametrize(
    "shape, device, cap_mib",
    [("qwen3-0.6b", "cuda", 2048), ("qwen3-4b", "cuda", 3072), ("qwen3-4b", TWICE, 5120)],
)
def test_nvidia_smi_shows_no_more_than_the_cap(shape, device, cap_mib):
    if used_mib() > 16:
        pytest.skip("something else is on the card")
    seen, done = [], threading.Event()

    def watch():
        while not done.is_set():
            seen.append(used_mib())

    (watcher := threading.Thread(target=watch)).start()
    try:
        flags = ["--device", device, "--gpu-memory", f"{cap_mib}MiB", "-p", 2500, "-b", 2]
        output(INGLE, "bench", f"shape:{shape}", *flags, "-n", 16, "-r", 1)
    finally:
        done.set()
        watcher.join()
    assert cap_mib / 2 < max(seen) <= cap_mib
