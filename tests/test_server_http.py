"""HTTP itself: the forms that a request may take, half-closes, and a crowd of connections."""

import contextlib
import json
import re
import signal
import socket

import h11
import pytest

from serving import (
    ENDLESS,
    RUNNING,
    TEXT,
    WAITING,
    begin_reply,
    chunks_of,
    error_of,
    message,
    read_reply,
    serve,
    small,
    until,
)

pytestmark = pytest.mark.threads

KEY = {"X_Api_Key": "sesame"}
BODY = b'{"prompt":"abc"}'
POST = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\n"
SIZED = b"Content-Length: 16\r\n\r\n" + BODY
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"


@pytest.fixture(scope="module")
def server():
    with serve(small(), "--device", "reference", "--max-num-seqs", 1) as server:
        yield server


def replies_to_the_end(connection):
    """As h11, which is strict, reads them."""
    with connection.makefile("rb") as file:
        data = file.read()
    replies = []
    while data:
        client = h11.Connection(h11.CLIENT)
        client.send(h11.Request(method="GET", target="/", headers=[("Host", "a")]))
        client.receive_data(data)
        client.receive_data(b"")
        head, *parts = iter(client.next_event, h11.EndOfMessage())
        replies.append((head.status_code, b"".join(part.data for part in parts).decode()))
        data = client.trailing_data[0]
    return replies


