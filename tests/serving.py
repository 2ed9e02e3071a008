"""`ingle serve` on a free loopback port, and plain HTTP to it."""

import contextlib
import http.client
import json
import os
import re
import resource
import socket
import subprocess
import tempfile
import time
from collections import defaultdict
from types import SimpleNamespace

from prometheus_client.parser import text_string_to_metric_families

from checkpoints import tiny
from support import INGLE

CHAT, TEXT, EMBED = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
RUNNING, WAITING = "vllm:num_requests_running", "vllm:num_requests_waiting"
PATIENCE = 600  # seconds, for what must happen in the end, even under ThreadSanitizer
# With the model `small` on `--device reference`, this takes many minutes.
ENDLESS = {"prompt": [1], "max_tokens": 65000, "ignore_eos": True}

os.environ.pop("INGLE_API_KEY", None)  # the developer's own


def small():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    return tiny(**sizes, **heads, max_position_embeddings=65536)


def user(content):
    return [{"role": "user", "content": content}]


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def message(path, body=None, method=None, **headers):
    """A request's bytes. A header of None is left out."""
    data = body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
    headers = {"Host": "127.0.0.1", "Content_Length": len(data)} | headers
    lines = [f"{method or ('GET' if body is None else 'POST')} {path} HTTP/1.1"]
    lines += [f"{name.replace('_', '-')}: {v}" for name, v in headers.items() if v is not None]
    return "\r\n".join([*lines, "", ""]).encode() + data


def begin_reply(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply


def read_reply(connection):
    with begin_reply(connection) as reply:
        text = reply.read().decode()
    data = json.loads(text) if reply.headers["Content-Type"] == "application/json" else None
    return SimpleNamespace(status=reply.status, headers=reply.headers, text=text, data=data)


def error_of(reply, status):
    assert reply.status == status, reply.text
    assert list(reply.data) == ["error"]
    assert list(reply.data["error"]) == ["message", "type", "param", "code"]
    return SimpleNamespace(**reply.data["error"])


def chunks_of(text):
    """The JSON of each event of a whole stream."""
    *events, done, rest = (part for part in text.split("\n\n") if part != ": keep-alive")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: ") and len(event.splitlines()) == 1 for event in events)
    return [json.loads(event.removeprefix("data: ")) for event in events]


class Server:
    def __init__(self, process, log_file):
        self.process, self.log_file, self.headers = process, log_file, {}
        self.port = int(until(self.announcement)[1])
        self.url = f"http://127.0.0.1:{self.port}"

    def announcement(self):
        assert self.process.poll() is None, self.log()
        return re.search(r"listening on http://127\.0\.0\.1:(\d+)/", self.log())

    def log(self):
        file = self.log_file.fileno()
        return os.pread(file, os.fstat(file).st_size, 0).decode()

    def connect(self, data=b"", window=None):
        connection = socket.socket()
        connection.settimeout(PATIENCE)
        if window:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, window)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(data)
        return connection

    def send(self, path, body=None, **headers):
        return self.connect(message(path, body, **self.headers | headers))

    def ask(self, path, body=None, **headers):
        with self.send(path, body, **headers) as connection:
            return read_reply(connection)

    def post(self, path, **body):
        reply = self.ask(path, body)
        assert reply.status == 200, reply.text
        return reply.data

    def stream(self, path, **body):
        reply = self.ask(path, body | {"stream": True})
        assert reply.status == 200, reply.text
        assert reply.headers["Content-Type"].startswith("text/event-stream")
        return chunks_of(reply.text)

    def refusal(self, path, **body):
        return error_of(self.ask(path, body), 400)

    def samples(self):
        families = text_string_to_metric_families(self.ask("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metrics(self):
        """Sums by name, and for requests by status too."""
        sums = defaultdict(float)
        for sample in self.samples():
            sums[sample.name] += sample.value
            if "status" in sample.labels:
                sums[int(sample.labels["status"])] += sample.value
        return sums

    def when(self, condition):
        """The first metrics that meet the condition."""
        return until(lambda: condition(now := self.metrics()) and now)

    def at_rest(self):
        """The metrics once no request is left, and every page has come back."""
        now = self.when(lambda now: now[RUNNING] + now[WAITING] == 0)
        assert now["ingle_cache_pages_used"] == now["vllm:kv_cache_usage_perc"] == 0
        assert now["ingle_window_pages_used"] == 0
        pages = now["ingle_cache_pages_free"] + now["ingle_cache_pages_cached"]
        assert pages == now["ingle_cache_pages"] > 0
        return now


@contextlib.contextmanager
def serve(model, *flags, env=None, open_files=None):
    """It must end cleanly, so that the sanitizers have their say. No model means all of them."""

    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))

    named = ["--model", model] if model else []
    command = [str(word) for word in (INGLE, "serve", *named, "--port", 0, *flags)]
    settings = {"env": os.environ | (env or {})}
    settings |= {"preexec_fn": limit_files} if open_files else {}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stderr=log, **settings) as process,
    ):
        try:
            server = Server(process, log)
            yield server
            if process.poll() is None:
                process.terminate()
                assert process.wait(PATIENCE) == 0
        finally:
            process.kill()
            text = os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0).decode()
            assert "Sanitizer" not in text and "runtime error:" not in text, text[-20000:]
