"""Downloading, loading, unloading and deleting models over HTTP."""

import contextlib
import dataclasses
import json
import os
import shutil
import threading
from datetime import datetime
from pathlib import Path

import ollama
import pytest

from mock_hub import MockHub
from puppets import asked, puppet
from serving import CHAT, begin_reply, serve, until, user
from stores import fingerprint, ollama_model
from support import INGLE, attempt, output

FLAGS = ["--idle-timeout", 86400, "--device", "cpu", "--threads", 1, "--kv-cache-size", "200MB"]
WEIGHTS = "model.safetensors"
OLLAMA = shutil.which("ollama")


def speaker():
    replies = dict.fromkeys([asked(), asked(thinking=False)], "Here.")
    return puppet(replies | {asked("sing"): "la " * 20}, context=65536)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    mock = MockHub()
    files = {file.name: file.read_bytes() for file in speaker().iterdir()}
    mock.publish("own/pup", files | {"generation_config.json": b'{"do_sample":true,"top_k":9}'})
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_ENDPOINT", mock.url)
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield mock
    mock.close()


@pytest.fixture
def server():
    with serve(None, *FLAGS, "--memory-budget", "1500MB") as running:
        yield running


def loaded(server):
    return {model["id"]: model for model in server.ask("/api/ps").data["models"]}


def delete(server, name, **headers):
    return server.ask("/api/delete", {"model": name}, method="DELETE", **headers)


def say(server, model, **more):
    reply = server.post("/api/chat", model=model, messages=user("Who?"), stream=False, **more)
    return reply["message"]["content"]


def test_a_model_from_its_download_to_its_deletion(server):
    client = ollama.Client(server.url)
    first, *steps, last = client.pull("own/pup", stream=True)
    assert (first.status, last.status) == ("pulling manifest", "success")
    whole = [step for step in steps if step.status == f"pulling {WEIGHTS}"][-1]
    assert whole.completed == whole.total == (speaker() / WEIGHTS).stat().st_size
    [listed] = client.list().models
    assert listed.model == "own/pup:latest" and listed.size > whole.total
    assert server.post("/api/show", model=listed.model)["sampling"]["top_k"] == 9
    assert not loaded(server) and server.ask("/v1/models").data["data"][0]["sampling"] is None

    assert client.generate("hf.co/own/pup").done_reason == "load"
    assert server.ask("/v1/models").data["data"][0]["sampling"]["top_k"] == 9
    row = output(INGLE, "ps", "--port", server.port).splitlines()[1].split()
    assert (row[0], row[4:7]) == ("own/pup", ["0", "never", "cpu"])
    assert client.chat("own/pup", keep_alive=0).done_reason == "unload"
    until(lambda: not loaded(server))
    assert client.generate("own/pup", keep_alive="0s").done_reason == "unload"
    assert server.metrics()["ingle_model_loads_total"] == 1

    assert say(server, listed.model) == "Here."
    assert client.delete(listed.model).status == "success"
    assert not client.list().models and not loaded(server)
    assert not list(Path(os.environ["HF_HUB_CACHE"]).glob("models--*"))
    assert delete(server, "own/pup").status == 404


def test_a_model_answers_to_the_name_that_pulled_it(server):
    for name in "own/pup", "Own/Pup", "hf.co/OWN/pup:latest", "https://huggingface.co/own/pup":
        assert server.post("/api/pull", model=name, stream=False) == {"status": "success"}
        assert say(server, name) == "Here."
    assert delete(server, "Own/Pup").status == 200 and not server.ask("/api/tags").data["models"]


@pytest.mark.threads
def test_a_fifth_download_must_wait(server, hub):
    hold = threading.Event()
    hub.spoil(WEIGHTS, *[lambda reply: dataclasses.replace(reply, cut_at=9, hold=hold)] * 4)
    with contextlib.ExitStack() as stack:
        stack.callback(hold.set)
        for _ in range(4):
            pull = stack.enter_context(server.send("/api/pull", {"model": "own/pup"}))
            assert stack.enter_context(begin_reply(pull)).status == 200
        reply = server.ask("/api/pull", {"model": "own/absent"})
        assert reply.status == 429 and "4 downloads" in reply.data["error"]


@pytest.mark.threads
def test_a_cancelled_download_is_resumed_and_holds_up_nothing(server, hub):
    output(INGLE, "link", speaker(), "near")
    hold, half = threading.Event(), 600000
    hub.spoil(WEIGHTS, lambda reply: dataclasses.replace(reply, cut_at=half, hold=hold))
    with server.send("/api/pull", {"model": "own/pup"}) as pull, begin_reply(pull) as lines:
        until(lambda: json.loads(lines.readline()).get("completed") == half)
        assert say(server, "near") == "Here."
        assert "being downloaded" in delete(server, "own/pup").data["error"]
    server.when(lambda now: now[499])
    assert server.post("/api/pull", model="own/pup", stream=False) == {"status": "success"}
    assert hub.downloads(WEIGHTS)[-1].headers["range"] == f"bytes={half}-"
    hold.set()
    assert say(server, "own/pup") == "Here."


