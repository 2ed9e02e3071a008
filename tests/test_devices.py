"""The self-test and `ingle doctor`, against the faults of tests/mocks/gpu.c."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from checkpoints import mlx_copy, tiny
from support import INGLE, attempt, driver

THREE_BITS = ["--quantize", 3]


class Machine:
    """A home folder, and a fake GPU whose calls are logged."""

    def __init__(self, home):
        self.home = home
        self.log = home / "log"
        self.verdicts = home / ".cache/ingle/self-test-1"

    def env(self, gpu, **more):
        self.log.write_text("")
        own = {"HOME": str(self.home), "XDG_CACHE_HOME": "", "INGLE_WGPU_LIBRARY": ""}
        return own | {"FAKE_GPU": gpu, "FAKE_GPU_LOG": str(self.log)} | more

    def bench(self, gpu, *flags, **more):
        command = ["bench", tiny(), "-r", 1, "-p", 4, "-n", 2, "--json", *flags]
        return attempt(driver("fake_gpu"), *command, env=self.env(gpu, **more))

    def choice(self, gpu, *flags, **more):
        """The device that auto takes, and what it says."""
        done = self.bench(gpu, *flags, **more)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["device"], done.stderr

    def doctor(self, gpu, *flags):
        command = ["doctor", "--json", "--no-benchmark", *flags]
        done = attempt(driver("fake_gpu"), *command, env=self.env(gpu))
        return done.returncode, json.loads(done.stdout)["devices"]

    def processes(self, call):
        lines = [line.split() for line in self.log.read_text().splitlines()]
        return len({process for name, process in lines if name == call})


@pytest.fixture
def machine(tmp_path):
    (tmp_path / "Ann Other").mkdir()
    return Machine(tmp_path / "Ann Other")


def test_a_sound_gpu_is_tested_in_a_child_once_for_each_driver(machine):
    assert machine.choice("sound") == ("fake (0)", "")
    assert machine.processes("compile") == 2
    assert machine.choice("sound") == ("fake (0)", "")
    assert machine.processes("open") == 1
    device, notice = machine.choice("wrong-rope", FAKE_GPU_DRIVER="2")
    assert not device.startswith("fake") and "self-test" in notice


@pytest.mark.parametrize("gpu, processes", [("", 1), ("software", 2)])
def test_no_gpu_and_a_software_adapter_are_passed_over_in_silence(machine, gpu, processes):
    device, notice = machine.choice(gpu)
    assert not device.startswith("fake") and notice == ""
    assert machine.processes("open") == processes and machine.processes("compile") == 0


@pytest.mark.parametrize(
    "gpu, cause",
    [
        ("wrong-3-bit", "in a matmul of 3-bit affine weights"),
        ("wrong-experts", "in 4-bit experts"),
        ("wrong-state", "in DeltaNet"),
        ("wrong-decode", "on one token: it gave nan"),
        ("wrong-mask", "it sampled the token"),
        ("wrong-rope", "in attention"),
        ("wrong-window", "in attention with a sliding window"),
        ("wrong-axes", "in attention with images"),
        ("wrong-span", "in an encoder's attention in windows"),
        ("one-way", "in an encoder's attention"),
        ("wrong-layer-norm", "in layer norms"),
        ("wrong-supply", "in supplied rows"),
        ("wrong-merge", "in merged rows"),
        ("wrong-int8", "over an int8 cache"),
        ("wrong-cap", "in the logits"),
        ("compile-fails", "the fake compiler gave up"),
        ("open-crashes", f"opening the driver: it crashed with signal {signal.SIGABRT.value}"),
        ("run-crashes", "having printed: panic in"),
    ],
)
def test_a_fault_means_a_notice_and_the_next_device(machine, gpu, cause):
    device, notice = machine.choice(gpu, *THREE_BITS)
    assert not device.startswith("fake") and cause in notice and "ingle doctor" in notice
    refused = machine.bench("sound", "--device", "fake")
    assert refused.returncode == 1 and cause in refused.stderr
    assert machine.processes("compile") == 0


def test_a_format_is_tried_when_a_model_first_needs_it(machine):
    assert machine.choice("wrong-3-bit") == ("fake (0)", "")
    # The ops have passed, and are not tried again.
    for processes in [2, 1]:
        assert machine.choice("wrong-state", "--quantize", 5) == ("fake (0)", "")
        assert machine.processes("compile") == processes
    assert "in a matmul of 3-bit" in machine.choice("wrong-3-bit", *THREE_BITS)[1]


def test_a_draft_model_s_formats_are_tried_too(machine):
    draft = mlx_copy(tiny(), bits=3)
    command = ["run", "Hi", "--raw", "-m", tiny(), "--draft-model", draft, "--max-tokens", 1]
    done = attempt(driver("fake_gpu"), *command, env=machine.env("wrong-3-bit"))
    assert done.returncode == 0 and "in a matmul of 3-bit" in done.stderr


def test_the_doctor_tries_every_format(machine):
    code, (report,) = machine.doctor("wrong-3-bit", "--device", "fake")
    assert code == 1 and "in a matmul of 3-bit" in report["reason"]


@pytest.mark.parametrize("gpu, stage", [("open-hangs", "opening"), ("run-hangs", "running")])
def test_a_test_that_timed_out_is_tried_again_at_the_next_load(machine, gpu, stage):
    assert machine.choice("sound") == ("fake (0)", "")
    code, (report,) = machine.doctor(gpu, "--device", "fake", "--timeout", 2)
    assert code == 1 and report["state"] == "failed"
    assert stage in report["reason"] and "did not answer within 2 s" in report["reason"]
    with pytest.raises(ProcessLookupError):
        os.kill(int(machine.log.read_text().split()[-1]), 0)
    assert machine.choice("sound") == ("fake (0)", "")
    assert machine.processes("open") == 2


def test_a_failure_is_remembered_until_the_doctor_finds_it_gone(machine):
    assert machine.choice("wrong-3-bit") == ("fake (0)", "")
    assert "self-test" in machine.choice("wrong-3-bit", *THREE_BITS)[1]
    assert "self-test" in machine.choice("sound")[1]
    assert machine.doctor("sound", "--device", "fake")[0] == 0
    assert machine.choice("sound") == ("fake (0)", "")
    assert machine.processes("open") == 1


@pytest.mark.parametrize(
    "gpu, cause", [("full", "is full"), ("killed", "was stopped"), ("model-fails", "gave up")]
)
def test_some_failures_are_not_held_against_a_gpu(machine, gpu, cause):
    device, notice = machine.choice(gpu)
    assert not device.startswith("fake") and cause in notice
    assert machine.choice("sound") == ("fake (0)", "")


def test_the_next_adapter_comes_before_the_cpu(machine):
    device, notice = machine.choice("wrong-3-bit compile-fails lacks-states", *THREE_BITS)
    assert device == "fake (2)" and "3-bit" in notice and "fake:1 failed" in notice


@pytest.mark.parametrize("damage", [lambda text: text[:-3], lambda text: b"\xff" * 9000])
def test_a_damaged_verdict_counts_as_none(machine, damage):
    machine.choice("wrong-3-bit", *THREE_BITS)
    for file in list(machine.verdicts.iterdir()):
        file.write_bytes(damage(file.read_bytes()))
    assert machine.choice("sound") == ("fake (0)", "")
    assert machine.processes("compile") == 2


def test_a_cache_that_cannot_be_written_only_costs_time(machine):
    (machine.home / ".cache").write_text("not a folder")
    assert machine.choice("sound") == ("fake (0)", "")
    assert "3-bit" in machine.choice("wrong-3-bit", *THREE_BITS)[1]


def test_a_user_of_the_library_needs_the_program_of_the_same_build(machine):
    user = shutil.copy(driver("fake_gpu_user"), machine.home)
    program = machine.home / "ingle"

    def processes_that_compile(gpu):
        done = subprocess.run(
            [user, tiny(), "Hello"],
            capture_output=True,
            env=os.environ | machine.env(gpu),
            preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN),
        )
        assert (done.returncode, done.stderr) == (0, b"")
        return machine.processes("compile")

    assert processes_that_compile("open-crashes") == 0
    build = json.loads(attempt(INGLE, "doctor", "--json", "--device", "cuda:?").stdout)["build"]
    binary = driver("fake_gpu").read_bytes()
    program.write_bytes(binary.replace(build.encode(), b"0" * len(build)))
    program.chmod(0o755)
    assert processes_that_compile("sound") == 0
    program.write_bytes(binary)
    assert processes_that_compile("sound") == 2
    shutil.rmtree(machine.verdicts)
    assert processes_that_compile("open-crashes") == 0


def test_the_doctor_lists_every_device_and_keeps_paths_private(machine):
    code, reports = machine.doctor("run-crashes software")
    found = {report["name"]: report for report in reports}
    assert code == 1 and "fake:2" not in found and reports[-1]["name"] == "cpu"
    assert found["fake"]["state"] == "failed" and found["fake"]["identity"].startswith("Fake 0")
    assert "panic in .../libfake.so: no luck" in found["fake"]["reason"]
    assert found["fake:1"]["state"] == "passed" and found["fake:1"]["software"]
    assert found["cpu"]["state"] == "passed" and 0 < found["cpu"]["worst_error"] < 0.04


@pytest.mark.slow
def test_the_doctor_times_the_cpu(machine):
    done = attempt(driver("fake_gpu"), "doctor", env=machine.env(""))
    text = done.stdout.decode()
    assert done.returncode == 0 and "\nfake: absent\n" in text
    assert "tokens/s" in text.split("\ncpu: passed\n")[1]


def test_the_doctor_refuses_an_unknown_device():
    done = attempt(INGLE, "doctor", "--device", "abacus")
    assert done.returncode == 2 and "abacus" in done.stderr
