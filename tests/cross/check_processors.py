"""Other processors and systems. `make cross` makes the builds that these need, and runs them."""

import json
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import forward
from checkpoints import mlx_copy, tiny
from support import BUILD, ROOT, attempt
from test_models import DIVERGENCE_LIMITS, MODELS, OVERRIDES

SIMDE, ARM = BUILD / "tests/simde", ROOT / "build-arm64/tests"
# The kernels that each must choose, the emulator, and the programs.
PROCESSORS = {
    "avx512-vnni": ([], SIMDE),
    "neon-i8mm": (["qemu-aarch64", "-cpu", "max,sve=off,pauth=off"], ARM),
    "neon-dotprod": (["qemu-aarch64", "-cpu", "neoverse-n1"], ARM),
    "plain": (["qemu-aarch64", "-cpu", "cortex-a72"], ARM),
}
TABLES = {"avx-vnni": PROCESSORS["avx512-vnni"]} | PROCESSORS
CHECKPOINTS = {
    "floats": (lambda: tiny(**MODELS["llama-odd"]), 0),
    "4-bit": (lambda: mlx_copy(tiny(**MODELS["qwen3-alternating"])), 4),
    "mixed": (lambda: mlx_copy(tiny(**MODELS["llama-biases"]), overrides=OVERRIDES), 4),
}


def run_on(processor, program, *arguments, **settings):
    emulator, folder = TABLES[processor]
    return attempt(*emulator, folder / program, *arguments, **settings)


def run_model(processor, folder, *settings):
    ids = np.int32(forward.IDS).tobytes()
    return run_on(processor, "forward_driver", folder, *settings, stdin=ids)


@pytest.mark.parametrize("processor", PROCESSORS)
def test_the_fastest_kernels_are_chosen(processor):
    refusal = run_model(processor, tiny("llama"), "device=cpu:none").stderr
    assert refusal.split("it can run ")[1].split(",")[0].strip() == f"cpu:{processor}"


@pytest.mark.parametrize("kernels", ["matmul", "attention", "encoding", "sample"])
@pytest.mark.parametrize("processor", ["avx512-vnni", "neon-i8mm"])
def test_kernels(processor, kernels):
    """Each program goes through every table that the processor can run."""
    done = run_on(processor, f"test_cpu_{kernels}", timeout=1800)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
@pytest.mark.parametrize("processor", TABLES)
def test_whole_model(processor, checkpoint):
    make, bits = CHECKPOINTS[checkpoint]
    folder = make()
    whole, *others = (
        run_model(processor, folder, f"device=cpu:{processor}", *way.split())
        for way in ["chunk=100 threads=1", "chunk=1 threads=1", "chunk=7 threads=3 mates=1"]
    )
    assert whole.returncode == 0, whole.stderr
    got = np.frombuffer(whole.stdout, np.float32).reshape(len(forward.IDS), -1)
    forward.assert_within(DIVERGENCE_LIMITS[bits], got, forward.logits(folder))
    assert all(other.stdout == whole.stdout for other in others)


def macos_command(command, output):
    """Takes an arm64 Linux command. zig wants a processor for -march, and drops assertions.
    Optimizing would take most of the time, and clang's diagnostics do not depend on it."""
    words = shlex.split(command)[1:]
    words[words.index("-o") + 1] = str(output)
    processor = "apple_m2" if "+i8mm" in command else "apple_m1"
    kept = [word for word in words if not word.startswith(("-march", "-fno-sch", "-g", "-O"))]
    return [sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-macos",
            f"-mcpu={processor}", "-g0", "-O0", "-fno-sanitize=undefined", "-UNDEBUG",
            *kept]  # fmt: skip


def test_every_source_compiles_for_macos(tmp_path):
    entries = json.loads((ARM.parent / "compile_commands.json").read_text())
    commands = {entry["file"]: entry["command"] for entry in entries}
    assert {str(path) for path in ROOT.glob("src/**/*.c")} <= set(commands)

    def complaints(numbered):
        number, command = numbered
        done = attempt(*macos_command(command, tmp_path / f"{number}.o"), timeout=1800)
        return done.stderr or "zig failed silently" if done.returncode else ""

    with ThreadPoolExecutor(4) as pool:
        failures = "".join(pool.map(complaints, enumerate(commands.values())))
    assert not failures, failures
