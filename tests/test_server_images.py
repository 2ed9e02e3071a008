"""Images in each protocol, inline and from hosts that the server may fetch from."""

import contextlib
import io
import itertools
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from mock_hub import Reply, Server
from protocols import MESSAGES, RESPONSES
from seeing import data_url, encoded
from serving import CHAT, serve, until, user
from vision_checkpoints import picture, seeing

OLLAMA = "/api/chat"
PADDING = "." * 16  # so that all before it lies in whole pages
NO_PROXY = {"NO_PROXY": "*", "no_proxy": "*"}
SALTS = itertools.count()


def file_of(seed, kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(picture(96, 64, seed)).save(file, kind)
    return file.getvalue()


ONE, TWO = file_of(1), file_of(2, "JPEG")


class Site:
    """A web server on loopback, which gives the reply that `pages` has for a path."""

    def __init__(self):
        self.server, self.requests = Server(self), []
        self.url, self.pages = self.server.url, {"/one": Reply(200, ONE), "/two": Reply(200, TWO)}

    def answer(self, handler):
        self.requests.append((handler.path, dict(handler.headers)))
        return self.pages.get(handler.path.lower(), Reply(404))


@pytest.fixture(scope="module")
def sites():
    both = Site(), Site()
    yield both
    for each in both:
        each.server.shutdown()
        each.server.server_close()


@pytest.fixture
def site(sites):
    sites[0].requests.clear()
    return sites[0]


@pytest.fixture(scope="module")
def server(sites):
    hosts = ["--allowed-media-domains", f"images.invalid,{sites[0].url.removeprefix('http://')}"]
    flags = [*hosts, "--api-key", "secret", "--device", "cpu", "--threads", 1]
    with serve(seeing("qwen3_vl"), *flags, env=NO_PROXY) as running:
        running.headers = {"Authorization": "Bearer secret"}
        yield running


def parts_of(path, *items):
    """Bytes are an inline image, and text is a URL if it holds a slash."""

    def part(item):
        if isinstance(item, str) and "/" not in item:
            return {"type": "input_text" if path == RESPONSES else "text", "text": item}
        url = item if isinstance(item, str) else data_url(item)
        if path == CHAT:
            return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}
        if path == RESPONSES:
            return {"type": "input_image", "image_url": url}
        if isinstance(item, str):
            return {"type": "image", "source": {"type": "url", "url": url}}
        source = {"type": "base64", "media_type": "image/png", "data": encoded(item)}
        return {"type": "image", "source": source}

    return [part(item) for item in items]


def body_of(path, messages):
    return {"input" if path == RESPONSES else "messages": messages, "max_tokens": 1}


def sizes(server, path, body):
    """The prompt's length, and how much of it was cached."""
    reply = server.post(path, **body, stream=False)
    if path.startswith("/api/"):
        return reply["prompt_eval_count"], reply["prompt_eval_cached_count"]
    usage = reply["usage"]
    if path == CHAT:
        return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
    if path == RESPONSES:
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
    cached = usage["cache_read_input_tokens"]
    return usage["input_tokens"] + cached, cached


def is_same(server, expected, path, messages, **more):
    """Whether they make the prompt of those chat messages, as the cache is keyed on the pixels."""
    salt = {"cache_salt": f"{next(SALTS)}"}
    count, _ = sizes(server, CHAT, body_of(CHAT, expected) | salt)
    return sizes(server, path, body_of(path, messages) | salt | more) == (count, (count - 1) & -16)


def about(path, *items):
    return user(parts_of(path, *items, PADDING))


def refusal(server, path, messages):
    reply = server.ask(path, body_of(path, messages))
    assert reply.status == 400, reply.text
    return reply.data["error"] if path == OLLAMA else reply.data["error"]["message"]


def test_every_protocol_shows_the_same_images(server):
    items = ["a", ONE, "b", TWO]
    expected = about(CHAT, *items)
    assert not is_same(server, expected, CHAT, about(CHAT, "a", ONE, "b", ONE))
    count = server.post("/tokenize", messages=expected)["count"]
    for path, counter in (MESSAGES, "count_tokens"), (RESPONSES, "input_tokens"):
        assert is_same(server, expected, path, about(path, *items))
        counted = server.post(f"{path}/{counter}", **body_of(path, about(path, *items)))
        assert counted["input_tokens"] == count
    assert server.ask("/v1/models").data["data"][0]["sees_images"]


