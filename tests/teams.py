"""A folder of keys, and servers that use it, under a calendar that the test sets."""

import contextlib
import json
import os
import resource
import subprocess
import tempfile
from datetime import datetime

from serving import PATIENCE, TEXT, Server, small
from support import attempt, driver, output

PROGRAM = driver("fake_clock")
START = int(datetime.fromisoformat("2030-01-30T12:00:00+00:00").timestamp())
DAY = 86400
SHORT = {"prompt": [1] * 7, "max_tokens": 3, "ignore_eos": True}  # 10 tokens in all
# However slowly a test runs, the server must not give up on a stream that is not read.
PATIENT = ["--idle-timeout", DAY, "--drain-timeout", 0, "--device", "cpu", "--threads", 1]


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def ask(server, key, path=TEXT, body=SHORT, **headers):
    return server.ask(path, body, **bearer(key), **headers)


def status(server, key):
    return ask(server, key, "/whoami", None).status


def limit_files(pid, size):
    """As if the disk were full, once a file has that size. None lifts the limit."""
    most = resource.RLIM_INFINITY
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (most if size is None else size, most))


class Team:
    def __init__(self, folder):
        self.home, self.clock = folder / "home", folder / "clock"
        self.env = {"INGLE_HOME": str(self.home), "FAKE_CLOCK": str(self.clock)}
        self.set_time(START)

    def set_time(self, seconds):
        draft = self.clock.with_suffix(".new")
        draft.symlink_to(str(seconds))
        draft.replace(self.clock)

    def attempt(self, *words):
        return attempt(PROGRAM, "keys", *words, env=self.env)

    def text(self, *words):
        return output(PROGRAM, "keys", *words, env=self.env)

    def run(self, *words):
        return json.loads(self.text(*words, "--json"))

    def create(self, name, *flags):
        return self.text("create", name, *flags).removesuffix("\n")

    def used(self, name, field="total_tokens"):
        return sum(row[field] for row in self.run("usage", name))

    @contextlib.contextmanager
    def serve(self, *flags, model=small, keys=True, limits=()):
        """Unless the test has killed it, it must end cleanly. Its log passes through a pipe, which
        no limit on files applies to."""

        def set_limits():
            for kind, most in limits:
                resource.setrlimit(kind, (most, most))

        named = ["--model", model(), "--served-model-name", "base"] if model else []
        words = [PROGRAM, "serve", "--port", 0, *PATIENT, *named, *["--keys"] * keys, *flags]
        settings = {"env": os.environ | self.env, "preexec_fn": set_limits if limits else None}
        with (
            tempfile.TemporaryFile() as log,
            subprocess.Popen(map(str, words), stderr=subprocess.PIPE, **settings) as process,
            subprocess.Popen(["cat"], stdin=process.stderr, stdout=log) as copier,
        ):
            try:
                server = Server(process, log)
                yield server
                if process.poll() is None:
                    process.terminate()
                    assert process.wait(PATIENCE) == 0
            finally:
                process.kill()
                copier.wait(PATIENCE)
            text = server.log()
            assert "Sanitizer" not in text and "runtime error:" not in text, text[-20000:]


def kill(server):
    server.process.kill()
    server.process.wait()
