"""Runs the kernels' C tests with each size of subgroup, and with no optional feature."""

import json
import os
import re

import pytest

from checkpoints import tiny
from support import CACHE, INGLE, ROOT, attempt, driver, output

PROGRAMS = sorted(path.stem for path in (ROOT / "tests/portable").glob("test_*.c"))
DEVICE = os.environ["INGLE_DEVICES"].split(",")[0]
ON_LAVAPIPE = "lvp_icd" in os.environ.get("VK_ICD_FILENAMES", "")
SIZES = [4, 8, 16] if ON_LAVAPIPE else []
WAYS = {
    f"subgroups-{size}": {
        "LP_NATIVE_VECTOR_WIDTH": str(32 * size),
        "MESA_SHADER_CACHE_DIR": str(CACHE / f"shaders-{size}"),  # lest one size get another's
    }
    for size in SIZES
}
WAYS = (WAYS or {"own": {}}) | {"baseline": {"INGLE_DEVICES": f"{DEVICE}:baseline"}}
# Compiling takes most of the time. So what is the same in every way runs in only one: the host, the
# reading of weights, and most tiles.
REPEATS = [way for way in WAYS if ON_LAVAPIPE and way != "subgroups-8"]
IN_ONE_WAY = ["test_portable_formats", "test_portable_limits", "test_portable_steps"]
RUNS = [(way, it) for way in WAYS for it in PROGRAMS if way not in REPEATS or it not in IN_ONE_WAY]


@pytest.mark.parametrize("name", ["weights", "matmul", "matmul_tile", "embed"])
def test_what_runs_in_one_way_takes_no_optional_feature(name):
    text = (ROOT / f"src/backend/webgpu/kernels/{name}.wgsl").read_text()
    assert not re.search(r"(?i)subgroup|\bf16\b|vec\dh|#include (reduce|cache)", text)


@pytest.mark.parametrize("way, program", RUNS)
def test_kernels(program, way):
    env = WAYS[way] | ({"INGLE_ONLY_SUBGROUPS": "1"} if way in REPEATS else {})
    done = attempt(driver(program), env=env, timeout=900)
    assert done.returncode == 0, done.stdout.decode() + done.stderr


@pytest.mark.parametrize("size", SIZES)
def test_the_software_adapter_has_the_features_that_we_mean_to_test(size):
    identity = output(
        driver("forward_driver"),
        tiny(),
        "device=webgpu",
        "show=device",
        env=WAYS[f"subgroups-{size}"],
    )
    assert identity.strip().endswith(f"subgroups of {size}, f16")


def test_the_baseline_has_no_optional_feature():
    identity = output(driver("forward_driver"), tiny(), f"device={DEVICE}:baseline", "show=device")
    assert identity.strip().endswith("subgroups of 0, baseline")


def test_auto_takes_a_card_but_never_a_software_adapter():
    found = json.loads(output(INGLE, "bench", tiny(), "-p", 0, "-n", 1, "--repeat", 1, "--json"))
    assert found["device"].startswith("cpu" if ON_LAVAPIPE else "webgpu")


@pytest.mark.parametrize(
    "device, library, cause",
    [
        ("webgpu:99", None, "no adapter 99"),
        ("webgpu:fast", None, 'no device "webgpu:fast"'),
        ("webgpu", "", "INGLE_WGPU_LIBRARY is empty"),
        ("webgpu", "/nowhere/libwgpu.so", "/nowhere/libwgpu.so"),
        ("webgpu", "libm.so.6", "lacks wgpuGetVersion"),
    ],
)
def test_refusals_name_their_cause(device, library, cause):
    env = {} if library is None else {"INGLE_WGPU_LIBRARY": library}
    done = attempt(INGLE, "run", "Hi", "-m", tiny(), "--device", device, env=env)
    assert done.returncode != 0 and cause in done.stderr
