"""Key files, and reading them again on SIGHUP."""

import base64
import os
import random
import signal
import string
import subprocess
import uuid

import pytest

from serving import ENDLESS, PATIENCE, RUNNING, TEXT, Server, serve, small, until
from support import INGLE, ROOT, attempt

A, B, C = (f"sk-5f0c1e7a9b3d2c4{n}" for n in range(3))


def start(*flags, **env):
    """There is no such model, so the server never listens."""
    done = attempt(INGLE, "serve", ROOT / "tests/absent", "--port", 0, *flags, env=env)
    assert done.returncode != 0
    return done.stderr


def status(server, key):
    return server.ask("/v1/models", X_Api_Key=key).status


def reload(server):
    before = server.log().count("SIGHUP")
    server.process.send_signal(signal.SIGHUP)
    return until(lambda: [line for line in server.log().split("\n") if "SIGHUP" in line][before:])[
        0
    ]


BAD_LINES = {
    "at least 16": ["bob", "bob " + "k" * 15, "keys", "bob null"],
    "heading": ["name key", "user_name authorization_token"],
    "not JSON": [
        f'"bob": "{B}",',
        f'{{"bob":"{B}"}}',
        f'bob "{B}"',
        f"'{B}'",
        "[production-servers]",
    ],
    "not CSV": [
        *(f"bob{mark}{B}" for mark in ",;:=|"),
        *(f'export BOB_KEY="{B}"', f"API_KEY={B}", "OPENAI_API_KEY_OF_BOB=", f"bob {B},"),
        *("name,key,created_at", "production_servers:", "name: production-server-2"),
        "- production-server",
    ],
    "placeholder": [
        *(
            "{",
            "-" * 20,
            "bob <put-a-secret-in>",
            "bob $API_KEY_FOR_BOB_1",
            "bob sk-5f0c1e7a...9b3d",
        ),
        *("bob your-api-key-here", "bob CHANGE_ME_BEFORE_USE", "REPLACE_WITH_A_SECRET"),
    ],
    "a name, not a key": [
        "bob ",
        "production-server ",
        "robert@example.com",
        f"{B} robert@example.com",
    ],
    "comment": [
        f"{B} #bob",
        f"bob {B} # old",
        f"// {B}",
        f";bob {B}",
        f"\ufeff# {B}",
        f"\xa0# {B}",
    ],
    "non-breaking": [f"bob\xa0{B}", f"bob {B}\u200b", f"bob \u201c{B}\u201d"],
    "same as that of 'alice'": [f"bob {A}"],
}


@pytest.mark.parametrize("cause", BAD_LINES)
def test_a_line_that_is_no_key_stops_the_start(tmp_path, cause):
    for line in BAD_LINES[cause]:
        (tmp_path / "keys").write_bytes(f"alice {A}\r\n\n{line}\n".encode())
        text = start("--api-key-file", tmp_path / "keys")
        assert "keys: line 3: " in text and cause in text and "5f0c1e7a" not in text, line


def test_a_file_or_a_variable_without_a_key_stops_the_start(tmp_path):
    for content, cause in ((b"# none\n", "no key"), (b"", "no key"), (A.encode("utf-16"), "UTF-8")):
        (tmp_path / "keys").write_bytes(content)
        assert cause in start("--api-key-file", tmp_path / "keys")
    assert "INGLE_API_KEY is empty" in start(INGLE_API_KEY="")
    assert "INGLE_API_KEY" in start(INGLE_API_KEY=" ")
    assert "--api-key" in start("--api-key", " ")
    for consent in (["--no-auth"], ["--api-key", "k"]):
        assert "absent" in start(*consent, INGLE_API_KEY="")


