"""Finding a card, doing without one, and its failures, against tests/mocks/libcuda.c."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

import ggufs
from adapters import plain_adapter
from checkpoints import edited, tiny
from families import MODELS
from features import assert_refuses_by_name
from gpu_images import about_images
from serving import TEXT, error_of, serve
from slices import every_cut, in_groups
from support import BUILD, INGLE, attempt, driver
from vision_checkpoints import seeing

FAKE = {"LD_LIBRARY_PATH": str(BUILD / "tests/fake-driver")}
SMALL = ["--max-num-batched-tokens", 256, "--kv-cache-size", "8MB"]
NO_DEVICE, LAUNCH_FAILED, OUT_OF_MEMORY = 100, 719, 2

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA is for Linux")
with_kernels = pytest.mark.skipif(
    "fatbin" not in (BUILD / "cuda_images.c").read_text(), reason="built without nvcc"
)


@pytest.fixture(autouse=True)
def verdicts(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "ingle/self-test-1"


def fake(card="9 0 228 2000", fault=""):
    return FAKE | {"FAKE_CUDA_CARD": card, "FAKE_CUDA_FAULT": fault}


def bench(env, *flags, model=None):
    return attempt(
        INGLE, "bench", model or tiny(), "-r", 1, "-p", 70, "-n", 3, "--json", *flags, env=env
    )


def device_of(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["device"]


@pytest.mark.parametrize("env", [{}, fake(fault=f"cuInit 0 {NO_DEVICE}")])
def test_without_a_card_the_cpu_runs_and_nothing_is_said(env):
    done = bench(env)
    assert device_of(done).startswith("cpu") and done.stderr == ""
    refused = bench(env, "--device", "cuda")
    assert refused.returncode == 1 and "cannot use CUDA" in refused.stderr


@with_kernels
def test_a_card_is_preferred():
    done = bench(fake(), "--batch", 3, "--quantize", 4)
    assert device_of(done) == "cuda (Fake Card)" and done.stderr == ""


@with_kernels
@pytest.mark.parametrize("card", ["9 0 228", "8 0 164", "8 6 100", "12 0 100"])
@pytest.mark.parametrize("head_size, bits", [(16, 4), (128, 8), (256, 0), (512, 3)])
def test_every_launch_fits_the_card(card, head_size, bits):
    """The driver program has no self-test, which a stand-in that computes nothing would fail."""
    settings = ["mates=2", *([f"quantize={bits}"] if bits else [])]
    for chunk in ["chunk=1", "chunk=40"]:
        forward(tiny(head_dim=head_size), chunk, *settings, env=fake(f"{card} 2000"))


@with_kernels
@pytest.mark.parametrize("card", ["9 0 228", "8 6 100"])
@pytest.mark.parametrize("settings", ["chunk=1", "chunk=40"])
def test_every_launch_fits_when_parts_differ_in_format(card, settings):
    model = ggufs.mixed(tiny(**ggufs.wide("qwen3_5_moe_text")))
    forward(model, settings, env=fake(f"{card} 2000"))


@with_kernels
@pytest.mark.parametrize("name", ["glm4_moe_lite", "qwen3_next"])
def test_the_launches_of_an_adapter_fit(name, tmp_path):
    model = tiny(**MODELS[name])
    done = bench(fake(), "--lora", plain_adapter(model, tmp_path / "adapter", 40), model=model)
    assert device_of(done) == "cuda (Fake Card)" and done.stderr == ""


@with_kernels
@pytest.mark.parametrize(
    "env, settings, cause",
    [
        (fake("7 5 64 2000"), {}, "compute capability 7.5"),
        (fake("9 0 228 1"), {}, "the model needs"),
        (fake(fault="cuModuleLoadData 2 209"), {}, "cuModuleLoadData"),
        (fake(fault=f"cuDevicePrimaryCtxRetain 0 {OUT_OF_MEMORY}"), {}, "out of memory"),
        (fake(), {"head_dim": 640}, "lacks ATTEND for heads of 640"),
    ],
)
def test_a_card_that_will_not_do_is_passed_over_with_the_reason(env, settings, cause):
    done = bench(env, model=tiny(**settings))
    assert device_of(done).startswith("cpu") and cause in done.stderr
    refused = bench(env, "--device", "cuda", model=tiny(**settings))
    assert refused.returncode == 1 and cause in refused.stderr


@with_kernels
@pytest.mark.parametrize(
    "calls, purpose", [(0, "weights"), (1, "staging"), (2, "scratch"), (3, "cache")]
)
def test_memory_that_runs_out_while_loading_is_named(calls, purpose):
    done = bench(fake(fault=f"cuMemAlloc_v2 {calls} {OUT_OF_MEMORY}"))
    assert device_of(done).startswith("cpu")
    assert "has no room" in done.stderr and purpose in done.stderr


@with_kernels
@pytest.mark.parametrize("calls", [0, 1, 3])
@pytest.mark.parametrize(
    "function",
    [
        "cuMemAllocHost", "cuMemcpyHtoDAsync", "cuLaunchKernelEx", "cuStreamBeginCapture",
        "cuStreamEndCapture", "cuGraphInstantiateWithFlags", "cuGraphLaunch", "cuStreamSynchronize",
    ],
)  # fmt: skip
def test_any_driver_error_is_reported(function, calls):
    done = bench(fake(fault=f"{function} {calls} {LAUNCH_FAILED}"), "--device", "cuda")
    assert done.returncode == 1
    assert f'"a planted fault" ({LAUNCH_FAILED}) in {function}' in done.stderr


@with_kernels
@pytest.mark.parametrize("function", ["cuStreamSynchronize", "cuEventSynchronize"])
def test_a_driver_error_fails_the_requests_and_the_health_route(function):
    env = fake(fault=f"{function} 30 {LAUNCH_FAILED}")
    with serve(tiny(), "--device", "cuda", *SMALL, "--no-speculation", env=env) as server:
        assert server.ask("/health").status == 200
        # A request's last step waits for the stream, and the others, which overlap, for an event.
        request = {"prompt": [1], "max_tokens": 8, "ignore_eos": True}
        replies = (server.ask(TEXT, request) for _ in range(31))
        failed = next(reply for reply in replies if reply.status != 200)
        assert "a planted fault" in error_of(failed, 503).message
        assert server.ask("/health").status == 503
        assert "a planted fault" in error_of(server.ask(TEXT, request), 503).message


def forward(model, *settings, env, tokens=40):
    command = [driver("forward_driver"), model, "device=cuda", *settings]
    done = attempt(*command, stdin=bytes(4 * tokens), env=env)
    assert done.returncode == 0, done.stderr
    return done


@with_kernels
@pytest.mark.parametrize("is_encoder", [False, True])
def test_a_decoder_has_8_bit_products_and_an_encoder_has_not(is_encoder, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 128, "head_dim": 128}  # in whole blocks
    wide = tiny("gemma3_text", num_hidden_layers=1, **sizes)
    model = edited(wide, tmp_path / "model", use_bidirectional_attention=is_encoder)
    env = fake() | {"FAKE_CUDA_KERNELS": "1"}
    launches = forward(model, "mode=fp8", "show=hidden", "chunk=70", env=env, tokens=70).stderr
    assert ("hopper_fp8" in launches) != is_encoder


@with_kernels
@pytest.mark.parametrize("show", ["top", "logits", "hidden"])
def test_a_step_is_submitted_without_waiting_for_the_card(show):
    """Each of the table's calls pushes the context. Copying to memory that is not pinned waits."""
    trace = forward(tiny(), f"show={show}", "chunk=8", env=fake() | {"FAKE_CUDA_TRACE": "1"}).stderr
    *steps, _closing = trace.split("cuCtxPushCurrent")[-16:]
    for submit, sample, wait in zip(steps[::3], steps[1::3], steps[2::3], strict=True):
        assert "Synchronize" not in sample and "DtoH" not in sample
        assert "Launch" in submit and "Synchronize" not in submit and "DtoH" not in submit
        assert "Launch" not in wait and "Synchronize" in wait
        assert ("DtoH" in wait) == (show != "top")


