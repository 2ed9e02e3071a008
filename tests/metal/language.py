"""What clang would take and Apple's compiler would not, or might not. The kernels keep to a plain
part of the language, so that patterns are enough to judge them."""

import re
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORD = r"[A-Za-z_]\w*"
BUILT_IN = r"(?:packed_)?(?:bool|half|float|u?char|u?short|u?int|u?long)[234]?|u?int32_t"
SPACES = {"device", "constant", "threadgroup", "thread"}
STATEMENTS = {
    "_Pragma",
    "if",
    "for",
    "while",
    "switch",
    "return",
    "sizeof",
    "static_assert",
    "defined",
}
FORBIDDEN = """double new delete throw try catch virtual goto register typeid dynamic_cast asm
    thread_local extern auto decltype union class operator wchar_t volatile long noexcept""".split()  # noqa: SIM905
# Keywords and built-in names of Metal's, which are free in C++.
RESERVED = """vertex fragment bfloat vec size_t ptrdiff_t ray_data object_data
    threadgroup_imageblock NAN INFINITY MAXFLOAT FLT_MAX FLT_MIN INT_MAX UINT_MAX""".split()  # noqa: SIM905
RULES = [
    (rf"\b(?:{'|'.join(FORBIDDEN)})\b", "'{}' is not in Metal, or not in the part that we use"),
    (rf"\b(?:{'|'.join(RESERVED)})\b", "'{}' is Metal's own name"),
    (r"\b(?:__\w+|emulat\w+|EMULAT\w+|hidden\b)", "'{}' is not Metal's"),
    (r"(?<![\w\])\[])\[[&=\w, ]*\]\s*[({]", "a lambda"),
    (r"(?<![\w.])(?:\d+\.\d*(?:e[-+]?\d+)?|\d+e[-+]?\d+)(?![\w.])", "'{}' is a double"),
    (r"#\s*include\s*(?!<metal_stdlib>)[<\"]", "the compiler can include nothing else"),
    (r"(?m)(?<=^    )\s*static\b", "a static variable in a function"),
    (r"\bstruct\s+\w+\s*:", "a derived class"),
    (r"\(\s*\*\s*\w+\s*\)\s*\(", "a pointer to a function"),
]


def vocabulary():
    """library.txt, as {name: (file, words that are found there)}."""
    rows = [row for row in (HERE / "library.txt").read_text().splitlines() if row[:1] not in "#"]
    cells = [[cell.strip() for cell in row.split("|", 2)] for row in rows]
    return {name: (source, words) for name, source, words in cells}


def without_comments(text):
    """Of the same length, so that places in the two agree."""

    def blank(found):
        return (
            f'"{" " * (len(found[0]) - 2)}"' if found[0][0] == '"' else re.sub(".", " ", found[0])
        )

    return re.sub(r'/\*.*?\*/|//[^\n]*|"[^"\n]*"', blank, text, flags=re.DOTALL)


def own_types(code):
    return set(re.findall(rf"\b(?:struct|typename|enum)\s+({WORD})", code))


def borrowed_names(code):
    """{name: first place} for the attributes, types and functions that the text does not define."""
    found = {}
    for group in re.finditer(r"\[\[(.*?)\]\]", code):
        for name in re.findall(rf"(?:^|,)\s*({WORD})", re.sub(r"\(.*?\)", "", group[1])):
            found.setdefault(f"[[{name}]]", group.start())
    plain = re.sub(r"\[\[.*?\]\]", lambda group: " " * len(group[0]), code)
    defined = own_types(code) | STATEMENTS
    defined |= set(re.findall(rf"(?m)^(?:inline|kernel|#define)\s[^(\n]*?({WORD})\(", plain))
    patterns = [
        rf"\b((?:precise|fast|mem_flags)::{WORD})",
        rf"\b({BUILT_IN}|kernel|atomic_\w+|memory_order\w*|simdgroup_\w+)\b",
        rf"(?<![\w:])({WORD})(?:<[\w, ]+>)?\(",
    ]
    for pattern in patterns:
        for use in re.finditer(pattern, plain):
            if use[1] not in defined and use[1] not in {"bool", "int", "float", "char", "short"}:
                found.setdefault(use[1], use.start())
    return found


def unqualified_pointers(code):
    types = "|".join([BUILT_IN, "void", r"atomic_\w+", r"simdgroup_\w+8x8", *own_types(code)])
    for use in re.finditer(rf"((?:{WORD}\s+)*)\b(?:{types})\b(?:\s+const)?\s*[*&](?!&)", code):
        if not SPACES & set(use[1].split()):
            yield use.end(), "a pointer or reference must name its address space"


def misplaced_variables(code):
    """Relies on the layout: what is at program scope starts its line."""
    starts = (
        r"(?:inline|kernel|typedef|struct|enum|using|namespace|template|static_assert|constant)\b"
    )
    for line in re.finditer(rf"(?m)^(?!{starts})[A-Za-z_].*", code):
        yield line.start(), "a variable at program scope must be in the constant address space"
    for line in re.finditer(r"(?m)^constant (?!constexpr)(?!.*function_constant).*", code):
        yield line.start(), "a constant must be constexpr, or a function constant"
    for function in re.finditer(r"(?ms)^inline .*?^}", code):
        for line in re.finditer(r"(?m)^ +threadgroup [\w ]+(\[.*\])?;", function[0]):
            yield function.start() + line.start(), "only a kernel can declare threadgroup memory"


def place_name(text, offset):
    """File and line, by the #line directives."""
    name, line = "source", 1
    for row in text[:offset].split("\n")[:-1]:
        mark = re.match(r'#line (\d+) "(.*)"', row)
        name, line = (mark[2], int(mark[1])) if mark else (name, line + 1)
    return f"{name}:{line}"


def complaints(text):
    code = without_comments(text)
    found = [
        (use.start(), message.format(use[0]))
        for pattern, message in RULES
        for use in re.finditer(pattern, code)
    ]
    found += [*unqualified_pointers(code), *misplaced_variables(code)]
    known = vocabulary()
    found += [
        (offset, f"'{name}' is not on the checked list, library.txt")
        for name, offset in borrowed_names(code).items()
        if name not in known
    ]
    return [f"{place_name(text, offset)}: error: {message}" for offset, message in sorted(found)]
