"""Finding the models that Ollama and LM Studio have downloaded, in homes made for the purpose."""

import json
import os
from pathlib import Path

import pytest

from stores import download, fingerprint, ollama_blob, ollama_model, write
from support import INGLE, attempt, output
from test_hub import DRIVER, FILES, home, hub, refusal, resolve
from test_hub_gguf import REPO, SINGLE, SPLIT, files_of, gguf, listed

__all__ = ["home", "hub"]  # fixtures


@pytest.fixture(autouse=True)
def store(home, monkeypatch):
    monkeypatch.delenv("LMSTUDIO_HOME")
    monkeypatch.setenv("OLLAMA_MODELS", "~/store")
    return home / "store"


@pytest.fixture
def studio(home):
    return home / ".lmstudio/models"


@pytest.mark.parametrize(
    "place, names",
    [
        ("qwen3/8b", ["qwen3:8b", "Qwen3:8B", "registry.ollama.ai/library/qwen3:8b"]),
        ("qwen3/latest", ["qwen3:latest", "qwen3", "library/qwen3"]),
        ("me/tuned/latest", ["me/tuned:latest", "me/tuned"]),
        ("hf.co/o/R/Q8_0", ["hf.co/o/R:Q8_0", "o/R:q8_0", "https://huggingface.co/o/R:Q8_0"]),
        ("huggingface.co/o/R/latest", ["huggingface.co/o/R:latest", "hf.co/o/R", "o/R"]),
        ("host:5000/me/m/v1", ["host:5000/me/m:v1"]),
    ],
)
def test_ollamas_names(hub, store, place, names):
    blob = ollama_blob(store, gguf("weights"))
    ollama_model(store, place, model=gguf("weights"), projector=b"eyes", license=b"MIT")
    before = fingerprint(store)
    [(name, row)] = listed().items()
    assert (name, row["tool"], row["bytes"]) == (
        names[0],
        "Ollama",
        blob.stat().st_size + len("eyes"),
    )
    for name in names:
        assert resolve(name) == blob
        assert f"`ollama rm {names[0]}`" in attempt(INGLE, "rm", name).stderr
    assert not hub.requests and resolve(names[0], "refresh") == blob
    assert fingerprint(store) == before


def test_the_default_store(home, store):
    ollama_model(home / ".ollama/models", "of-this-test/latest", model=gguf("a"))
    assert "ollama pull of-this-test:latest" in refusal("of-this-test:latest")
    assert resolve("of-this-test", OLLAMA_MODELS="").parent == home / ".ollama/models/blobs"


def test_each_name_has_its_own_settings(store):
    texts = {"template": "{{ .Prompt }}", "system": "Sei höflich."}
    values = {"params": {"stop": ["x"]}, "messages": [{"role": "user", "content": "Hi"}]}
    layers = {kind: text.encode() for kind, text in texts.items()} | values
    ollama_model(store, "plain/latest", model=gguf("a"))
    manifest = ollama_model(store, "polite/latest", {"renderer": "r"}, model=gguf("a"), **layers)
    whole = texts | values | {"renderer": "r"}
    for name, expected in ("plain", {}), ("polite", whole), (manifest, whole):
        path, modelfile = output(DRIVER, name, "modelfile").splitlines()
        assert Path(path).read_bytes() == gguf("a") and json.loads(modelfile) == expected
    ollama_blob(store, layers["system"]).unlink()
    assert "is missing" in refusal("polite", "modelfile")
    ollama_model(store, "odd/latest", model=gguf("a"), params=[1])
    assert "damaged params" in refusal("odd", "modelfile")
    ollama_model(store, "odd/latest", model=gguf("a"), system="höflich".encode("latin-1"))
    assert "odd/latest has a layer of text that is not UTF-8" in refusal("odd", "modelfile")


def test_what_ollama_has_but_cannot_run(store):
    good = ollama_model(store, "good/1", model=gguf("a")).read_text()
    library = store / "manifests/registry.ollama.ai/library"
    ollama_model(store, "adapted/1", model=gguf("a"), adapter=b"x")
    ollama_model(store, "cloud/1", {"remote_host": "https://ollama.com:443"})
    ollama_model(store, "tensors/1", tensor=b"x")
    ollama_model(store, "gone/1", model=b"gone")
    ollama_blob(store, b"gone").unlink()
    ollama_model(store, "cut/1", model=b"cut")
    ollama_blob(store, b"cut").write_bytes(b"c")
    write(library / "torn/1", good[:50].encode())
    write(library / "empty/1", [])
    write(library / "path/1", good.replace("sha256:", "sha256:../").encode())
    write(library / "good/.DS_Store", b"x")
    write(library / "good/\x1b[2J", good.encode())
    (library / "pipe").mkdir()
    os.mkfifo(library / "pipe/1")
    expected = {
        "adapted:1": ("unsupported", "ADAPTER"),
        "tensors:1": ("unsupported", "a tensor to a file"),
        "gone:1": ("incomplete", "is missing; run `ollama pull gone:1`"),
        "cut:1": ("incomplete", "wrong size"),
        "torn:1": ("incomplete", "is damaged"),
        "empty:1": ("incomplete", "names no weights"),
        "path:1": ("incomplete", "no SHA-256"),
        "pipe:1": ("incomplete", "not a regular file"),
    }
    rows = listed()
    assert set(rows) == {"good:1", *expected} and "in the cloud" in refusal("cloud:1")
    for name, (state, cause) in expected.items():
        assert rows[name]["state"] == state and cause in rows[name]["fault"]
        assert cause in refusal(name)
    assert "Ollama has good:1" in refusal("good") and "Ollama has good:1" in refusal("good:2")