def test_each_of_n_choices_sees_the_image(server):
    def answers(image, **more):
        body = body_of(CHAT, about(CHAT, image)) | {"temperature": 0, "logprobs": True}
        return [choice["logprobs"] for choice in server.post(CHAT, **body, **more)["choices"]]

    assert answers(ONE, n=3, cache_salt="n") == answers(ONE) * 3 != answers(TWO) * 3


def test_ollamas_images_come_before_the_text(server):
    expected, images = about(CHAT, ONE, TWO), [encoded(ONE), encoded(TWO)]
    message = {"role": "user", "content": PADDING, "images": images}
    assert is_same(server, expected, OLLAMA, [message])
    assert is_same(server, expected, "/api/generate", None, prompt=PADDING, images=images)
    assert "vision" in server.post("/api/show", model="any")["capabilities"]


def test_a_result_may_be_an_image(server):
    def chat(image):
        call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": "c", "content": parts_of(CHAT, image, PADDING)}
        return [*user("go"), {"role": "assistant", "tool_calls": [call]}, result]

    expected = chat(ONE)
    assert not is_same(server, expected, CHAT, chat(TWO))
    call = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
    result = {
        "type": "tool_result",
        "tool_use_id": "c",
        "content": parts_of(MESSAGES, ONE, PADDING),
    }
    messages = [*user("go"), {"role": "assistant", "content": [call]}, *user([result])]
    assert is_same(server, expected, MESSAGES, messages)
    call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
    output = parts_of(RESPONSES, ONE, PADDING)
    result = {"type": "function_call_output", "call_id": "c", "output": output}
    assert is_same(server, expected, RESPONSES, [*user("go"), call, result])
    result = {"role": "tool", "tool_call_id": "c", "content": PADDING, "images": [encoded(ONE)]}
    assert is_same(server, expected, OLLAMA, [*chat(ONE)[:2], result])


def test_a_stored_response_keeps_its_images(server):
    body = body_of(RESPONSES, about(RESPONSES, ONE)) | {"guided_choice": ["k"], "max_tokens": 9}
    stored = server.post(RESPONSES, **body)["id"]
    expected = [*about(CHAT, ONE), {"role": "assistant", "content": "k"}, *user("b")]
    assert is_same(server, expected, RESPONSES, user("b"), previous_response_id=stored)


@pytest.mark.parametrize(
    "path, place", [(CHAT, "messages"), (MESSAGES, "messages"), (RESPONSES, "input")]
)
def test_a_bad_image_is_named_where_the_client_put_it(server, path, place):
    messages = [*user("a"), *user(parts_of(path, "b", "c", ONE, b"GIF89a" + bytes(20)))]
    text = refusal(server, path, messages)
    assert text.startswith(f"{place}[1].content[3]") and "GIF" in text
    assert text.endswith("Could not process image") == (path == MESSAGES)


@pytest.mark.slow
def test_a_request_may_hold_a_phones_photos(server):
    padded = TWO + bytes(7_000_000)
    assert is_same(server, about(CHAT, TWO, TWO), CHAT, about(CHAT, padded, padded))


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_images_are_fetched_once_and_without_credentials(server, site, path):
    site.pages["/moved"] = Reply(302, b"moved", {"Location": "two", "Set-Cookie": "a=b"})
    urls = [f"{site.url}/{name}" for name in ("one", "moved", "one")]
    assert is_same(server, about(CHAT, ONE, TWO, ONE), path, about(path, *urls))
    assert sorted(path for path, _ in site.requests) == ["/moved", "/one", "/two"]
    assert all(set(headers) == {"Host", "User-Agent", "Accept"} for _, headers in site.requests)


def test_a_url_may_be_as_it_was_typed(server, site):
    site.pages["/my%20caf%c3%a9.png?s=a%2bb"] = Reply(200, ONE)
    for name in "my café.png", "my%20caf%C3%A9.png":
        url = f"{site.url}/{name}?s=a%2Bb"
        assert is_same(server, about(CHAT, ONE), CHAT, about(CHAT, url))


