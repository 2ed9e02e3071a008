"""A key's limits: on requests, on tokens, and on models."""

from itertools import islice

import pytest

from serving import CHAT, EMBED, TEXT, begin_reply, error_of, message, small, until, user
from support import INGLE, output
from teams import DAY, SHORT, START, Team, ask, bearer

TALK = {"model": "base", "messages": user("Hi"), "max_tokens": 2}
FEW = {"model": "base", "options": {"num_predict": 2}}
USES = {
    TEXT: SHORT | {"n": 2},
    CHAT: TALK | {"stream": True},
    EMBED: {"input": ["Hi", "there"]},
    "/v1/messages": TALK,
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    "/api/chat": FEW | {"messages": user("Hi")},
    "/api/generate": FEW | {"prompt": "Hi", "stream": False},
    "/api/embed": {"model": "base", "input": "Hi"},
    "/api/embeddings": {"model": "base", "prompt": "Hi"},
}
# More than the sockets hold, so that a stream which is not read never ends.
ENDLESS = SHORT | {"max_tokens": 65000, "stream": True, "logprobs": 20}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    team = Team(tmp_path_factory.mktemp("quotas"))
    with team.serve() as server:
        server.team, server.root = team, team.create("root", "--admin")
        yield server


@pytest.fixture
def server(running):
    running.team.set_time(START)
    return running


def usage(server, name):
    [row] = ask(server, server.root, f"/admin/usage?key={name}", None).data["data"]
    return row


def limits(reply, unit):
    parts = ("limit", "remaining", "reset")
    return " ".join(reply.headers[f"x-ratelimit-{part}-{unit}"] for part in parts)


def at(server, seconds, key):
    """The status, and how long the reply says to wait."""
    server.team.set_time(START + seconds)
    reply = ask(server, key)
    return reply.status, int(reply.headers.get("Retry-After", 0))


@pytest.mark.threads
def test_requests_a_minute(server):
    key = server.team.create("rpm", "--requests-per-minute", 2)
    assert limits(ask(server, key), "requests") == "2 1 1m0s"
    assert ask(server, key, "/v1/models", None).status == 200
    replies = [at(server, seconds, key) for seconds in (20, 21, 59, 60, 61, 80)]
    assert replies == [(200, 0), (429, 39), (429, 1), (200, 0), (429, 19), (200, 0)]
    reply = ask(server, key)
    assert error_of(reply, 429).code == "rate_limit_exceeded"
    assert limits(reply, "requests") == "2 0 1m0s" and "x-should-retry" not in reply.headers
    assert usage(server, "rpm")["requests"] == 4


def test_counting_takes_no_quota(server):
    """The page counts a long chat several times for each message, and agents do too."""
    key = server.team.create("counter", "--requests-per-minute", 1, "--tokens-per-day", 1)
    counts = {
        "/tokenize": {"messages": user("Hi")},
        "/detokenize": {"tokens": [1]},
        "/apply-template": {"messages": user("Hi")},
        "/v1/messages/count_tokens": {"model": "base", "messages": user("Hi")},
        "/v1/responses/input_tokens": {"input": "Hi"},
    }
    for expected in (200, 429):
        assert {ask(server, key, *it).status for it in counts.items()} == {200}
        assert ask(server, key).status == expected
    assert [usage(server, "counter")[it] for it in ("requests", "total_tokens")] == [1, 10]


def test_a_request_is_admitted_on_any_quota_and_charged_in_full(server):
    key = server.team.create("tpm", "--tokens-per-minute", 11, "--tokens-per-day", 1000)
    assert at(server, 0, key) == (200, 0)
    server.team.set_time(START + 15)
    reply = ask(server, key)
    assert (limits(reply, "tokens"), reply.data["usage"]["total_tokens"]) == ("11 1 45s", 10)
    assert [at(server, seconds, key) for seconds in (16, 60)] == [(429, 44), (200, 0)]
    assert usage(server, "tpm")["total_tokens"] == 30


