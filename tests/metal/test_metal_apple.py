"""The host, the stand-in and the checked list, against what Apple publishes in MLX's wheel: the
metal-cpp headers, and its own kernels."""

import functools
import os
import re
import sys
import zipfile

import pytest

import language
from support import BUILD, ROOT, cached, driver, output

WHEEL = "mlx-metal==0.32.5"
RUNTIME = (ROOT / "src/backend/metal/runtime.h").read_text().replace("\\\n", "")
STAND_IN = "".join(path.read_text() for path in (ROOT / "tests/metal/emulator").glob("*.c"))
# How the host's types and the stand-in's kinds are passed.
HOST_KINDS = {
    "object": "object", "object *": "error", "uint64_t": "unsigned", "int64_t": "signed",
    "bool": "bool", "void": "void", "metal_size": "size",
    "const char *": "text", "const void *": "pointer", "void *": "pointer",
}  # fmt: skip
PLAIN_KINDS = {
    "void": "void", "bool": "bool", "Size": "size", "Error**": "error", "char*": "text",
    "void*": "pointer", "UInteger": "unsigned", "uint64_t": "unsigned", "Integer": "signed",
}  # fmt: skip


@functools.cache
def published():
    def write(folder):
        download = ["download", "--quiet", "--no-deps", "--platform", "macosx_14_0_arm64", WHEEL]
        output(sys.executable, "-m", "pip", *download, "--dest", folder.parent)
        with zipfile.ZipFile(next(folder.parent.glob("*.whl"))) as wheel:
            wheel.extractall(folder, [name for name in wheel.namelist() if "/include/" in name])

    return cached(WHEEL.replace("==", "-"), write) / "mlx/include"


@functools.cache
def headers():
    paths = [*published().glob("metal_cpp/Foundation/*"), *published().glob("metal_cpp/Metal/*")]
    text = "".join(path.read_text() for path in paths if not path.name.startswith("MTL4"))
    return re.sub(r"\b(?:NS|MTL)::|\bconst\b|\bclass (?=\w+\*)", "", text)


@functools.cache
def kind_of(declared):
    if "(^" in declared:
        return "pointer"  # to a block
    name = re.match(r"\s*(\w+\**)", declared)[1]
    if named := re.search(rf"_(?:ENUM|OPTIONS)\((\w+), {name.rstrip('*')}\)", headers()):
        name = named[1]
    return PLAIN_KINDS.get(name, "object" if name.endswith("*") else name)


@functools.cache
def methods():
    """{(class, selector): (is it the class's own, result, arguments)}"""
    spelling = dict(re.findall(r'_PRIVATE_DEF_SEL\((\w+),\s*"([^"]+)"', headers()))
    pattern = (
        r"_INLINE [^\n]*?(\w+)(?:<[^>\n]*>)?::\w+\(([^\n]*)\) *\n\{\s*(?:return )?(?:Object::)?"
        r"sendMessage(?:Safe)?<([^>]+)>\(([^,]+), _\w+_PRIVATE_SEL\((\w+)\)([^;]*)\);"
    )
    found = {}
    for owner, parameters, result, receiver, key, passed in re.findall(pattern, headers()):
        declared = re.split(r", (?![^(]*\))", parameters)
        names = re.findall(r"\w+", passed)
        kinds = [next((d for d in declared if re.search(rf"\b{n}\b", d)), "?") for n in names]
        found[owner, spelling.get(key)] = (receiver != "this", result, kinds)
    return found


@functools.cache
def signature(receiver, selector):
    """Of a message, as kinds: its result, then its arguments. None if Apple has no such message."""
    owners = ["Object", "Referencing"] if receiver == "Object" else [receiver.lstrip("+")]
    if parent := re.search(rf"class {owners[0]} : public \w+<{owners[0]}, (\w+)>", headers()):
        owners.append(parent[1])
    for owner in owners:
        of_class, result, arguments = methods().get((owner, selector), (None, None, None))
        if of_class == receiver.startswith("+"):
            return [kind_of(declared) for declared in [result, *arguments]]
    return None


def wrong_messages(text):
    rows = re.findall(r'X\(\w+, "([+\w]+)", "([^"]+)",([^)]*)\)', text)
    assert len(rows) == len(re.findall(r"\bX\(", text)) > 30
    return [
        selector
        for receiver, selector, types in rows
        if signature(receiver, selector) != [HOST_KINDS[part.strip()] for part in types.split(",")]
    ]


@functools.cache
def enums():
    found = re.findall(r"(?m)^ +(\w+) = (\d+),?$", headers())
    return {name.replace("_", "").upper(): value for name, value in found}


def wrong_values(text):
    ours = re.findall(r"APPLE_(\w+) = (\w+)", text)
    assert ours
    return [name for name, value in ours if enums().get(name.replace("_", "")) != value]


def test_every_message_has_apple_s_selector_and_types():
    assert wrong_messages(RUNTIME) == []


