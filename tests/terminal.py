"""Runs ingle on a pseudo-terminal, as a person would."""

import os
import re
import select
import subprocess
import sys
import termios
import time

from support import INGLE

# Ctrl-C becomes a signal only on the process's controlling terminal.
TAKE_TERMINAL = (
    "import fcntl, os, sys, termios;"
    "fcntl.ioctl(0, termios.TIOCSCTTY, 0); os.execv(sys.argv[1], sys.argv[1:])"
)
PATIENCE_SECONDS = 120
LOCAL_MODES = 3
ESCAPES = re.compile(r"\x1b\[[0-9;?]*[a-zA-Z@]")
# Shown and erased again when the machine is slow.
WAITING = re.compile(r"(\rReading \d+ tokens +\d+% [-#]+[ 0-9hms]*)+\r +\r")


def plain(text):
    return ESCAPES.sub("", text).replace("\r\n", "\n")


class Terminal:
    def __init__(self, *arguments, env=None, stdout=None, stderr=None, columns=80, program=INGLE):
        self.keyboard, self.device = os.openpty()
        os.set_blocking(self.keyboard, False)
        termios.tcsetwinsize(self.device, (24, columns))
        self.process = subprocess.Popen(
            [sys.executable, "-S", "-c", TAKE_TERMINAL, program, *map(str, arguments)],
            stdin=self.device,
            stdout=stdout or self.device,
            stderr=stderr or self.device,
            env=os.environ | {"TERM": "xterm", "NO_COLOR": ""} | (env or {}),
            start_new_session=True,
        )
        self.shown = b""
        self.taken = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        os.close(self.keyboard)
        os.close(self.device)
        self.process.wait()
        assert b"Sanitizer" not in self.shown and b"runtime error:" not in self.shown, self.shown

    def watch(self, seconds):
        if not select.select([self.keyboard], [], [], seconds)[0]:
            return False
        more = os.read(self.keyboard, 65536)
        self.shown += more
        return bool(more)

    def take(self, end):
        text, self.taken = self.shown[self.taken : end], end
        return WAITING.sub("", text.decode(errors="replace"))

    def type(self, keys):
        keys = keys.encode(errors="surrogateescape")
        while keys:
            self.watch(0)
            if select.select([], [self.keyboard], [], 0.01)[1]:
                keys = keys[os.write(self.keyboard, keys[:512]) :]

    def interrupt(self):
        """Ctrl-C, on a terminal told to keep the output that nobody has read yet."""
        modes = termios.tcgetattr(self.device)
        modes[LOCAL_MODES] |= termios.NOFLSH
        termios.tcsetattr(self.device, termios.TCSANOW, modes)
        self.type("\x03")

    def expect(self, text):
        """What is shown from the last call's end to the end of `text`."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (at := self.shown.find(text.encode(), self.taken)) < 0:
            waiting = self.process.poll() is None and time.monotonic() < deadline
            assert self.watch(0.05) or waiting, f"no {text!r} in {self.shown[self.taken :]!r}"
        return self.take(at + len(text.encode()))

    def finish(self):
        """The exit code, and the rest of what is shown."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.process.poll() is None:
            self.watch(0.01)
            assert time.monotonic() < deadline, self.shown
        while self.watch(0):
            pass
        return self.process.returncode, self.take(len(self.shown))
