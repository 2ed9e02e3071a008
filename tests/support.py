"""What every test needs: where the build is, and how to run its programs."""

import fcntl
import functools
import json
import os
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("INGLE_BUILD", ROOT / "build")).resolve()
INGLE = BUILD / "ingle"
CACHE = Path(os.environ.get("INGLE_TEST_CACHE", Path.home() / ".cache/ingle-tests"))
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def driver(name):
    return BUILD / "tests" / name


def is_sanitized():
    return "INGLE_SANITIZE:STRING=\n" not in (BUILD / "CMakeCache.txt").read_text()


def slow_but_for(values, kept):
    """Parameters, of which the sanitizers run only those that are enough to reach all the code."""
    import pytest

    assert set(kept) <= set(values)
    return [pytest.param(it, marks=() if it in kept else pytest.mark.slow) for it in values]


def cached(name, write):
    """A folder that write(folder) creates once. A failed attempt leaves nothing behind."""
    folder = CACHE / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # test files run side by side
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                draft = Path(scratch) / name
                write(draft)
                draft.rename(folder)
    return folder


@functools.cache
def real_model():
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.safetensors"]))


def attempt(*command, stdin=b"", env=None, timeout=300):
    """Run a program to its end. Dying of a signal or a sanitizer's report is always a failure."""
    done = subprocess.run(
        [str(word) for word in command],
        input=stdin.encode() if isinstance(stdin, str) else stdin,
        capture_output=True,
        env=os.environ | (env or {}),
        timeout=timeout,
        check=False,
    )
    done.stderr = done.stderr.decode(errors="replace")
    assert done.returncode >= 0, done.stderr
    assert "Sanitizer" not in done.stderr and "runtime error:" not in done.stderr, done.stderr
    return done


def output(*command, **settings):
    """The standard output of a program that must succeed, as text."""
    done = attempt(*command, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def converse(name, requests):
    """The replies of a driver that answers each line of JSON with a line of JSON."""
    lines = "".join(json.dumps(request, ensure_ascii=False) + "\n" for request in requests)
    replies = output(driver(name), stdin=lines).split("\n")[:-1]
    assert len(replies) == len(requests)
    return [json.loads(reply) for reply in replies]
