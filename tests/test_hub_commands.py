"""GGUFs from the hub, links and other tools, through the commands, the server and Python."""

import json
import sys
from pathlib import Path
from urllib.parse import quote

import pytest

from puppets import asked, encode
from serving import CHAT, error_of, serve, until, user
from stores import download, fingerprint, introducing, ollama_blob, ollama_model, speaking
from support import BUILD, INGLE, ROOT, attempt, output
from test_hub import cache, home, hub
from test_hub_gguf import OFFLINE, REPO, fetched, listed
from test_other_tools import store, studio
from test_server_models import FITS_ONE, PATIENT, states

__all__ = ["cache", "home", "hub", "store", "studio"]  # fixtures

SMALL, SPLIT = "Tiny-UD-Q4_K_M.gguf", "Q8_0/Tiny-Q8_0.gguf"
LARGE_BYTES = 17_000_000  # from which a header is judged before the rest is fetched


@pytest.fixture(autouse=True)
def files(hub):
    published = introducing("a", SMALL) | introducing("b", SPLIT, is_split=True)
    hub.publish(REPO, published)
    return published


def run(name, **env):
    return output(
        INGLE, "run", "Who?", "--model", name, "--device", "cpu", "-t", 1, env=env
    ).strip()


def say(server, name):
    reply = server.post(CHAT, model=name, messages=user("Who?"))
    return reply["model"], reply["choices"][0]["message"]["content"]


def padded(files):
    return {name: data.ljust(LARGE_BYTES, b"\0") for name, data in files.items()}


def test_pull_list_and_run(hub, files):
    path = Path(output(INGLE, "pull", f"hf.co/{REPO}:q8_0").strip())
    assert path.name == "Tiny-Q8_0-00001-of-00002.gguf" and SMALL not in fetched(hub)
    assert run(REPO) == "I am a." and run(f"{REPO}:Q8_0", **OFFLINE) == "I am b."
    rows = listed()
    assert list(rows) == [f"{REPO}:Q8_0", f"{REPO}:UD-Q4_K_M"]
    assert {(row["family"], row["state"]) for row in rows.values()} == {("llama", "ready")}
    assert sum(row["bytes"] for row in rows.values()) == sum(map(len, files.values()))


def test_inspect_and_tokenize_fetch_no_weights(hub, cache, home, files):
    hub.publish(REPO, padded(files))
    name = f"{REPO}:Q8_0"
    first = download(home / "whole", files)[1]
    remote, local = (json.loads(output(INGLE, "inspect", "--json", it)) for it in (name, first))
    for key in "family", "format", "parameters", "weight_bytes", "has_chat_template":
        assert remote[key] == local[key]
    assert json.loads(output(INGLE, "tokenize", "-m", name, stdin=b"Hi", env=OFFLINE)) == encode(
        "Hi"
    )
    assert [request.headers["range"] for request in hub.downloads()] == [f"bytes=0-{2**20 - 1}"] * 2
    [header] = cache.rglob("*00001-of*.header")
    assert attempt(INGLE, "run", "Hi", "-m", header).returncode and run(name) == "I am b."


@pytest.mark.parametrize("is_large", [True, False])
def test_an_update_that_cannot_run_leaves_the_old_file_in_use(hub, is_large):
    output(INGLE, "pull", REPO)
    odd = introducing("a", SMALL, family="quagga")
    hub.publish(REPO, padded(odd) if is_large else odd)
    hub.requests.clear()
    done = attempt(INGLE, "pull", REPO)
    assert done.returncode == 1 and "quagga" in done.stderr
    assert ["range" in request.headers for request in hub.downloads()] == [is_large]
    assert run(REPO) == "I am a." and listed()[f"{REPO}:UD-Q4_K_M"]["state"] == "ready"


def test_links(home, files):
    single, first, second = download(home / "own", files)
    pulled = output(INGLE, "pull", f"{REPO}:Q8_0").strip()
    assert output(INGLE, "link", single.relative_to(home)) == "Tiny-UD-Q4_K_M\n"
    assert output(INGLE, "link", second) == "Tiny-Q8_0\n"
    assert output(INGLE, "link", first.parent) == "Q8_0\n"
    output(INGLE, "link", pulled, "pulled")
    assert [run(name) for name in ("Tiny-UD-Q4_K_M", "Q8_0", "pulled")] == [
        "I am a.",
        *["I am b."] * 2,
    ]
    assert listed()["Q8_0"]["bytes"] == first.stat().st_size + second.stat().st_size
    output(INGLE, "rm", "Tiny-UD-Q4_K_M")
    second.unlink()
    assert single.exists() and listed()["Q8_0"]["state"] == "incomplete"
    assert attempt(INGLE, "link", first, "half").returncode and "half" not in listed()