def test_what_cannot_be_downloaded(server, hub):
    for name in "llama3.2", str(speaker()), "../a":
        reply = server.ask("/api/pull", {"model": name})
        assert reply.status == 404 and "Hugging Face" in reply.data["error"]
    assert not hub.requests
    with pytest.raises(ollama.ResponseError, match="own/absent"):
        list(ollama.Client(server.url).pull("own/absent", stream=True))
    assert server.ask("/api/pull", {"model": "own/absent", "stream": False}).status == 404


def test_what_is_not_deleted(server, tmp_path):
    ollama_model(tmp_path / "ollama", "theirs/latest", model=b"GGUF")
    before = fingerprint(tmp_path / "ollama", speaker())
    reply = delete(server, "theirs")
    assert reply.status == 400 and "belongs to Ollama" in reply.data["error"]
    output(INGLE, "link", speaker(), "near")
    song = {"model": "near", "messages": user("sing")}
    with server.send("/api/chat", song) as connection, begin_reply(connection):
        assert delete(server, "near").status == 409
        assert server.post("/api/generate", model="near", keep_alive=0)["done_reason"] == "unload"
        assert loaded(server)["near"]["requests"] == 1
    until(lambda: not loaded(server))
    assert delete(server, "near").status == 200
    assert fingerprint(tmp_path / "ollama", speaker()) == before


def test_keep_alive(server):
    output(INGLE, "link", speaker(), "near")
    for stay, seconds in ("1h30m", 5400), (7200, 7200), ("2.5h", 9000), ("-1m", 9.2e9):
        before = datetime.now().timestamp()
        say(server, "near", keep_alive=stay)
        expiry = datetime.fromisoformat(loaded(server)["near"]["expires_at"]).timestamp()
        assert before - 1 < expiry - seconds < datetime.now().timestamp() + 1
    assert say(server, "near", keep_alive="1ms") == "Here."
    until(lambda: not loaded(server))


@pytest.mark.parametrize("alone", [False, True])
def test_idle_models_are_unloaded(alone):
    output(INGLE, "link", speaker(), "near")
    with serve("near" if alone else None, *FLAGS, "--idle-unload", 0.01) as server:
        for _ in range(2):
            reply = server.post(CHAT, model="near", messages=user("Who?"))
            assert reply["choices"][0]["message"]["content"] == "Here."
            until(lambda: not loaded(server))
            assert server.ask("/health").status == 200
        assert server.post("/api/show", model="near")["details"]["family"] == "llama"
        assert not loaded(server)


def test_only_an_admin_manages(hub):
    output(INGLE, "link", speaker(), "near")
    key = "a-key-that-is-no-admins"
    with serve(None, *FLAGS, "--api-key", key) as server:
        assert list(server.ask("/api/tags").data) == ["error"]
        assert "needs a key" in attempt(INGLE, "ps", "--port", server.port).stderr
        server.headers = {"Authorization": f"Bearer {key}"}
        assert server.post("/api/generate", model="near")["done_reason"] == "load"
        assert say(server, "near", keep_alive=0) == "Here."
        replies = [
            server.ask("/api/pull", {"model": "own/pup"}),
            server.ask("/api/generate", {"model": "near", "keep_alive": 0}),
            server.ask("/api/suggestions"),
            delete(server, "near"),
        ]
        assert [reply.status for reply in replies] == [403] * 4 and not hub.requests
        rows = output(INGLE, "ps", "--host", f"{server.url}/v1", "--api-key", key, "--json")
        assert [row["id"] for row in json.loads(rows)] == ["near"]


def test_suggestions_say_what_fits_and_what_is_there(server, hub):
    def suggested():
        return server.ask("/api/suggestions").data["models"]

    small, *_, large = suggested()
    assert (small["fits"], small["downloaded"], large["fits"]) == (True, False, False)
    hub.publish(small["name"], {file.name: file.read_bytes() for file in speaker().iterdir()})
    server.post("/api/pull", model=small["name"], stream=False)
    assert [model["name"] for model in suggested() if model["downloaded"]] == [small["name"]]


@pytest.mark.skipif(not OLLAMA, reason="Ollama's command line is not installed")
def test_ollamas_command_line(server, tmp_path):
    def command(*words):
        return output(OLLAMA, *words, env={"OLLAMA_HOST": server.url, "HOME": str(tmp_path)})

    command("pull", "own/pup")
    assert "own/pup:latest" in command("list")
    assert "65536" in command("show", "own/pup")
    assert command("run", "own/pup", "Who?").strip() == "Here."
    assert "100% CPU" in command("ps")
    command("stop", "own/pup")
    until(lambda: not loaded(server))
    command("rm", "own/pup")
    assert "own/pup" not in command("list")
