"""Loading from a hub in the browser, the cache, and the demo page."""

import json
import threading
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from browser_support import GREEDY, QUESTION, files_of, native_answer
from checkpoints import read_config, tiny
from mock_hub import Reply
from static_site import Engine, Refused

MODEL = "test/tiny"
WEIGHTS = "model.safetensors"


def test_a_model_is_downloaded_once(engine, hub, profile, address):
    folder = tiny(dtype="bfloat16", shard_size="300KB")
    files = files_of(folder)
    hub.publish(MODEL, files | {"README.md": b"", "consolidated.safetensors": b""})
    engine.load(MODEL, endpoint=hub.url)
    assert sorted(request.name for request in hub.downloads()) == sorted(files)
    progress = engine.run("() => progress")
    ends = {each["file"]: each["done"] for each in progress if each["stage"] == "download"}
    assert ends == {name: len(data) for name, data in files.items()}
    total = sum(len(data) for name, data in files.items() if name.endswith(".safetensors"))
    assert progress[-1] == {"stage": "load", "done": total, "total": total}

    hub.requests.clear()
    later = Engine(profile.new_page(), address)
    later.load(MODEL, endpoint=hub.url)
    assert hub.requests == []
    assert later.chat(QUESTION, **GREEDY)["tokens"] == native_answer(folder).tokens
    [cached] = later.run("() => ingle.cachedModels()")
    assert (cached["id"], cached["complete"]) == (MODEL, True) and cached["bytes"] >= total
    assert later.run("(all) => ingle.removeCachedModel(...all)", [MODEL, {"endpoint": hub.url}])
    later.load(MODEL, endpoint=hub.url, cache=False)
    assert len(hub.downloads()) == len(files)
    assert later.run("() => ingle.cachedModels()") == []


def test_a_refresh_replaces_the_old_revision(engine, hub):
    hub.publish(MODEL, files_of(tiny()))
    engine.load(MODEL, endpoint=hub.url)
    before = engine.run("() => ingle.cachedModels()")
    hub.publish(MODEL, files_of(tiny(seed=1)))
    engine.load(MODEL, endpoint=hub.url, refresh=True)
    assert engine.chat(QUESTION, **GREEDY)["tokens"] == native_answer(tiny(seed=1)).tokens
    assert engine.run("() => ingle.cachedModels()") == before


def test_a_model_that_the_cache_cannot_hold_still_loads(engine, hub, profile, address):
    folder = tiny(dtype="bfloat16", shard_size="300KB")
    files = files_of(folder)
    assert sum(name.endswith(".safetensors") for name in files) > 2
    hub.publish(MODEL, files)
    quota = {"origin": address, "quotaSize": 200_000}
    profile.new_cdp_session(engine.page).send("Storage.overrideQuotaForOrigin", quota)
    engine.load(MODEL, endpoint=hub.url)
    assert engine.chat(QUESTION, **GREEDY)["tokens"] == native_answer(folder).tokens
    assert not engine.run("() => ingle.cachedModels()")[0]["complete"]
    assert len(hub.downloads()) == len(files) + 1, "only the first that is refused comes twice"


def test_damaged_entries_are_fetched_again(engine, hub):
    hub.publish(MODEL, files_of(tiny()))
    engine.load(MODEL, endpoint=hub.url)
    hub.requests.clear()
    damage = """async (name) => {
      const cache = await caches.open((await caches.keys())[0]);
      const { url } = (await cache.keys()).find(({ url }) => url.endsWith(name));
      await cache.put(url, new Response("{"));
    }"""
    for name in [WEIGHTS, "listing"]:
        engine.run(damage, name)
        engine.load(MODEL, endpoint=hub.url)
        assert [request.name for request in hub.downloads()] == [WEIGHTS]
    assert engine.chat(QUESTION, **GREEDY)["tokens"] == native_answer(tiny()).tokens


def test_a_relative_endpoint_starts_from_the_page(engine, address):
    engine.run("() => history.replaceState(null, '', '/app/')")
    with pytest.raises(Refused, match=f"not_found: {address}/app/hub does not have"):
        engine.load(MODEL, endpoint="hub")


def test_a_template_may_be_in_the_processors_settings(engine, hub):
    files = files_of(tiny())
    settings = json.loads(files["tokenizer_config.json"])
    moved = {"chat_template": settings.pop("chat_template")}
    files["tokenizer_config.json"] = json.dumps(settings).encode()
    hub.publish(MODEL, files | {"processor_config.json": json.dumps(moved).encode()})
    engine.load(MODEL, endpoint=hub.url)
    assert engine.chat(QUESTION, **GREEDY)["tokens"] == native_answer(tiny()).tokens


