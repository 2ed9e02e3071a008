"""The proofs can fail: each fault that is planted here is found."""

import functools
import re
import sys

import pytest

import compiler
from checkpoints import tiny
from forward import IDS
from stand_in import FAULT, emulated, forward
from support import attempt, driver, output

BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
SIMD_BARRIER = "simdgroup_barrier(mem_flags::mem_threadgroup);"


@functools.cache
def source():
    return output(driver("metal_driver"))


def test_the_kernels_pass():
    compiler.check(source())


@pytest.mark.parametrize(
    "right, wrong, complaint",
    [
        ("float squares", "double squares", "'double' is not in Metal"),
        ("squares = 0.0f", "squares = 0.0", "is a double"),
        ("[[thread_index_in_simdgroup]]", "[[thread_index_in_simd_group]]", "not on the checked"),
        ("[[buffer(1)]]", "[[bufer(1)]]", "not on the checked list"),
        ("[[buffer(1)]]", "[[buffer(0)]]", "cannot have the parameter"),
        (" [[buffer(1)]]", "", "cannot have the parameter"),
        ("uint3 at [[", "uint4 at [[", "cannot have the parameter"),
        ("function_constant(3)", "function_constant(2)", "repeats the index"),
        ("device float *target", "float *target", "must name its address space"),
        ("const thread piece &", "const piece &", "must name its address space"),
        ("(threadgroup float *)weight_quads", "(float *)weight_quads", "must name its address"),
        ("device float *target", "thread float *target", "cannot initialize"),
        ("device float *target", "threadgroup float *target", "cannot initialize"),
        ("float squares = 0.0f", "float squares = [=]() { return 0.0f; }()", "a lambda"),
        ("constant constexpr uint LANES", "constexpr uint LANES", "at program scope"),
        ("float squares = 0.0f", "static float squares = 0.0f", "a static variable"),
        ("    piece loaded;", "    threadgroup float a[4];\n    piece loaded;", "only a kernel"),
        ("float shares[8]", "float shares[SLICE]", "variable length"),
        ("precise::log(1.0f + x)", "log1p(x)", "'log1p' is not on the checked list"),
        ("min(t, work.count - 1)", "min(1, work.count)", "ambiguous"),
        (
            "float4(((const device half4 *)entry)[quad])",
            "((const device half4 *)entry)[quad]",
            "cannot",
        ),
        ("as_type<half2>(word)", "as_type<half4>(word)", "size"),
        ("float squares = 0.0f;", "float vertex = 0.0f, squares = vertex;", "Metal's own name"),
    ],
)
def test_metal_that_apple_s_compiler_would_reject(right, wrong, complaint):
    assert right in source()
    with pytest.raises(compiler.Refusal, match=complaint):
        compiler.check(source().replace(right, wrong, 1))


@pytest.mark.parametrize(
    "kernel, right, wrong, complaint",
    [
        ("matmul_tile", f"{BARRIER} /* the tile is whole */", "", "nothing has been written|race"),
        ("matmul_tile", f"(0.0f);\n        {BARRIER}", "(0.0f);", "barrier is missing"),
        ("attend_tile", f"{SIMD_BARRIER}\n    stage[2 *", "stage[2 *", "barrier is missing"),
        ("sample", "threadgroup_barrier(mem_flags::mem_device);\n    if (group_max",
         "logits[0] = 0.0f;\n    if (group_max", "barrier is missing"),
        ("norm", "[simdgroup] = squares", "[simdgroup] = simd_sum(squares)", "lanes diverge"),
        ("norm", "shares[simdgroup] =", "shares[simdgroup + 8] =", "an overrun"),
        ("norm", "gain[i] : 1.0f", "gain[i + 1] : 1.0f", "an overrun"),
        ("heads", "head[i] = i < size", "head[i + 1] = i < size", "an overrun of threadgroup"),
        ("norm", "? gain[i] :", "? sum_of(*(const device float4 *)(gain + 1)) :", "misaligned"),
    ],
)  # fmt: skip
def test_a_fault_in_a_kernel(kernel, right, wrong, complaint):
    done = forward(tiny(), IDS[:40], emulated("--only", kernel, "--plant", right, wrong), chunk=40)
    assert done.returncode == FAULT, done.stderr
    assert re.search(complaint, done.stderr) and f"kernel {kernel}" in done.stderr, done.stderr


