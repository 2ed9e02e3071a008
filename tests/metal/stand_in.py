"""Settings that put a program on the emulated GPU. The files in emulator/ say what each does."""

import shlex
import struct
import sys
from pathlib import Path

from support import BUILD, attempt, driver

FOLDER = BUILD / "tests/fake-metal"
FAULT = 70  # the status with which the stand-in ends a program that breaks a rule


def emulated(*compiler_flags, **settings):
    compiler = [sys.executable, "-S", Path(__file__).with_name("compiler.py")]
    words = [*compiler, FOLDER / "libfake_metal.so", *compiler_flags]
    settings["compiler"] = shlex.join(map(str, words))
    named = {f"FAKE_METAL_{name.upper()}": str(value) for name, value in settings.items()}
    return named | {"LD_LIBRARY_PATH": str(FOLDER), "XDG_CACHE_HOME": str(FOLDER / "verdicts")}


def forward(model, ids, env, **settings):
    words = [f"{name}={value}" for name, value in settings.items()]
    command = [driver("forward_driver"), model, "device=metal", *words]
    return attempt(*command, stdin=struct.pack(f"{len(ids)}i", *ids), env=env)
