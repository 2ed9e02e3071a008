"""One key's crowd of requests shuts no other key out of the server's own queues."""

import contextlib
import resource

import pytest

from serving import TEXT, WAITING, message, read_reply, small, until
from support import INGLE, output
from teams import SHORT, Team, ask, bearer

TOKENS = ("/tokenize", {"prompt": "Hi"})


@pytest.fixture
def team(tmp_path):
    team = Team(tmp_path)
    team.many, team.one = team.create("many", "--admin"), team.create("one")
    return team


def upload(server, key, size, sent):
    """A request that is admitted, and whose body never ends."""
    head = message(TEXT, b"", Content_Length=size, Expect="100-continue", **bearer(key))
    line = server.connect(head)
    assert line.recv(100).startswith(b"HTTP/1.1 100 ")
    line.sendall(b" " * sent)
    return line


def test_a_full_queue(team):
    with team.serve("--max-queue", 4, "--max-num-seqs", 1, "--device", "reference") as server:
        server.headers = bearer(team.many)
        with server.send(TEXT, SHORT | {"max_tokens": 65000, "n": 9}):
            server.when(lambda now: now[WAITING] >= 8)
            assert server.ask(*TOKENS).data["error"]["code"] == "queue_full"
            server.headers = {}
            assert ask(server, team.one, *TOKENS).status == 200


@pytest.mark.threads
@pytest.mark.parametrize("streams", [False, True])
def test_all_connections_busy(team, streams):
    """The server keeps 64 files for itself."""
    body = SHORT | {"max_tokens": 65000, "stream": streams}
    limits = [(resource.RLIMIT_NOFILE, 68)]
    with (
        team.serve("--device", "reference", limits=limits) as server,
        contextlib.ExitStack() as stack,
    ):
        for _ in range(4):
            last = stack.enter_context(server.send(TEXT, body, **bearer(team.many)))
        until(
            lambda: team.used("many", "requests") == 4 and team.used("many", "prompt_tokens") == 28
        )
        assert ask(server, team.many, *TOKENS).status == 503
        assert ask(server, team.one, *TOKENS).status == 200
        if not streams:
            assert read_reply(last).data["error"]["code"] == "too_many_connections"


def test_all_memory_for_bodies_taken(team):
    large = ("/tokenize", b'{"prompt": "Hi"}'.ljust(200000))
    with team.serve("--max-body-size", "200kB") as server, contextlib.ExitStack() as stack:
        for _ in range(52):  # small ones are never refused
            stack.enter_context(upload(server, team.many, 200000, 125000))
        until(lambda: ask(server, team.many, *large).status == 429)
        assert ask(server, team.one, *large).status == 200


@pytest.mark.threads
def test_the_wait_for_a_model(team, tmp_path):
    """Only one model fits. A key holds it for a batch and four more; then the other key has it."""
    team.env["HF_HUB_CACHE"] = str(tmp_path / "cache")
    for name in "xy":
        output(INGLE, "link", small(), name, env=team.env)
    flags = ["--kv-cache-size", "500MB", "--memory-budget", "800MB", "--max-num-seqs", 1]
    with (
        team.serve(*flags, "--device", "reference", model=None) as server,
        contextlib.ExitStack() as stack,
    ):
        server.headers = bearer(team.many)

        def send(count, body, key=team.many):
            lines = [server.send(TEXT, body, **bearer(key)) for _ in range(count)]
            return [stack.enter_context(line) for line in lines]

        endless = SHORT | {"model": "x", "max_tokens": 65000}
        batch = send(5, endless)
        until(lambda: team.used("many", "prompt_tokens") == 35)
        send(20, endless)
        server.when(lambda now: now[WAITING] == 24)
        urgent = send(2, SHORT | {"model": "x", "priority": -1})
        [other] = send(1, SHORT | {"model": "y"}, team.one)

        def waits_for(model, count):
            samples = [it for it in server.samples() if it.name == WAITING]
            return {it.labels["model_name"]: it.value for it in samples}.get(model) == count

        until(lambda: waits_for("x", 26) and waits_for("y", 1))
        for line in batch:  # two more have their turn before the newcomer: the urgent ones
            line.close()
        assert [read_reply(line).status for line in (*urgent, other)] == [200] * 3