FORMS = {
    "extensions": CHUNKED
    + b'A ; a = "b;c"\r\n%s\r\n06;d\r\n%s\r\n0;e\r\n\r\n' % (BODY[:10], BODY[10:]),
    "trailers": CHUNKED + b"10\r\n%s\r\n000\r\nOrigin: null\r\nContent-Length: 1\r\n\r\n" % BODY,
    "case": POST + b"transfer-ENCODING:\tChunked \r\n\r\n10\r\n%s\r\n0\r\n\r\n" % BODY,
    "empty lines": b"\r\n\r\n" + POST + SIZED + b"\r\n",
    "bare LF": (POST + SIZED).replace(b"\r", b""),
    "absolute": b"POST HTTP://localhost:1/tokenize?a=[b]|c HTTP/1.1\r\nHost: proxy\r\n" + SIZED,
    "folded": POST + b"Accept: a,\r\n b\r\nEmpty:\r\n" + SIZED,
    "upgrade": POST + b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n" + SIZED,
    "old": b"POST /tokenize HTTP/1.0\r\nConnection: Keep-Alive\r\nExpect: 100-continue\r\n" + SIZED,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_request_is_answered(server, form):
    with server.connect(FORMS[form] * 2) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in FORMS[form]:
            connection.send(bytes([byte]))
        connection.shutdown(socket.SHUT_WR)
        replies = replies_to_the_end(connection)
    assert [(status, json.loads(text).get("count")) for status, text in replies] == [(200, 3)] * 3


@pytest.mark.parametrize(
    "data, cause",
    [
        (POST + b"Content-Length : 16\r\n\r\n", "a header is not"),
        (POST + b"Content-Length: +16\r\n\r\n", "not a number"),
        (POST + b"Content-Length: 1\r\n" + SIZED, "twice"),
        (POST + b"Host: other\r\n" + SIZED, "two Host"),
        (POST + b"Origin: a\rb\r\n" + SIZED, "lone CR"),
        (POST + b"Transfer-Encoding: gzip, chunked\r\n\r\n", "Transfer-Encoding"),
        (POST + b"Content-Encoding: GZIP\r\n" + SIZED, "compressed"),
        (CHUNKED + b"0x10\r\n", "its size"),
        (CHUNKED + b"1;a\nb\r\n", "its size"),
        (CHUNKED + b"1\r\nab\r\n", "does not end"),
        (CHUNKED + b"0\r\n" + b"A: b\r\n" * 11000, "trailers are over the limit"),
        (POST + SIZED[:-1], "stopped sending"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_request_is_told_why(server, data, cause):
    with server.connect(data) as connection:
        connection.shutdown(socket.SHUT_WR)
        [(status, text)] = replies_to_the_end(connection)
    assert status == 400 and cause in json.loads(text)["error"]["message"]


def test_a_long_pipeline(server):
    data = b"".join(message("/tokenize", {"prompt": "a" * (n % 7)}) for n in range(500))
    with server.connect(data) as connection:
        connection.shutdown(socket.SHUT_WR)
        counts = [json.loads(text)["count"] for _, text in replies_to_the_end(connection)]
    assert counts == [n % 7 for n in range(500)]


def test_continue_comes_only_to_a_request_that_is_let_in(server):
    head = POST + b"Expect: 100-Continue\r\nContent-Length: 16\r\n"
    with server.connect(head + b"\r\n") as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(BODY)
        assert read_reply(connection).data["count"] == 3
    with server.connect(head + b"Origin: null\r\n\r\n") as connection:
        assert connection.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 403"


def test_an_early_refusal_has_the_shape_of_its_route(server):
    reply = server.ask("/v1/messages", b"", Content_Length=10**30)
    assert (reply.status, reply.data["error"]["type"]) == (413, "request_too_large")
    assert reply.data["type"] == "error"
    until(lambda: f"POST /v1/messages 413 id={reply.headers['Request-Id']}" in server.log())


def versioned(request, version):
    return message(TEXT, request).replace(b"HTTP/1.1", version, 1)


@pytest.mark.parametrize("version", [b"HTTP/1.1", b"HTTP/1.0"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_half_close_is_answered_after_a_wait(server, version, stream):
    request = ENDLESS | {"max_tokens": 5, "temperature": 0}
    expected = server.post(TEXT, **request)["choices"][0]["text"]
    with server.send(TEXT, ENDLESS) as blocker:
        server.when(lambda now: now[RUNNING] == 1)
        with server.connect(versioned(request | {"stream": stream}, version)) as connection:
            connection.shutdown(socket.SHUT_WR)
            probed = rb"\r\n\r\n." if stream else rb"HTTP/"
            until(lambda: re.search(probed, connection.recv(4096, socket.MSG_PEEK)))
            blocker.close()
            [(status, text)] = replies_to_the_end(connection)
    parts = chunks_of(text) if stream else [json.loads(text)]
    assert (status, "".join(part["choices"][0]["text"] for part in parts)) == (200, expected)


@pytest.mark.parametrize("version", [b"HTTP/1.1", b"HTTP/1.0"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("half_first", [False, True])
def test_a_hang_up_is_noticed_while_nothing_is_sent(server, version, stream, half_first):
    with server.send(TEXT, ENDLESS):
        server.when(lambda now: now[RUNNING] == 1)
        with server.connect(versioned(ENDLESS | {"stream": stream}, version)) as connection:
            server.when(lambda now: now[WAITING] == 1)
            if stream:
                connection.recv(4096)  # to close with the headers unread would send a reset
            if half_first:
                connection.shutdown(socket.SHUT_WR)
                assert connection.recv(4096)
        server.when(lambda now: (now[RUNNING], now[WAITING]) == (1, 0))
    server.at_rest()


@pytest.mark.parametrize("route", ["POST /tokenize", "GET /health", "OPTIONS /tokenize"])
def test_uploads_without_a_key_hold_no_memory(route):
    method, path = route.split()
    origin = "http://localhost" if method == "OPTIONS" else None
    flags = ["--api-key", "sesame", "--max-body-size", "200kB"]
    upload = message(path, b" " * 200_000, method, Host="localhost", Origin=origin)[:-1]
    with serve(small(), *flags) as server, contextlib.ExitStack() as stack:
        for connection in [stack.enter_context(server.connect(upload)) for _ in range(40)]:
            assert read_reply(connection).status == (401 if method == "POST" else 200)
        assert server.ask("/tokenize", BODY.ljust(200_000), **KEY).status == 200


def test_clients_without_a_key_hold_no_connections():
    upload = message("/tokenize", BODY, **KEY)
    unread = message("/") * 1000
    with (
        serve(small(), "--api-key", "sesame", open_files=64 + 4) as server,
        server.connect(upload[:-1]) as slow,
        contextlib.ExitStack() as stack,
    ):
        for data in (b"", b"POST /tok", message("/tokenize", BODY)[:-1], unread) * 4:
            stack.enter_context(server.connect(data, window=4096))
        assert server.ask("/tokenize", BODY, **KEY).status == 200
        slow.sendall(upload[-1:])
        assert read_reply(slow).status == 200


def test_a_stalled_upload_gives_way_with_a_status():
    head = POST + b"Expect: 100-continue\r\n" + SIZED.removesuffix(BODY)
    with serve(small(), open_files=64 + 1) as server, server.connect(head) as stalled:
        assert b" 100 " in stalled.recv(100)
        until(lambda: server.ask("/health").status == 200)
        assert error_of(read_reply(stalled), 503).code == "too_many_connections"


def test_each_request_of_a_burst_gets_a_status_and_a_line():
    with serve(small(), "--device", "reference", open_files=64 + 8) as server:
        with contextlib.ExitStack() as stack:
            server.process.send_signal(signal.SIGSTOP)
            request = ENDLESS | {"stream": True}
            burst = [stack.enter_context(server.send(TEXT, request)) for _ in range(100)]
            server.process.send_signal(signal.SIGCONT)
            replies = [stack.enter_context(begin_reply(connection)) for connection in burst]
        assert sorted(reply.status for reply in replies) == [200] * 8 + [503] * 92
        until(lambda: all(reply.headers["X-Request-Id"] in server.log() for reply in replies))


@pytest.mark.parametrize(
    "path, hint",
    [
        ("/v1/audio/speech", ""),
        ("/v1/threads/1/messages", ""),
        ("/v1/messages/batches", ""),
        ("/v1/", ""),
        ("/favicon.ico", ""),
        ("/v1/tokenize", ", but /tokenize"),
        ("/chat/completions", ", but /v1/chat/completions; OpenAI .* ends in /v1.*"),
        ("/api/v1/models", ", but /v1/models; OpenAI .*"),
        ("/v1/chat/completions/chat/completions", ", but /v1/.*; OpenAI .*"),
        ("/v1/v1/messages", ", but /v1/messages; Anthropic.* without /v1"),
    ],
)
def test_a_404_blames_the_base_url_only_if_that_is_wrong(server, path, hint):
    reply = server.ask(path, {}, Anthropic_Version="2023-06-01" if "mess" in path else None)
    assert reply.status == 404
    assert re.fullmatch(f"there is no route {path}{hint}", reply.data["error"]["message"])
