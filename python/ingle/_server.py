"""The `ingle serve` program as a child process."""

import os
import re
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any

from ._capi import PROGRAM
from ._errors import Error

FLAG_NAMES = {
    "kv_cache_bytes": "kv_cache_size",
    "disk_cache_bytes": "disk_cache_size",
    "gpu_memory_bytes": "gpu_memory",
    "quantize_rules": "rule",
}
STOP_SECONDS = 5


def flags(settings: Mapping[str, Any]) -> Iterable[str]:
    for name, value in settings.items():
        flag = "--" + FLAG_NAMES.get(name, name).replace("_", "-")
        if isinstance(value, Mapping):
            value = [f"{key}={os.fsdecode(path)}" for key, path in value.items()]
        for item in value if isinstance(value, list | tuple) else [value]:
            if item is True:
                yield flag
            elif isinstance(item, os.PathLike):
                yield f"{flag}={os.fsdecode(item)}"
            elif item is not None and item is not False:
                yield f"{flag}={item}"


def start(settings: Mapping[str, Any], api_key: str | None) -> "subprocess.Popen[str]":
    """A terminal sends Ctrl-C to the child too, so it inherits a mask that blocks that."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        return subprocess.Popen(
            [str(PROGRAM), "serve", *flags(settings)],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            errors="replace",
            # Out of sight of ps. The server refuses an empty one.
            env=os.environ | ({} if api_key is None else {"INGLE_API_KEY": api_key}),
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def stop(process: "subprocess.Popen[str]") -> None:
    process.terminate()
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def relay(log: Iterable[str], address: Future[str]) -> None:
    """Copies the log to standard error, once it has said where the server listens."""
    earlier = ""
    for line in log:
        earlier += line
        if not address.done() and (found := re.search(r"listening on (http://\S+/v1)", line)):
            address.set_result(found[1])
        if address.done():
            sys.stderr.write(earlier)
            earlier = ""
    if not address.done():
        address.set_exception(Error(earlier.strip() or "the server ended before it listened"))


class Server:
    """A running server. It stops when it is closed or dropped, or when Python exits."""

    url: str
    """The base URL for OpenAI's clients, which ends in /v1."""

    def __init__(self, settings: Mapping[str, Any], api_key: str | None) -> None:
        self._process = start(settings, api_key)
        self._stop = weakref.finalize(self, stop, self._process)
        address: Future[str] = Future()
        threading.Thread(target=relay, args=[self._process.stderr, address], daemon=True).start()
        try:
            self.url = address.result()
        except BaseException:
            self.close()
            raise

    def wait(self) -> None:
        """Until the server ends."""
        if status := self._process.wait():
            raise Error(f"the server ended with status {status}")

    def close(self) -> None:
        """Requests under way get five seconds to end."""
        self._stop()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
