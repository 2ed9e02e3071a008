"""Models of several kinds on one server: what is said of them, and how they share its budget."""

import json
import shutil

import pytest

from checkpoints import tiny
from families import MODELS
from serving import CHAT, EMBED, TEXT, error_of, serve, until, user
from support import INGLE, attempt, output
from test_server_models import PATIENT, hub, link, measured, say, speaker, states  # noqa: F401
from whispers import random_whisper

# Alone, a puppet takes 32 MB for being loaded, and 1 kB for each of 32,768 tokens.
SMALL = [*PATIENT, "--max-num-batched-tokens", 64, "--max-num-seqs", 4]


def link_embedder(folder):
    shutil.copytree(speaker("e"), folder)
    settings = json.loads((folder / "config.json").read_text()) | {"architectures": ["LlamaModel"]}
    (folder / "config.json").write_text(json.dumps(settings))
    output(INGLE, "link", folder)


def link_with_a_window(folder):
    shutil.copytree(tiny(**MODELS["gemma3_text"]), folder)
    settings = json.loads((folder / "config.json").read_text())
    settings |= {"sliding_window": 16000, "max_position_embeddings": 32768}
    (folder / "config.json").write_text(json.dumps(settings))
    output(INGLE, "link", folder)


def contexts(server):
    return {it["id"]: it["context_length"] for it in server.ask("/v1/models").data["data"]}


def loaded_contexts(server):
    models = server.ask("/api/ps").data["models"]
    return {it["name"].removesuffix(":latest"): it["context_length"] for it in models}


def test_listings_say_what_a_model_is_for_and_refusals_what_is_needed(tmp_path):
    link("a")
    link_embedder(tmp_path / "e")
    purposes = {"a": "generate", "e": "embed"}
    assert {
        it["id"]: it["purpose"] for it in json.loads(output(INGLE, "list", "--json"))
    } == purposes
    assert [line.split()[2] for line in output(INGLE, "list").splitlines()[1:]] == [
        *purposes.values()
    ]
    words = "e is an embedding model, but generating text needs a chat model"
    assert words in attempt(INGLE, "run", "--model", "e", "Who?").stderr
    assert words in attempt(INGLE, "bench", "e", "-p", 70000).stderr
    with serve(None, *SMALL) as server:
        assert {it["id"]: it["purpose"] for it in server.ask("/v1/models").data["data"]} == purposes
        tags = server.ask("/api/tags").data["models"]
        assert [it["capabilities"][0] for it in tags] == ["completion", "embedding"]
        body = {"model": "e", "messages": user("Who?"), "prompt": "Hi", "max_tokens": 5}
        for route in (CHAT, TEXT, "/v1/messages", "/v1/responses", "/api/chat", "/api/generate"):
            reply = server.ask(route, body)
            assert reply.status == 400 and words in reply.text, route
        assert error_of(server.ask(CHAT, body), 400).code == "wrong_model_kind"
        assert states(server) == {"a": "unloaded", "e": "unloaded"}
        # A request that names no model gets the only one of its kind.
        assert server.post(CHAT, messages=user("Who?"))["model"] == "a"
        assert server.post(EMBED, input="Hi")["model"] == "e"
        assert server.post("/tokenize", model="e", prompt="Hi")["count"] == 2
        assert server.post("/api/generate", model="e")["done_reason"] == "load"
    with serve(tmp_path / "e", *SMALL) as server:
        assert "needs a chat model" in server.refusal(CHAT, messages=user("Who?")).message


def test_models_whose_weights_fit_are_loaded_once(tmp_path):
    link("a")
    flags = [*SMALL, "--memory-budget", "200MB"]
    with serve(None, *flags) as server:
        assert contexts(server) == {"a": 32768}
    link("b")
    link_embedder(tmp_path / "e")
    with serve(None, *flags) as server:
        for _ in range(2):
            assert (say(server, "a"), say(server, "b")) == ("I am a.", "I am b.")
            server.post(EMBED, model="e", input="Hi")
        assert measured(server, "ingle_model_loads_total") == {"a": 1, "b": 1, "e": 1}
        assert server.metrics()["ingle_model_memory_bytes"] <= 200e6 - 32e6
        cut = loaded_contexts(server)
        assert 2048 <= cut["e"] < cut["a"] < 32768
        assert set(contexts(server).values()) == {32768}
    with serve(None, *flags, "--max-model-len", 6000) as server:
        assert set(contexts(server).values()) == {6000}
        say(server, "a"), say(server, "b")
        assert set(loaded_contexts(server).values()) == {6000}


