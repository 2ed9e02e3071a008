"""Many requests at once."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ._errors import Error
from ._requests import WAIT_MS, Stream

DRAW_SECONDS = 0.2
SWEEP_SECONDS = 1.0


class Progress:
    """One line on standard error, if that is a terminal."""

    def __init__(self, total: int, wanted: bool) -> None:
        self.total, self.done, self.tokens = total, 0, 0
        self.shows = wanted and total > 1 and sys.stderr is not None and sys.stderr.isatty()
        self.began = self.drawn = time.monotonic()

    def draw(self, last: bool = False) -> None:
        now = time.monotonic()
        if not self.shows or (now < self.drawn + DRAW_SECONDS and not last):
            return
        self.drawn, seconds = now, max(now - self.began, 1e-3)
        line = f"{self.done:,} of {self.total:,} prompts in {seconds:,.0f} s"
        line += f", {self.tokens / seconds:,.0f} tokens/s" if self.tokens else ""
        print(f"\r{line}\x1b[K", end="\n" if last else "", file=sys.stderr, flush=True)


@contextlib.contextmanager
def naming(index: int | None) -> Iterator[None]:
    try:
        yield
    except (Error, TypeError) as failure:
        if index is not None:
            failure.args = (f"the prompt at index {index}: {failure}",)
        if isinstance(failure, Error):
            failure.index = index
        raise


def read(stream: Stream, wait_ms: int, progress: Progress) -> None:
    before = len(stream.output.tokens)
    while stream._read(wait_ms):
        wait_ms = 0
    progress.tokens += len(stream.output.tokens) - before
    progress.done += stream.closed


def run_all(
    start: Callable[[int], Stream], count: int, info: dict[str, Any], is_one: bool, shows: bool
) -> Sequence[Stream]:
    """Submits them all, and reads them to their ends. An exception stops them all.

    The engine mostly starts them by priority and then in order, so as a rule only the first few
    have events. Now and then all are read, as one that is not would pause, and keep its place."""
    started: list[Stream] = []
    progress = Progress(count, shows)
    try:
        for index in range(count):
            with naming(None if is_one else index):
                started.append(start(index))
            progress.draw()
        pending = sorted(range(count), key=lambda index: started[index].priority)
        swept = time.monotonic()
        while pending:
            front = pending[: 2 * info["sequences"]]
            if time.monotonic() > swept + SWEEP_SECONDS + len(pending) / 1000:
                front, swept = pending[:], time.monotonic()
            for index in front:
                with naming(None if is_one else index):
                    read(started[index], WAIT_MS if index == front[0] else 0, progress)
            pending[: len(front)] = [index for index in front if not started[index].closed]
            progress.draw()
    finally:
        for stream in started:
            stream.close()
        progress.draw(last=True)
    return started