def test_keys_as_people_make_them_are_taken(tmp_path):
    dice = random.Random(1)
    keys = [
        "k" * 16,
        "correct-horse-battery-staple",
        "HJJGQODPAKEMJPVJEQMQDFQ=",
        "my-secret-api-key",
    ]
    for _ in range(200):
        data = dice.randbytes(16)
        keys += [data.hex(), str(uuid.UUID(bytes=data)), base64.b64encode(data).decode()]
        keys += ["sk-" + base64.urlsafe_b64encode(data).decode()]
        keys += ["k" + "".join(dice.choices(string.printable[:94], k=23))]
    lines = [dice.choice(["", "bob ", "  José\t", "a@b.org  "]) + key for key in keys]
    lines += [f"alice: {A}", f"- {B}", f"{C} ", "", "  # " + "c" * 16]
    text = "".join(line + dice.choice(["\n", "\r\n", "\r"]) for line in lines)
    (tmp_path / "keys").write_text(text, "utf-8-sig")
    with serve(small(), "--api-key-file", tmp_path / "keys") as server:
        assert {status(server, key) for key in (*keys[:50], A, B, C)} == {200}
        assert status(server, "c" * 16) == 401
        assert reload(server).endswith(f"keys in force: {len(keys) + 3}")


@pytest.mark.threads
def test_a_key_keeps_what_is_its_own_and_inherits_nothing(tmp_path):
    def cached(key):
        reply = server.ask(TEXT, {"prompt": [7] * 40, "max_tokens": 1}, X_Api_Key=key)
        return reply.data["usage"]["prompt_tokens_details"]["cached_tokens"]

    def sees(key):
        return [server.ask(f"/v1/responses/{id}", X_Api_Key=key).status == 200 for id in stored]

    keys, body = tmp_path / "keys", {"input": "Hi", "max_output_tokens": 1}
    keys.write_text(f"alice {A}\nbob {B}\n")
    flags = ["--api-key-file", keys, "--device", "reference", "--api-key", "own"]
    with serve(small(), *flags) as server:
        server.headers = {"X_Api_Key": "own"}
        stored = [server.ask("/v1/responses", body, X_Api_Key=key).data["id"] for key in (A, B)]
        assert [cached(A), cached(B)] == [0, 0]
        with server.send(TEXT, ENDLESS, X_Api_Key=A):
            server.when(lambda now: now[RUNNING] == 1)
            keys.write_text(f"alice {C}\ncarol {C}0\nrobert {B}\n")
            assert reload(server).endswith("keys in force: 4")
            assert server.metrics()[RUNNING] == 1
        until(lambda: any(" 499 " in s and "key=alice" in s for s in server.log().split("\n")))
        assert status(server, A) == 401
        assert [cached(C), cached(C + "0"), cached(B)] == [0, 0, 32]
        assert [sees(C), sees(C + "0"), sees(B)] == [[False, False], [False, False], [False, True]]
        keys.write_text(f"{A}\n")
        reload(server)
        assert sees(A) == [False, False]  # they went with the key


def test_a_bad_file_leaves_the_old_keys(tmp_path):
    keys = tmp_path / "keys"
    keys.write_text(A)
    with serve(small(), "--api-key-file", keys) as server:
        for spoil, cause in (
            (lambda: keys.write_text(f"{B}\nbob\n"), "line 2"),
            (lambda: keys.write_text(""), "no key"),
            (keys.unlink, "cannot open"),
            (lambda: os.mkfifo(keys), "not a regular file"),
        ):
            spoil()
            line = reload(server)
            assert "the old keys stay" in line and cause in line
            assert [status(server, key) for key in (A, B, None)] == [200, 401, 401]


def test_sighup_without_a_key_file():
    with serve(small()) as server:
        assert "no --api-key-file" in reload(server)
        assert status(server, None) == 200


@pytest.mark.threads
def test_sighup_while_the_model_loads_is_obeyed(tmp_path):
    """The load waits for its template, which is a pipe."""
    keys, template = tmp_path / "keys", tmp_path / "template"
    keys.write_text(A)
    os.mkfifo(template)
    flags = ["--port", "0", "--api-key-file", keys, "--chat-template", template]
    with (
        open(tmp_path / "log", "w+") as log,
        subprocess.Popen([INGLE, "serve", small(), *flags], stderr=log) as process,
    ):
        try:
            with template.open("w") as pipe:
                keys.write_text(B)
                process.send_signal(signal.SIGHUP)
                pipe.write("{{ messages[0].content }}")
            server = Server(process, log)
            until(lambda: "SIGHUP" in server.log())
            assert [status(server, A), status(server, B)] == [401, 200]
            process.terminate()
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()
