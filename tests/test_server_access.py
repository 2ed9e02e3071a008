"""Who may use the server. unit/test_server.c has the rules for addresses beyond loopback."""

import re

import pytest

from serving import CHAT, EMBED, TEXT, error_of, serve, small, until, user
from support import INGLE, ROOT, attempt

BODY = {"messages": user("Hi"), "input": "Hi", "tokens": [1], "max_tokens": 1}
RESPONSE = {"input": "Hi", "max_output_tokens": 1}
BODIES = {TEXT: {"prompt": "Hi", "max_tokens": 1}}
BODIES |= dict.fromkeys(["/v1/responses", "/v1/responses/input_tokens"], RESPONSE)
ROUTES = re.findall(r'\{"(GET|POST|DELETE)", "([^"]+)"', (ROOT / "src/server/routes.c").read_text())
ROUTES = [route for route in ROUTES if route[1] not in ("/", "/page/{id}")]  # the page's files
ROUTES = [route for route in ROUTES if not route[1].startswith("/admin/")]  # in test_keys.py
# What an admin gets from a server of one model. Other keys get 403.
MANAGING = {"/api/pull": 409, "/api/delete": 409, "/api/suggestions": 200}
# What anyone who is let in gets. A chat model neither reranks nor transcribes.
LET_IN = {path: 400 if "/rerank" in path or "/audio/" in path else 200 for _, path in ROUTES}
BODIES |= dict.fromkeys(["/api/show", "/api/pull", "/api/delete"], {"model": "a/b"})
PAGE = "http://localhost:3000"
ONE, TWO, OLD, BARE = (f"key-0123456789abcde{n}" for n in range(4))


def call(server, method, path, **headers):
    body = BODIES.get(path, BODY)
    if path == "/v1/responses/{id}":
        stored = server.ask("/v1/responses", RESPONSE, **headers).data
        path = path.format(id=stored.get("id", "none"))
    return server.ask(
        path, body if method == "POST" or path in BODIES else None, method=method, **headers
    )


def is_refused(reply, path, status, code):
    """Anthropic's errors have a type and no code, and Ollama's have neither."""
    if path.startswith("/api/"):
        return (reply.status, type(reply.data["error"])) == (status, str)
    if not path.startswith("/v1/messages"):
        return error_of(reply, status).code == code
    kind = {401: "authentication_error", 403: "permission_error"}[status]
    return (reply.status, reply.data["error"]["type"]) == (status, kind)


@pytest.fixture(scope="module")
def plain():
    with serve(small()) as server:
        yield server


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    keys = tmp_path_factory.mktemp("access") / "keys"
    keys.write_text(f"web  {ONE}\r\n\r\n# batch {OLD}\r\nbatch\t{TWO} \r\n{BARE}", "utf-8-sig")
    flags = ["--api-key-file", keys, "--allow-origin", f"{PAGE}/", "--allow-host", "llm.example"]
    with serve(small(), *flags, env={"INGLE_API_KEY": "key-three"}) as server:
        yield server


def refused_start(*flags):
    """There is no such model, so the server never listens."""
    words = [INGLE, "serve", "--model", ROOT / "tests/absent", "--port", 0, *flags]
    done = attempt(*words)
    assert done.returncode != 0
    return done.stderr


def test_a_web_page_cannot_drive_any_route(plain):
    assert len(ROUTES) > 10
    for route in ROUTES:
        assert call(plain, *route).status == (LET_IN | MANAGING)[route[1]]
        for origin in ("http://other.example", "null", PAGE, "http://127.0.0.1.other.example"):
            reply = call(plain, *route, Origin=origin)
            assert is_refused(reply, route[1], 403, "origin_not_allowed")
            assert "Access-Control-Allow-Origin" not in reply.headers
        rebound = {"Host": "other.example", "Origin": "http://other.example"}
        assert is_refused(call(plain, *route, **rebound), route[1], 403, "host_not_allowed")


def test_host_names(plain):
    for host in ("localhost", "LOCALHOST:1", "127.0.0.1:8000", "[::1]:8000", None):
        assert plain.ask("/v1/models", Host=host).status == 200
    for host in ("localhost.example", "127.0.0.1.example", "localhost:1@example", "[::1]x", ""):
        assert "--allow-host" in error_of(plain.ask("/v1/models", Host=host), 403).message


def test_allowed_origins_and_hosts(guarded):
    asking = {"method": "OPTIONS", "Access_Control_Request_Headers": "authorization"}
    reply = guarded.ask(CHAT, Origin=PAGE, **asking)
    assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (200, PAGE)
    assert reply.headers["Access-Control-Allow-Headers"] == "authorization"
    assert guarded.ask(CHAT, Origin=PAGE + "0", **asking).status == 403
    for key, status in ((ONE, 200), ("wrong", 401)):
        reply = guarded.ask(CHAT, BODY, Origin=PAGE, Host="llm.example:443", X_Api_Key=key)
        assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (status, PAGE)


def test_a_key_guards_every_route_but_health(guarded):
    for method, path in [*ROUTES, ("GET", "/absent"), ("GET", "/health/../metrics")]:
        status = 403 if path in MANAGING else LET_IN.get(path, 404)
        for key in (ONE, TWO, "key-three", BARE):
            for header in ({"Authorization": f"bearer {key}"}, {"X_Api_Key": key}):
                assert call(guarded, method, path, **header).status == status
        for value in (None, ONE, "Bearer ", f"Bearer {ONE[:-1]}", f"Bearer {OLD}", "Bearer web"):
            reply = call(guarded, method, path, Authorization=value)
            if path in ("/health", "/healthz"):
                assert reply.status == 200
            else:
                assert is_refused(reply, path, 401, "invalid_api_key")
                assert reply.headers["WWW-Authenticate"] == "Bearer"
    until(lambda: all(f" key={name}" in guarded.log() for name in ("web", "batch", "default")))
    assert "key-" not in guarded.log()


def test_keys_do_not_share_cached_prefixes(guarded):
    def cached(key):
        reply = guarded.ask(TEXT, {"prompt": [7] * 100, "max_tokens": 1}, X_Api_Key=key)
        return reply.data["usage"]["prompt_tokens_details"]["cached_tokens"]

    ids = {"input": [7] * 100, "model_token_ids": True}
    assert guarded.ask(EMBED, ids, X_Api_Key=BARE).status == 200
    assert [cached(key) for key in (ONE, TWO, "key-three") * 2] == [0] * 3 + [96] * 3
    assert cached(BARE) == 96


def test_beyond_loopback_takes_a_key_or_no_auth():
    assert "--no-auth" in refused_start("--host", "0.0.0.0")
    for consent in (["--no-auth"], ["--api-key", "k"]):
        assert "absent" in refused_start("--host", "0.0.0.0", *consent)
    assert "cannot go with a key" in refused_start("--no-auth", "--api-key", "k")


def test_bad_flags_stop_the_start(plain):
    assert "--api-key" in refused_start("--api-key", "")
    assert "--allow-origin" in refused_start("--allow-origin", "localhost:3000")
    assert "choose another --port" in refused_start("--port", plain.port)
