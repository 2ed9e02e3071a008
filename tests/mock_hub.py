"""A Hugging Face hub on loopback, with its file storage on a second port, and faults to order."""

import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

LARGE_FILES = (".safetensors", ".bin", ".gguf", ".onnx")
CORS = {
    "Access-Control-Allow-Origin": "*",
    "Access-Control-Allow-Headers": "authorization",
    "Access-Control-Expose-Headers": "*",
}


def git_hash(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def etag(name, data):
    return hashlib.sha256(data).hexdigest() if name.endswith(LARGE_FILES) else git_hash(data)


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    cut_at: int | None = None  # hang up after this much of the body,
    hold: threading.Event | None = None  # or, with this, wait for it and send the rest


@dataclass
class Request:
    method: str
    kind: str  # "api", "resolve" or "bytes"
    name: str
    headers: dict
    at_storage: bool


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        reply = self.server.hub.answer(self)
        self.send_response(reply.status)
        for name, value in (CORS | {"Content-Length": len(reply.body)} | reply.headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        self.wfile.write(reply.body[: reply.cut_at])
        if reply.hold:
            reply.hold.wait(300)
            self.wfile.write(reply.body[reply.cut_at :])
        elif reply.cut_at is not None:
            self.close_connection = True

    do_HEAD = do_GET

    def do_OPTIONS(self):
        self.send_response(204)
        for name, value in CORS.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64  # a connection beyond it would wait a second or more

    def __init__(self, hub, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.hub = hub
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def handle_error(self, *_):
        pass  # clients hang up on purpose


class MockHub:
    def __init__(self, tls=None):
        self.front, self.storage = Server(self, tls), Server(self)
        self.url = self.front.url
        self.commits = {}  # hash: {name: bytes}
        self.refs = {}  # (model, revision): hash
        self.token = None  # gates every model's files
        self.expired = None  # a token with which every request is refused
        self.has_api = True
        self.gives_sizes = False  # in its listings, if asked
        self.requests = []
        self.faults = {}  # (method, kind, name): functions that each spoil one reply

    def close(self):
        for server in (self.front, self.storage):
            server.shutdown()
            server.server_close()

    def publish(self, model, files, revision="main"):
        commit = git_hash(repr((model, files)).encode())
        self.commits[commit] = files
        self.refs[model, revision] = self.refs[model, commit] = commit
        return commit

    def spoil(self, name, *faults, method="GET", kind="bytes"):
        self.faults.setdefault((method, kind, name), []).extend(faults)

    def downloads(self, name=None):
        found = [r for r in self.requests if (r.method, r.kind) == ("GET", "bytes")]
        return [request for request in found if name in (None, request.name)]

    def answer(self, handler):
        path = urlsplit(handler.path).path
        for model, _ in list(self.refs):  # the hub ignores the letter case of ids
            path = re.sub(f"(?i)/{re.escape(model)}/", f"/{model}/", path, count=1)
        headers = {name.lower(): value for name, value in handler.headers.items()}
        kind, name = "api", ""
        if found := re.fullmatch(r"/bytes/(\w+)/(.+)", path):
            kind, name = "bytes", unquote(found[2])
            reply = self.serve_bytes(found[1], name, headers)
        elif found := re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path):
            kind, name = "resolve", unquote(found[3])
            reply = self.refuse(found[1], found[2]) or self.resolve(*found.groups(), headers)
        elif self.has_api and (found := re.fullmatch(r"/api/models/(.+)/(\w+)/([^/]+)", path)):
            sizes = self.gives_sizes and handler.path.endswith("?blobs=true")
            reply = self.refuse(found[1], found[3]) or self.describe(*found.groups(), sizes)
        else:
            reply = Reply(404)
        if self.expired and headers.get("authorization") == f"Bearer {self.expired}":
            reply = Reply(401, headers={"X-Error-Message": "Invalid credentials"})
        at_storage = handler.server is self.storage
        self.requests.append(Request(handler.command, kind, name, headers, at_storage))
        faults = self.faults.get((handler.command, kind, name))
        return faults.pop(0)(reply) if faults else reply

    def refuse(self, model, revision):
        if not any(known == model for known, _ in self.refs):
            return Reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if (model, unquote(revision)) not in self.refs:
            return Reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        return None

    def describe(self, model, route, revision, with_sizes):
        commit = self.refs[model, unquote(revision)]
        files = self.commits[commit]
        if route == "tree":
            value = [
                {"type": "file", "path": name, "size": len(data), "oid": git_hash(data)}
                for name, data in files.items()
            ]
        else:
            value = {"id": model, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
            for file in value["siblings"] if with_sizes else []:
                file["size"] = len(files[file["rfilename"]])
        return Reply(200, json.dumps(value).encode())

    def resolve(self, model, revision, quoted_name, headers):
        if self.token and headers.get("authorization") != f"Bearer {self.token}":
            return Reply(401, headers={"X-Error-Code": "GatedRepo"})
        commit, name = self.refs[model, unquote(revision)], unquote(quoted_name)
        about = {"X-Repo-Commit": commit}
        if name not in self.commits[commit]:
            return Reply(404, headers=about | {"X-Error-Code": "EntryNotFound"})
        data, place = self.commits[commit][name], f"/bytes/{commit}/{quote(name)}"
        about["X-Linked-Etag"] = f'"{etag(name, data)}"'
        if not name.endswith(LARGE_FILES):
            return Reply(307, b"moved", about | {"Location": place})
        about |= {"Location": self.storage.url + place, "X-Linked-Size": len(data)}
        return Reply(302, b"moved", about)

    def serve_bytes(self, commit, name, headers):
        data = self.commits[commit][name]
        about = {"ETag": '"storage"' if name.endswith(LARGE_FILES) else f'W/"{etag(name, data)}"'}
        about["X-Repo-Commit"] = commit
        if "range" not in headers:
            return Reply(200, data, about)
        start, last = re.fullmatch(r"bytes=(\d+)-(\d*)", headers["range"]).groups()
        start, end = int(start), min(int(last or len(data)) + 1, len(data))
        about["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        return Reply(206, data[start:end], about)
