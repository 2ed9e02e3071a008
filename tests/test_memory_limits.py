"""Limits on the memory that a process may reserve."""

import json
import shlex
import sys

import pytest

import serving
from puppets import asked, puppet
from serving import CHAT, serve, user
from support import INGLE, attempt, output

pytestmark = [
    pytest.mark.slow,  # the sanitizers reserve terabytes
    pytest.mark.skipif(sys.platform != "linux", reason="others do not enforce them"),
]
KILOBYTES = 600000
GREEDY = ["--memory-utilization", 1, "--threads", 64]


def model():
    """Its context alone takes 4 GB."""
    return puppet({asked(): "Hello."}, context=1 << 22)


@pytest.fixture(params=["-v", "-d"])
def limited(request, tmp_path, monkeypatch):
    """The program, under the limit."""
    path = tmp_path / "ingle"
    words = f"ulimit {request.param} {KILOBYTES}; exec {shlex.quote(str(INGLE))}"
    path.write_text(f'#!/bin/sh\n{words} "$@" --device cpu\n')
    path.chmod(0o700)
    monkeypatch.setattr(serving, "INGLE", path)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    return path


def greeting(server, name="any"):
    shape = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": [1]}}}
    server.post(CHAT, model=name, messages=user("Hi"), n=16, response_format=shape, max_tokens=2)
    return server.post(CHAT, model=name, messages=user("Hi"))["choices"][0]["message"]["content"]


def test_one_model_is_served_with_the_context_that_inspect_gives(limited):
    found = json.loads(output(limited, "inspect", model(), "--json"))
    assert found["memory_bytes"] < KILOBYTES * 1024
    with serve(model()) as server:
        assert greeting(server) == "Hello."
        context = server.ask("/v1/models/any").data["max_model_len"]
    assert 100000 < context == pytest.approx(found["context"], rel=0.2)


def test_the_largest_cache_and_many_threads_leave_room_to_answer(limited):
    with serve(model(), *GREEDY) as server:
        assert greeting(server) == "Hello."


def test_several_models_share_what_the_limit_leaves(limited):
    for name in "abcd":
        output(INGLE, "link", model(), name)
    with serve(None) as server:
        assert [greeting(server, name) for name in "abcda"] == ["Hello."] * 5
        assert 2 <= server.metrics()["ingle_model_loaded"] < 4


def test_a_model_that_comes_later_is_sized_alike_beside_the_others(limited):
    for name in "ab":
        output(INGLE, "link", model(), name)
    with serve(None, "--kv-cache-size", "40MB") as server:
        assert [greeting(server, name) for name in "ab"] == ["Hello."] * 2
        output(INGLE, "link", model(), "c")
        listed = {each["max_model_len"] for each in server.ask("/v1/models").data["data"]}
        assert listed == {server.post("/tokenize", model="c", prompt="Hi")["max_model_len"]}
        assert server.metrics()["ingle_model_loaded"] >= 2


def test_run_answers_and_a_model_that_is_too_large_is_told_of_the_limit(limited):
    assert output(limited, "run", "Hi", "--model", model()) == "Hello.\n"
    done = attempt(limited, "run", "Hi", "--model", model(), "--max-model-len", 1 << 20)
    assert "ulimit" in done.stderr and "--max-model-len" in done.stderr
    assert "100% of" in done.stderr  # headroom is kept back once
