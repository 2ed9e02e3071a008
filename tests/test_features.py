"""A back end refuses what it does not list, and a new field of an op has to be accounted for."""

import re

import pytest

from features import assert_refuses_by_name
from support import ROOT, attempt

HEADER = (ROOT / "src/program/program.h").read_text()
STRUCTS = re.findall(r"^} (op|op_\w+|matmul_part|program_kv_cache|program_state);", HEADER, re.M)


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_what_is_not_listed_is_refused_by_name(device):
    assert_refuses_by_name(device)


@pytest.mark.slow
def test_a_new_field_of_any_op_stops_the_build(tmp_path):
    structs = [name for name in STRUCTS if f"typedef struct {name} " in HEADER]
    planted = HEADER
    for name in structs:
        planted = planted.replace(f"\n}} {name};", f"\nbool planted_in_{name}_;\n}} {name};")
    (tmp_path / "program").mkdir()
    (tmp_path / "program/program.h").write_text(planted)
    folders = [f"-I{folder}" for folder in (tmp_path, ROOT / "src", ROOT / "include")]
    done = attempt("cc", "-fsyntax-only", *folders, ROOT / "src/backend/features.c")
    assert done.returncode and len(structs) > 10
    assert set(re.findall(r"error: missing .*planted_in_(\w+)_\b", done.stderr)) == set(structs)
