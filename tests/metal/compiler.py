"""Stands in for Apple's compiler: reads Metal, and prints the path of a shared object that the
emulator can run, or else its errors. The text is changed only where C++ has no such syntax:
attributes, function constants and threadgroup variables."""

import argparse
import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from language import HERE, WORD, complaints, place_name, without_comments

CLANG = shutil.which("clang++-19") or "clang++"
COMMON = """-x c++ -std=c++14 -nostdinc -fno-exceptions -fno-rtti -flax-vector-conversions=none
    -Xclang -fnative-half-type -mavx2 -mfma -mf16c"""
STRICT = """-fsyntax-only -DEMULATE_SPACES -Werror -Wall -Wextra -Wshadow -Wvla -Wc99-designator
    -Wgnu -Wdouble-promotion -Wimplicit-float-conversion -Wfloat-conversion"""
RUNNING = "-w -O2 -shared -fPIC -fno-strict-aliasing -ffp-contract=off -fno-math-errno"
CHECKED = """-DEMULATE_CHECKS -gline-tables-only -fno-unroll-loops -fno-vectorize -fno-slp-vectorize
    -ftrivial-auto-var-init=pattern -fno-sanitize-link-runtime -fno-sanitize-recover=all
    -fsanitize=thread,alignment,array-bounds,shift-exponent,integer-divide-by-zero
    -fno-sanitize-thread-func-entry-exit"""
# The types that Metal allows for each attribute, of those that we use, and its value.
POSITIONS = {
    "threadgroup_position_in_grid": ("uint3", "uint3{s->group[0], s->group[1], s->group[2]}"),
    "threads_per_threadgroup": ("uint3", "uint3{s->threads, 1, 1}"),
    "thread_position_in_grid": (
        "uint3",
        "uint3{s->group[0] * s->threads + s->index, s->group[1], s->group[2]}",
    ),
    "thread_index_in_threadgroup": ("uint", "s->index"),
    "thread_index_in_simdgroup": ("uint", "s->index % SIMD_LANES"),
    "simdgroup_index_in_threadgroup": ("uint", "s->index / SIMD_LANES"),
}
CONSTANT = rf"(?m)^constant (uint|float) ({WORD}) \[\[function_constant\((\d+)\)\]\];"
KERNEL = rf"(?ms)^kernel void ({WORD})\((.*?)\) \{{(.*?)^\}}"
BUFFER = rf"((?:const )?device|constant) ({WORD}) ([*&])({WORD}) \[\[buffer\((\d+)\)\]\]"
ROOM = rf"threadgroup ({WORD}) \*{WORD} \[\[threadgroup\(0\)\]\]"
ARRAY = rf"(?m)^    threadgroup ({WORD}) ({WORD})((?:\[[^;]*\])+);"


class Refusal(Exception):
    pass


def read_parameters(kernel, parameters):
    """The arguments of a call to the kernel, and the rows of its table of bindings."""
    arguments, bindings = [], {}
    for parameter in (" ".join(words.split()) for words in parameters.split(",")):
        buffer = re.fullmatch(BUFFER, parameter)
        position = re.fullmatch(rf"({WORD}) {WORD} \[\[({WORD})\]\]", parameter)
        if buffer and int(buffer[5]) < 31 and buffer[5] not in bindings:
            space, kind, mark, name, index = buffer.groups()
            arguments.append(f"{'*' * (mark == '&')}({kind} *)buffers[{index}]")
            sizes = f"sizeof({kind}), alignof({kind})"
            bindings[index] = f'{{"{name}", {index}, {sizes}, {int(space == "device")}}}'
        elif room := re.fullmatch(ROOM, parameter):
            arguments.append(f"({room[1]} *)emulator_array(ROOM)")
        elif position and POSITIONS.get(position[2], [None])[0] == position[1]:
            arguments.append(POSITIONS[position[2]][1])
        else:
            raise Refusal(f"error: {kernel} cannot have the parameter '{parameter}'")
    return ", ".join(arguments), ", ".join(bindings.values())