def test_what_is_not_fetched(server, sites, tmp_path):
    site, other = sites
    (tmp_path / "one.png").write_bytes(ONE)
    site.pages |= {
        "/away": Reply(302, headers={"Location": f"{other.url}/one"}),
        "/file": Reply(302, headers={"Location": f"file://{tmp_path}/one.png"}),
        "/loop": Reply(302, headers={"Location": "/loop"}),
        "/huge": Reply(200, headers={"Content-Length": 64_000_001}),
        "/page": Reply(200, b"<html>"),
    }
    for url, cause in {
        f"{other.url}/one": "--allowed-media-domains",
        f"{site.url}/away": "after a redirect: this server does not fetch from 127.0.0.1",
        f"{site.url}/file": "reads no files",
        f"file://{tmp_path}/one.png": "reads no files",
        f"{tmp_path}/one.png": "reads no files",
        f"{site.url}/one".replace("//", "//me:word@"): "no credentials",
        f"{site.url}/loop": "limit of 5 redirects",
        f"{site.url}/huge": "limit of 64",
        f"{site.url}/{'a' * 16000}": "limit of 16",
        f"{site.url}/absent": "answered 404",
        f"{site.url}/page": "",
    }.items():
        text = refusal(server, RESPONSES, user(parts_of(RESPONSES, "a", url)))
        assert text.startswith("input[0].content[1]") and cause in text, url
    assert not other.requests


def test_too_many_links_are_refused_unfetched_however_old(server, site):
    old = user(parts_of(CHAT, *(f"{site.url}/{n}" for n in range(1025))))
    messages = [*old, {"role": "assistant", "content": "Cats."}, *user("And?")]
    assert "limit of 1024 images" in refusal(server, CHAT, messages) and not site.requests


@pytest.mark.slow
def test_the_limits_on_fetched_bytes(server, site):
    def refused(*names):
        return refusal(server, CHAT, user(parts_of(CHAT, *(f"{site.url}/{n}" for n in names))))

    body = bytes(64_000_001)
    chunks = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    unsized = {"Transfer-Encoding": "chunked", "Content-Length": 1}  # chunks overrule it
    site.pages["/unsized"] = Reply(200, chunks, unsized)
    site.pages |= dict.fromkeys(["/a", "/b", "/c"], Reply(200, body[:43_000_000]))
    for names, place in (["unsized"], 0), ("abc", 0), ("aaa", 2):  # the last is fetched first
        text = refused(*names)
        assert text.startswith(f"messages[0].content[{place}]") and "limit of" in text, names
    site.pages = {path: reply for path, reply in site.pages.items() if len(reply.body) < 1e6}


@pytest.mark.slow
def test_only_so_many_requests_fetch_at_once():
    with contextlib.ExitStack() as stack:
        silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        host = f"127.0.0.1:{silent.getsockname()[1]}"
        flags = ["--allowed-media-domains", host, "--device", "cpu", "--threads", 1]
        server = stack.enter_context(serve(seeing("qwen3_vl"), *flags, env=NO_PROXY))

        def send():
            body = body_of(CHAT, user(parts_of(CHAT, f"http://{host}/one")))
            return stack.enter_context(server.send(CHAT, body))

        for _ in range(256):
            send()
        until(lambda: send() and "error=server_busy" in server.log())


def test_an_old_link_that_has_expired_leaves_a_note(server, site):
    old = user(parts_of(CHAT, f"{site.url}/absent"))
    messages = [*old, {"role": "assistant", "content": "A cat."}, *user("And?")]
    assert "could not be fetched" in server.post("/apply-template", messages=messages)["prompt"]


@pytest.mark.threads
def test_a_slow_host_holds_up_nobody(server, site):
    hold = threading.Event()
    site.pages["/slow"] = Reply(200, ONE, cut_at=10, hold=hold)
    body = body_of(CHAT, user(parts_of(CHAT, f"{site.url}/slow")))
    with ThreadPoolExecutor(8) as pool:
        slow = [pool.submit(server.ask, CHAT, body) for _ in range(8)]
        try:
            until(lambda: len(site.requests) == 8)
            with server.send(CHAT, body):
                until(lambda: len(site.requests) == 9)
            assert is_same(server, about(CHAT, ONE), CHAT, about(CHAT, f"{site.url}/one"))
        finally:
            hold.set()
        assert [each.result().status for each in slow] == [200] * 8
    server.at_rest()