@with_kernels
def test_each_step_is_queued_before_the_last_has_ended():
    flags = ["-r", 1, "-p", 0, "-n", 20, "--device", "cuda"]
    done = attempt(INGLE, "bench", tiny(), *flags, env=fake() | {"FAKE_CUDA_TRACE": "1"})
    calls = " ".join(re.findall("cu(GraphLaunch|EventSync|StreamSync)", done.stderr))
    assert calls.endswith("GraphLaunch " + "GraphLaunch EventSync " * 20 + "StreamSync")


@with_kernels
@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "gemma4", "llama4"])
def test_the_answer_about_an_image_replays_graphs_that_overlap(name):
    env = fake() | {"FAKE_CUDA_TRACE": "1", "FAKE_CUDA_KERNELS": "1"}
    with serve(seeing(name), "--device", "cuda", *SMALL, "--no-speculation", env=env) as server:
        about_images(server, [(75, 160)])
        _, answer = server.log().rsplit("\nsupply ", 1)
    assert "cuEventSynchronize" in answer or name == "gemma4"  # whose table stays on the host
    assert answer.count("cuGraphLaunch") >= 3


def launches_of(test, card="9 0 228 2000"):
    """The kernels of one test in gpu/test_cuda_large.c, each with its number of blocks."""
    env = fake(card) | {"INGLE_DEVICES": "cuda", "FAKE_CUDA_KERNELS": "1"}
    done = attempt(driver("test_cuda_large"), test, env=env)
    assert done.returncode == 0 and "PASSED  ] 1 test" in done.stderr, done.stderr[-2000:]
    found = re.findall(r"(?m)^(\w+) (\d+) \d+$", done.stderr)
    return [(name, int(blocks)) for name, blocks in found]


