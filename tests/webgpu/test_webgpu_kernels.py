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
# These try the host and the reading of weights, which are the same in every way.
IN_ONE_WAY = ["test_portable_formats", "test_portable_limits", "test_portable_steps"]
RUNS = [
    (way, program)
    for way in WAYS
    for program in PROGRAMS
    if way == "subgroups-8" or program not in IN_ONE_WAY or not ON_LAVAPIPE
]


def test_reading_weights_takes_no_optional_feature():
    text = (ROOT / "src/backend/webgpu/kernels/weights.wgsl").read_text()
    assert not re.search(r"(?i)subgroup|\bf16\b|vec\dh|#include", text)


@pytest.mark.parametrize("way, program", RUNS)
def test_kernels(program, way):
    done = attempt(driver(program), env=WAYS[way], timeout=900)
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