def test_a_broken_or_cancelled_download_is_not_kept(engine, hub):
    hub.publish(MODEL, files_of(tiny()))
    hold = threading.Event()
    hub.spoil(WEIGHTS, lambda reply: replace(reply, cut_at=1000))
    hub.spoil(WEIGHTS, lambda reply: replace(reply, cut_at=1000, hold=hold))
    with pytest.raises(Refused, match="network: the download of model.safetensors broke off"):
        engine.load(MODEL, endpoint=hub.url)
    with pytest.raises(Refused, match="cancelled: "):
        engine.run(
            """([id, endpoint]) => {
              const stopper = new AbortController();
              const onProgress = ({ file }) => file === "model.safetensors" && stopper.abort();
              return ingle.load(id, { endpoint, onProgress, signal: stopper.signal });
            }""",
            [MODEL, hub.url],
        )
    hold.set()
    engine.load(MODEL, endpoint=hub.url)
    assert (len(hub.downloads(WEIGHTS)), len(hub.downloads("config.json"))) == (3, 1)
    assert engine.chat(QUESTION, **GREEDY)["tokens"] == native_answer(tiny()).tokens


def test_the_hubs_refusals_are_explained(engine, hub):
    hub.publish(MODEL, files_of(tiny()))
    hub.publish("test/onnx", {"model.onnx": b"x"})
    hub.token = "secret"
    hub.spoil("", lambda _: Reply(503), lambda _: Reply(200, b"<html>"), kind="api")
    for name, message in [
        (MODEL, "network: .*status 503"),
        (MODEL, "network: .*did not answer as a model hub does"),
        (MODEL, "not_found: test/tiny does not exist, or needs an access token"),
        (f"{MODEL}@other", "not_found: .*does not have test/tiny@other"),
        ("test/onnx", "unsupported: test/onnx has no safetensors files"),
        ("../../api", "argument: .*is not a model's id"),
    ]:
        with pytest.raises(Refused, match=message):
            engine.load(name, endpoint=hub.url)
    engine.load(MODEL, endpoint=hub.url, token="secret")
    at_storage = [request for request in hub.requests if request.at_storage]
    assert at_storage and not any("authorization" in request.headers for request in at_storage)


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_fetched(engine, hub):
    config = read_config(tiny()) | {"hidden_size": 8192, "intermediate_size": 32768}
    hub.publish(MODEL, files_of(tiny()) | {"config.json": json.dumps(config).encode()})
    message = r"memory: test/tiny is too large for this browser: its weights take 9\.\d+ GB, .* GB"
    with pytest.raises(Refused, match=message):
        engine.load(MODEL, endpoint=hub.url)
    assert hub.downloads(WEIGHTS) == []
    with pytest.raises(Refused, match="memory: .*must fit in 1 MB"):
        engine.load(tiny(), memoryBytes=1_000_000)


def test_the_demo_loads_a_model_and_chats(page, address, hub):
    hub.publish(MODEL, files_of(tiny()))
    page.goto(f"{address}/site/")
    page.get_by_text("More settings").click()
    page.get_by_label("Hub", exact=True).fill(hub.url)
    page.get_by_role("button", name="Load", exact=True).click()
    expect(page.locator(".loader").get_by_role("alert")).to_contain_text("does not exist")
    page.get_by_label("Hugging Face model").fill(MODEL)
    page.get_by_label("Weights").select_option("8")
    page.get_by_role("button", name="Load", exact=True).click()
    expect(page.get_by_text("cpu (simd128, 1 thread)")).to_be_visible()

    page.reload()
    expect(page.get_by_label("Downloaded models")).to_contain_text(MODEL)
    page.set_input_files("input[webkitdirectory]", tiny())
    expect(page.get_by_text("cpu (simd128, 1 thread)")).to_be_visible()
    page.get_by_role("button", name="Settings", exact=True).click()
    page.get_by_label("Temperature").fill("0")
    page.locator("[name=max_tokens]").fill("5")
    page.keyboard.press("Enter")
    page.get_by_label("Message", exact=True).fill(QUESTION)
    page.keyboard.press("Enter")
    expect(page.locator(".answer .figures")).to_contain_text("5 tokens")
