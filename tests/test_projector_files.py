"""Which mmproj file is a GGUF model's, and fetching, counting and removing it."""

import json
from pathlib import Path

import pytest

from gguf_files import Gguf
from stores import download, ollama_model
from support import INGLE, attempt, converse, driver, output
from test_hub import FILES, MODEL, cache, dead_end, home, hub, resolve
from test_hub_gguf import OFFLINE, REPO, fetched, listed

__all__ = ["cache", "dead_end", "home", "hub"]  # fixtures


def packed(keys, title):
    return b"".join(Gguf(keys | ({"general.name": title} if title else {}), {}).parts())


def model(title=None, width=64, family="gemma3"):
    return packed({"general.architecture": family, f"{family}.embedding_length": width}, title)


def eyes(title=None, width=64, kind="gemma3"):
    return packed({"clip.projector_type": kind, "clip.vision.projection_dim": width}, title)


OWN, OTHER = {"a-4b-Q4_K_M.gguf": model()}, {"b-4b-Q8_0.gguf": model()}
TYPES = {f"mmproj-{tag}.gguf": eyes() for tag in ["BF16", "F16", "F32", "Q8_0"]}
# The first file is the model.
FOLDERS = [
    (OWN | TYPES, "mmproj-F16.gguf"),
    (OWN | {"mmproj-F32.gguf": eyes(), "mmproj-bf16.gguf": eyes()}, "mmproj-bf16.gguf"),
    (OWN | {"a-4b-Q8_0.gguf": model(), "mmproj-model-f16.gguf": eyes()}, "mmproj-model-f16.gguf"),
    (OWN | OTHER | TYPES | {"A_4B.MMPROJ-Q8_0.gguf": eyes()}, "A_4B.MMPROJ-Q8_0.gguf"),
    (OWN | {"b.gguf": model(width=32), "mmproj.gguf": eyes()}, "mmproj.gguf"),
    (OWN | {"mmproj-F16.gguf": eyes(width=32), "mmproj-F32.gguf": eyes()}, "mmproj-F32.gguf"),
    ({"x.gguf": model("A 4B"), "mmproj-y.gguf": eyes("a-4b")} | OTHER, "mmproj-y.gguf"),
    ({"Q8_0/a-Q8_0-00001-of-00002.gguf": model()} | TYPES, "mmproj-F16.gguf"),
    ({"a.i1-Q4_0.gguf": model(), "a.mmproj-f16.gguf": eyes()}, "a.mmproj-f16.gguf"),
    ({"mine/a.gguf": model()} | TYPES, "put that beside it"),
    (OWN, "put that beside it"),
    (OWN | OTHER | TYPES, "may be another model's"),
    (OWN | {"mmproj-b-4b-f16.gguf": eyes()}, "name it mmproj-a-4b-Q4_K_M.gguf"),
    (OWN | {"a-4b-think.gguf": model(), "mmproj-a-4b-think.gguf": eyes()}, "may be another"),
    (OWN | {"mmproj-a-4b-x.gguf": eyes(), "mmproj-a-4b-y.gguf": eyes()}, "may be another"),
    (OWN | {"mmproj-a-4b.gguf": eyes(width=32)}, "for a width of 32"),
    (OWN | {"mmproj-a-4b.gguf": eyes(kind="pixtral")}, "is another model's"),
    (OWN | {"mmproj-a-4b.gguf": eyes(kind="mlp")}, '"mlp", which ingle does not run'),
    (OWN | {"mmproj-a-4b.gguf": eyes()[:40]}, "mmproj-a-4b.gguf"),
]


def test_a_model_gets_its_own_projector_or_the_reason(home):
    models = [download(home / str(at), files)[0] for at, (files, _) in enumerate(FOLDERS)]
    replies = converse("image_driver", [{"projector": str(path)} for path in models])
    for at, ((_, expected), reply) in enumerate(zip(FOLDERS[:9], replies, strict=False)):
        assert reply == {"path": str(home / str(at) / expected)}
    for (files, words), reply in zip(FOLDERS[9:], replies[9:], strict=True):
        assert words in reply.get("error", ""), list(files)


QUANTS = {"a-Q4_K_M.gguf": model("4"), "Q8_0/a-Q8_0.gguf": model("8")}
SEEING = QUANTS | {name: eyes(name) for name in TYPES}


def test_the_best_is_fetched_once_and_goes_with_the_last_model(hub, cache):
    hub.publish(REPO, SEEING)
    folder = resolve(REPO).parent
    resolve(f"{REPO}:Q8_0")
    assert fetched(hub) == ["a-Q4_K_M.gguf", "mmproj-F16.gguf", "Q8_0/a-Q8_0.gguf"]
    both = len(SEEING["Q8_0/a-Q8_0.gguf"]) + len(SEEING["mmproj-F16.gguf"])
    assert listed()[f"{REPO}:Q8_0"]["bytes"] == both
    output(INGLE, "rm", f"{REPO}:Q4_K_M")
    assert (folder / "mmproj-F16.gguf").exists()
    output(INGLE, "rm", f"{REPO}:Q8_0")
    assert not list(cache.glob("models--*"))


def test_a_cached_gguf_gains_the_projector_of_its_own_commit(hub, dead_end):
    hub.publish(REPO, SEEING)
    path = resolve(REPO)
    projector = path.parent / "mmproj-F16.gguf"
    projector.resolve().unlink()
    projector.unlink()
    hub.publish(REPO, {name: data + b"new" for name, data in SEEING.items()})
    hub.requests.clear()
    assert resolve(REPO, **OFFLINE) == resolve(REPO, "text") == path and not hub.requests
    done = attempt(driver("hub_driver"), REPO, env={"HF_ENDPOINT": dead_end})
    assert Path(done.stdout.decode().strip()) == path and "will not see images" in done.stderr
    assert resolve(REPO) == path and fetched(hub) == ["mmproj-F16.gguf"]
    assert projector.read_bytes() == SEEING["mmproj-F16.gguf"]


def test_the_hub_is_not_asked_again_for_what_it_lacks(hub):
    hub.publish(REPO, QUANTS)
    path = resolve(REPO)
    hub.requests.clear()
    assert resolve(REPO) == path and not hub.requests


@pytest.mark.parametrize("sees", [True, False])
def test_a_cached_checkpoint_gains_its_processor(hub, sees):
    config = json.dumps({"model_type": "llama"} | ({"vision_config": {}} if sees else {}))
    hub.publish(MODEL, FILES | {"config.json": config.encode(), "preprocessor_config.json": b"{}"})
    processor = resolve() / "preprocessor_config.json"
    processor.unlink()
    hub.requests.clear()
    assert resolve(**OFFLINE) == processor.parent and not hub.requests
    assert resolve() == processor.parent
    assert processor.exists() == bool(hub.requests) == sees


def test_other_tools_models_count_theirs(home, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(home / "ollama"))
    monkeypatch.setenv("LMSTUDIO_HOME", str(home / "studio"))
    ollama_model(home / "ollama", "a/4b", model=model(), projector=eyes())
    download(home / "studio/models/maker/a-GGUF", OWN | TYPES)
    assert [row["bytes"] for row in listed().values()] == [len(model()) + len(eyes())] * 2
