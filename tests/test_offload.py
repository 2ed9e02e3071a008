"""Simulated routing, and CUDA's side of offloaded experts against tests/mocks/libcuda.c.
tests/unit/test_offload_*.c have the cache and the hand-over."""

import json

import pytest

from checkpoints import tiny
from families import MODELS
from serving import TEXT, serve
from splits import STEPS, tight_cap
from support import INGLE, attempt, driver, output
from test_cuda_host import (  # noqa: F401
    LAUNCH_FAILED,
    OUT_OF_MEMORY,
    fake,
    forward,
    pytestmark,
    verdicts,
    with_kernels,
)

QUICK = ["--device", "cpu", "-p", 8, "-n", 4, "-r", 1]


def mixture():
    return tiny(**MODELS["glm4_moe"])


def test_bench_says_that_routing_is_simulated():
    assert "sticky, simulated" in output(INGLE, "bench", mixture(), *QUICK, "--routing", "sticky")
    assert "simulated" not in output(INGLE, "bench", mixture(), *QUICK)
    report = json.loads(output(INGLE, "bench", mixture(), *QUICK, "--routing", "Even", "--json"))
    assert report["routing"].lower() == "even" and "decode_hit_rate" not in report


def test_routings_that_cannot_run_are_refused_by_name():
    done = attempt(INGLE, "bench", mixture(), *QUICK, "--routing", "stiky")
    assert done.returncode and '"stiky"; choose model, even or sticky' in done.stderr
    done = attempt(INGLE, "bench", mixture(), "--device", "reference", "--routing", "even")
    assert done.returncode and "simulated" in done.stderr


def kernels(*settings, card="9 0 228 2000"):
    env = fake(card) | {"FAKE_CUDA_KERNELS": "1"}
    lines = forward(mixture(), *settings, env=env).stderr.splitlines()
    return [line.split()[0] for line in lines]


@with_kernels
@pytest.mark.parametrize("card", ["9 0 228 2000", "8 6 100 2000"])
def test_only_a_long_step_asks_for_a_plan(card):
    """The last step's launches come last."""
    for chunk, requests in [(4, 1), (40, 2)]:
        names = kernels("experts=0", f"chunk={chunk}", card=card)
        names = names[len(names) - names[::-1].index("load_step") :]
        ops = sum(name == "spread_tokens" for name in names)
        assert ops and names.count("post_request") == names.count("take_reply") == requests * ops


@with_kernels
def test_a_model_that_fits_posts_no_requests():
    assert not {"post_request", "unpack_experts"} & set(kernels("chunk=40"))


@with_kernels
@pytest.mark.parametrize("allowed", [0, 1])
def test_experts_that_cannot_be_pinned_still_run(allowed):
    env = fake(fault=f"cuMemHostRegister_v2 {allowed} {OUT_OF_MEMORY}") | {"FAKE_CUDA_TRACE": "1"}
    trace = forward(mixture(), "experts=0", env=env).stderr.split()
    assert trace.count("cuMemHostRegister_v2") == allowed + 1
    assert trace.count("cuMemHostUnregister") == allowed


@with_kernels
@pytest.mark.parametrize("fault", ["cuStreamCreate 2", "cuLaunchKernelEx 0", "cuGraphLaunch 0"])
@pytest.mark.parametrize("mapped", [0, 1])
def test_a_driver_error_while_loading_stops_the_threads(fault, mapped):
    command = [driver("forward_driver"), mixture(), "device=cuda", "experts=0", f"mapped={mapped}"]
    done = attempt(*command, stdin=bytes(4), env=fake(fault=f"{fault} {LAUNCH_FAILED}"))
    assert done.returncode == 1 and "a planted fault" in done.stderr


@with_kernels
def test_a_server_counts_hits_and_misses():
    cap = tight_cap(mixture(), "cuda", *STEPS, env=fake(), share=0.1)
    with serve(mixture(), *STEPS, "--gpu-memory", cap, env=fake()) as server:
        server.post(TEXT, prompt=list(range(50)), max_tokens=4)
        assert "expert" in server.log()
        counters = {"ingle_expert_cache_hits_total", "ingle_expert_cache_misses_total"}
        assert counters <= set(server.at_rest())
