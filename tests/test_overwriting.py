"""Weights that are overwritten or truncated while they are in use."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from puppets import asked, puppet
from serving import (
    CHAT,
    TEXT,
    begin_reply,
    chunks_of,
    error_of,
    serve,
    until,
    user,
)
from support import BUILD, INGLE, ROOT, slow_but_for

ON_CPU = ["--device", "cpu", "--threads", 2]
WEIGHTS = "model.safetensors"
SONG = {"prompt": asked("sing"), "stream": True, "max_tokens": 60000, "logprobs": 20}


@pytest.fixture
def folder(tmp_path):
    model = puppet({asked(): "Hello.", asked("sing"): "la " * 20}, context=65536)
    return shutil.copytree(model, tmp_path / "model")


def spoilt(path):
    """The same header, and other weights."""
    data = path.read_bytes()
    return data[:4096] + data[4096:][::-1]


def copy_over(path):
    path.write_bytes(spoilt(path))


def write_in_place_keeping_times(path):
    before, data = path.stat(), spoilt(path)
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate(path):
    os.truncate(path, 0)


CHANGES = slow_but_for([copy_over, write_in_place_keeping_times, truncate], [truncate])


def greeting(server):
    return server.post(CHAT, messages=user("Hi"))["choices"][0]["message"]["content"]


def next_greeting(server):
    """It is refused for as long as the weights may be half written."""

    def attempt():
        reply = server.ask(CHAT, {"messages": user("Hi")})
        if reply.status == 200:
            return reply.data["choices"][0]["message"]["content"]
        assert "overwritten" in error_of(reply, 503).message and reply.headers["Retry-After"]

    return until(attempt)


@pytest.mark.threads
@pytest.mark.parametrize("keeps_times", slow_but_for([False, True], [False]))
def test_an_idle_server_loads_the_new_weights(folder, keeps_times):
    other = puppet({asked(): "Ahoy!!", asked("sing"): "la " * 20}, context=65536)
    with serve(folder, *ON_CPU, "--max-model-len", 300, "--served-model-name", "m") as server:
        assert greeting(server) == "Hello."
        before, path = server.ask("/v1/models").data, folder / WEIGHTS
        times = path.stat()
        shutil.copyfile(other / WEIGHTS, path)
        if keeps_times:
            os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
        server.ask("/health")
        assert server.ask("/v1/models").data == before
        assert next_greeting(server) == "Ahoy!!"
        assert server.ask("/health").status == 200 and server.ask("/v1/models").data == before
        assert server.metrics()["ingle_generated_tokens_total"] == 14


@pytest.mark.threads
def test_health_tells_of_broken_weights_and_alone_brings_whole_ones_back(folder):
    path = folder / WEIGHTS
    data = path.read_bytes()
    with serve(folder, *ON_CPU) as server:
        truncate(path)
        assert "overwritten" in error_of(server.ask("/health"), 503).message
        until(lambda: server.ask(CHAT, {"messages": user("Hi")}).status == 500)
        assert WEIGHTS in error_of(server.ask(CHAT, {"messages": user("Hi")}), 500).message
        assert server.ask("/healthz").status == 503
        path.write_bytes(data)
        until(lambda: server.ask("/health").status == 200)
        assert greeting(server) == "Hello."


@pytest.mark.slow
def test_a_new_modification_time_costs_a_load_at_most(folder):
    with serve(folder, *ON_CPU) as server:
        subprocess.run(["touch", "-m", folder / WEIGHTS], check=True)
        assert next_greeting(server) == "Hello."


@pytest.mark.threads
@pytest.mark.parametrize("change", CHANGES)
def test_an_answer_ends_in_an_error_and_has_no_wrong_token(folder, change):
    with (
        serve(folder, *ON_CPU, "--idle-timeout", 86400) as server,
        server.send(TEXT, SONG) as line,
        begin_reply(line) as reply,
    ):
        server.when(lambda now: now["ingle_generated_tokens_total"] > 0)
        change(folder / WEIGHTS)
        *chunks, last = chunks_of(reply.read().decode())
        text = "".join(chunk["choices"][0]["text"] for chunk in chunks)
        assert text and ("la " * len(text)).startswith(text)
        assert WEIGHTS in last["error"]["message"]


def test_what_changes_no_byte_harms_nothing(folder):
    path = folder / WEIGHTS
    (folder / "new").write_bytes(spoilt(path))
    with serve(folder, *ON_CPU) as server:
        for act in (
            path.touch,
            lambda: path.chmod(0o400),
            lambda: os.link(path, folder / "twin"),
            lambda: (folder / "new").replace(path),
            (folder / "twin").unlink,
            lambda: truncate(path),
            lambda: truncate(folder / "tokenizer.json"),
        ):
            act()
            assert greeting(server) == "Hello." and server.ask("/health").status == 200


def test_a_model_that_was_copied_whole_into_memory_goes_on(folder):
    weights = load_file(folder / WEIGHTS)
    weights["model.embed_tokens.weight"] = weights.pop("lm_head.weight") + 1
    save_file(weights, folder / WEIGHTS)
    config = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))
    body = {"prompt": "Hi", "echo": True, "logprobs": 1, "max_tokens": 0}
    with serve(folder, *ON_CPU) as server:
        before = server.post(TEXT, **body)["choices"]
        truncate(folder / WEIGHTS)
        assert server.post(TEXT, **body)["choices"] == before


def test_a_draft_model_that_is_truncated_changes_no_answer(folder, tmp_path):
    draft = shutil.copytree(folder, tmp_path / "draft")
    with serve(folder, *ON_CPU, "--draft-model", draft) as server:
        truncate(draft / WEIGHTS)
        assert greeting(server) == "Hello."


@pytest.mark.skipif(sys.platform != "linux", reason="reads the maps from /proc")
@pytest.mark.parametrize("change", CHANGES[::2])
@pytest.mark.parametrize("command", ["run", "eval", "quantize"])
def test_a_command_fails_if_the_weights_change_after_it_has_opened_them(folder, command, change):
    text, out = folder.parent / "text", folder.parent / "out"
    text.write_text("Some words. " * 20)
    words = {
        "run": ["Hi", "--model", folder, *ON_CPU],
        "eval": [folder, "--text", text, *ON_CPU],
        "quantize": [folder, "-o", out, "--calibration", text],
    }[command]
    os.mkfifo(pipe := folder / "added_tokens.json")  # the text's loading waits for this
    line = [str(word) for word in (INGLE, command, *words)]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(line, text=True, **streams) as process:

        def reach_reader():
            assert process.poll() is None, process.stderr.read()
            with contextlib.suppress(OSError):
                return os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)

        with open(until(reach_reader), "w") as writer:
            until(lambda: WEIGHTS in Path(f"/proc/{process.pid}/maps").read_text())
            change(folder / WEIGHTS)
            pipe.unlink()
            writer.write("{}")
        printed, complaint = process.communicate()
    assert (process.returncode, printed) == (1, ""), complaint
    assert f"{WEIGHTS} was overwritten" in complaint and not out.exists()


@pytest.mark.slow  # Python cannot load a library that was built with a sanitizer
def test_python_gets_an_exception_and_can_load_the_model_again(folder):
    script = f"""
import ingle, pathlib
path = pathlib.Path({str(folder / WEIGHTS)!r})
data = path.read_bytes()
model = ingle.LLM(str(path.parent), device="cpu")
path.write_bytes(b"")
try:
    model.chat("Hi")
except ingle.Error as error:
    print(error)
path.write_bytes(data)
print(ingle.LLM(str(path.parent), device="cpu").chat("Hi").text)
"""
    env = os.environ | {"INGLE_LIBRARY_FOLDER": str(BUILD), "PYTHONPATH": str(ROOT / "python")}
    line = [sys.executable, "-X", "faulthandler", "-c", script]
    done = subprocess.run(line, env=env, capture_output=True, text=True, check=False)
    assert "was overwritten" in done.stdout and done.stdout.endswith("Hello.\n"), done.stderr