@pytest.mark.skipif(os.geteuid() == 0, reason="root reads everything")
def test_a_store_that_may_not_be_read(store):
    ollama_model(store, "qwen3/8b", model=gguf("a"))
    store.chmod(0)
    try:
        assert not listed() and f"may not read {store}" in refusal("qwen3:8b")
    finally:
        store.chmod(0o700)


def test_lm_studios_names(hub, studio):
    one = download(studio / "a/One-8B-GGUF", files_of(["One-Q6_K.gguf", "mmproj-F16.gguf"]))[0]
    tiny = download(studio / REPO, files_of(["Tiny-F16.gguf", "Tiny-UD-Q4_K_M.gguf", *SPLIT]))
    download(studio / "other/Tiny-GGUF", files_of(["Tiny-F16.gguf", "downloading_x.gguf.part"]))
    download(studio / "b/Half-GGUF", files_of(SPLIT[:1]))
    mlx = download(studio / "mlx-community/Two-4bit", FILES)[0].parent
    before = fingerprint(studio)
    rows = listed()
    assert set(rows) == {
        "one-8b", "two", "half", "tiny@q4_k_m", "tiny@q8_0", "maker/tiny@f16", "other/tiny@f16"
    }  # fmt: skip
    assert rows["half"]["state"] == "incomplete" and rows["tiny@q8_0"]["bytes"] == 6000
    names = {row["id"]: Path(row["folder"]) for row in rows.values()} | {
        "One-8B@Q6_K": one,
        "a/One-8B-GGUF": one,
        "One-8B-GGUF": one,
        "a/One-8B-GGUF/One-Q6_K.gguf": one,
        "tiny": tiny[1],
        f"{REPO}:Q8_0": tiny[2],
        "mlx-community/Two-4bit": mlx,
    }
    for name, path in names.items():
        assert resolve(name) == path and "belongs to LM Studio" in attempt(INGLE, "rm", name).stderr
    assert not hub.requests and fingerprint(studio) == before


@pytest.mark.parametrize("has_index", [True, False])
def test_lm_studios_unfinished_checkpoint_is_not_used(hub, studio, has_index):
    shards = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    index = {"model.safetensors.index.json": {"weight_map": dict(zip("ab", shards, strict=True))}}
    files = {"config.json": {"model_type": "llama"}, shards[0]: b"x"} | (index if has_index else {})
    download(studio / "maker/model", files)
    assert listed()["model"]["state"] != "ready"
    assert studio not in resolve("hf.co/maker/model").parents
    write(studio / "maker/model" / shards[1], b"x")
    assert listed()["model"]["state"] == "ready"


def test_the_keys_in_lm_studios_index(hub, studio):
    [path] = download(studio / "community/Thing-GGUF", files_of(["Thing-Q8_0.gguf"]))
    own = {"defaultIdentifier": "own-key", "entryPoint": {"absPath": str(path)}}
    stands_for = {"concreteModelIndexedModelIdentifier": str(path.relative_to(studio))}
    rows = [own, {"defaultIdentifier": "maker/model", "virtual": stands_for}, 7]
    rows.append({"defaultIdentifier": "gone", "entryPoint": {"absPath": "/gone.gguf"}})
    write(studio.parent / ".internal/model-index-cache.json", {"models": rows})
    assert list(listed()) == ["maker/model"]
    assert {resolve(n) for n in ("maker/model", "maker/model@q8_0", "own-key", "thing")} == {path}
    assert "Using LM Studio's copy" in attempt(DRIVER, "maker/model").stderr
    assert resolve("Maker/Model").is_dir() and resolve("maker/model").is_dir()
    assert "tool" not in listed()["maker/model"]


def test_where_lm_studio_keeps_them(home):
    places = ["far/models", "disk", ".lmstudio/models", ".cache/lm-studio/models"]
    for number, place in enumerate(places):
        write(home / place / f"o/m{number}/x.gguf", gguf("a"))
    write(home / ".lmstudio-home-pointer", f"\ufeff{home}/far\r\n".encode())
    write(home / "far/settings.json", {"downloadsFolder": str(home / "disk")})
    write(home / ".lmstudio/settings.json", {"downloadsFolder": str(home / "disk") + "/"})
    write(home / ".cache/lm-studio/settings.json", b"{torn")
    assert list(listed()) == ["m0", "m1", "m2", "m3"]


def test_which_copy_wins(hub, store, studio):
    name = f"{REPO}:Q6_K"
    hub.publish(REPO, files_of(SINGLE))
    [in_studio] = download(studio / REPO, files_of(["Tiny-Q6_K.gguf"]))
    assert resolve(name) == in_studio
    ollama_model(store, f"hf.co/{REPO}/Q6_K", model=gguf("a"))
    in_ollama = ollama_blob(store, gguf("a"))
    assert resolve(name) == in_ollama and not hub.requests
    own = resolve(name, "refresh")
    assert resolve(name) == own != in_ollama == resolve(f"hf.co/{name}")
    assert attempt(INGLE, "rm", f"hf.co/{name}").returncode and own.exists()
    output(INGLE, "rm", name)
    in_ollama.unlink()
    assert resolve(name) == in_studio and resolve(f"hf.co/{name}") == own