def test_too_much_threadgroup_memory():
    done = forward(tiny(), IDS[:2], emulated("--only", "", "--plant", "shares[8]", "shares[8193]"))
    assert done.returncode == 1 and "threadgroup memory exceeds" in done.stderr


@pytest.mark.parametrize("selector", ["waitUntilCompleted", "setBuffer:offset:atIndex:", "drain"])
def test_a_misspelt_selector(selector):
    done = forward(tiny(), IDS[:2], emulated(idle=1, misspell=selector))
    assert done.returncode == FAULT and f"unrecognized selector {selector[1:]}" in done.stderr


# A caller of the stand-in that has a device, a buffer and an encoder, and makes one mistake.
CALLER = """
import ctypes as c, sys
objc = c.CDLL("Metal")
for name in ["objc_msgSend", "sel_registerName", "objc_lookUpClass", "MTLCopyAllDevices"]:
    getattr(objc, name).restype = c.c_void_p
def send(receiver, selector, *arguments):
    words = [receiver, objc.sel_registerName(selector.encode()), *arguments]
    return objc.objc_msgSend(*map(c.c_void_p, words))
pool = send(send(objc.objc_lookUpClass(b"NSAutoreleasePool"), "alloc"), "init")
devices = objc.MTLCopyAllDevices()
device = send(devices, "objectAtIndex:", 0)
queue = send(device, "newCommandQueue")
buffer = send(device, "newBufferWithLength:options:", 64, 0)
commands = send(queue, "commandBuffer")
encoder = send(commands, "computeCommandEncoder")
memory = send(buffer, "contents")
exec(sys.argv[1])
send(encoder, "endEncoding")
for owned in [buffer, queue, devices]:
    send(owned, "release")
send(pool, "drain")
"""
WRAP = "newBufferWithBytesNoCopy:length:options:deallocator:"


@pytest.mark.parametrize(
    "mistake, complaint",
    [
        ("send(encoder, 'setBuffer:offset:atIndex:', buffer, 4, 30)", None),
        ("send(encoder, 'setBuffer:offset:atIndex:', buffer, 2, 0)", "misaligned"),
        ("send(encoder, 'setBuffer:offset:atIndex:', buffer, 64, 0)", "beyond its buffer"),
        ("send(encoder, 'setBuffer:offset:atIndex:', buffer, 0, 31)", "exceeds the table"),
        ("send(encoder, 'setBuffer:offset:atIndex:', memory, 0, 0)", "not of the kind Buffer"),
        ("send(encoder, 'setBuffer:offset:atIndex:', queue, 0, 0)", "not of the kind Buffer"),
        ("send(encoder, 'setBuffer:offset:atIndex:', buffer, buffer, 0)", "of the kind number"),
        ("send(encoder, 'setBytes:length:atIndex:', buffer, 4, 0)", "not of the kind pointer"),
        ("send(encoder, 'setBytes:length:atIndex:', memory, 4097, 0)", "exceeds its limit"),
        ("send(encoder, 'setThreadgroupMemoryLength:atIndex:', 8, 0)", "multiple of 16"),
        ("send(device, 'newBufferWithLength:options:', 2**34, 0)", "maxBufferLength"),
        ("[send(device, 'newBufferWithLength:options:', 2**33, 0) for _ in 'ab']", "working set"),
        (f"send(device, '{WRAP}', memory + 4, 4096, 0, 0)", "whole pages"),
        ("send(queue, 'contents')", "unrecognized selector"),
        ("send(commands, 'commit')", "has an encoder open"),
        ("send(buffer, 'retain')", "a leak: a Buffer"),
        ("send(buffer, 'release')", "an object that was freed"),
        ("send(encoder, 'endEncoding'); send(pool, 'drain'); send(device, 'name')", "has no pool"),
    ],
)
def test_a_mistake_in_calling_metal(mistake, complaint):
    done = attempt(sys.executable, "-S", "-c", CALLER, mistake, env=emulated())
    assert done.returncode == (FAULT if complaint else 0), done.stderr
    assert (complaint or "") in done.stderr
