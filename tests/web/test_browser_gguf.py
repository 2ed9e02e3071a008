"""GGUFs in the browser: from a hub, by URL, in parts, and from local files."""

import contextlib
import functools
import threading
from http.server import ThreadingHTTPServer

import pytest

from static_site import Handler, Refused
from stores import download, introducing

REPO = "test/Tiny-GGUF"
SMALL, SPLIT = "Tiny-Q4_K_M.gguf", "Q8_0/Tiny-Q8_0.gguf"


def models():
    return introducing("a", SMALL) | introducing("b", SPLIT, is_split=True)


def said(engine):
    return engine.chat("Who?", temperature=0)["text"]


def cached(engine):
    return sorted(model["id"] for model in engine.run("() => ingle.cachedModels()"))


@contextlib.contextmanager
def other_host(folder, requests):
    class Open(Handler):
        def end_headers(self):
            requests.append(self.headers)
            self.send_header("Access-Control-Allow-Origin", "*")
            super().end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Open, directory=folder)) as server:
        server.handle_error = lambda *_: None  # it is hung up on after a header
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_from_a_hub(engine, hub):
    files = models()
    hub.publish(REPO, files | {"mmproj-Q8_0.gguf": b"x", "config.json": b"{}"})
    hub.gives_sizes = True
    options = {"endpoint": hub.url, "device": "cpu"}
    with pytest.raises(Refused, match=r"not_found: .*one of: Q8_0 \(.* MB\), Q4_K_M \(.* MB\)$"):
        engine.load(f"{REPO}:Q2_K", **options)
    engine.load(f"hf.co/{REPO}:q8_0", **options)
    assert said(engine) == "I am b."
    assert [request.name for request in hub.downloads()] == list(files)[1:]
    hub.requests.clear()
    engine.load(f"{REPO}:Q8_0@main", **options)
    assert said(engine) == "I am b." and not hub.requests
    for name in REPO, f"https://huggingface.co/{REPO}/blob/main/{SMALL}?download=true":
        engine.load(name, **options)
        assert said(engine) == "I am a."
    assert engine.run("(all) => ingle.removeCachedModel(...all)", [f"{REPO}:q8_0", options])
    assert cached(engine) == [REPO, f"{REPO}:{SMALL}"]


def test_one_that_cannot_run_is_refused_by_its_header(engine, hub):
    hub.publish(REPO, introducing("a", SMALL, family="quagga"))
    with pytest.raises(Refused, match="unsupported: .*quagga"):
        engine.load(REPO, endpoint=hub.url)
    assert not engine.run("() => progress") and not cached(engine)


def test_by_url(engine, tmp_path):
    download(tmp_path, models())
    requests = []
    with other_host(tmp_path, requests) as host:
        url = f"{host}/Q8_0/Tiny-Q8_0-00001-of-00002.gguf"
        engine.load(url, token="secret", device="cpu")
        assert said(engine) == "I am b." and not any("authorization" in it for it in requests)
        download(tmp_path, introducing("a", SPLIT, is_split=True))
        engine.load(url, refresh=True, device="cpu")
        with pytest.raises(Refused, match="not_found: .*404 for none.gguf"):
            engine.load(f"{host}/none.gguf")
    engine.load(url, device="cpu")
    assert said(engine) == "I am a." and cached(engine) == [url]


def test_local_files(engine, tmp_path):
    single, first, _ = download(tmp_path, models())
    engine.load(first.parent, device="cpu")
    assert said(engine) == "I am b."
    download(tmp_path, introducing("a", "Tiny-F16.gguf"))
    with pytest.raises(Refused, match="argument: .*several GGUF models"):
        engine.load(tmp_path)
    pick = "(name) => [...document.querySelector('input').files].find((it) => it.name == name)"
    load = f"async (name) => (window.model = await ingle.load(({pick})(name))).info.name"
    assert engine.run(load, single.name) == single.name and said(engine) == "I am a."