@pytest.mark.threads
def test_a_model_that_was_alone_comes_back_smaller_beside_a_newcomer():
    link("a")
    with serve(None, *SMALL, "--memory-budget", "135MB") as server:
        say(server, "a")
        assert loaded_contexts(server) == {"a": 32768}
        link("b")
        for name in "bababa":
            say(server, name)
        assert measured(server, "ingle_model_loads_total") == {"a": 2, "b": 1}


@pytest.fixture
def tight(tmp_path):
    """Links a and e, and gives the flags under which each has 2,048 tokens beside the other."""
    link("a")
    with serve(None, *SMALL, "--memory-budget", "150MB") as server:
        say(server, "a")
        least = measured(server, "ingle_model_memory_bytes")["a"] - (32768 - 2048) * 1024
    link_embedder(tmp_path / "e")
    return [*SMALL, "--memory-budget", f"{int(32e6 + 2 * least + 1e5) // 1000}kB"]


LONG = "a" * 2100


@pytest.mark.threads
def test_a_model_that_left_room_takes_it_back_for_a_request_that_needs_it(tight):
    with serve(None, *tight) as server:
        say(server, "a")
        server.post(EMBED, model="e", input="Hi")
        assert loaded_contexts(server) == {"a": 2048, "e": 2048}
        whole = contexts(server)["a"]
        refusal = server.refusal(TEXT, model="a", prompt="a" * (whole + 1))
        assert f"length is {whole} tokens" in refusal.message
        assert measured(server, "ingle_model_loads_total") == {"a": 1, "e": 1}
        for _ in range(2):
            reply = server.post(TEXT, model="a", prompt=["Hi", LONG], max_tokens=1)
            assert reply["usage"]["prompt_tokens"] == 2 + len(LONG)
        assert measured(server, "ingle_model_loads_total") == {"a": 2, "e": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "body"),
    [
        (EMBED, {"model": "e", "input": LONG}),
        ("/api/embed", {"model": "e", "input": LONG}),
        ("/api/chat", {"model": "a", "messages": [*user(LONG), *user("Who?")]}),
    ],
)
def test_nothing_is_truncated_to_leave_room(route, body, tight):
    with serve(None, *tight) as server:
        more = {"stream": False, "options": {"num_predict": 1}} if "messages" in body else {}
        reply = server.post(route, **body, **more)
        assert (reply.get("prompt_eval_count") or reply["usage"]["prompt_tokens"]) >= len(LONG)


@pytest.mark.slow
def test_an_answer_that_lacks_room_gets_more(tight):
    body = {"model": "a", "messages": user(LONG[:1400]), "ignore_eos": True}
    with serve(None, *tight) as server:
        assert server.post(CHAT, **body, max_tokens=700)["usage"]["completion_tokens"] == 700
    with serve(None, *tight) as server:
        assert server.post(CHAT, **body)["usage"]["total_tokens"] <= 2049
        until(lambda: states(server)["a"] == "unloaded")
        say(server, "a")
        assert loaded_contexts(server)["a"] >= 4096


@pytest.mark.parametrize(("budget", "least"), [("157MB", 16384), ("170MB", 32768)])
def test_a_cut_cache_holds_the_context_of_a_model_with_a_sliding_window(budget, least, tmp_path):
    """The whole context takes 33.5 MB, and one of under two windows takes up to 49 MB."""
    link_with_a_window(tmp_path / "s")
    link_embedder(tmp_path / "e")
    with serve(None, *SMALL, "--memory-budget", budget) as server:
        server.post("/api/generate", model="s")
        assert loaded_contexts(server)["s"] >= least


def test_a_whisper_is_told_apart_and_is_left_room():
    link("a")
    output(INGLE, "link", random_whisper(), "w")
    with serve(None, *SMALL, "--memory-budget", "135MB") as server:
        assert server.ask("/v1/models/w").data["purpose"] == "transcribe"
        assert "(Whisper), but embedding" in server.refusal(EMBED, model="w", input="Hi").message
        for name in "awaw":
            server.post("/api/generate", model=name)
        assert measured(server, "ingle_model_loads_total") == {"a": 1, "w": 1}
