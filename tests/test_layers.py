"""Includes point down the list of layers, and the program sees only the public API."""

import re
from pathlib import PurePosixPath

import pytest

from support import ROOT

LAYERS = [
    "cli", "server", "quantize", "api", "device", "engine", "speech", "chat", "grammar", "template",
    "tokenizer", "kv_cache", "models", "backend", "program", "checkpoint", "image",
    "media", "audio", "hub", "base",
]  # fmt: skip
PROGRAM = {"cli", "server"}
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


def allowed(layer, header):
    parts = PurePosixPath(header).parts
    if ".." in parts:
        return False
    if parts[0] not in LAYERS:
        return True
    below = LAYERS[LAYERS.index(layer) :]
    return parts[0] in below and (layer not in PROGRAM or parts[0] in PROGRAM | {"base"})


def test_every_folder_is_a_layer():
    assert {path.name for path in (ROOT / "src").glob("[!.]*")} <= set(LAYERS)


def test_includes_point_down():
    includes = [
        (path.relative_to(ROOT / "src"), header)
        for path in (ROOT / "src").rglob("[!.]*.*")
        for header in INCLUDE.findall(path.read_text(errors="replace"))
    ]
    assert includes
    assert [(path, header) for path, header in includes if not allowed(path.parts[0], header)] == []


def test_the_public_header_stands_alone():
    headers = INCLUDE.findall((ROOT / "include/ingle.h").read_text())
    assert set(headers) <= {"stdbool.h", "stddef.h", "stdint.h"}


@pytest.mark.parametrize(
    "layer, header",
    [("base", "hub/hub.h"), ("cli", "engine/engine.h"), ("server", "cli/cli.h"), ("hub", "../x.h")],
)
def test_the_rule_refuses(layer, header):
    assert not allowed(layer, header)
