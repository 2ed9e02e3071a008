"""Keys, usage and stored responses, when a process is killed or the disk is full."""

import contextlib
import itertools
import os
import random
import resource
import sqlite3
import subprocess
import sys
import threading
import time
from http.client import HTTPException

import pytest

from serving import until
from support import attempt, slow_but_for
from teams import PROGRAM, Team, ask, kill, limit_files, status

RESPONSES = "/v1/responses"
FILE_KEYS = {"a": "sk-5f0c1e7a9b3d2c40", "b": "sk-5f0c1e7a9b3d2c41"}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it limits another process")


@pytest.fixture
def team(tmp_path):
    return Team(tmp_path)


class Record:
    """What must be true of the keys. A change that was cut short may have been made or not."""

    def __init__(self, seed):
        self.dice, self.numbers = random.Random(seed), itertools.count()
        self.live, self.dead, self.changes = {}, [], set()

    def change(self, perform):
        """perform(action, name) gives the new secret, or "", or None if it may have failed."""
        action = self.dice.choice(["create", "create", "rotate", "revoke"][: 4 if self.live else 1])
        name = f"k{next(self.numbers)}" if action == "create" else self.dice.choice([*self.live])
        old = self.live.pop(name, None)
        secret = perform(action, name)
        if secret is not None:
            self.changes.add((action, name))
            self.dead += [old] if old else []
            self.live |= {name: secret} if secret else {}

    def check(self, team, server):
        assert all(status(server, key) == 200 for key in self.live.values())
        assert all(status(server, key) == 401 for key in self.dead)
        audit = {(it["action"], it["name"]) for it in team.run("audit", "--limit", 10000)}
        assert audit >= self.changes
        keys = team.run("list")
        stored = {("create", it["name"]) for it in keys if it["hint"]}
        stored |= {("revoke", it["name"]) for it in keys if it["status"] == "revoked"}
        assert stored == {it for it in audit if it[0] != "rotate"}
        with contextlib.closing(sqlite3.connect(team.home / "keys.db")) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def over_http(server, root):
    def perform(action, name):
        method, path, body = {
            "create": ("POST", "", {"name": name}),
            "rotate": ("POST", f"/{name}/rotate", None),
            "revoke": ("DELETE", f"/{name}", None),
        }[action]
        reply = ask(server, root, f"/admin/keys{path}", body, method=method)
        assert reply.status == 200, reply.text
        return reply.data.get("key", "")

    return perform


@pytest.mark.parametrize("seed", slow_but_for([0, 1], [0]))
def test_the_server_is_killed_among_changes_and_charges(team, seed):
    """Wherever a kill lands, the same must hold, so no outcome depends on the timing."""
    root, payer = team.create("root", "--admin"), team.create("payer", "--tokens-per-day", "1M")
    record, dice, saved, begun = Record(seed), random.Random(seed), 0, [0]

    def spend(server):
        with contextlib.suppress(OSError, HTTPException):
            while True:
                begun[0] += 1
                ask(server, payer)

    for _ in range(4):
        with team.serve() as server:
            record.check(team, server)
            assert saved <= team.used("payer") <= 10 * begun[0]
            spender = threading.Thread(target=spend, args=[server])
            spender.start()
            saved = until(lambda before=saved: (now := team.used("payer")) > before and now)
            for _ in range(3):
                record.change(over_http(server, root))
            threading.Timer(dice.uniform(0, 0.03), server.process.kill).start()
            with contextlib.suppress(OSError, HTTPException):
                while True:
                    record.change(over_http(server, root))
            server.process.wait()
            spender.join()
    with team.serve() as server:
        record.check(team, server)


