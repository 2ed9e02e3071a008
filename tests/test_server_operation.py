"""The server's limits, how it stops, its log and its metrics."""

import contextlib
import json
import re
import signal
import subprocess

import pytest

from serving import (
    CHAT,
    ENDLESS,
    PATIENCE,
    RUNNING,
    TEXT,
    WAITING,
    Server,
    begin_reply,
    chunks_of,
    error_of,
    message,
    read_reply,
    serve,
    small,
    until,
    user,
)
from support import INGLE

pytestmark = pytest.mark.threads

SLOW = ["--device", "reference"]
ONE_A_STEP = ["--no-speculation"]
NAME = 'a "b"\\\n# c'


@pytest.fixture(scope="module")
def server():
    with serve(small(), *SLOW, *ONE_A_STEP, "--served-model-name", NAME) as server:
        yield server


def exchange(server, data):
    with server.connect(data) as connection:
        return read_reply(connection)


def padded(size):
    return json.dumps({"prompt": "Hi"}).encode().ljust(size)


# ---- Limits


def test_body_size():
    with serve(small(), "--max-body-size", "200kB") as server:
        assert server.ask("/tokenize", padded(200_000)).status == 200
        chunked = {"Content_Length": None, "Transfer_Encoding": "chunked"}
        chunk = b"186a0\r\n" + b" " * 100_000 + b"\r\n"
        for body, headers in (
            (padded(200_001), {}),
            (padded(20_000_000), {}),  # the reply reaches a client that is still sending
            (b"", {"Content_Length": 10**12}),
            (b"", {"Content_Length": 200_001, "Expect": "100-continue"}),
            (chunk * 3, chunked),
        ):
            error = error_of(server.ask("/tokenize", body, **headers), 413)
            assert "--max-body-size" in error.message
        body = chunk + b'e\r\n{"prompt":"a"}\r\n0\r\n\r\n'
        assert server.ask("/tokenize", body, **chunked, Expect="100-continue").data["count"] == 1


def test_bodies_under_way_are_bounded_together():
    with serve(small(), "--max-body-size", "200kB") as server, contextlib.ExitStack() as stack:
        for _ in range(40):
            stack.enter_context(server.connect(message("/tokenize", padded(200_000))[:-1]))
        server.when(lambda now: now[429] >= 8)
        assert server.post("/tokenize", prompt="Hi")["count"] == 2
        stack.close()
        until(lambda: server.ask("/tokenize", padded(200_000)).status == 200)


def test_json_nesting_and_size(server):
    def ask(value):
        return server.ask("/tokenize", b'{"prompt":"a","x":' + value + b"}")

    assert ask(b"[" * 63 + b"]" * 63).status == 200
    for depth in (64, 100_000):
        assert "64" in error_of(ask(b"[" * depth + b"]" * depth), 400).message
    for items in (b"0," * 2_000_000, b"{}," * 200_000):
        assert error_of(ask(b"[" + items + b"0]"), 413).code == "request_too_large"


@pytest.mark.parametrize(
    "data",
    [
        b"hello\r\n\r\n",
        b"\x16\x03\x01\x02\x00\x01\n",
        message("/health", method="BREW"),
        message("/health", Long="x" * 70_000),
        message("/tokenize", b"", Content_Length=-1),
        message("/tokenize", b"0\r\n\r\n", Transfer_Encoding="chunked"),
        message("/tokenize", b"{}", Transfer_Encoding="gzip"),
    ],
    ids=lambda data: ascii(data[:12] + data[-24:]),
)
def test_bad_http_gets_an_error_in_json(server, data):
    assert error_of(exchange(server, data), 400).code == "invalid_http"


def test_a_connection_carries_many_requests(server):
    counted = [message("/tokenize", {"prompt": "a" * count}) for count in (1, 2, 3)]
    streamed = message(TEXT, {"prompt": "a", "stream": True})
    last = message("/health", Connection="close")
    data = b"".join([counted[0], streamed, message("/metrics", method="HEAD"), *counted[1:], last])
    with server.connect(data) as connection, connection.makefile("rb") as file:
        text = file.read().decode()
    assert re.findall(r'"count":(\d)', text) == ["1", "2", "3"]
    assert text.count("HTTP/1.1 200") == 6 and "[DONE]" in text and "# HELP" not in text


def test_a_full_queue_is_a_429():
    with serve(small(), *SLOW, "--max-num-seqs", 1, "--max-queue", 2) as server:
        with contextlib.ExitStack() as stack:
            for waiting in range(3):
                stack.enter_context(server.send(TEXT, ENDLESS))
                server.when(lambda now, count=waiting: (now[RUNNING], now[WAITING]) == (1, count))
            reply = server.ask(TEXT, {"prompt": "Hi", "stream": True})
            assert (error_of(reply, 429).code, reply.headers["Retry-After"]) == ("queue_full", "1")
            assert server.ask("/health").status == 200
        server.at_rest()
        server.post(TEXT, prompt="Hi")


def test_idle_connections_are_closed():
    with serve(small(), "--idle-timeout", 1) as server:
        with server.connect() as silent, server.send("/health") as used:
            assert read_reply(used).status == 200
            assert error_of(exchange(server, b"GET /hea"), 408).code == "request_timeout"
            assert silent.recv(1) == used.recv(1) == b""
        request = {"messages": user("Hi"), "ignore_eos": True, "stream": True, "n": 8}
        request |= {"logprobs": True, "top_logprobs": 20}
        with server.connect(message(CHAT, request), window=4096):
            server.when(lambda now: now[499] == 1)
            server.at_rest()


