"""`ingle keys`, `ingle serve --keys` and the routes below /admin."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

from mock_hub import MockHub
from serving import TEXT, error_of, small, until
from support import ROOT, attempt, output
from teams import DAY, PROGRAM, SHORT, START, Team, ask, status

ADMIN_ROUTES = re.findall(
    r'\{"(\w+)", "(/admin/[^"]+)"', (ROOT / "src/server/routes.c").read_text()
)
LIMITS = ["requests_per_minute", "tokens_per_minute", "tokens_per_day", "tokens_per_month"]
LIMITS += ["max_concurrent"]
OLD_KEY = "sk-5f0c1e7a9b3d2c40"
LONG = {"prompt": list(range(1, 100)), "max_tokens": 1}


@pytest.fixture
def team(tmp_path):
    return Team(tmp_path)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """Each test has names of its own."""
    team = Team(tmp_path_factory.mktemp("keys"))
    with team.serve("--api-key", OLD_KEY, "--log-format", "json") as server:
        root = team.create("root", "--admin")
        server.team = team
        server.admin = lambda method, path, body=None: ask(server, root, path, body, method=method)
        yield server


def cached_tokens(server, key):
    return ask(server, key, body=LONG).data["usage"]["prompt_tokens_details"]["cached_tokens"]


# ---- The command ----


def test_a_key_is_shown_once_and_kept_hashed_in_private_files(team):
    mask = os.umask(0)
    try:
        text = team.text("create", "Zoë")
        with team.serve() as server:
            assert re.fullmatch(r"ingle-[0-9a-f]{48}\n", text)
            assert ask(server, key := text.strip()).status == 200
            until(lambda: team.used("Zoë") == 10)
            files = {file.name: file for file in team.home.iterdir()}
            assert sorted(files) == ["keys.db", "keys.db-shm", "keys.db-wal"]
            assert {file.stat().st_mode & 0o777 for file in files.values()} == {0o600}
    finally:
        os.umask(mask)
    assert team.home.stat().st_mode & 0o777 == 0o700
    stored = b"".join(file.read_bytes() for file in files.values())
    assert hashlib.sha256(key.encode()).hexdigest().encode() in stored
    shown = "".join(team.text(action) for action in ("list", "usage", "audit"))
    assert key[10:] not in shown and key[10:].encode() not in stored and shown.count("Zoë") == 3
    assert key not in team.attempt("revoke", key).stderr


def test_settings(team):
    flags = [
        f"--{name.replace('_', '-')}={it}"
        for name, it in zip(LIMITS, (5, "2k", "1.1M", 3e9, 1), strict=True)
    ]
    made = team.run("create", "a", "--admin", "--models", "x/y, z", "--models=w", *flags)
    assert [made[name] for name in LIMITS] == [5, 2000, 1100000, 3000000000, 1]
    assert (made["admin"], made["models"], made.pop("key")[:10]) == (
        True,
        ["x/y", "z", "w"],
        made["hint"],
    )
    assert team.run("list") == [made] == [team.run("show", "A")]
    assert "admin requests-per-minute=5 tokens-per-minute=2000" in team.text("list")
    lifted = {"admin": False, "models": None, "tokens_per_day": None}
    flags = ["--no-admin", "--models", "all", "--tokens-per-day", "None"]
    assert team.run("set", made["id"], *flags) == made | lifted
    assert team.run("audit", "--limit", 1)[0]["changes"] == lifted


def test_times_of_expiry(team):
    team.create("a")
    times = {"90s": 90, "5min": 300, "12H": 43200, "30 days": 30 * DAY, "2w": 14 * DAY}
    times = {text: START + seconds for text, seconds in times.items()}
    for text in ("2032-02-29T01:02:03+05:30", "2031-12-31 23:59-08:00", "2031-01-01T00:00:00Z"):
        times[text] = datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()
    times |= {"2031-01-01": 1924992000, "1924992001": 1924992001, "never": None}
    assert {it: team.run("set", "a", "--expires", it)["expires_at"] for it in times} == times


def test_mistakes_are_named_and_change_nothing(team):
    team.create("a")
    mistakes = {
        "takes a duration": [["set", "a", "--expires", it] for it in ("30", "6M", "2031-02-29")],
        "in the past": [["create", "b", "--expires", "2020-01-01"]],
        "none for no limit": [["set", "a", "--tokens-per-day", it] for it in (0, -1, 1.5, "1,000")],
        "one word": [["create", it] for it in ("b c", "b/c", "b\u200b", "b\n", "b\udcff")],
        "64 bytes": [["create", "b" * 65], ["create", ""]],
        "a key's id": [["create", "key_0123456789abcdef"]],
        "already": [["create", "A"]],
        "no key with": [[action, "b"] for action in ("rotate", "revoke", "usage")],
        "at least one setting": [["set", "a"]],
        "for create and set": [["rotate", "a", "--admin"]],
        "names of models": [["set", "a", "--models", it] for it in ("", ",")],
        "whole names": [["set", "a", "--models", "qwen*"]],
        "did you mean 'revoke'": [["revok", "a"]],
        "give a key's name": [["create"]],
    }
    for cause, commands in mistakes.items():
        for words in commands:
            done = team.attempt(*words)
            assert done.returncode and not done.stdout and cause in done.stderr, words
    assert len(team.run("audit")) == 1


def test_the_default_folder(team, tmp_path):
    for data, folder in (("", ".local/share/ingle"), (f"{tmp_path}/data", "data/ingle")):
        env = team.env | {"INGLE_HOME": "", "HOME": str(tmp_path), "XDG_DATA_HOME": data}
        output(PROGRAM, "keys", "create", "a", env=env)
        assert (tmp_path / folder / "keys.db").exists()


def test_commands_at_once_on_a_new_database(team):
    with ThreadPoolExecutor(6) as pool:
        done = list(pool.map(lambda name: team.attempt("create", name), "aaabcd"))
    assert all(it.returncode == 0 or "already" in it.stderr for it in done)
    assert sum(it.returncode == 0 for it in done) == len(team.run("list")) == 4


@pytest.mark.parametrize("cause", ["newer ingle", "another program's", "not a database"])
def test_a_strange_database_is_refused_and_left_alone(team, cause):
    team.home.mkdir()
    path = team.home / "keys.db"
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(f"CREATE TABLE x(y); PRAGMA user_version = {2 * ('newer' in cause)}")
    if cause == "not a database":
        path.write_text("alice secret\n" * 100)
    before = path.read_bytes()
    for words in (["keys", "create", "a"], ["serve", small(), "--keys", "--port", 0]):
        done = attempt(PROGRAM, *words, env=team.env)
        assert done.returncode == 1 and cause in done.stderr and str(path) in done.stderr
    assert path.read_bytes() == before


# ---- The server ----


@pytest.mark.threads
def test_a_change_shows_at_the_next_request(shared):
    team = shared.team
    first = team.create("amy")
    stored = ask(shared, first, "/v1/responses", {"input": "Hi", "max_output_tokens": 1}).data
    path = f"/v1/responses/{stored['id']}"
    assert cached_tokens(shared, first) == 0
    second = team.text("rotate", "amy").strip()
    assert (status(shared, first), ask(shared, second, path, None).data) == (401, stored)
    assert cached_tokens(shared, second) > 0
    for expiry, expected in ((START, 401), (START + 1, 200)):
        team.run("set", "amy", "--expires", expiry)
        assert status(shared, second) == expected
    team.run("revoke", "amy")
    assert "revoked" in error_of(ask(shared, second), 401).message
    assert "for good" in team.attempt("rotate", "amy").stderr
    heir = team.create("amy")
    assert (ask(shared, heir, path, None).status, cached_tokens(shared, heir)) == (404, 0)
    assert [status(shared, key) for key in (second, "", "amy", OLD_KEY)] == [401, 401, 401, 200]


def test_a_database_that_is_made_again_inherits_nothing(team):
    removals = (lambda: shutil.rmtree(team.home), (team.home / "keys.db").unlink)
    with team.serve() as server:
        assert "no keys yet" in server.log() and server.ask("/whoami").status == 401
        for remove in (*removals, *removals):
            key = team.create("a")
            assert cached_tokens(server, key) == 0
            until(lambda: team.used("a") == 100)
            remove()
            assert status(server, key) == 401


@pytest.mark.threads
def test_a_locked_database_holds_up_no_request(shared):
    key = shared.team.create("locked", "--tokens-per-day", 15)
    with contextlib.closing(sqlite3.connect(shared.team.home / "keys.db", timeout=600)) as db:
        db.execute("BEGIN EXCLUSIVE")
        assert [ask(shared, key).status for _ in range(3)] == [200, 200, 429]
    until(lambda: shared.team.used("locked") == 20)


@pytest.mark.threads
def test_the_admin_routes(shared):
    body = {"name": "é?", "tokens_per_day": 500, "expires": "1d", "models": ["base"]}
    made = shared.admin("POST", "/admin/keys", body).data
    key, path = made.pop("key"), "/admin/keys/%C3%A9%3F"
    assert (made["tokens_per_day"], made["expires_at"]) == (500, START + DAY)
    assert shared.admin("GET", path).data == made == shared.team.run("show", made["id"])
    assert made in shared.admin("GET", "/admin/keys").data["data"]
    assert ask(shared, key).status == 200
    counts = {"requests": 1, "prompt_tokens": 7, "cached_tokens": 0, "generated_tokens": 3}
    row = {"day": "2030-01-30", "id": made["id"], "name": "é?", "total_tokens": 10} | counts
    usage = shared.admin("GET", f"/admin/usage?days=31&key={made['id']}").data
    assert usage == {"object": "list", "from": "2029-12-31", "to": "2030-01-30", "data": [row]}
    changed = shared.admin("PATCH", path, {"tokens_per_day": 10, "models": None}).data
    assert (changed["tokens_today"], changed["last_used_at"]) == (10, START)
    fresh = shared.admin("POST", f"/admin/keys/{made['id']}/rotate").data
    assert (ask(shared, key).status, ask(shared, fresh["key"]).status) == (401, 429)
    assert shared.admin("DELETE", f"{path}/rotate").status == 404
    for _ in range(2):
        assert shared.admin("DELETE", path).data["status"] == "revoked"
    assert status(shared, fresh["key"]) == 401
    entries = shared.admin("GET", "/admin/audit?limit=4").data["data"]
    assert [it["action"] for it in entries] == ["revoke", "rotate", "set", "create"]
    assert {(it["actor"], it["id"], it["time"]) for it in entries} == {
        ("key:root", made["id"], START)
    }
    assert key not in shared.log()


def test_the_admin_routes_refuse_mistakes(shared):
    wrong = [{"tokens_per_day": it} for it in (0, "5", 1.5, 1e16)] + [{"admin": 1}, {"typo": 1}]
    wrong += [{"models": it} for it in ([], "a", ["a,b"], [1], ["a" * 200] * 21)]
    wrong += [{"name": it} for it in (None, "a\0b", 5)] + [{"expires": "1d\0"}]
    for fields in wrong:
        error = error_of(shared.admin("POST", "/admin/keys", {"name": "never"} | fields), 400)
        assert next(iter(fields)) in error.message
    assert shared.admin("POST", "/admin/keys", b"[").status == 400
    assert shared.admin("POST", "/admin/keys", {"name": "ROOT"}).status == 409
    for path in ("never", "root%00x", "%27%20OR%201--"):
        assert shared.admin("GET", f"/admin/keys/{path}").status == 404
    for query in ("usage?days=0", "usage?days=4294967297", "audit?limit=x"):
        assert shared.admin("GET", f"/admin/{query}").status == 400


def test_the_admin_routes_are_for_admins(shared, team):
    plain = shared.team.create("plain")
    assert len(ADMIN_ROUTES) == 8
    with team.serve("--allow-origin", "*", keys=False) as open_server:
        for method, path in ADMIN_ROUTES:
            words = (path.format(id="plain"), {"name": "x", "admin": True})
            assert [
                ask(shared, key, *words, method=method).status for key in ("x", plain, OLD_KEY)
            ] == [401, 403, 403]
            assert error_of(open_server.ask(*words, method=method), 403).code == "keys_off"
        nobody = {"key": None, "admin": True, "manages_keys": False}
        assert open_server.ask("/whoami", Origin="http://127.0.0.1").data == nobody
        assert not open_server.ask("/whoami", Origin="http://other.example").data["admin"]
    assert not team.home.exists()
    assert list(ask(shared, plain, "/whoami", None).data.values()) == ["plain", False, False]
    assert list(shared.admin("GET", "/whoami").data.values()) == ["root", True, True]


def test_behind_a_proxy_no_one_is_an_admin_without_a_key(team):
    """All that it passes on comes from loopback, with whatever host its sender named."""
    with team.serve("--allow-host", "llm.example", keys=False) as server:
        for host in ("llm.example", "localhost"):
            assert not server.ask("/whoami", Host=host).data["admin"]
            reply = server.ask("/api/delete", {"model": "base"}, method="DELETE", Host=host)
            assert reply.status == 403


def test_metrics_and_the_log_have_usage_by_key(shared):
    name = 'q"\\'
    key = shared.team.create(name, "--requests-per-minute", 1)
    replies = [ask(shared, it, TEXT, SHORT) for it in (key, key, OLD_KEY)]

    def by_key(viewer):
        shared.headers = {"X_Api_Key": viewer}
        samples = [it for it in shared.samples() if "key" in it.labels]
        shared.headers = {}
        return {(it.labels["key"], it.name.removeprefix("ingle_key_")): it.value for it in samples}

    totals = {
        "requests": 1,
        "limited": 1,
        "prompt_tokens": 7,
        "cached_tokens": 0,
        "generated_tokens": 3,
    }
    own = {(name, f"{kind}_total"): count for kind, count in totals.items()}
    assert by_key(key) == own | {(name, "requests_under_way"): 0}
    assert own.items() < by_key(OLD_KEY).items()
    assert shared.admin("GET", "/admin/usage?key=default").data["data"][0]["total_tokens"] == 10
    until(lambda: replies[-1].headers["X-Request-Id"] in shared.log())
    lines = [json.loads(line) for line in shared.log().split("\n")[:-1]]
    assert all(list(line)[:3] == ["time", "level", "message"] for line in lines)
    answered, refused = (
        line for line in lines if line.get("key") == name and line["route"] == TEXT
    )
    assert (answered["status"], answered["prompt"], answered["generated"]) == (200, 7, 3)
    assert (refused["status"], refused["error"]) == (429, "rate_limit_exceeded")


def test_a_failure_to_start_is_logged_as_json(team):
    done = attempt(
        PROGRAM, "serve", ROOT / "tests/absent", "--port=0", "--log-format=json", env=team.env
    )
    assert done.returncode == 1 and json.loads(done.stderr)["level"] == "error"


def test_a_download_is_logged_as_json(team, tmp_path):
    with contextlib.closing(MockHub()) as hub:
        hub.publish("org/small", {file.name: file.read_bytes() for file in small().iterdir()})
        team.env |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_ENDPOINT": hub.url}
        team.env |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "NO_PROXY": "127.0.0.1"}
        with team.serve("--log-format", "json", model=lambda: "org/small") as server:
            messages = [json.loads(line)["message"] for line in server.log().split("\n")[:-1]]
    assert any(it.startswith("Downloaded ") for it in messages)