@pytest.mark.parametrize("seed", slow_but_for([0, 1], [0]))
def test_the_command_is_killed(team, seed):
    """First without a server, even as it makes the database, and then beside one."""
    record, dice = Record(seed), random.Random(seed)
    began = time.monotonic()
    attempt(PROGRAM, "keys", "list", env=team.env | {"INGLE_HOME": f"{team.home}-timed"})
    usual = min(time.monotonic() - began, 0.1)

    def perform(action, name):
        words, pipes = [PROGRAM, "keys", action, name], {"stdout": -1, "stderr": -1}
        with subprocess.Popen(words, env=os.environ | team.env, text=True, **pipes) as process:
            if dice.random() < 0.7:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(dice.uniform(0, usual))
                process.kill()
            secret, complaint = process.communicate()
        assert process.returncode <= 0, complaint
        return secret.strip() if process.returncode == 0 or secret.endswith("\n") else None

    for _ in range(25):
        record.change(perform)
    with team.serve() as server:
        for _ in range(25):
            record.change(perform)
            assert status(server, "none") == 401
        assert record.changes
        record.check(team, server)


def test_the_command_meets_a_full_disk(team):
    record, failures = Record(0), []

    def perform(size, action, name):
        def limit():
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

        settings = {"capture_output": True, "text": True, "env": os.environ | team.env}
        done = subprocess.run(
            [PROGRAM, "keys", action, name], preexec_fn=limit, check=False, **settings
        )
        if done.returncode == 0:
            return done.stdout.strip()
        assert done.returncode == 1 and not done.stdout and "keys.db" in done.stderr
        failures.append(size)
        return None

    for size in [*range(0, 70000, 7000), 10**6, 10**6, 10**6, *range(70000, 0, -5000)]:
        record.change(lambda *words, size=size: perform(size, *words))
    assert failures and record.live
    with team.serve() as server:
        record.check(team, server)


@on_linux
@pytest.mark.threads
def test_the_server_meets_a_full_disk(team):
    root, key = team.create("root", "--admin"), team.create("a", "--tokens-per-day", 25)
    with team.serve() as server:
        limit_files(server.process.pid, 0)
        assert [ask(server, key).status for _ in range(4)] == [200, 200, 200, 429]
        until(lambda: "counted in memory" in server.log())
        reply = ask(server, root, "/admin/keys/a", None, method="DELETE")
        assert (reply.status, status(server, key)) == (500, 200)
        limit_files(server.process.pid, None)
        until(lambda: team.used("a") == 30)
        kill(server)
    team.run("set", "a", "--tokens-per-day", "none", "--requests-per-minute", 4)
    with team.serve() as server:
        assert [ask(server, key).status for _ in range(2)] == [200, 429]
    assert team.used("a") == 40


# ---- Stored responses ----


def store(server, key, text="Hi", **fields):
    reply = ask(server, key, RESPONSES, {"input": text, "max_output_tokens": 1} | fields)
    assert reply.status == 200, reply.text
    return reply.data


def fetch(server, key, response, method="GET"):
    reply = ask(server, key, f"{RESPONSES}/{response['id']}", None, method=method)
    return reply.data if reply.status == 200 else reply.status


def file_of(cache, response):
    return next((cache / "responses").glob(f"*-{response['id'][5:]}"), None)


@pytest.mark.threads
def test_responses_outlast_the_server_and_stay_with_their_key(team, tmp_path):
    cache, key_file = tmp_path / "new/cache", tmp_path / "key-file"
    flags = ["--disk-cache", cache, "--api-key-file", key_file]
    key_file.write_text("a {a}\nb {b}".format(**FILE_KEYS))
    keys = [team.create("a"), *FILE_KEYS.values()]
    with team.serve(*flags) as server:
        made = [store(server, key) for key in keys]
        deleted = store(server, keys[0])
        later = store(server, keys[0], previous_response_id=made[0]["id"])
    paths = [cache, cache / "responses", file_of(cache, deleted)]
    assert [path.stat().st_mode & 0o777 for path in paths] == [0o700, 0o700, 0o600]
    key_file.write_text("a {b}\nb {a}".format(**FILE_KEYS))
    keys[0] = team.text("rotate", "a").strip()
    with team.serve(*flags) as server:
        for owner, response in zip(keys, made, strict=True):
            assert all(
                fetch(server, it, response) == (response if it == owner else 404) for it in keys
            )
        again = store(server, keys[0], previous_response_id=made[0]["id"])
        assert again["usage"]["input_tokens"] == later["usage"]["input_tokens"]
        assert fetch(server, keys[0], deleted, "DELETE")["deleted"]
        kill(server)
    with team.serve(*flags) as server:
        assert (fetch(server, keys[0], deleted), fetch(server, keys[0], later)) == (404, later)
    (team.home / "keys.db").unlink()
    heir = team.create("a")
    with team.serve(*flags) as server:
        assert fetch(server, heir, later) == 404