def translate(text, runs, only=None):
    """C++ with the same line numbers. Unless it `runs`, it keeps the address spaces."""
    entries, kernels, constants = [], [], []

    def constant(found):
        kind, name, index = found.groups()
        if any(f", {index}, " in row for row in constants):
            raise Refusal(f"error: {name} repeats the index of another function constant")
        constants.append(f'{{"{name}", {index}, "{kind}", &value_of_{name}}}')
        entries.append(f'{kind} value_of_{name} __asm__("constant_{name}");')
        # Another name for the same word, which the compiler takes never to change.
        entries.append(f'__asm__(".globl {name}; .set {name}, constant_{name}");')
        return f"extern constant {kind} {name};"

    def kernel(found):
        name, parameters, body = found.groups()
        sizes = []

        def array(declared):
            kind, variable, shape = declared.groups()
            sizes.append(f"sizeof({kind}{shape})")
            if runs:
                place = f"(emulated::pointer<{kind}{shape}>)emulator_array({len(sizes) - 1})"
                return f"auto &{variable} = *{place};"
            return f"static {declared[0]}"

        body = re.sub(ARRAY, array, body)
        if only not in (None, name):
            body = "\n" * body.count("\n")
        arguments, bindings = read_parameters(name, parameters)
        entries.append(
            f"UNWATCHED void enter_{name}(void *const *buffers, const emulated_thread *s) "
            f"{{ {name}({arguments}); }}"
        )
        memory = f"{{{', '.join(sizes)}}}, {int('(ROOM)' in arguments)}"
        kernels.append(f'{{"{name}", enter_{name}, {{{bindings}}}, {memory}}}')
        bare = re.sub(r"\[\[.*?\]\]", "", parameters)
        return f"__attribute__((noinline)) void {name}({bare}) {{{body}}}"

    code = without_comments(text)
    rows = zip(text.split("\n"), code.split("\n"), strict=True)
    code = "\n".join(whole if re.match("#|static_assert", whole) else bare for whole, bare in rows)
    if runs:  # unrolled loops take long to compile, and their bounds are not constants here
        code = code.replace('_Pragma("clang loop unroll(full)")', "")
    code = re.sub(KERNEL, kernel, re.sub(CONSTANT, constant, code))
    if stray := re.search(r"\[\[.*?\]\]|\bkernel\b", code):
        raise Refusal(f"{place_name(code, stray.start())}: error: {stray[0]} is out of place")
    if not runs:
        return code
    tables = [
        f"EMULATOR_API emulated_kernel emulated_kernels[] = {{{', '.join([*kernels, '{}'])}}};",
        "EMULATOR_API emulated_constant emulated_constants[] = "
        f"{{{', '.join([*constants, '{}'])}}};",
    ]
    return "\n".join([code, *entries, *tables])


def clang(code, *flags):
    command = [CLANG, *COMMON.split(), f"-I{HERE / 'emulator'}", "-", *flags]
    done = subprocess.run(command, input=code, text=True, capture_output=True, check=False)
    if done.returncode:
        raise Refusal(done.stderr)


def check(text):
    if errors := complaints(text):
        raise Refusal("\n".join(errors))
    clang(translate(text, runs=False), *STRICT.split())


def build(text, stand_in, checked, only):
    """Beside the stand-in, and only once for the same inputs."""
    inputs = [*sorted(HERE.glob("emulator/metal_*")), HERE / "emulator/emulator.h"]
    inputs += [HERE / name for name in ["compiler.py", "language.py", "library.txt"]]
    recipe = [text, checked, only, *(path.read_text() for path in inputs)]
    digest = hashlib.sha256(repr(recipe).encode())
    image = stand_in.parent / f"kernels-{digest.hexdigest()[:16]}.so"
    with open(image.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not image.exists():
            check(text)
            draft = image.with_suffix(".partial")
            flags = [*RUNNING.split(), *(CHECKED.split() if checked else [])]
            clang(translate(text, True, only), *flags, "-x", "none", stand_in, "-o", draft)
            os.rename(draft, image)
    return image


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stand_in", type=Path, help="the library that holds the emulator")
    parser.add_argument("--unchecked", action="store_true", help="leave out the checks on memory")
    parser.add_argument("--only", metavar="KERNEL", help="empty the others, to compile sooner")
    parser.add_argument("--plant", nargs=2, metavar=("OLD", "NEW"), help="put a fault in the text")
    options = parser.parse_args()
    text = sys.stdin.read()
    if options.plant:
        old, new = options.plant
        if old not in text:
            sys.exit(f"there is no place for the fault: {old}")
        text = text.replace(old, new, 1)
    try:
        print(build(text, options.stand_in.resolve(), not options.unchecked, options.only), end="")
    except Refusal as refusal:
        sys.exit(str(refusal))


if __name__ == "__main__":
    main()