def test_the_server_offers_them_all(hub, store, studio):
    for tag in "Q4_K_M", "Q8_0":
        output(INGLE, "pull", f"{REPO}:{tag}")
    [weights] = speaking({asked(): "I am c. Or not."}).values()
    ollama_model(store, "long/latest", model=weights)
    ollama_model(store, "brief/8b", model=weights, params={"stop": [" Or"]})
    ollama_model(store, "adapted/8b", model=weights, adapter=b"x")
    ollama_model(store, "odd/8b", model=introducing("a", family="quagga")["x.gguf"])
    download(studio / "o/Own-GGUF", introducing("a", "Own-Q6_K.gguf"))
    before = fingerprint(store, studio)
    assert listed()["odd:8b"]["family"] == "quagga"
    small, split = f"{REPO}:UD-Q4_K_M", f"{REPO}:Q8_0"
    names = {
        f"{REPO}:Q4_K_M": (small, "I am a."),
        REPO: (small, "I am a."),
        f"hf.co/{split}".lower(): (split, "I am b."),
        "long": ("long:latest", "I am c. Or not."),
        "brief:8b": ("brief:8b", "I am c."),
        "own@q6_k": ("own", "I am a."),
    }
    with serve(None, *FITS_ONE) as server:
        assert set(states(server)) == {name for name, _ in names.values()}
        for name, expected in names.items():
            assert say(server, name) == expected
            assert [it for it, state in states(server).items() if state == "loaded"] == [
                expected[0]
            ]
        for spelling in split, quote(split, safe=""):
            assert server.ask(f"/v1/models/{spelling}").data["id"] == split
        for name, cause in ("adapted:8b", "ADAPTER"), ("odd:8b", "quagga"), ("brief", "brief:8b"):
            assert cause in error_of(server.ask(f"/v1/models/{name}"), 404).message
    assert fingerprint(store, studio) == before


def test_the_server_follows_changes(hub, home, store):
    name, [weights] = f"{REPO}:UD-Q4_K_M", introducing("a").values()
    output(INGLE, "pull", name)
    ollama_model(store, "m/latest", model=weights)
    parts = download(home / "own", introducing("b", is_split=True))
    output(INGLE, "link", parts[0])
    with serve(None, *PATIENT) as server:
        assert [say(server, it)[1] for it in (name, "m", "x")] == ["I am a.", "I am a.", "I am b."]
        hub.publish(REPO, introducing("b", SMALL))
        output(INGLE, "pull", name)
        ollama_model(store, "m/latest", model=weights, params={"stop": [" a."]})
        assert [say(server, it)[1] for it in (name, "m")] == ["I am b.", "I am"]
        parts[1].unlink()
        ollama_blob(store, weights).unlink()
        output(INGLE, "rm", name)
        until(lambda: not states(server))


def test_other_tools_do_not_hide_the_servers_only_model(store):
    for name in "a/1", "z/1":
        ollama_model(store, name, model=introducing("a")["x.gguf"])
    output(INGLE, "pull", name := f"{REPO}:Q8_0")
    with serve(None, *PATIENT) as server:
        assert server.post(CHAT, messages=user("Who?"))["model"] == name


def test_a_cut_file_is_listed_as_incomplete_and_by_its_path(studio):
    download(studio / "o/Cut-GGUF", {"Cut-Q8_0.gguf": introducing("a")["x.gguf"][:-999]})
    assert "incomplete  in LM Studio: o/Cut-GGUF/Cut-Q8_0.gguf" in output(INGLE, "list")


def test_a_blob_whose_start_is_damaged(store):
    ollama_model(store, "m/1", model=b"\0\0\0\0" + introducing("a")["x.gguf"][4:])
    assert listed()["m:1"]["state"] == "incomplete"
    assert "damaged" in attempt(INGLE, "run", "Hi", "-m", "m:1").stderr


def test_serving_one():
    with serve(f"{REPO}:Q8_0", *PATIENT) as server:
        assert say(server, "any") == (f"{REPO}:Q8_0", "I am b.")


@pytest.mark.slow  # Python cannot load a library that was built with a sanitizer
def test_python(store):
    ollama_model(store, "m/latest", model=introducing("a")["x.gguf"])
    script = (
        f"import ingle\nfor name in '{REPO}:Q8_0', 'm':\n"
        "  print(ingle.LLM(name, device='cpu').chat([{'role': 'user', 'content': 'Who?'}]).text)"
    )
    env = {"INGLE_LIBRARY_FOLDER": str(BUILD), "PYTHONPATH": str(ROOT / "python")}
    assert output(sys.executable, "-c", script, env=env) == "I am b.\nI am a.\n"
