"""The kernels against the reference, and a real model. tests/portable has the tiny models."""

import pytest

from stand_in import emulated
from support import INGLE, ROOT, attempt, driver, output, real_model

PROGRAMS = [*ROOT.glob("tests/portable/test_*.c"), *ROOT.glob("tests/metal/test_*.c")]


@pytest.mark.parametrize("program", sorted(path.stem for path in PROGRAMS))
def test_kernels(program):
    done = attempt(driver(program), env=emulated() | {"INGLE_DEVICES": "metal"}, timeout=900)
    assert done.returncode == 0, done.stdout.decode() + done.stderr


@pytest.mark.parametrize(
    "prompt",
    [
        ["The capital city of France is called", "--raw", "--max-tokens", 2],
        pytest.param(["What is the capital of France?", "--max-tokens", 8], marks=pytest.mark.slow),
    ],
    ids=["continued", "asked"],
)
def test_a_real_model_answers_as_on_the_cpu(prompt):
    command = [INGLE, "run", *prompt, "-m", real_model(), "--temperature", 0, "--device"]
    answer = output(*command, "metal", env=emulated("--unchecked"), timeout=900)
    assert answer == output(*command, "cpu") and "Paris" in answer
