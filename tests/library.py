"""The C API from Python. It runs in drivers/api_driver.c, so that the sanitizers can watch it."""

import contextlib
import json
import subprocess
from types import SimpleNamespace

from support import driver

KINDS = ["prompt_token", "token", "text", "reasoning", "window_full", "finish"]
KINDS += ["call", "arguments", "call_end"]
FINISHES = [None, "end", "stop", "length", "cancelled", "error", "calls"]
ADD_SPECIAL, PLAIN_TEXT, SKIP_SPECIAL = 1, 2, 4


class Refused(Exception):
    """Reads "<ingle_status_text>: <message>"."""


class Reply:
    def __init__(self, events):
        self.events = [SimpleNamespace(**e | {"kind": KINDS[int(e["kind"])]}) for e in events]
        self.last = self.events[-1]
        self.finish = FINISHES[int(self.last.finish)]
        self.tokens = [int(event.token) for event in self.of("token")]
        self.text = "".join(event.text for event in self.of("text"))
        self.reasoning = "".join(event.text for event in self.of("reasoning"))

    def of(self, kind):
        return [event for event in self.events if event.kind == kind]


class Library:
    """Each of the driver's calls is a method, which takes keywords."""

    def __init__(self, process):
        self.process = process

    def __getattr__(self, name):
        def call(**arguments):
            line = json.dumps({"call": name, **arguments}, default=str)
            print(line, file=self.process.stdin, flush=True)
            result = json.loads(self.process.stdout.readline())
            if "error" in result:
                raise Refused(f"{result['status']}: {result['error']}")
            return Reply(result["events"]) if "events" in result else SimpleNamespace(**result)

        return call

    def together(self, requests):
        """They meet in the engine, however quick it is and however slowly they are submitted."""
        for slot, request in enumerate(requests):
            self.submit(slot=slot, hold=len(requests) > 1, **request)
        return [self.collect(slot=slot) for slot in range(len(requests))]

    def complete(self, tokens, **options):
        return self.together([{"tokens": tokens, **options}])[0]

    def chat(self, question, **options):
        return self.generate(messages=user_says(question), **options)


def user_says(text):
    return json.dumps([{"role": "user", "content": text}])


@contextlib.contextmanager
def library(name=None, **options):
    """Loads the model, if one is named, and keeps what is known of it in `info`."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([driver("api_driver")], **pipes) as process:
        api = Library(process)
        if name:
            api.info = api.load(name=name, **options)
        yield api
    assert process.returncode == 0
