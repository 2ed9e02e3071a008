"""A device that is lost in mid-step, for which wgpu-native panics."""

import os
import subprocess

from checkpoints import tiny
from families import MODELS
from support import driver, output

# Later commands are submitted twice, which is fatal in the same way as a lost device.
SHIM = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>
void wgpuQueueSubmit(void *queue, size_t count, void *commands) {
    static int calls;
    void (*real)(void *, size_t, void *) = dlsym(dlopen(REAL, RTLD_NOW), "wgpuQueueSubmit");
    real(queue, count, commands);
    if (++calls > 4)
        real(queue, count, commands);
}
"""


def test_a_step_fails_and_the_process_lives(tmp_path):
    real, shim = os.environ["INGLE_WGPU_LIBRARY"], tmp_path / "shim.so"
    flags = [f'-DREAL="{real}"', "-Wl,--no-as-needed", real, f"-Wl,-rpath,{os.path.dirname(real)}"]
    output("cc", "-shared", "-fPIC", "-x", "c", "-", "-x", "none", *flags, "-o", shim, stdin=SHIM)
    device, model = os.environ["INGLE_DEVICES"].split(",")[0], tiny(**MODELS["qwen3-one-layer"])
    done = subprocess.run(
        [driver("forward_driver"), model, f"device={device}", "chunk=1"],
        input=bytes(4 * 9),
        capture_output=True,
        env=os.environ | {"INGLE_WGPU_LIBRARY": str(shim), "RUST_BACKTRACE": "0"},
    )
    assert done.returncode == 1 and b"panicked" in done.stderr
    assert b"the GPU was lost" in done.stderr
