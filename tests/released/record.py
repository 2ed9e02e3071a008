"""Records what a release stores and shows, for tests/test_released.py and its twin in tests/web.

    INGLE_BUILD=RELEASE/build PYTHONPATH=tests:tests/web python tests/released/record.py RELEASE OUT

RELEASE is a checkout of the release. The weights are random.
"""

import json
import re
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import chromium
from chat_page import Chat
from checkpoints import mlx_logits, tiny, transformers_logits
from forward import IDS, log_softmax
from mock_hub import MockHub
from puppets import asked, puppet
from serving import serve
from support import INGLE, output

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
KEYS = {
    "alice": "sk-5f0c1e7a9b3d2c41",
    "web": "Zm9vYmFy/Zm9vYmFy+cQ==",
    "ci.bot-2": "0123456789abcdef9",
}
PAGES = ["README", "docs/guides/*", "docs/[!m]*"]  # the last is for 0.1.0, less models.md


def scores(logits):
    return [log_softmax(logits)[at, token] for at, token in enumerate(IDS[1:20])]


def record_models(out, home):
    source = tiny("llama", "bfloat16", tie_word_embeddings=True, **SIZES)
    rules = ["--rule", "q_proj=mxfp4", "--rule", "up_proj=3:32", "--rule", "k_proj=none"]
    text = ["--calibration", Path("LICENSE").resolve(), "--calibration-tokens", 2048]
    output(INGLE, "quantize", source, "-o", home / "quantized", *rules, *text)
    hub = MockHub()
    hub.publish("owner/cached", {file.name: file.read_bytes() for file in source.iterdir()})
    env = {"HF_HUB_CACHE": str(home / "hub"), "HF_ENDPOINT": hub.url}
    output(INGLE, "pull", "owner/cached", env=env)
    output(INGLE, "link", home / "quantized", "linked", env=env)
    hub.close()
    with tarfile.open(out / "models.tar.xz", "w:xz") as archive:
        for folder in sorted(home.iterdir()):
            archive.add(folder, folder.name)
    return {
        "home": str(home),
        "cached": scores(transformers_logits(source, IDS[:20])),
        "quantized": scores(mlx_logits(home / "quantized", IDS[:20])),
    }


def record_server(out):
    lines = ["\ufeff# the team", "", *(f"{name} {key}" for name, key in KEYS.items())]
    (out / "keys").write_bytes("\r\n".join(lines).encode())
    model = puppet({asked(): "Hello.", asked("Why?"): "<think>\nEasy.\n</think>\n\n**Because** 🦩"})
    with serve(model, "--api-key-file", out / "keys") as server:
        assert all(server.ask("/metrics", X_Api_Key=key).status == 200 for key in KEYS.values())
    with (
        serve(model, "--served-model-name", "puppet") as server,
        sync_playwright() as playwright,
        chromium.launch(playwright, *chromium.LEAN) as browser,
        chromium.profile(browser) as profile,
    ):
        chat = Chat(profile.new_page(), server.url)
        chat.set(System_prompt="Be brief.", Temperature=0.5)
        chat.say("Hi")
        chat.say("Why?")
        chat.button("Regenerate").click()
        chat.settle()
        chat.button("New conversation").click()
        chat.say("Second")
        (out / "chats-exported.json").write_text(json.dumps(chat.export(), indent=1) + "\n")
        (out / "chats-saved.json").write_text(json.dumps(chat.saved(), indent=1) + "\n")
        return {"keys": KEYS, "metrics": sorted({each.name for each in server.samples()})}


def record_manual(release, out):
    pages = [page for pattern in PAGES for page in sorted(release.glob(f"{pattern}.md"))]
    blocks = {
        f"{page.stem}-{at}.{kind}": code
        for page in pages
        for at, (kind, code) in enumerate(re.findall(r"```(\w*)\n(.*?)```", page.read_text(), re.S))
        if kind in ("python", "c", "js", "sh")
    }
    blocks["chat.c"] = (release / "examples/chat.c").read_text()
    (out / "programs.json").write_text(json.dumps(blocks, indent=1) + "\n")
    commands = re.findall(r"^  ([a-z]+)  ", output(INGLE, "--help"), re.M)
    helps = {name: output(INGLE, name, "--help") for name in commands}
    header = (release / "include/ingle.h").read_text()
    return {
        "flags": {name: sorted(set(re.findall(r"--[a-z0-9-]+", it))) for name, it in helps.items()},
        "functions": re.findall(r"^INGLE_API [^(]*?(ingle_\w+)\(", header, re.M),
    }


if __name__ == "__main__":
    release, out = map(Path, sys.argv[1:])
    home = Path(tempfile.mkdtemp(prefix="home-"))
    facts = record_models(out, home) | record_server(out) | record_manual(release, out)
    (out / "facts.json").write_text(json.dumps(facts) + "\n")
    shutil.rmtree(home)