def test_days_and_months(server):
    """It starts at noon, on the last day but one of January."""
    key = server.team.create("daily", "--tokens-per-day", 10, "--tokens-per-month", 20)
    half = DAY // 2
    assert [at(server, it, key) for it in (0, 1, half - 1)] == [(200, 0), (429, half - 1), (429, 1)]
    assert at(server, half, key) == (200, 0)
    server.team.run("set", "daily", "--tokens-per-day", "none")
    reply = ask(server, key)
    error = error_of(reply, 429)
    assert error.code == "insufficient_quota" and "2030-02-01T00:00:00Z" in error.message
    assert (limits(reply, "tokens"), reply.headers["Retry-After"]) == ("20 0 24h0m0s", str(DAY))
    february = [at(server, half + DAY, key) for _ in range(3)]
    assert february == [(200, 0), (200, 0), (429, 28 * DAY)]
    days = {"2030-01-30": 10, "2030-01-31": 10, "2030-02-01": 20}
    until(
        lambda: {it["day"]: it["total_tokens"] for it in server.team.run("usage", "daily")} == days
    )
    assert server.team.text("usage").split("daily")[1].split()[1:6] == ["4", "28", "0", "12", "40"]


@pytest.mark.parametrize("path", USES)
def test_every_route_charges_what_the_engine_ran(server, path, monkeypatch):
    name = path.replace("/", "_")
    key = server.team.create(name, "--tokens-per-month", 1)
    counted = ["ingle_prompt_tokens_total", "ingle_generated_tokens_total"]
    with monkeypatch.context() as patch:
        patch.setattr(server, "headers", {"X_Api_Key": server.root})
        before = server.at_rest()
        assert ask(server, key, path, USES[path]).status == 200
        used = usage(server, name)
        charged = [used["prompt_tokens"] * USES[path].get("n", 1), used["generated_tokens"]]
        server.when(lambda now: [now[it] - before[it] for it in counted] == charged)
    assert used["prompt_tokens"] > 0
    refusal = ask(server, key, path, USES[path])
    assert (refusal.status, refusal.headers["Retry-After"]) == (429, str(DAY * 3 // 2))
    assert isinstance(refusal.data["error"], str) == path.startswith("/api/")


@pytest.mark.threads
def test_a_stream_is_charged_as_it_goes_and_frees_its_place_on_hanging_up(server):
    key = server.team.create("leaver", "--max-concurrent", 1)
    request = message(TEXT, ENDLESS, **bearer(key))
    with server.connect(request, window=1024) as line, begin_reply(line) as reply:
        assert len(list(islice((it for it in reply if it.startswith(b"data:")), 20))) == 20
        assert usage(server, "leaver")["generated_tokens"] >= 20
        assert "requests at once" in error_of(ask(server, key), 429).message
        assert ask(server, key, "/tokenize", {"prompt": "Hi"}).status == 429
        stream = reply.headers["X-Request-Id"]
    entry = until(lambda: [it for it in server.log().split("\n")[:-1] if stream in it])[0]
    used = usage(server, "leaver")
    assert " 499 " in entry and entry.endswith(
        f"prompt=7 cached=0 generated={used['generated_tokens']}"
    )
    assert [ask(server, key).status for _ in range(2)] == [200, 200]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai", "anthropic"])
def test_the_sdks_wait_for_a_minute_but_not_for_a_day(server, name, monkeypatch):
    sdk = __import__(name)
    key = server.team.create(name, "--requests-per-minute", 1, "--tokens-per-day", 1000)
    if name == "openai":
        create = sdk.OpenAI(
            base_url=f"{server.url}/v1", api_key=key, timeout=None
        ).chat.completions.create
        expected = {"x-ratelimit-remaining-tokens": "0", "x-ratelimit-limit-requests": "1"}
    else:
        create = sdk.Anthropic(base_url=server.url, api_key=key, timeout=None).messages.create
        expected = {"anthropic-ratelimit-tokens-reset": "2030-01-31T00:00:00Z"}
    waits = []

    def sleep(seconds):
        waits.append(seconds)
        server.team.set_time(START + 18 + round(seconds))

    create(**TALK)
    server.team.set_time(START + 18)
    with monkeypatch.context() as patch:
        patch.setattr("time.sleep", sleep)
        create(**TALK)
    server.team.run("set", name, "--tokens-per-day", 1)
    with monkeypatch.context() as patch, pytest.raises(sdk.RateLimitError) as caught:
        patch.setattr("time.sleep", sleep)
        create(**TALK)
    assert waits == [42] and "1 tokens a day" in caught.value.message
    assert {it: caught.value.response.headers[it] for it in expected} == expected


@pytest.mark.slow
def test_ollamas_client_reads_a_refusal(server):
    import ollama

    key = server.team.create("ollama", "--requests-per-minute", 1)
    client = ollama.Client(server.url, headers=bearer(key))
    client.chat(**USES["/api/chat"])
    client.show("base")
    with pytest.raises(ollama.ResponseError, match="^the key 'ollama' is at its limit") as caught:
        list(client.chat(**USES["/api/chat"], stream=True))
    assert caught.value.status_code == 429


def test_servers_that_share_a_database_share_the_quota(server):
    key = server.team.create("both", "--tokens-per-minute", 15)
    with server.team.serve() as other:
        assert ask(other, key).status == ask(server, key).status == 200
        until(lambda: server.team.used("both") == 20)
        assert ask(other, key).status == ask(server, key).status == 429


# ---- Models ----


def listed(server, key):
    names = [it["id"] for it in ask(server, key, "/v1/models", None).data["data"]]
    tags = ask(server, key, "/api/tags", None).data["models"]
    assert sorted(it["name"].removesuffix(":latest") for it in tags) == sorted(names)
    return names


def allowed(server, key, name):
    """Every route that takes a model's name must agree."""
    named = {"model": name} if name else {}
    bodies = {TEXT: SHORT, "/tokenize": {"prompt": "Hi"}}
    bodies |= {"/api/generate": USES["/api/generate"], "/api/show": {}} if name else {}
    statuses = {ask(server, key, path, body | named).status for path, body in bodies.items()}
    statuses |= {ask(server, key, f"/v1/models/{name}", None).status} if name else set()
    assert statuses in ({200}, {403})
    return statuses == {200}


def test_a_key_may_name_a_model_as_ollama_lists_it(server):
    [tag] = ask(server, server.root, "/api/tags", None).data["models"]
    key = server.team.create("tagged", "--models", tag["name"])
    assert tag["name"] == "base:latest" and allowed(server, key, "base")


def test_a_model_and_its_adapters_are_allowed_apart(tmp_path):
    from adapters import kept, plain_adapter

    adapter = kept("plain", (small().name, 4), lambda to: plain_adapter(small(), to, 4, 4))
    team = Team(tmp_path)
    keys = {name: team.create(name, "--models", name.upper()) for name in ("base", "sql", "gpt-4")}
    with team.serve("--lora", f"sql={adapter}") as server:
        for own, key in keys.items():
            assert listed(server, key) == [own] * (own != "gpt-4")
            for name, meant in {
                "base": "base",
                "gpt-4": "base",
                None: "base",
                "Sql": "sql",
            }.items():
                assert allowed(server, key, name) == (meant == own)


def test_a_model_that_is_not_allowed_is_neither_loaded_nor_named(tmp_path):
    team = Team(tmp_path)
    team.env["HF_HUB_CACHE"] = str(tmp_path / "cache")
    output(INGLE, "link", small(), "secret", env=team.env)
    key = team.create("a", "--models", "open:latest")
    with team.serve(model=None) as server:
        assert not any(allowed(server, key, it) for it in ("secret", "secret:latest", None, "x"))
        assert "secret" not in ask(server, key, body=SHORT | {"model": "x"}).text
        output(INGLE, "link", small(), "open", env=team.env)
        assert listed(server, key) == ["open"] and allowed(server, key, "open")
        metrics = ask(server, key, "/metrics", None).text
        until(lambda: "loaded open" in server.log())
        assert "secret" not in metrics and "loaded secret" not in server.log()
