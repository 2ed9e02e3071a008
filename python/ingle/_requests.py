"""Requests under way: their events become chunks and outputs."""

import json
import threading
from collections.abc import Iterator
from ctypes import string_at
from typing import Any

from . import _capi
from ._errors import exception
from ._model import Model, free_with
from ._outputs import Chunk, FinishReason, Output, TokenLogprob, ToolCall, Usage

WAIT_MS = 50  # the longest that Ctrl-C goes unnoticed
REASONS: dict[int, FinishReason] = {1: "stop", 2: "stop", 3: "length", 6: "tool_calls"}


def logprob_of(event: Any) -> TokenLogprob:
    top = {other.token: other.value for other in event.top[: event.top_count]}
    return TokenLogprob(event.token, event.logprob, top)


def free_requests(handles: list[int | None]) -> None:
    for handle in filter(None, handles):
        _capi.lib.ingle_request_free(handle)


class Stream(Iterator[Chunk]):
    """An answer as it is written. Closing it, or dropping it, stops the work."""

    output: Output
    """All that has been read so far."""

    def __init__(self, model: Model, prompt: Any, options: Any) -> None:
        self.output = Output()
        self.embedding: list[float] = []
        self.score = 0.0
        self.closed = False
        self.priority: int = options.priority
        self._model = model
        self._wants_logprobs = options.logprobs
        self._call = ("", "", "")  # id, name, arguments
        self._lock = threading.RLock()
        handles: list[int | None] = []
        self._free = free_with(self, free_requests, handles, model)
        fault = _capi.Fault()
        try:
            # Ctrl-C strikes as a call returns, before an assignment could keep the result.
            handles.extend(map(_capi.lib.ingle_submit, [model], [prompt], [options], [fault]))
            self._handle = handles[0]
            if not self._handle:
                raise exception(fault)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Any thread may call it."""
        self.closed = True
        with self._lock:
            self._free()
            self.__dict__.pop("_model", None)

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __next__(self) -> Chunk:
        try:
            while not self.closed:
                if chunk := self._read(WAIT_MS):
                    return chunk
        except BaseException:
            self.close()
            raise
        raise StopIteration

    def _read(self, wait_ms: int) -> Chunk | None:
        """None if no chunk came in time, or the answer has ended."""
        event = _capi.Event()
        with self._lock:
            while not self.closed:
                self._model.check_process()
                if not _capi.lib.ingle_request_next(self._handle, wait_ms, event):
                    break
                if chunk := self._take(event):
                    return chunk
                wait_ms = 0
        return None

    def _take(self, event: Any) -> Chunk | None:
        output = self.output
        text = string_at(event.text, event.text_size).decode() if event.text else ""
        match event.kind:
            case _capi.PROMPT_TOKEN:
                output.prompt_logprobs.append(logprob_of(event))
            case _capi.TOKEN:
                output.tokens.append(event.token)
                if self._wants_logprobs:
                    output.logprobs.append(logprob_of(event))
            case _capi.TEXT:
                output.text += text
                return Chunk(text=text)
            case _capi.REASONING:
                output.reasoning += text
                return Chunk(reasoning=text)
            case _capi.CALL:
                self._call = (event.call_id.decode(), text, "")
            case _capi.CALL_ARGUMENTS:
                self._call = (self._call[0], self._call[1], self._call[2] + text)
            case _capi.CALL_END if event.call_is_whole:  # if not, it follows as text
                output.tool_calls.append(ToolCall(*self._call[:2], json.loads(self._call[2])))
                return Chunk(tool_call=output.tool_calls[-1])
            case _capi.FINISH:
                self._finish(event)
        return None

    def _finish(self, event: Any) -> None:
        failure = exception(event.error.contents) if event.error else None
        self.output.finish_reason = REASONS.get(event.finish)
        self.output.usage = Usage(*(getattr(event.usage, name) for name, _ in event.usage._fields_))
        if event.embedding:
            self.embedding = event.embedding[: self._model.info["embedding_size"]]
        self.score = event.score
        self.close()
        if failure:
            raise failure