def test_every_enum_has_apple_s_value():
    assert wrong_values(RUNTIME) == []


def test_every_class_and_function_is_apple_s():
    text = (ROOT / "src/backend/metal/runtime.c").read_text()
    classes = re.findall(r'find_class\("(\w+)"\)', text)
    functions = re.findall(r'find\(\w+, "(\w+)"\)', text)
    assert classes and functions
    assert [name for name in classes if f"_PRIVATE_DEF_CLS({name})" not in headers()] == []
    assert [name for name in functions if not re.search(rf"\b{name}\b", headers())] == []


@pytest.mark.parametrize(
    "right, wrong",
    [
        ('"waitUntilCompleted"', '"waitUntilComplete"'),
        ('"setBuffer:offset:atIndex:"', '"setBuffer:offset:index:"'),
        ('"CommandQueue", "commandBuffer"', '"Device", "commandBuffer"'),
        ('"+String"', '"String"'),
        ('"supportsFamily:", bool, int64_t', '"supportsFamily:", bool, object'),
        ('"maxBufferLength", uint64_t', '"maxBufferLength", bool'),
        ("APPLE7 = 1007", "APPLE7 = 1006"),
        ("TYPE_UINT = 33", "TYPE_UNIT = 33"),
    ],
)
def test_a_planted_mistake_is_found(right, wrong):
    text = RUNTIME.replace(right, wrong)
    assert len(wrong_messages(text) + wrong_values(text)) == 1


def test_the_stand_in_answers_only_apple_s_messages():
    rows = re.findall(r'\{"([+\w]+)", "([\w:]+)",\s*"([\w ]*)",\s*\w+\}', STAND_IN)
    assert len(rows) > 30
    ours = {"block": "pointer"}
    apple_s = {"signed": "number", "unsigned": "number"}
    for receiver, selector, kinds in rows:
        taken = ["object" if kind[0].isupper() else ours.get(kind, kind) for kind in kinds.split()]
        expected = signature(receiver, selector)
        assert expected and taken == [apple_s.get(kind, kind) for kind in expected[1:]], selector


def test_the_checked_list_is_what_the_kernels_use():
    code = language.without_comments(output(driver("metal_driver")))
    assert set(language.borrowed_names(code)) == set(language.vocabulary())


def test_apple_uses_each_name_where_the_list_says():
    for name, (source, words) in language.vocabulary().items():
        if source == "specification":
            assert re.match(r"section \d", words), name
        else:
            assert name.strip("[]") in words
            assert words in (published() / "mlx/backend/metal/kernels" / source).read_text(), name


def sources_behind(symbol):
    """Those that define a symbol and all that it needs, by this machine's object files."""
    folder = BUILD / "CMakeFiles/ingle_objects.dir"
    sources = {path.relative_to(ROOT): path for path in ROOT.glob("src/**/*.c")}
    sources["metal_files.c"] = BUILD / "metal_files.c"
    objects = {f"{folder / str(name)}.o": path for name, path in sources.items()}
    objects = {name: path for name, path in objects.items() if os.path.exists(name)}
    homes, needs = {}, {path: [] for path in objects.values()}
    for row in output("nm", "--portability", "--print-file-name", "-g", *objects).splitlines():
        file, name, kind = re.match(r"(.*): (\S+) (\w)", row).groups()
        if kind == "U":
            needs[objects[file]].append(name)
        else:
            homes[name] = objects[file]
    found = [homes[symbol]]
    for path in found:
        found += {homes[name] for name in needs[path] if name in homes} - set(found)
    return found


def test_the_back_end_links_for_arm64_macos(tmp_path):
    """With all that it calls, and against the system's library alone: utf8proc has a stand-in."""
    (tmp_path / "utf8proc.h").write_text(
        "#include <stdint.h>\n"
        "typedef int32_t utf8proc_int32_t;\ntypedef uint8_t utf8proc_uint8_t;\n"
        "static int utf8proc_encode_char(int32_t code, uint8_t *bytes) { return 0; }\n"
    )
    (tmp_path / "main.c").write_text(
        '#include "backend/backend.h"\n'
        "int main(void) { return !backend_metal.open(&(backend_options){1}, 0); }\n"
    )
    sources = [*sources_behind("backend_metal"), tmp_path / "main.c"]
    sources += ROOT.glob("src/backend/cpu/kernels/neon_*.c")  # which x86-64 has no use for
    output(
        sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-macos", "-std=c11", "-O0", "-g0",
        "-mcpu=apple_m2", "-fno-sanitize=undefined", "-D_DARWIN_C_SOURCE",
        f"-I{ROOT}/include", f"-I{ROOT}/src", f"-I{tmp_path}", *sources, "-o", tmp_path / "program",
        timeout=900,
    )  # fmt: skip
    program = (tmp_path / "program").read_bytes()
    assert program.startswith(bytes.fromhex("cffaedfe0c000001"))  # Mach-O, for arm64
    assert b"/System/Library/Frameworks/Metal.framework/Metal" in program
