"""The layouts of ingle.h's structs are fixed for each SOVERSION, as compiled programs rely on them.

Run this file with Python to record them, after raising SOVERSION or adding a struct.
"""

import re
import tempfile
from pathlib import Path

import pytest

from support import ROOT, output

pytestmark = pytest.mark.slow  # none of this depends on the build under test

HEADER = (ROOT / "include/ingle.h").read_text()
SOVERSION = re.search(r"SOVERSION (\d+)", (ROOT / "CMakeLists.txt").read_text())[1]
RECORD = ROOT / f"tests/abi/{SOVERSION}.txt"


def layouts(header):
    """A line for each struct, from the compiler: its size, and each field's offset and size."""
    code = re.sub(r"(?s)/\*.*?\*/", "", header)
    structs = re.findall(r"typedef struct (\w+) \{([^{}]*)\}", code)
    assert len(structs) == len(re.findall(r"\b(?:struct|union)\b[\s\w]*\{", code))
    calls = []
    for name, body in structs:
        body = re.sub(r"\(\*(\w+)\)\([^)]*\)", r"\1", re.sub(r"\[.*?\]", "", body))
        calls.append(f'printf("{name} %zu", sizeof({name}));')
        for field in re.findall(r"(\w+)\s*[,;]", body):
            place = f"offsetof({name}, {field}), sizeof(({name} *)0)->{field}"
            calls.append(f'printf(" {field}:%zu+%zu", {place});')
        calls.append('puts("");')
    source = f"{header}\n#include <stdio.h>\nint main(void) {{ {' '.join(calls)} }}\n"
    with tempfile.TemporaryDirectory() as scratch:
        output("cc", "-x", "c", "-", "-o", Path(scratch) / "layouts", stdin=source)
        return output(Path(scratch) / "layouts").splitlines()


def test_no_struct_has_changed_under_this_soversion():
    recorded, found = set(RECORD.read_text().splitlines()), set(layouts(HEADER))
    changed = sorted(line.split()[0] for line in recorded - found)
    assert not changed, f"raise SOVERSION, and then run {__file__}"
    assert found == recorded, f"run {__file__} to record the new structs"


@pytest.mark.parametrize(
    "fields", ["int32_t token; float value; bool more;", "float value; int32_t token;"]
)
def test_a_planted_change_is_seen(fields):
    planted = re.sub(r"(struct ingle_token_value \{)[^}]*", rf"\1 {fields}", HEADER)
    changed = set(layouts(HEADER)) - set(layouts(planted))
    assert "ingle_token_value" in [line.split()[0] for line in changed]


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in layouts(HEADER)))
