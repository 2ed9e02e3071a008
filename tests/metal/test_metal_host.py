"""Finding the GPU, doing without it, its memory and its failures, against the stand-in."""

import json
import shutil

import numpy as np
import pytest

import ggufs
from checkpoints import mlx_copy, read_safetensors, tiny, write_safetensors
from forward import IDS, logits, mean_divergence
from stand_in import emulated, forward
from support import INGLE, attempt, output

GIB = 2**30


@pytest.fixture(scope="module", autouse=True)
def compiled():
    """Beforehand, as the self-test would take a slow compiler for a driver that hangs."""
    assert forward(tiny(), IDS[:1], emulated(idle=1)).returncode == 0


def bench(env, *flags, model=None, steps=3):
    sizes = ["-r", 1, "-p", 5, "-n", steps]
    return attempt(INGLE, "bench", model or tiny(), *sizes, "--json", *flags, env=env)


def afresh(env, folder):
    """With no verdict of the self-test, and no other GPU."""
    return env | {"XDG_CACHE_HOME": str(folder), "VK_ICD_FILENAMES": str(folder / "none")}


def device_of(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["device"]


def test_metal_is_preferred_once_it_passes_on_this_version_of_the_system(tmp_path):
    env = afresh(emulated("--unchecked", system="Version 14"), tmp_path)
    flags = ["--device", "metal", "--no-benchmark", "--timeout", 300, "--json"]
    (found,) = json.loads(output(INGLE, "doctor", *flags, env=env))["devices"]
    assert (found["state"], found["identity"]) == ("passed", "Emulated GPU, macOS Version 14")
    done = bench(env)
    assert device_of(done) == "metal (Emulated GPU)" and done.stderr == ""
    # A GPU that computes nothing is still trusted, until the system changes.
    env["FAKE_METAL_IDLE"] = "1"
    assert device_of(bench(env)).startswith("metal")
    done = bench(env | {"FAKE_METAL_SYSTEM": "Version 15"})
    assert device_of(done).startswith("cpu") and "self-test" in done.stderr


@pytest.mark.parametrize(
    "env, cause",
    [
        ({"LD_LIBRARY_PATH": ""}, "it needs macOS"),
        (emulated(devices=0), "an M1 or a later chip"),
        (emulated(family=6), "an M1 or a later chip"),
    ],
)
def test_without_an_apple_gpu_the_cpu_runs_and_nothing_is_said(env, cause, tmp_path):
    env = afresh(env, tmp_path)
    done = bench(env)
    assert device_of(done).startswith("cpu") and done.stderr == ""
    refused = bench(env, "--device", "metal")
    assert refused.returncode == 1 and cause in refused.stderr


@pytest.mark.parametrize(
    "env, cause",
    [
        (emulated("--plant", "float squares", "double squares"), "rows.metal:"),
        (emulated(fail="newCommandQueue 0"), "no command queue"),
        (emulated(fail="newFunctionWithName:constantValues:error: 2"), "cannot compile"),
        (emulated(fail="newComputePipelineStateWithFunction:error: 3"), "a planted fault"),
        (emulated(fail="newBufferWithLength:options: 4"), "has no room"),
        (emulated(threads=64), "enough threads"),
        (emulated(lanes=64), "32 lanes"),
    ],
)
def test_a_gpu_that_will_not_do_is_passed_over_with_the_reason(env, cause, tmp_path):
    env = afresh(env, tmp_path)
    done = bench(env)
    assert device_of(done).startswith("cpu") and cause in done.stderr
    refused = bench(env, "--device", "metal")
    assert refused.returncode == 1 and cause in refused.stderr


def test_a_codebook_is_refused_by_name_and_the_cpu_runs_it():
    path = ggufs.mixed(tiny(**ggufs.wide("llama")), ("IQ3_XXS",))
    env = emulated("--unchecked") | {"INGLE_WGPU_LIBRARY": ""}
    done = bench(env, model=path)
    assert device_of(done).startswith("cpu") and "lacks EMBED with IQ3_XXS" in done.stderr
    refused = bench(env, "--device", "metal", model=path)
    assert refused.returncode == 1 and "lacks EMBED with IQ3_XXS" in refused.stderr


@pytest.mark.parametrize(
    "selector, cause",
    [
        ("commandBuffer", "cannot start a step"),
        ("computeCommandEncoder", "cannot start a step"),
        ("waitUntilCompleted", "failed in a step: a planted fault"),
    ],
)
def test_a_step_that_fails_is_reported(selector, cause):
    done = forward(tiny(), IDS[:4], emulated(idle=1, fail=f"{selector} 2"), chunk=1)
    assert done.returncode == 1 and cause in done.stderr


def totals(tmp_path, model, ids, settings=None, **way):
    done = forward(model, ids, emulated(report=tmp_path / "report", **settings or {}), **way)
    assert done.returncode == 0, done.stderr
    return json.loads((tmp_path / "report").read_text()), np.frombuffer(done.stdout, np.float32)


def test_a_step_is_one_command_buffer_and_leaves_nothing_behind(tmp_path):
    few, many = (totals(tmp_path, tiny(), IDS[:n], {"idle": 1}, chunk=1)[0] for n in [3, 90])
    assert (few["commits"], many["commits"]) == (3, 90)
    assert few["most_objects"] == many["most_objects"]


def test_a_long_step_is_cut_up_for_the_watchdog(tmp_path):
    layers = json.loads((tiny() / "config.json").read_text())["num_hidden_layers"]
    assert totals(tmp_path, tiny(), IDS[:90], {"idle": 1}, chunk=90)[0]["commits"] >= layers > 1


@pytest.mark.parametrize("misalign", [0, 2, 4])
def test_weights_are_used_in_place_where_their_alignment_allows(misalign, tmp_path):
    folder = shutil.copytree(mlx_copy(tiny()), tmp_path / "model")
    header, data = read_safetensors(folder / "model.safetensors")
    write_safetensors(folder / "model.safetensors", header, data, misalign)
    report, got = totals(tmp_path, folder, IDS[:3])
    assert (
        (report["wrapped_bytes"] > len(data) / 2)
        if misalign % 4 == 0
        else not report["wrapped_bytes"]
    )
    assert mean_divergence(got.reshape(3, -1), logits(folder, IDS[:3])) < 1e-5


def test_weights_are_cut_to_the_longest_buffer():
    """The stand-in would end a program that made one buffer of a table's 78 MB."""
    env = emulated(max_buffer=2**24, idle=1)
    done = forward("shape:qwen3-0.6b", IDS[:1], env, layers=1, chunk=1)
    assert done.returncode == 0, done.stderr


def inspect(shape, memory):
    env = emulated(working_set=memory * 2 // 3, max_buffer=memory // 2)
    done = attempt(INGLE, "inspect", shape, "--device", "metal", "--json", env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_qwen3_8b_at_4_bits_fits_a_mac_of_16_gb():
    info = inspect("shape:qwen3-8b", 16 * GIB)
    assert info["context"] >= 8192 and info["needed_bytes"] < 16 * GIB * 2 / 3


@pytest.mark.parametrize("shape, memory", [("qwen3-30b-a3b", 16), ("qwen3-8b", 6)])
def test_a_larger_model_is_refused_before_any_buffer_is_made(shape, memory, tmp_path):
    env = emulated(working_set=memory * GIB * 2 // 3, report=tmp_path / "report")
    done = bench(env, "--device", "metal", model=f"shape:{shape}")
    assert done.returncode == 1 and "the model needs" in done.stderr
    assert json.loads((tmp_path / "report").read_text())["most_bytes"] < GIB / 100


def test_the_greediest_settings_stay_within_the_working_set(tmp_path):
    """The stand-in would end a program that went beyond it."""
    env = emulated(working_set=40 * 2**20, report=tmp_path / "report")
    flags = ["--device", "metal", "--memory-utilization", 1, "--kv-cache-size", "8GB"]
    assert device_of(bench(env, *flags)).startswith("metal")
    assert json.loads((tmp_path / "report").read_text())["most_bytes"] > 36 * 2**20