def test_the_number_of_connections():
    with serve(small(), *SLOW, open_files=64 + 4) as server, contextlib.ExitStack() as stack:
        idle = [stack.enter_context(server.connect()) for _ in range(20)]
        assert server.ask("/health").status == 200
        assert [connection.recv(1) for connection in idle[:17]] == [b""] * 17
        for _ in range(4):
            busy = stack.enter_context(server.send(TEXT, ENDLESS | {"stream": True}))
            assert stack.enter_context(begin_reply(busy)).status == 200
        assert error_of(server.ask("/health"), 503).code == "too_many_connections"


# ---- Stopping


def test_sigterm_lets_requests_finish():
    request = ENDLESS | {"max_tokens": 50}
    with (
        serve(small(), *SLOW, "--max-num-seqs", 1) as server,
        server.connect() as idle,
        server.send(TEXT, ENDLESS) as blocker,
    ):
        server.when(lambda now: now[RUNNING] == 1)
        with (
            server.send(TEXT, request | {"stream": True}) as one,
            server.send(TEXT, request) as two,
        ):
            server.when(lambda now: now[WAITING] == 2)
            server.process.terminate()
            assert idle.recv(1) == b""
            with pytest.raises(ConnectionRefusedError):
                server.connect()
            blocker.close()
            assert chunks_of(read_reply(one).text)[-1]["timings"]["predicted_n"] == 50
            assert read_reply(two).data["usage"]["completion_tokens"] == 50
            assert server.process.wait(PATIENCE) == 0


@pytest.mark.parametrize("seconds, signals", [(0.2, 1), (1000, 2)])
def test_a_deadline_or_a_second_signal_ends_requests(seconds, signals):
    with (
        serve(small(), *SLOW, "--drain-timeout", seconds) as server,
        server.send(TEXT, ENDLESS | {"stream": True}) as streamed,
        server.send(TEXT, ENDLESS) as whole,
    ):
        server.when(lambda now: now[RUNNING] == 2)
        for _ in range(signals):
            server.process.send_signal(signal.SIGINT)
            until(lambda: "stopping" in server.log())
        assert chunks_of(read_reply(streamed).text)[-1]["error"]["code"] == "shutting_down"
        assert error_of(read_reply(whole), 503).code == "shutting_down"
        assert server.process.wait(PATIENCE) == 0


# ---- The log and the metrics


@pytest.mark.parametrize("level", ["info", "debug"])
def test_the_log_has_a_line_for_each_request_and_none_of_its_text(level):
    with serve(small(), *SLOW, *ONE_A_STEP, "--log-level", level) as server:
        replies = [
            server.ask(CHAT, {"messages": user("private"), "max_tokens": 3, "ignore_eos": True}),
            server.ask(CHAT, {"messages": [{"role": "private", "content": 1}]}),
            server.ask("/private?private"),
            server.ask("/v1/models/private", Host="private"),
        ]
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        lines = server.log().splitlines()[2:-1]
    assert "private" not in "".join(lines)
    requests = [line for line in lines if " step " not in line]
    assert len(lines) - len(requests) == (3 if level == "debug" else 0)
    for line, reply in zip(requests, replies, strict=True):
        assert f" {reply.status} id={reply.headers['X-Request-Id']} " in line
    assert re.search(f"POST {CHAT} .* prompt=26 cached=0 generated=3$", requests[0])


def test_a_log_that_nobody_reads_holds_up_nothing():
    class Piped(Server):
        def log(self):
            return self.process.stderr.readline().decode()

    command = [INGLE, "serve", small(), *SLOW, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        try:
            server = Piped(process, None)
            for _ in range(1500):  # twice what a pipe holds
                assert server.ask("/health").status == 200
            process.terminate()
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()


def test_metrics(server):
    before = server.at_rest()
    for _ in range(2):
        server.post(TEXT, prompt=[9] * 40, max_tokens=5, ignore_eos=True)
    after = server.at_rest()
    expected = {
        "ingle_prompt_tokens_total": 80,
        "ingle_cached_tokens_total": 32,
        "ingle_generated_tokens_total": 10,
        "ingle_steps_total": 10,
        "ingle_cache_pages_cached": 2,
        "ingle_first_token_seconds_count": 2,
        "ingle_between_tokens_seconds_count": 8,
        "ingle_request_seconds_count": 2,
    }
    assert {name: after[name] - before[name] for name in expected} == expected
    samples = server.samples()
    buckets = [s.value for s in samples if s.name == "ingle_between_tokens_seconds_bucket"]
    assert buckets == sorted(buckets) and buckets[-1] == after["ingle_between_tokens_seconds_count"]
    assert {s.labels["model_name"] for s in samples if s.name != "ingle_requests_total"} == {NAME}
    [cache] = (s.labels for s in samples if s.name == "vllm:cache_config_info")
    assert (cache["block_size"], int(cache["num_gpu_blocks"])) == ("16", after["ingle_cache_pages"])
    with server.send(TEXT, ENDLESS):
        now = server.when(lambda now: now[RUNNING] == 1)
    share = now["ingle_cache_pages_used"] / now["ingle_cache_pages"]
    assert now["vllm:kv_cache_usage_perc"] == pytest.approx(share) and share > 0