@with_kernels
@pytest.mark.slow
def test_an_encoder_takes_the_tensor_cores():
    names = {name for name, _ in launches_of("a_megapixel") if re.search("attend|matmul|str", name)}
    assert {re.sub(r"_\d+_all", "", it) for it in names} == {
        "hopper_attend_long_64",
        "hopper_matmul",
    }


@with_kernels
@pytest.mark.slow
def test_the_attention_of_a_large_image_comes_in_pieces():
    launches = launches_of("the_most_patches", "8 6 100 2000")
    pieces = [blocks for name, blocks in launches if name == "attend_long_64"]
    layers, heads, queries, multiprocessors = 2, 2, 128, 24
    assert max(pieces) == multiprocessors and sum(pieces) == layers * heads * 65536 // queries


@with_kernels
@pytest.mark.slow
def test_pages_come_back_as_they_were_sent():
    assert launches_of("more_pages_than_are_pinned_at_once")


@with_kernels
def test_what_is_not_listed_is_refused_by_name():
    assert_refuses_by_name("cuda", fake())


@with_kernels
def test_the_slices_of_a_model_can_be_launched():
    model = tiny(**MODELS["qwen3-one-layer"])
    for cut in in_groups(every_cut(model), 7):
        forward(model, f"cut={cut}", "chunk=36", "prompt=36", env=fake())


@with_kernels
def test_the_doctor_fails_a_card_whose_kernels_do_nothing():
    done = attempt(INGLE, "doctor", "--device", "cuda", "--json", env=fake())
    (report,) = json.loads(done.stdout)["devices"]
    assert done.returncode == 1 and report["description"] == "cuda (Fake Card)"
    assert report["state"] == "failed" and "in place of" in report["reason"]


@with_kernels
@pytest.mark.parametrize("card", ["8 0 164", "8 9 100", "10 0 228", "12 0 100"])
def test_any_card_but_hopper_has_to_pass_the_self_test(card, verdicts):
    done = bench(fake(f"{card} 2000"))
    assert device_of(done).startswith("cpu") and "cuda failed its self-test" in done.stderr
    (verdict,) = verdicts.iterdir()
    assert f"Fake Card, sm_{card.split()[0]}{card.split()[1]}" in verdict.read_text()
    assert "self-test" in bench(fake(f"{card} 2000"), "--device", "cuda").stderr


@with_kernels
def test_a_program_with_no_child_to_start_tests_the_card_itself(tmp_path, verdicts):
    for file in [BUILD / "example_chat", *BUILD.glob("libingle.so*")]:
        shutil.copy(file, tmp_path)
    env = fake("8 6 100 2000") | {"LD_LIBRARY_PATH": f"{tmp_path}:{FAKE['LD_LIBRARY_PATH']}"}
    done = attempt(tmp_path / "example_chat", tiny(), "Hello", env=env)
    assert done.returncode == 0, done.stderr
    assert any("in place of" in file.read_text() for file in verdicts.iterdir())


@with_kernels
def test_a_card_that_shares_main_memory_may_use_the_file_cache():
    env = fake("9 0 228 1 500")  # the driver finds 1 MiB free, of 500
    assert device_of(bench(env)) == "cuda (Fake Card)"
    done = attempt(INGLE, "doctor", "--device", "cuda", "--json", env=fake("12 1 100 1 99999999"))
    total = int(Path("/proc/meminfo").read_text().split()[1]) * 1024
    assert 2**27 < json.loads(done.stdout)["devices"][0]["memory_bytes"] < total


@with_kernels
@pytest.mark.parametrize("name", ["cuda:1", "cuda:like-8-28", "cuda:like-7-28-100", "cuda:like"])
def test_an_unknown_variant_is_refused(name):
    assert "there is no device" in bench(fake(), "--device", name).stderr