def test_a_restart_deletes_a_revoked_keys_responses(team, tmp_path):
    """Nobody could read or delete them, and they would keep their share of the store for ever."""
    cache, keys = tmp_path / "cache", [team.create(name) for name in ("gone", "expired")]
    with team.serve("--disk-cache", cache) as server:
        made = [store(server, key) for key in keys]
    team.run("revoke", "gone")
    team.run("set", "expired", "--expires", "2020-01-01")
    with team.serve("--disk-cache", cache):
        pass
    assert [bool(file_of(cache, it)) for it in made] == [False, True]


def test_prefixes_on_disk_stay_with_their_key(team, tmp_path):
    """A database that is made again gives the same name to a stranger."""
    flags = ["--disk-cache", tmp_path / "cache", "--api-key", FILE_KEYS["a"]]

    def are_cached(*keys):
        body = {"prompt": [1, 2, 3] * 200, "max_tokens": 1}
        with team.serve(*flags) as server:
            usages = [ask(server, key, body=body).data["usage"] for key in keys]
        return [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages]

    assert are_cached(team.create("a"), FILE_KEYS["a"]) == [False, False]
    rotated = team.text("rotate", "a").strip()
    assert are_cached(team.create("b"), rotated, FILE_KEYS["a"]) == [False, True, True]
    (team.home / "keys.db").unlink()
    assert are_cached(team.create("a")) == [False]


def test_a_damaged_or_foreign_response_is_dropped(team, tmp_path):
    cache, keys = tmp_path / "cache", [team.create(name) for name in "ab"]
    harms = [
        lambda data: data[:-1],
        lambda data: data[:30],
        lambda data: b"",
        lambda data: data + b"x",
        lambda data: data.replace(b"Hi", b"Ho"),
        lambda data: data.replace(b"response 1\n", b"response 2\n"),
        lambda data: file_of(cache, whole).read_bytes(),
    ]
    with team.serve("--disk-cache", cache) as server:
        made, whole = [store(server, keys[0]) for _ in harms], store(server, keys[1])
    for response, harm in zip(made, harms, strict=True):
        file_of(cache, response).write_bytes(harm(file_of(cache, response).read_bytes()))
    (cache / "responses/notes.txt").write_text("not ours")
    with team.serve("--disk-cache", cache) as server:
        assert [fetch(server, keys[0], it) for it in made] == [404] * len(harms)
        assert fetch(server, keys[1], whole) == whole
    assert len(list((cache / "responses").iterdir())) == 2


def test_responses_keep_within_both_caps(team, tmp_path):
    """A small one takes 16 kB of the store, and 4,096 bytes of the disk cache's eighth."""
    flags = ["--disk-cache", tmp_path / "cache"]
    for cap, kept in ((["--response-store-size", "40kB"], 2), (["--disk-cache-size", "100kB"], 3)):
        with team.serve(*flags, *cap, keys=False) as server:
            made = [store(server, "") for _ in range(5)]
        with team.serve(*flags, keys=False) as server:
            assert [fetch(server, "", it) for it in made] == [404] * (5 - kept) + made[-kept:]


@on_linux
def test_a_full_disk_costs_only_the_copies_of_responses(team, tmp_path):
    cache = tmp_path / "cache"
    with team.serve("--disk-cache", cache, keys=False) as server:
        limit_files(server.process.pid, 100)
        lost = store(server, "")
        until(lambda: "kept only in memory" in server.log())
        limit_files(server.process.pid, None)
        kept = store(server, "")
        assert fetch(server, "", lost) == lost
    assert list((cache / "responses").iterdir()) == [file_of(cache, kept)]
