"""Building and starting on machines that we do not have, as far as stand-ins go."""

import re
import shutil
import sys

import pytest

from support import ROOT, attempt, output

pytestmark = pytest.mark.slow  # none of this depends on the build under test

SYSCTL = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static int sysctlbyname(const char *name, void *value, size_t *size, void *new, size_t count) {
    const char *text = getenv(name);
    if (text && strstr(name, ".name"))
        snprintf(value, *size, "%s", text);
    else if (text)
        *(int *)value = atoi(text);
    return text ? 0 : -1;
}
"""
MAIN = """
#include <stdio.h>
#include "base/system.h"
int main(void) { printf("%d", system_core_count()); }
"""


@pytest.fixture(scope="module")
def mac(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mac")
    (folder / "sys").mkdir()
    (folder / "sys/sysctl.h").write_text(SYSCTL)
    (folder / "main.c").write_text(MAIN)
    includes = [f"-I{path}" for path in (folder, ROOT / "src", ROOT / "include")]
    sources = [folder / "main.c", ROOT / "src/base/system.c"]
    output("cc", "-D__APPLE__", *includes, *sources, "-o", folder / "cores")
    return folder / "cores"


@pytest.mark.parametrize(
    "levels, cores",
    [
        ({"Performance": 8, "Efficiency": 2}, 8),  # M1 Pro
        ({"Super": 4, "Efficiency": 6}, 4),  # M5
        ({"Super": 5, "Performance": 10}, 15),  # M5 Pro
        ({}, 6),  # Intel
    ],
)
def test_a_mac_uses_all_but_its_efficiency_cores(mac, levels, cores):
    settings = {"hw.physicalcpu": sum(levels.values()) or cores, "hw.nperflevels": len(levels)}
    for at, (name, count) in enumerate(levels.items()):
        settings |= {f"hw.perflevel{at}.name": name, f"hw.perflevel{at}.physicalcpu": count}
    assert int(output(mac, env={key: str(value) for key, value in settings.items()})) == cores


def configure(folder, release, compiles, *options):
    """CMake's run with a stand-in for nvcc, and the commands that would compile the kernels."""
    nvcc = folder / "nvcc"
    nvcc.write_text(
        f'#!/bin/sh\n[ "$1" != --version ] || exec echo "release {release}, V0"\n{compiles}\n'
    )
    nvcc.chmod(0o755)
    done = attempt("cmake", "-S", ROOT, "-B", folder, "-GNinja", f"-DINGLE_NVCC={nvcc}", *options)
    if done.returncode:
        return done, []
    lines = output("ninja", "-C", folder, "-t", "commands", "ingle").splitlines()
    return done, [line for line in lines if f"{nvcc} " in line]


with_cuda = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("ninja"), reason="CUDA is for Linux"
)


@with_cuda
@pytest.mark.parametrize("release, images", [("12.4", {80, 90}), ("13.0", {80, 90, 100, 120})])
def test_there_is_an_image_for_each_card_that_nvcc_knows(tmp_path, release, images):
    as_on_new_glibc = 'case "$*" in *-U_GNU_SOURCE*) ;; *) exit 1 ;; esac'
    done, commands = configure(tmp_path, release, as_on_new_glibc)
    portable = [line for line in commands if "_hopper" not in line]
    assert done.stderr == "" and portable
    for line in portable:
        assert set(map(int, re.findall(r"sm_(\d+)", line))) == images and "-U_GNU_SOURCE" in line


@with_cuda
def test_an_nvcc_that_cannot_compile_gives_a_cpu_build_and_a_notice(tmp_path):
    done, commands = configure(tmp_path, "13.0", "echo a clash of headers >&2; exit 1")
    assert done.returncode == 0 and not commands
    assert "without the CUDA kernels" in done.stderr and "a clash of headers" in done.stderr
    done, _ = configure(tmp_path, "13.0", "echo clash; exit 1", "-DINGLE_CUDA=ON")
    assert done.returncode == 1 and "clash" in done.stderr


def test_homebrew_is_told_to_keep_the_kernels_flags():
    install = (ROOT / "Formula/ingle.rb").read_text().split("def install")[1]
    assert "ENV.runtime_cpu_detection" in install.split('system "cmake"')[0]


def test_no_workflow_names_a_retired_runner():
    text = "".join(file.read_text() for file in (ROOT / ".github/workflows").iterdir())
    assert min(map(int, re.findall(r"macos-(\d+)", text))) >= 15
